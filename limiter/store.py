"""Redis access: key names, and Lua operations that run alone or chained in one atomic round trip.

An operation is one file, `lua/<name>.lua`, beside the module that uses it. The file is the body of a function:

- `A` is its table of arguments (None arrives as nil), and it returns a table.
- `P` is the key prefix, `NOW_US` is Redis's clock in microseconds, and `SHARED` passes values along a chain.
- A reply with `stop = true` ends the chain.
- A line `-- Uses: a, b` puts `lua/lib/a.lua` and `lua/lib/b.lua` in scope.

Arguments and replies travel as MessagePack, because Redis's JSON encoder keeps only 14 digits of a number.
"""

import functools
import hashlib
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import urlsplit

import msgpack
import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from tokenpace.config import ConfigError, Settings
from tokenpace.limiter.errors import RedisUnavailable

FORMAT_VERSION = 1

T = TypeVar("T")
Reply = dict[str, Any]

_FRAME = (Path(__file__).parent / "lua" / "chain.lua").read_text(encoding="utf-8")
# Replies that mean "not now": a replica, a full memory or disk, or another client's long script.
_NOT_NOW = re.compile(r"READONLY|read only replica|maxmemory|MISCONF|BUSY |MASTERDOWN")


class Script:
    """The operation in `lua/<name>.lua`, beside `module_file`."""

    def __init__(self, module_file: str, name: str) -> None:
        self.path = Path(module_file).parent / "lua" / f"{name}.lua"


class Step(NamedTuple, Generic[T]):
    """An operation with its arguments, and the function that gives its reply a type."""

    script: Script
    args: dict[str, Any]
    parse: Callable[[Reply], T]


def ignore(_reply: Reply) -> None:
    """The `parse` of a step whose reply says nothing."""


class Store:
    def __init__(self, settings: Settings, *, clock: Callable[[], float] | None = None, timeout_s: float = 5.0) -> None:
        """`clock` gives epoch seconds in place of Redis's own, for tests and simulations."""
        self.prefix = f"{settings.prefix}:v{FORMAT_VERSION}:"
        self._settings = settings
        self._clock = clock
        pool = redis.BlockingConnectionPool.from_url(
            settings.redis_address,
            max_connections=32,
            timeout=4 * timeout_s,
            socket_timeout=timeout_s,
            socket_connect_timeout=timeout_s,
            # Every script is safe to repeat, so a connection that dropped is worth one more try.
            retry=Retry(ConstantBackoff(0.02), 1, supported_errors=(redis.ConnectionError,)),
            decode_responses=True,
            protocol=2,
        )
        self.redis: Any = redis.Redis(connection_pool=pool)

    def key(self, kind: str, name: str = "") -> str:
        """A user's text goes last, after a fixed kind, so that no text can spell another kind's key."""
        return f"{self.prefix}{kind}:{name}" if name else self.prefix + kind

    def run(self, step: Step[T]) -> T:
        result: T = self.chain(step)[0]
        return result

    def chain(self, *steps: Step[Any]) -> list[Any]:
        """Run the steps as one script. The list ends early, with the reply of a step that stopped the chain."""
        source, digest = _link(tuple(step.script for step in steps))
        now_us = None if self._clock is None else round(self._clock() * 1e6)
        # Redis's MessagePack predates the binary type.
        packed = msgpack.packb([self.prefix, [step.args for step in steps], now_us], use_bin_type=False)
        try:
            try:
                raw = self.redis.execute_command("EVALSHA", digest, 0, packed, NEVER_DECODE=True)
            except redis.exceptions.NoScriptError:
                raw = self.redis.execute_command("EVAL", source, 0, packed, NEVER_DECODE=True)
        except redis.RedisError:
            with self.reachable():
                raise
        # Lua cannot tell an empty map from an empty list.
        return [step.parse(reply or {}) for step, reply in zip(steps, msgpack.unpackb(raw), strict=False)]

    def now(self) -> float:
        """Redis's clock, in epoch seconds."""
        if self._clock is not None:
            return self._clock()
        with self.reachable():
            seconds, micros = self.redis.time()
        return float(seconds + micros / 1e6)

    def local_now(self) -> float:
        """This machine's clock: near enough to choose which dates to offer a script."""
        return (self._clock or time.time)()

    @contextmanager
    def reachable(self) -> Iterator[None]:
        """Turn an outage met by plain `self.redis` commands into `RedisUnavailable`."""
        try:
            yield
        except redis.RedisError as error:
            if re.search(r"Unknown Redis command|DB index", str(error)):
                raise ConfigError(f"redis_url must name a database of Redis 6.2 or later: {error}") from None
            if not isinstance(error, redis.ConnectionError | redis.TimeoutError) and not _NOT_NOW.search(str(error)):
                raise
            raise unavailable(self._settings, error) from None

    def close(self) -> None:
        self.redis.connection_pool.disconnect()


def unavailable(settings: Settings, cause: Exception) -> RedisUnavailable:
    """The error for an outage. It names the server without its password."""
    if settings.redis_url is None:
        return RedisUnavailable(f"The embedded Redis is not available; start `tokenpace up` or set redis_url ({cause})")
    url = urlsplit(settings.redis_url)
    return RedisUnavailable(f"Redis at {url.netloc.rpartition('@')[2] or url.path} is not available: {cause}")


@functools.cache
def _link(scripts: tuple[Script, ...]) -> tuple[str, str]:
    libraries: dict[Path, str] = {}

    def read(path: Path, folder: Path) -> str:
        text = path.read_text(encoding="utf-8")
        for names in re.findall(r"^-- Uses: (.+)$", text, flags=re.MULTILINE):
            for library in (folder / "lib" / f"{name}.lua" for name in names.split(", ")):
                if library not in libraries:
                    libraries[library] = read(library, folder)
        return text

    steps = [f"STEPS[#STEPS + 1] = function(A)\n{read(s.path, s.path.parent)}\nend" for s in scripts]
    source = _FRAME.replace("--[[steps]]", "\n".join([*libraries.values(), *steps]))
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
