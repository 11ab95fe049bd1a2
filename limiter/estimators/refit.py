"""The refit daemon: one process in the fleet at a time fits the quantile regression of the segments that changed."""

import atexit
import contextlib
import functools
import math
import threading
import time
import uuid

from tokenpace.config import Settings
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.notices import logger
from tokenpace.limiter.store import Store
from tokenpace.limiter.store.blocking import start_blocking
from tokenpace.limiter.store.forks import reset_after_fork
from tokenpace.limiter.store.scripts import Script, Step, ignore

_LEASE = Script(__file__, "lease")
_NEXT_SEGMENT = Script(__file__, "next_segment")
_SET_SLOPE = Script(__file__, "set_slope")

# The daemon's passes end after this share of `refit_every`; segments that are left go first in the next.
_DUTY = 0.04
# A program without workers keeps the lease through a lull this long, so that its siblings need not load scikit-learn.
_IDLE_PASSES = 20


class Refitter:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings.estimates
        self._server = settings.gemini.server
        self._reset()
        reset_after_fork(self._reset)

    def _reset(self) -> None:
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def refit(self, *, budget_s: float = math.inf) -> int:
        """Fit the segments that have changed, now and in this thread. Returns how many were fitted."""
        deadline = time.monotonic() + budget_s
        fitted, waiting = 0, math.inf
        while fitted < waiting and (fitted == 0 or time.monotonic() < deadline):
            segment = self._store.run(Step(_NEXT_SEGMENT, {"server": self._server}, dict))
            if not segment["waiting"]:
                break
            # Segments that change during the pass wait for the next, or it might never end.
            waiting = min(waiting, fitted + segment["waiting"])
            self._fit(segment["name"], segment["bases"], segment["used"], segment["simple_slope"])
            fitted += 1
        return fitted

    def run(self, stop: threading.Event) -> None:
        """Refit whenever this process holds the lease, until `stop` is set. Goes on through an outage of Redis."""
        owner = uuid.uuid4().hex
        while not stop.is_set():
            self._pass(owner, stop)
            stop.wait(self._settings.refit_every)
        self._resign(owner)

    def run_while_unattended(self) -> None:
        """Refit in a thread, for as long as there is work and no other process has the lease."""
        if self._thread is None or not self._thread.is_alive():
            with contextlib.suppress(RuntimeError):
                start_blocking(self._start_thread)

    def _start_thread(self) -> None:
        with self._starting:
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run_while_needed, name="tokenpace-refit", daemon=True)
                # With no thread to be had, the next settled call asks again.
                with contextlib.suppress(RuntimeError):
                    self._thread.start()

    def _run_while_needed(self) -> None:
        owner, stop, idle = uuid.uuid4().hex, threading.Event(), 0
        # A daemon thread that is inside the solver when the interpreter exits can abort the process.
        finish = functools.partial(_stop_and_join, stop, threading.current_thread())
        atexit.register(finish)
        # Waiting first spares a short script the import of scikit-learn.
        while idle < _IDLE_PASSES and not stop.wait(self._settings.refit_every):
            fitted = self._pass(owner, stop)
            if fitted is None:
                break
            idle = 0 if fitted else idle + 1
        if not stop.is_set():
            self._resign(owner)
            atexit.unregister(finish)

    def _pass(self, owner: str, stop: threading.Event) -> int | None:
        """Refit once, and give how many segments were fitted. It is None without the lease, or on failure."""
        every_s = self._settings.refit_every
        try:
            args = {"server": self._server, "owner": owner, "ttl_ms": round(3000 * every_s) + 500}
            lease = self._store.run(Step(_LEASE, args, dict))
            return self.refit(budget_s=_DUTY * every_s) if lease["held"] else None
        except RedisUnavailable:
            # The calls themselves report the outage.
            return None
        except Exception:  # noqa: BLE001 - the daemon must outlive a bad pass
            # scikit-learn cannot be imported once the interpreter has begun to exit.
            if not stop.is_set() and threading.main_thread().is_alive():
                logger.exception("The quantile regression failed; holds are predicted without it meanwhile")
            return None

    def _fit(self, name: str, bases: list[float], used: list[float], simple_slope: float) -> None:
        from tokenpace.limiter.estimators.quantile import better_slope

        quantile, slope = self._settings.quantile, None
        try:
            if bases:
                slope = better_slope(bases, used, quantile, simple_slope)
        finally:
            # A segment that the solver fails on must not keep the others waiting.
            args = {"server": self._server, "name": name, "slope": slope, "quantile": quantile}
            self._store.run(Step(_SET_SLOPE, args, ignore))

    def _resign(self, owner: str) -> None:
        # The lease expires by itself if Redis is away.
        with contextlib.suppress(RedisUnavailable):
            self._store.run(Step(_LEASE, {"server": self._server, "owner": owner}, ignore))


def _stop_and_join(stop: threading.Event, thread: threading.Thread) -> None:
    stop.set()
    thread.join()
