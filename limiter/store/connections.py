"""Connections to Redis, for threads and for the background loop. Both follow the primary through a failover."""

import asyncio
import functools
import math
import re
import time
from collections import deque
from typing import Any

import hiredis
import redis
import redis.asyncio
from redis.asyncio.retry import Retry as AsyncRetry
from redis.backoff import ConstantBackoff
from redis.retry import Retry
from redis.sentinel import Sentinel

from tokenpace.config import ConfigError, Settings
from tokenpace.config.redis_url import RedisAddress, parse_redis_url
from tokenpace.limiter.store.blocking import in_thread
from tokenpace.limiter.store.forks import reset_after_fork

# A missing right, as a command and as a script meet it. The redis package's greeting, CLIENT SETINFO, may be refused.
NO_RIGHT = re.compile(r"no permissions(?! to run the 'client)|No permissions|user executing the script|ACL failure")
# Replies that mean "not now, or not here": a replica, too few replicas, a full memory or disk, or a long script.
_NOT_NOW = re.compile(
    rf"READONLY|read.only (replica|slave)|UNBLOCKED|MASTERDOWN|Link with MASTER|NOREPLICAS|maxmemory|MISCONF|BUSY "
    rf"|{NO_RIGHT.pattern}"
)
_ASK_SENTINELS_EVERY_S = 1.0
_SENTINEL_TIMEOUT_S = 1.0
_POOL_SIZE, _MOST_IDLE = 32, 8


def connection_options(settings: Settings, package: Any = redis) -> dict[str, Any]:
    """The keywords for a pool of `redis` or of `redis.asyncio`."""
    address = parse_redis_url(settings.redis_address)
    options: dict[str, Any] = {"db": 0, "protocol": 2} | package.connection.parse_url(address.url)
    extend = _sync_class if package is redis else _async_class
    return options | {"connection_class": extend(address, options.get("connection_class", package.Connection))}


def blocking_pool(settings: Settings, package: Any = redis, *, timeout_s: float, **options: Any) -> Any:
    """A pool that waits when it is full. What is sent is safe to repeat, so a dropped connection gets one more try."""
    retry = Retry if package is redis else AsyncRetry
    return package.BlockingConnectionPool(
        **connection_options(settings, package),
        max_connections=_POOL_SIZE,
        timeout=4 * timeout_s,
        socket_timeout=timeout_s,
        socket_connect_timeout=timeout_s,
        retry=retry(ConstantBackoff(0.02), 1, supported_errors=(redis.ConnectionError,)),
        **options,
    )


class Connections:
    """A Redis client for threads, with a few more connections that are kept for scripts.

    The redis package checks a connection out of its pool and in again for each command, which costs about as much as a
    short script does.
    """

    def __init__(self, settings: Settings, timeout_s: float) -> None:
        self.client: Any = redis.Redis(
            connection_pool=blocking_pool(settings, timeout_s=timeout_s, decode_responses=True)
        )
        self._reset()
        reset_after_fork(self._reset)

    def _reset(self) -> None:
        self._idle: deque[Any] = deque()

    def execute(self, *command: Any) -> bytes:
        try:
            connection = self._idle.pop()
        except IndexError:
            pool = self.client.connection_pool
            connection = pool.connection_class(**pool.connection_kwargs)
        packed = [hiredis.pack_command(command)]
        try:
            try:
                return _exchange(connection, packed)
            except redis.ConnectionError:
                return _exchange(connection, packed)
        finally:
            if len(self._idle) < _POOL_SIZE:
                self._idle.append(connection)
            else:
                connection.disconnect()

    def close(self) -> None:
        self.client.connection_pool.disconnect()
        while self._idle:
            self._idle.pop().disconnect()


def _exchange(connection: Any, packed: list[bytes]) -> bytes:
    try:
        connection.send_packed_command(packed)
        reply: bytes = connection.read_response(disable_decoding=True)
    except redis.ResponseError:
        raise
    except BaseException:
        # The next command must not read this one's reply.
        connection.disconnect()
        raise
    return reply


class AsyncConnections:
    """As `Connections`, for the background loop."""

    def __init__(self, settings: Settings, timeout_s: float) -> None:
        self._pool = blocking_pool(settings, redis.asyncio, timeout_s=timeout_s, decode_responses=True)
        self.client: Any = redis.asyncio.Redis(connection_pool=self._pool)
        self._timeout_s, self._idle = timeout_s, list[Any]()

    async def execute(self, *command: Any) -> bytes:
        connection = self._idle.pop() if self._idle else self._connection()
        packed = hiredis.pack_command(command)
        try:
            async with asyncio.timeout(self._timeout_s):
                try:
                    return await _async_exchange(connection, packed)
                except redis.ConnectionError:
                    return await _async_exchange(connection, packed)
        except TimeoutError:
            await connection.disconnect(nowait=True)
            raise redis.TimeoutError(f"no reply in {self._timeout_s:g} s") from None
        finally:
            if len(self._idle) < _MOST_IDLE:
                self._idle.append(connection)
            else:
                await connection.disconnect(nowait=True)

    def _connection(self) -> Any:
        """It has no timeouts of its own, since the package would start a task for each write."""
        return self._pool.connection_class(**self._pool.connection_kwargs | {"socket_timeout": None})

    async def aclose(self) -> None:
        await self._pool.disconnect()
        while self._idle:
            await self._idle.pop().disconnect(nowait=True)


async def _async_exchange(connection: Any, packed: bytes) -> bytes:
    """The connection disconnects itself after any error but an error reply."""
    await connection.send_packed_command(packed)
    reply: bytes = await connection.read_response(disable_decoding=True)
    return reply


class _Primary:
    """The address of the primary, as the Sentinels last gave it.

    They are asked again every second, because an old primary goes on taking writes until it hears of the failover.
    """

    def __init__(self, address: RedisAddress) -> None:
        parsed: dict[str, Any] = redis.connection.parse_url(address.url)  # type: ignore[no-untyped-call]
        tls = {name: value for name, value in parsed.items() if name.startswith("ssl_")}
        options = {
            "username": address.sentinel_username,
            "password": address.sentinel_password,
            "socket_timeout": _SENTINEL_TIMEOUT_S,
            "socket_connect_timeout": _SENTINEL_TIMEOUT_S,
            "protocol": 2,
            "ssl": bool(tls),
        }
        self._sentinels: Any = Sentinel(address.sentinels, sentinel_kwargs=options | tls)
        self._name = address.master_name
        self._place: tuple[str, int] | None = None
        self._asked_at = -math.inf

    @property
    def is_stale(self) -> bool:
        return self._place is None or time.monotonic() - self._asked_at > _ASK_SENTINELS_EVERY_S

    def place(self) -> tuple[str, int]:
        """The primary's host and port. While no Sentinel answers, the last known ones stand."""
        if self.is_stale:
            self._asked_at = time.monotonic()
            try:
                self._place = self._sentinels.discover_master(self._name)
            except redis.ConnectionError:
                # The package's own message describes each connection at length.
                if self._place is None:
                    self._check_rights()
                    message = f"no Sentinel answers with a live primary named {self._name!r}"
                    raise redis.ConnectionError(message) from None
            self._asked_at = time.monotonic()
        assert self._place is not None
        return self._place

    def _check_rights(self) -> None:
        """The package takes a Sentinel that refuses for one that does not answer."""
        for sentinel in self._sentinels.sentinels:
            try:
                sentinel.sentinel_masters()
            except (redis.AuthenticationError, redis.ResponseError) as error:
                raise ConfigError(
                    f"redis_url: a Sentinel refuses this login ({error}); check sentinel_username and "
                    "sentinel_password, and that the user's rights include +sentinel|masters"
                ) from None
            except (redis.ConnectionError, redis.TimeoutError):
                continue


_primary = functools.cache(_Primary)


@functools.cache
def _sync_class(address: RedisAddress, base: Any) -> Any:
    class Connection(base):  # type: ignore[misc]
        def connect(self) -> None:
            self.follow_primary()
            super().connect()

        def send_packed_command(self, *args: Any, **options: Any) -> None:
            self.follow_primary()
            super().send_packed_command(*args, **options)

        def read_response(self, *args: Any, **options: Any) -> Any:
            """Treat a "not now" as a lost connection, so it is waited out and a new one may reach another server."""
            try:
                return super().read_response(*args, **options)
            except redis.ResponseError as error:
                if not _NOT_NOW.search(str(error)):
                    raise
                self.disconnect()
                raise redis.ConnectionError(str(error)) from None

        def follow_primary(self) -> None:
            if address.sentinels and (place := _primary(address).place()) != (self.host, self.port):  # type: ignore[has-type]
                self.disconnect()
                self.host, self.port = place

    return Connection


@functools.cache
def _async_class(address: RedisAddress, base: Any) -> Any:
    class Connection(base):  # type: ignore[misc]
        async def connect(self) -> None:
            await self.follow_primary()
            await super().connect()

        async def send_packed_command(self, *args: Any, **options: Any) -> None:
            await self.follow_primary()
            await super().send_packed_command(*args, **options)

        async def read_response(self, *args: Any, **options: Any) -> Any:
            try:
                return await super().read_response(*args, **options)
            except redis.ResponseError as error:
                if not _NOT_NOW.search(str(error)):
                    raise
                await self.disconnect(nowait=True)
                raise redis.ConnectionError(str(error)) from None

        async def follow_primary(self) -> None:
            if address.sentinels:
                primary = _primary(address)
                place = await in_thread(primary.place) if primary.is_stale else primary.place()
                if place != (self.host, self.port):  # type: ignore[has-type]
                    await self.disconnect(nowait=True)
                    self.host, self.port = place

    return Connection
