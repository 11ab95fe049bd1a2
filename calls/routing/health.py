"""This process as a suspect when its calls fail, as with a bad key, a dead proxy or no network.

Its circuit breaker is in Redis with the others (see `limiter/pacer/lua/blame.lua`). Here is what only it can know.
"""

import itertools
import math
from collections.abc import Callable

from tokenpace.calls.failure import Failure
from tokenpace.limiter.pacer import Blame, Worker
from tokenpace.limiter.store.ids import unique_id

# How many calls in a row must fail so: as a rule, if the process has lately had an answer, and if it has never had one
# while others have. A failure with a reply may well be the request's fault, as in a backlog of bad tasks.
_NO_REPLY, _REPLY = (3, 3, 1), (8, 64, 8)
_RUNS = {
    "credentials": (1, 1, 1),
    "unreachable": (1, 3, 1),
    "no_answer": _NO_REPLY,
    "timeout": _NO_REPLY,
    "server": _REPLY,
    "overload": _REPLY,
    "access": _REPLY,
}
_LATELY_S = 30.0


class Health:
    """How this process's calls to one endpoint fare."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now, self._name = now, unique_id()
        # What this process's calls keep meeting, while its breaker is open.
        self.fault: str | None = None
        # A worker's heartbeat sets it: another worker of this endpoint has no fault.
        self.has_healthy_peer = False
        # Whether a call that meets the fault may hang first, so that no urgent one should be the probe.
        self.fails_slowly = True
        self._numbers = itertools.count(1)
        self._answered_at = -math.inf
        self._fault_at = self._probe_at = 0.0

    @property
    def is_answering(self) -> bool:
        return self.fault is None and self._now() - self._answered_at < _LATELY_S

    @property
    def is_probe_due(self) -> bool:
        return self._now() >= self._probe_at

    def number(self) -> int:
        """Number a try as it starts. Only ordinary first tries get one, since others may fail for their own reasons."""
        return next(self._numbers)

    def answered(self, began_at: float) -> None:
        self._answered_at = self._now()
        if self.fault is not None and began_at >= self._fault_at:
            # A new name is a new breaker, so closing one costs no round trip.
            self.fault, self._name = None, unique_id()

    def as_suspect(self, failure: Failure, number: int | None) -> Worker | None:
        """What the pacer needs in order to judge this process, if it could be why a call failed so."""
        if (runs := _RUNS.get(failure.kind)) is None:
            return None
        run, if_answered, if_new = (3, 24, 1) if runs is _NO_REPLY and failure.status else runs
        ago_s = self._now() - self._answered_at
        ago_us = None if ago_s == math.inf else round(ago_s * 1e6)
        is_unsent = failure.cost == "unsent"
        return Worker(self._name, number, run, if_answered, if_new, ago_us, self.has_healthy_peer, is_unsent)

    def judged(self, suspect: Worker, failure: Failure, blame: Blame) -> None:
        """Take note of what the breaker did."""
        if blame.worker_out_s is None or suspect.name != self._name:
            return
        if self.fault is None:
            self.fault, self._fault_at = failure.message, self._now()
        self._probe_at = self._now() + blame.worker_out_s
        self.fails_slowly = failure.status is None or failure.kind == "timeout"


class ProcessHealth:
    """A worker's health over all of its endpoints. While one of them answers it, the worker has no fault."""

    def __init__(self, healths: list[Health]) -> None:
        self._healths = healths
        self._has_healthy_peer = False

    @property
    def fault(self) -> str | None:
        if any(health.is_answering for health in self._healths):
            return None
        return next((health.fault for health in self._healths if health.fault), None)

    @property
    def is_out(self) -> bool:
        """Whether the worker should leave the tasks to others. With nobody better, it goes on."""
        return self.fault is not None and self._has_healthy_peer

    @property
    def is_probe_due(self) -> bool:
        return any(health.is_probe_due for health in self._healths if health.fault)

    @property
    def fails_slowly(self) -> bool:
        return any(health.fails_slowly for health in self._healths if health.fault)

    def note_peers(self, *, has_healthy_peer: bool) -> None:
        """Note whether another worker is healthy.

        That worker may be using any endpoint, so this one is blamed for an endpoint only if its others fail too.
        """
        self._has_healthy_peer = has_healthy_peer
        for health in self._healths:
            others = [other for other in self._healths if other is not health]
            health.has_healthy_peer = has_healthy_peer and all(other.fault for other in others)
