"""Redis access: key names, and Lua operations that run alone or chained in one atomic round trip.

Arguments and replies travel as MessagePack, because Redis's JSON encoder keeps only 14 digits of a number.
"""

import asyncio
import os
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import msgpack
import redis

from tokenpace.config import ConfigError, Settings
from tokenpace.config.redis_url import parse_redis_url
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.notices import Notices
from tokenpace.limiter.store.background import shared
from tokenpace.limiter.store.batches import MOST_BYTES, MOST_CHAINS, Batcher
from tokenpace.limiter.store.blocking import in_thread
from tokenpace.limiter.store.clock import FleetClock, ticks_us
from tokenpace.limiter.store.connections import AsyncConnections, Connections
from tokenpace.limiter.store.migration import migrate
from tokenpace.limiter.store.scripts import LinkedScript, PackedChain, Replies, Step, link, pack, pack_chain

FORMAT_VERSION = 1
# The pytest plugin sets this variable, so that every process of a test follows the ledger's date when that is moved.
MOVABLE_DATE = "TOKENPACE_MOVABLE_DATE"

T = TypeVar("T")

# Workers read the clock at least every second.
_WORKERS_HEARD_S = 1.5


class Store:
    """One deployment's keys in Redis. Methods that begin with `a` are for coroutines on the background loop."""

    def __init__(
        self,
        settings: Settings,
        *,
        clock: Callable[[], float] | None = None,
        monotonic: Callable[[], float] = time.monotonic,
        timeout_s: float = 5.0,
    ) -> None:
        """`clock` gives epoch seconds in place of Redis's own, and `monotonic` is the clock by which calls wait.

        Tests and simulations replace them.
        """
        self.prefix = f"{settings.prefix}:v{FORMAT_VERSION}:"
        self.clock, self.monotonic = FleetClock(), monotonic
        self.connections, self.batcher = Connections(settings, timeout_s), Batcher()
        self.redis: Any = self.connections.client
        self.settings, self._clock, self._timeout_s = settings, clock, timeout_s
        self._notices, self._is_movable = Notices(), MOVABLE_DATE in os.environ
        # The scripts, and their `firsts`, that this store is ready for or has run.
        self._ready: set[object] = set()

    @property
    def async_connections(self) -> AsyncConnections:
        """The connections for coroutines.

        They belong to the process, so a store that is dropped leaves nothing open on the background loop.
        """
        settings, timeout_s = self.settings, self._timeout_s
        return shared((settings.redis_address, timeout_s), lambda: AsyncConnections(settings, timeout_s))

    @property
    def aredis(self) -> Any:
        return self.async_connections.client

    def key(self, kind: str, name: str = "") -> str:
        """The name of a key.

        A user's text goes last, after a fixed kind, so that no text can spell another kind's key.
        """
        return f"{self.prefix}{kind}:{name}" if name else self.prefix + kind

    def run(self, step: Step[T]) -> T:
        return self.chain(step)[step]

    def chain(self, *steps: Step[Any]) -> Replies:
        """Run the steps as one script, up to the first that says stop."""
        [answer] = self._evaluate(_linked(steps), [pack_chain(steps)])
        return self._parse(steps, answer)

    def run_each(self, steps: Sequence[Step[T]]) -> list[T]:
        """Run many steps of one operation, each as a chain of its own, so that Redis caches one script for them all."""
        results: list[T] = []
        for batch in _batches(steps):
            while batch:
                answers = self._evaluate(_linked([batch[0][0]]), [packed for _, packed in batch])
                results += [self._parse([step], each)[step] for (step, _), each in zip(batch, answers, strict=False)]
                batch = batch[len(answers) :]
        return results

    async def arun(self, step: Step[T]) -> T:
        return (await self.achain(step))[step]

    async def achain(self, *steps: Step[Any], can_wait: bool = False) -> Replies:
        """As `chain`, in one batch with other calls' chains. One that `can_wait` lets a larger batch gather."""
        answer = await self.batcher.submit(_linked(steps), pack_chain(steps), self._aevaluate, can_wait=can_wait)
        return self._parse(steps, answer)

    def _evaluate(self, script: LinkedScript, chains: Sequence[PackedChain]) -> list[Any]:
        """The replies of the chains that ran. A script that doubts Redis's clock runs none, and is asked again."""
        if script not in self._ready:
            self._prepare(script)
        is_again = False
        while True:
            asked_us, arguments = self._arguments(chains, is_again)
            with self.reachable():
                try:
                    raw = self.connections.execute("EVALSHA", script.digest, *arguments)
                except redis.exceptions.NoScriptError:
                    raw = self.connections.execute("EVAL", script.source, *arguments)
            if answers := self._answers(asked_us, raw):
                return answers
            time.sleep(self._doubt_s())
            is_again = True

    async def _aevaluate(self, script: LinkedScript, chains: Sequence[PackedChain]) -> list[Any]:
        if script not in self._ready:
            await in_thread(lambda: self._prepare(script))
        is_again = False
        while True:
            asked_us, arguments = self._arguments(chains, is_again)
            with self.reachable():
                try:
                    raw = await self.async_connections.execute("EVALSHA", script.digest, *arguments)
                except redis.exceptions.NoScriptError:
                    raw = await self.async_connections.execute("EVAL", script.source, *arguments)
            if answers := self._answers(asked_us, raw):
                return answers
            await asyncio.sleep(self._doubt_s())
            is_again = True

    def _prepare(self, script: LinkedScript) -> None:
        for first in (_migrate, *script.firsts):
            if first not in self._ready:
                first(self)
                self._ready.add(first)
        self._ready.add(script)

    def _arguments(self, chains: Sequence[PackedChain], is_again: bool) -> tuple[int, list[Any]]:
        """When the script is asked, and its arguments as `lua/chain.lua` describes them."""
        asked_us, now_us = ticks_us(), None if self._clock is None else round(self._clock() * 1e6)
        heading = pack([self.prefix, len(chains), self.clock.hint(asked_us), is_again, self._is_movable, now_us])
        commons = {common for chain in chains for common in chain.commons}
        return asked_us, [0, heading, *(chain.packed for chain in chains), *(common.packed for common in commons)]

    def _answers(self, asked_us: int, raw: bytes) -> list[Any]:
        if not (answer := msgpack.unpackb(raw)):
            return []
        self.clock.update(asked_us, *answer[1:])
        return list(answer[0])

    def _doubt_s(self) -> float:
        """How long a script may doubt Redis's clock.

        A process that has never read the clock cannot tell whether it stepped, so it leaves time for a worker to.
        """
        return _WORKERS_HEARD_S if self.clock.hint(ticks_us()) is None else 0.0

    def _parse(self, steps: Sequence[Step[Any]], answer: list[Any]) -> Replies:
        replies = {}
        for step, reply in zip(steps, answer, strict=False):
            if "step_error" in reply:
                self._notices.warn(f"Went on without the step {step.script.path.stem!r}: {reply['step_error']}")
            else:
                # Lua cannot tell an empty map from an empty list.
                replies[step] = step.parse(reply or {})
        return Replies(replies)

    def hash_pages(self, key: str, pattern: str = "*") -> Iterator[dict[bytes, bytes]]:
        """A hash whose values are not text, a part at a time. A field can come twice."""
        cursor = None
        while cursor != 0:
            with self.reachable():
                command = ("HSCAN", key, cursor or 0, "MATCH", pattern, "COUNT", 1000)
                cursor, page = self.redis.execute_command(*command, NEVER_DECODE=True)
            yield page

    def key_pages(self, pattern: str) -> Iterator[list[str]]:
        """The keys that match, a part at a time. A key can come twice."""
        cursor = None
        while cursor != 0:
            with self.reachable():
                cursor, keys = self.redis.scan(cursor or 0, match=pattern, count=2000)
            if keys:
                yield keys

    def now(self) -> float:
        """Redis's own clock, in epoch seconds. It is for dates, and can step."""
        if self._clock is not None:
            return self._clock()
        with self.reachable():
            seconds, micros = self.redis.time()
        return float(seconds + micros / 1e6)

    def steady_now(self) -> float:
        """The fleet's steady clock, in seconds. Deadlines go by it."""
        self.chain()
        return self.clock.steady()

    def local_now(self) -> float:
        """This machine's clock: near enough to choose which dates to offer a script."""
        return (self._clock or time.time)()

    @contextmanager
    def reachable(self) -> Iterator[None]:
        """Turn an outage met by commands sent straight to `redis` or `aredis` into `RedisUnavailable`."""
        try:
            yield
        except redis.RedisError as error:
            if re.search(r"Unknown Redis command|DB index", str(error)):
                raise ConfigError(f"redis_url must name a database of Redis 6.2 or later: {error}") from None
            if not isinstance(error, redis.ConnectionError | redis.TimeoutError):
                raise
            raise unavailable(self.settings, error) from None

    def close(self) -> None:
        self.connections.close()


def _migrate(store: Store) -> None:
    with store.reachable():
        migrate(store.redis, store.prefix, store.settings)


def _batches(steps: Sequence[Step[T]]) -> Iterator[list[tuple[Step[T], PackedChain]]]:
    batch: list[tuple[Step[T], PackedChain]] = []
    size = 0
    for step in steps:
        batch.append((step, packed := pack_chain([step])))
        if len(batch) == MOST_CHAINS or (size := size + len(packed.packed)) > MOST_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _linked(steps: Sequence[Step[Any]]) -> LinkedScript:
    return link(tuple(step.script for step in steps))


def literal(text: str) -> str:
    """A part of a Redis pattern that matches this text alone."""
    return re.sub(r"[\\*?\[\]]", r"\\\g<0>", text)


def unavailable(settings: Settings, cause: Exception) -> RedisUnavailable:
    """The error for an outage. It names the server without its password."""
    if settings.redis_url is None:
        return RedisUnavailable(f"The embedded Redis is not available; start `tokenpace up` or set redis_url ({cause})")
    return RedisUnavailable(f"Redis at {parse_redis_url(settings.redis_url).shown} is not available: {cause}")


def retry_while_away(operation: Callable[[], T], *, gives_up: Callable[[], bool] = lambda: False) -> T:
    """Repeat an operation for as long as Redis is away. Once `gives_up` says so, its error is raised."""
    while True:
        try:
            return operation()
        except RedisUnavailable:
            if gives_up():
                raise
        time.sleep(random.uniform(0.2, 0.8))


async def aretry_while_away(
    operation: Callable[[], Awaitable[T]], *, gives_up: Callable[[], bool] = lambda: False
) -> T:
    while True:
        try:
            return await operation()
        except RedisUnavailable:
            if gives_up():
                raise
        await asyncio.sleep(random.uniform(0.2, 0.8))
