"""A throwaway Redis on loopback, alone or with a replica and a Sentinel, for benchmarks and tests."""

import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self, TypeVar

import redis

T = TypeVar("T")

_PROGRAM = shutil.which("redis-server") or "valkey-server"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_for(condition: Callable[[], T], timeout_s: float = 60.0, what: str = "the condition") -> T:
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what} after {timeout_s} s")
        time.sleep(0.03)
    return value


class RedisServer:
    """Keeps its append-only file in `folder`, so `stop` and `start` make a restart."""

    def __init__(self, folder: Path, *options: str, persist: bool = True, password: str | None = None) -> None:
        self.port = free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, decode_responses=True)
        self._command = [
            _PROGRAM,
            *("--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(folder), "--save", ""),
            *("--appendonly", "yes" if persist else "no", "--requirepass", password or "", *options),
        ]

    def start(self, *options: str) -> Self:
        self.process = subprocess.Popen([*self._command, *options], stdout=subprocess.DEVNULL)
        wait_for(self._answers, what="Redis")
        return self

    def stop(self, *, kill: bool = False) -> None:
        self.process.kill() if kill else self.process.terminate()
        self.process.wait()

    def _answers(self) -> bool:
        try:
            return bool(self.client.ping())
        except redis.ConnectionError:
            return False

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop(kill=True)


class ReplicatedRedis:
    """A primary, its replica and one Sentinel. `client`, `stop` and `start` mean the primary."""

    def __init__(self, folder: Path, *options: str, down_after_s: float = 8.0) -> None:
        """A primary that is back within `down_after_s` stays the primary."""
        self._folder, self._down_after_s, self._port = folder, down_after_s, free_port()
        self.servers = []
        for name in ("first", "second"):
            (folder / name).mkdir()
            self.servers.append(RedisServer(folder / name, "--repl-diskless-sync-delay", "0", *options))
        self._sentinel = redis.Redis("127.0.0.1", self._port, decode_responses=True)
        # Nothing listens at the first address, as when a Sentinel is down.
        self.url = f"sentinel://127.0.0.1:{free_port()},127.0.0.1:{self._port}/0?master_name=main"

    @property
    def primary(self) -> RedisServer:
        port = self._sentinel.sentinel_master("main")["port"]
        return next(server for server in self.servers if server.port == port)

    @property
    def client(self) -> redis.Redis:
        return self.primary.client

    def stop(self, *, kill: bool = False) -> None:
        self.primary.stop(kill=kill)

    def start(self) -> None:
        next(server for server in self.servers if server.process.poll() is not None).start()

    def fail_over(self) -> None:
        """Kill the primary, wait for the Sentinel to promote the replica, and bring the old one back as a replica."""
        old = self.primary
        wait_for(self._has_replica, what="the replica")
        old.stop(kill=True)
        wait_for(lambda: self.primary is not old, what="the failover")
        old.start("--replicaof", "127.0.0.1", str(self.primary.port))

    def _has_replica(self) -> bool:
        with suppress(redis.ConnectionError):
            [replica] = [server for server in self.servers if server is not self.primary]
            is_known = any(each["flags"] == "slave" for each in self._sentinel.sentinel_slaves("main"))
            return is_known and replica.client.info("replication").get("master_link_status") == "up"
        return False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            first, second = (stack.enter_context(server) for server in self.servers)
            second.client.replicaof("127.0.0.1", str(first.port))
            wait_for(lambda: first.client.info("replication")["connected_slaves"], what="the replica")
            config = self._folder / "sentinel.conf"
            config.write_text(
                f"bind 127.0.0.1\nport {self._port}\ndir {self._folder}\n"
                f"sentinel monitor main 127.0.0.1 {first.port} 1\n"
                f"sentinel down-after-milliseconds main {round(self._down_after_s * 1000)}\n"
                "sentinel failover-timeout main 3000\n"
            )
            process = subprocess.Popen([_PROGRAM, config, "--sentinel"], stdout=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.kill)
            wait_for(self._has_replica, what="the Sentinel")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
