"""Keeps the processes of `tokenpace up` running."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from tokenpace.cli.stack.embedded_redis import ensure_keeper, redis_for
from tokenpace.cli.stack.processes import (
    ask_to_stop,
    check_running,
    child_process,
    claim_port,
    flower_command,
    is_listening,
    page_address,
)
from tokenpace.cli.stack.signals import StopSignal
from tokenpace.cli.worker import have_joined
from tokenpace.config import Settings, TokenpaceError
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.store import Store
from tokenpace.tasks.broker import Flows

_LONGEST_DELAY_S = 30.0


class Backoff:
    """Spaces out the restarts of something that keeps dying."""

    def __init__(self) -> None:
        self._delay_s = self._due_at = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def note_restart(self) -> None:
        now = time.monotonic()
        was_steady = now - self._due_at > _LONGEST_DELAY_S
        self._delay_s = 1.0 if was_steady else min(max(2 * self._delay_s, 1.0), _LONGEST_DELAY_S)
        self._due_at = now + self._delay_s


class Service:
    def __init__(self, name: str, settings: Settings, *arguments: str) -> None:
        self.name, self._settings, self._arguments = name, settings, arguments
        self._stack, self._backoff = ExitStack(), Backoff()
        self._start()

    def revive(self) -> None:
        if self.process.poll() is not None and self._backoff.is_due():
            _say(f"{self.name} ended with code {self.process.returncode}; starting it again.")
            self._backoff.note_restart()
            self._stack.close()
            try:
                self._start()
            except OSError as error:
                _say(f"{self.name} could not be started: {error}")

    def close(self) -> None:
        self._stack.close()

    def _start(self) -> None:
        self.process = self._stack.enter_context(child_process(self._settings, *self._arguments))


def supervise(settings: Settings, worker_count: int, port: int) -> None:
    stop, port = StopSignal(can_force=True), claim_port(port)
    address = page_address(port)
    with redis_for(settings), ExitStack() as stack:
        services = [stack.enter_context(closing(Service("A worker", settings, "worker"))) for _ in range(worker_count)]
        pids, flows = [worker.process.pid for worker in services], Flows(Store(settings), settings)
        # Flower asks about the workers as it starts, and warns if there are none.
        if _wait_until(lambda: have_joined(flows.census(), pids), services, stop):
            services.append(stack.enter_context(closing(Service("Flower", settings, *flower_command(port)))))
        if _wait_until(lambda: is_listening(port), services, stop):
            _say(f"Ready. The quota page is at {address}")
        _keep_alive(settings, services, stop)
        try:
            _say("Stopping once the calls in flight have finished. Ctrl-C again abandons them.")
            for service in services:
                ask_to_stop(service.process)
            for service in services:
                service.process.wait()
        finally:
            for service in services:
                service.process.kill()


def _wait_until(is_ready: Callable[[], bool], services: list[Service], stop: StopSignal) -> bool:
    """Wait for a process's first start. A failure then is a mistake in the set-up, which a restart would not mend."""
    while not stop.wait(0.1):
        for service in services:
            if service.process.poll() == 2:
                # It has already said why.
                raise SystemExit(2)
            check_running(service.process, service.name, None)
        # The workers say so when Redis is away, and wait for it.
        with suppress(RedisUnavailable):
            if is_ready():
                return True
    return False


def _keep_alive(settings: Settings, services: list[Service], stop: StopSignal) -> None:
    redis_backoff = Backoff()
    while not stop.wait(0.2):
        if settings.redis_url is None and redis_backoff.is_due():
            _revive_keeper(redis_backoff)
        for service in services:
            service.revive()


def _revive_keeper(backoff: Backoff) -> None:
    try:
        if not ensure_keeper():
            return
        _say("The embedded Redis or its keeper ended; starting it again. See redis.log in the state folder.")
    except (OSError, TokenpaceError) as error:
        _say(f"The embedded Redis could not be started: {error}")
    backoff.note_restart()


def _say(message: str) -> None:
    # The terminal may have closed, and the workers must be looked after all the same.
    with suppress(OSError):
        print(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {message}", flush=True)
