"""Redis access: key names, and Lua operations that run alone or chained in one atomic round trip.

Arguments and replies travel as MessagePack, because Redis's JSON encoder keeps only 14 digits of a number.
"""

import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import msgpack
import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from tokenpace.config import ConfigError, Settings
from tokenpace.config.redis_url import parse_redis_url
from tokenpace.limiter.batches import Batcher, PackedChain
from tokenpace.limiter.clock import FleetClock, ticks_us
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.kept_connections import KeptConnections
from tokenpace.limiter.notices import Notices
from tokenpace.limiter.redis_connections import blocking_pool
from tokenpace.limiter.scripts import Common, Replies, Step, link, pack

FORMAT_VERSION = 1

T = TypeVar("T")

# Workers read the clock at least every second.
_WORKERS_HEARD_S = 1.5


class Store:
    def __init__(self, settings: Settings, *, clock: Callable[[], float] | None = None, timeout_s: float = 5.0) -> None:
        """`clock` gives epoch seconds in place of Redis's own, for tests and simulations."""
        self.prefix = f"{settings.prefix}:v{FORMAT_VERSION}:"
        self._settings = settings
        self._clock = clock
        self.clock = FleetClock()
        self._notices, self.batcher = Notices(), Batcher()
        pool = blocking_pool(
            settings,
            max_connections=32,
            timeout=4 * timeout_s,
            socket_timeout=timeout_s,
            socket_connect_timeout=timeout_s,
            # What is sent here is safe to repeat, so a connection that dropped is worth one more try.
            retry=Retry(ConstantBackoff(0.02), 1, supported_errors=(redis.ConnectionError,)),
            decode_responses=True,
        )
        self.redis: Any = redis.Redis(connection_pool=pool)
        self.kept = KeptConnections(pool)

    def key(self, kind: str, name: str = "") -> str:
        """A user's text goes last, after a fixed kind, so that no text can spell another kind's key."""
        return f"{self.prefix}{kind}:{name}" if name else self.prefix + kind

    def run(self, step: Step[T]) -> T:
        return self.chain(step)[step]

    def chain(self, *steps: Step[Any], can_wait: bool = False) -> Replies:
        """Run the steps as one script, up to the first that says stop. See batches.py for `can_wait`."""
        source, digest = link(tuple(step.script for step in steps))
        commons: list[Common] = []

        def refer_to(value: object) -> int:
            if not isinstance(value, Common):
                raise TypeError(f"a script cannot take a {type(value).__name__}")
            commons.append(value)
            return value.number

        packed = pack([[step.args for step in steps], [step.is_optional for step in steps]], refer_to)
        answer = self.batcher.run(
            digest, PackedChain(packed, commons, can_wait), partial(self._evaluate, source, digest)
        )
        replies = {}
        for step, reply in zip(steps, answer, strict=False):
            if "step_error" in reply:
                self._notices.warn(f"Went on without the step {step.script.path.stem!r}: {reply['step_error']}")
            else:
                # Lua cannot tell an empty map from an empty list.
                replies[step] = step.parse(reply or {})
        return Replies(replies)

    def _evaluate(self, source: str, digest: str, chains: Sequence[PackedChain]) -> None:
        answers = self._ask(source, digest, chains, is_again=False)
        if answers is None:
            if self.clock.testimony(ticks_us()) is None:
                time.sleep(_WORKERS_HEARD_S)
            answers = self._ask(source, digest, chains, is_again=True)
        for chain, replies in zip(chains, answers or (), strict=False):
            chain.replies = replies

    def _ask(self, source: str, digest: str, chains: Sequence[PackedChain], *, is_again: bool) -> list[Any] | None:
        """The replies of the chains that ran. None if none did, because Redis's clock may have stepped."""
        asked_us, now_us = ticks_us(), None if self._clock is None else round(self._clock() * 1e6)
        heading = pack([self.prefix, len(chains), self.clock.testimony(asked_us), is_again, now_us])
        commons = {common for chain in chains for common in chain.commons}
        arguments = (0, heading, *(chain.packed for chain in chains), *(common.packed for common in commons))
        try:
            try:
                raw = self.kept.execute("EVALSHA", digest, *arguments)
            except redis.exceptions.NoScriptError:
                raw = self.kept.execute("EVAL", source, *arguments)
        except redis.RedisError:
            with self.reachable():
                raise
        if not (answer := msgpack.unpackb(raw)):
            return None
        self.clock.hear(asked_us, *answer[1:])
        return list(answer[0])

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

    def kept_apart(self, kind: str, pattern: str = "*") -> Iterator[tuple[str, str]]:
        """Each key of a kind, with its name, for every endpoint or server (see `lua/lib/apart.lua`)."""
        for keys in self.key_pages(f"{self.prefix}*{kind}:{pattern}"):
            for key in keys:
                if match := re.fullmatch(rf"(?:at:[^\t]*\t)?{kind}:(.*)", key.removeprefix(self.prefix), re.DOTALL):
                    yield key, match[1]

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
        """Turn an outage met by commands sent straight to `self.redis` into `RedisUnavailable`."""
        try:
            yield
        except redis.RedisError as error:
            if re.search(r"Unknown Redis command|DB index", str(error)):
                raise ConfigError(f"redis_url must name a database of Redis 6.2 or later: {error}") from None
            if not isinstance(error, redis.ConnectionError | redis.TimeoutError):
                raise
            raise unavailable(self._settings, error) from None

    def close(self) -> None:
        self.redis.connection_pool.disconnect()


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
