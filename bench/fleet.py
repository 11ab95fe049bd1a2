"""Real workers, a stand-in and a client app on one Redis, for benchmarks and tests."""

import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import tomli_w

from bench.servers import RedisServer, wait_for
from tokenpace.config import load_settings
from tokenpace.limiter.pacer import PacerControl
from tokenpace.standin import StandIn
from tokenpace.tasks import App

MODEL = "gemini-3.5-flash-lite"
# About as fast as a small model: 1.5 s for an answer of 200 tokens.
LATENCY = {"latency_s": 0.5, "latency_per_token_s": 0.005, "count_latency_s": 0.05}


class Fleet:
    """`settings` are the keys of tokenpace.toml. Leaving the `with` block kills the workers that it started."""

    def __init__(self, folder: Path, redis_url: str, standin: StandIn, **settings: Any) -> None:
        self.folder, self.standin = folder, standin
        self.data = {"redis_url": redis_url, "prefix": f"f{uuid.uuid4().hex[:12]}", **settings}
        self.data["gemini"] = {"base_url": standin.url, **settings.get("gemini", {})}
        self.config = folder / "tokenpace.toml"
        self.config.write_text(tomli_w.dumps(self.data), encoding="utf-8")
        self.settings = load_settings(self.config)
        self.app = App(self.settings)
        self.infer, self.limiter = self.app.infer, self.app.limiter
        self.control = PacerControl(self.limiter.store, self.settings)
        self.env = {**os.environ, "TOKENPACE_CONFIG": str(self.config)}
        self.workers: list[subprocess.Popen[bytes]] = []

    def add_workers(
        self, count: int = 1, *options: str, wait: bool = True, **env: str
    ) -> list[subprocess.Popen[bytes]]:
        """Start workers with `options` for `celery worker`, and wait until they take tasks."""
        names = {f"w{index}@test" for index in range(len(self.workers), len(self.workers) + count)}
        for name in sorted(names):
            command = [sys.executable, "-m", "celery", "-A", "tokenpace.workers", "worker", "-n", name, *options]
            with (self.folder / f"{name}.log").open("wb") as log:
                process = subprocess.Popen(command, cwd=self.folder, env=self.env | env, stdout=log, stderr=log)
            self.workers.append(process)
        started = self.workers[-count:]

        def ready() -> bool:
            if any(process.poll() is not None for process in started):
                raise RuntimeError(f"a worker ended at start-up:\n{self.logs()}")
            return names <= {report.name for report in self.app.flows.census().workers}

        if wait:
            wait_for(ready, what="the workers")
        return started

    def logs(self) -> str:
        return "\n".join(path.read_text(errors="replace") for path in sorted(self.folder.glob("w*.log")))

    def settled(self) -> bool:
        """Whether no task is queued, delayed or in a worker."""
        census = self.app.flows.census()
        return not (census.queued or census.unsorted or census.delayed or census.leased)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.workers:
            process.kill()
            process.wait()
        self.app.close()


@contextmanager
def fresh_fleet(
    standin: dict[str, Any], make_redis: Callable[[Path], Any] = RedisServer, **settings: Any
) -> Iterator[tuple[Fleet, Any]]:
    """A cold system with no workers yet: its own Redis, with an append-only file, and its own stand-in."""
    with (
        tempfile.TemporaryDirectory() as folder,
        make_redis(Path(folder)) as redis,
        StandIn.launch(**standin) as server,
        Fleet(Path(folder), redis.url, server, **settings) as fleet,
    ):
        yield fleet, redis


def memory_mb(pid: int, field: str = "VmRSS") -> float:
    """Resident memory now, or its peak with "VmHWM". Linux only."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6
