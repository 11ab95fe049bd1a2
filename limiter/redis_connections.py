"""How the limiter, the broker and the results all connect to Redis, and follow it through a failover."""

import functools
import math
import re
import time
from contextlib import suppress
from typing import Any

import redis
from redis.connection import parse_url
from redis.sentinel import Sentinel

from tokenpace.config import Settings
from tokenpace.config.redis_url import RedisAddress, parse_redis_url

# A missing right, as a command and as a script meet it. The redis package's greeting, CLIENT SETINFO, may be refused.
NO_RIGHT = re.compile(r"no permissions(?! to run the 'client)|No permissions|user executing the script|ACL failure")
# Replies that mean "not now, or not here": a replica, too few replicas, a full memory or disk, or a long script.
_NOT_NOW = re.compile(
    rf"READONLY|read.only (replica|slave)|UNBLOCKED|MASTERDOWN|Link with MASTER|NOREPLICAS|maxmemory|MISCONF|BUSY "
    rf"|{NO_RIGHT.pattern}"
)
_ASK_EVERY_S = 1.0
_SENTINEL_TIMEOUT_S = 1.0


def blocking_pool(settings: Settings, **options: Any) -> redis.ConnectionPool:
    """A pool that waits when it is full, and notices a fork by itself."""
    return redis.BlockingConnectionPool(**connection_options(settings), **options)  # type: ignore[no-untyped-call]


def connection_options(settings: Settings) -> dict[str, Any]:
    """The keywords for any of the redis package's pools."""
    address = parse_redis_url(settings.redis_address)
    options: dict[str, Any] = {"db": 0, "protocol": 2} | parse_url(address.url)  # type: ignore[no-untyped-call]
    return options | {"connection_class": _connection_class(address, options.get("connection_class", redis.Connection))}


class _Primary:
    """Where the Sentinels say that the primary is."""

    def __init__(self, address: RedisAddress) -> None:
        tls = {name: value for name, value in parse_url(address.url).items() if name.startswith("ssl_")}  # type: ignore[no-untyped-call]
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

    def find(self) -> tuple[str, int]:
        self._asked_at = time.monotonic()
        try:
            place: tuple[str, int] = self._sentinels.discover_master(self._name)
        except redis.ConnectionError:
            # The package's own message describes each connection at length.
            raise redis.ConnectionError(f"no Sentinel answers with a live primary named {self._name!r}") from None
        finally:
            self._asked_at = time.monotonic()
        self._place = place
        return place

    def has_left(self, place: tuple[str, int]) -> bool:
        """An old primary takes writes, which will be lost, until it hears of the failover. That can take long."""
        if time.monotonic() - self._asked_at > _ASK_EVERY_S:
            with suppress(redis.ConnectionError):
                self.find()
        return place != self._place


@functools.cache
def _connection_class(address: RedisAddress, base: Any) -> Any:
    class Direct(base):  # type: ignore[misc]
        def read_response(self, *args: Any, **options: Any) -> Any:
            """Celery waits out a lost connection, but fails a task for an error reply. A new connection may also
            reach another server behind the same address."""
            try:
                return super().read_response(*args, **options)
            except redis.ResponseError as error:
                if not _NOT_NOW.search(str(error)):
                    raise
                self.disconnect()
                raise redis.ConnectionError(str(error)) from None

    if not address.sentinels:
        return Direct
    primary = _Primary(address)

    class ThroughSentinel(Direct):
        def _connect(self) -> Any:
            self.host, self.port = primary.find()
            return super()._connect()

        def send_packed_command(self, *args: Any, **options: Any) -> None:
            if self._sock and primary.has_left((self.host, self.port)):
                self.disconnect()
                raise redis.ConnectionError("the Sentinels have chosen another primary")
            super().send_packed_command(*args, **options)

    return ThroughSentinel
