"""Whether this process itself is why its calls to an endpoint fail, as with a bad key, a dead proxy or no network."""

import itertools
from collections.abc import Callable

from tokenpace.calls.failure import Failure

# How many calls in a row must fail so. The first kinds say nothing of the request, and the last often do.
_STREAKS = {"unreachable": 1, "credentials": 1, "no_answer": 3, "timeout": 3, "server": 8, "overload": 8, "access": 8}
_FIRST_PROBE_S, _LONGEST_PROBE_S = 1.0, 15.0
# A backlog of bad tasks makes short streaks in any process. So one that has lately had an answer, and whose failures
# are replies too, needs a streak this many times as long.
_TIMES_IF_ANSWERED = 8
_FAILURES_KEPT = 2 * _TIMES_IF_ANSWERED * max(_STREAKS.values())
_LATELY_S = 30.0


class Health:
    """A circuit breaker for this process at one endpoint. It opens when only this process keeps failing there."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        # What this process's calls keep meeting, until one is answered.
        self.fault: str | None = None
        # A worker's heartbeat sets it: another worker of this endpoint has no fault.
        self.has_healthy_peer = False
        # Whether a call that meets the fault may hang first, so that no urgent one should be the probe.
        self.fails_slowly = True
        self._numbers = itertools.count()
        self._failed: dict[int, None] = {}
        self._answered_at: float | None = None
        self._fault_at = self._probe_at = 0.0
        self._probe_gap_s = _FIRST_PROBE_S

    @property
    def is_answering(self) -> bool:
        return self.fault is None and self._answered_at is not None and self._now() - self._answered_at < _LATELY_S

    @property
    def is_probe_due(self) -> bool:
        return self._now() >= self._probe_at

    def number(self) -> int:
        """Number a try as it starts. Only ordinary first tries get one, since others may fail for their own reasons."""
        return next(self._numbers)

    def answered(self, began_at: float) -> None:
        self._answered_at = self._now()
        if began_at >= self._fault_at:
            self.fault = None

    def is_to_blame(self, failure: Failure, number: int | None, answered_within_s: float | None) -> bool:
        """Count a failure. It is this process's own if the fleet had an answer within `answered_within_s`."""
        if (needed := _STREAKS.get(failure.kind)) is None:
            return False
        now = self._now()
        has_lately_answered = self._answered_at is not None and now - self._answered_at < (answered_within_s or 0)
        others_answer = answered_within_s is not None and not has_lately_answered
        if others_answer and self._answered_at is None and needed <= _STREAKS["no_answer"]:
            needed = 1
        elif has_lately_answered and failure.status is not None and needed > 1:
            needed *= _TIMES_IF_ANSWERED
        if self.fault is not None:
            if now >= self._probe_at:
                self._probe_gap_s = min(2 * self._probe_gap_s, _LONGEST_PROBE_S)
        elif needed == 1 or self._streak(number) >= needed:
            self.fault, self._fault_at, self._probe_gap_s = failure.message, now, _FIRST_PROBE_S
        else:
            return False
        self._probe_at = now + self._probe_gap_s
        self.fails_slowly = failure.status is None or failure.kind == "timeout"
        # Outside a worker there is nobody to hand the call to, so only a fault that costs nothing is waited out.
        return self.has_healthy_peer or (others_answer and failure.cost == "unsent")

    def _streak(self, number: int | None) -> int:
        """How many tries in a row have failed, in the order of their starts, since failures come back sooner."""
        if number is None:
            return 0
        self._failed[number] = None
        if len(self._failed) > _FAILURES_KEPT:
            del self._failed[next(iter(self._failed))]
        before = itertools.takewhile(self._failed.__contains__, itertools.count(number, -1))
        after = itertools.takewhile(self._failed.__contains__, itertools.count(number + 1))
        return len([*before, *after])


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
