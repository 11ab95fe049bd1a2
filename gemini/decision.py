"""What to do after a try has failed. It is a pure function of the failure and of what else is known.

The blame goes to the smallest thing that explains the failure: the process, the kind of call, the task, the quota last.
"""

import random
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tokenpace.gemini.kinds import CallKind
from tokenpace.gemini.refusals import Failure
from tokenpace.limiter.pacer import EarlierRefusal, QuotaId

# A model that began an answered call this recently, plus twice its latency, is taken to be working.
_RECENT_S = 10.0
_LONGEST_BACKOFF_S = 60.0
# The provider says of these that they concern the whole project.
_PROJECT_WIDE = {"minute_quota", "daily", "credentials", "balance", "spend_cap", "spend_rate", "access"}


class Tries(NamedTuple):
    """What a call has been through so far. Times are by Redis's clock."""

    attempts: int = 0
    # Refusals waited out, and tries that were lost with a worker. Neither uses an attempt.
    waits: int = 0
    losses: int = 0
    # When the provider last denied access.
    denied_at: float | None = None
    # The fields of the first `EarlierRefusal` that might have been the quota's fault.
    first_refusal: tuple[str, str, bool, float, QuotaId | None] | None = None
    # Since when the call has been refused with no sign that others get through, and how long it was with such a sign.
    refused_since: float | None = None
    alone_s: float = 0.0
    # The routes on which it has failed.
    failed_on: Sequence[str] = ()
    # Those of them that will never take it.
    rejected_on: Sequence[str] = ()
    # The routes on which it must leave the flex tier.
    no_flex_on: Sequence[str] = ()
    # What its failed tries were charged, in nano-USD.
    lost_nano: int = 0


def lost_cost(nano: float) -> dict[str, float]:
    """The field of a result or an error that says what failed tries were charged, if they were."""
    return {"lost_cost_usd": round(nano) / 1e9} if nano else {}


def lost_in(*results: Mapping[str, Any]) -> int:
    """The sum of that field, in nano-USD."""
    return sum(round(result.get("lost_cost_usd", 0) * 1e9) for result in results)


class Circumstances(NamedTuple):
    max_attempts: int
    give_up_after_s: float = 900.0
    kind: CallKind = CallKind()
    is_process_to_blame: bool = False
    quota: QuotaId | None = None
    # What had arrived when the try failed.
    has_output: bool = False
    has_counts: bool = False
    is_streamed: bool = False
    reader_left: bool = False
    # Of the quota's other calls, by Redis's clock.
    now: float = 0.0
    last_answer_began_at: float = 0.0
    mean_latency_s: float = 0.0
    is_slowed: bool = False

    @property
    def answered_within_s(self) -> float | None:
        """A recent span in which another call was answered, if there is one."""
        span_s = _RECENT_S + 2 * self.mean_latency_s
        return span_s if self.now - self.last_answer_began_at < span_s else None


class Decision(NamedTuple):
    failure: Failure
    # "arrived": what the provider had generated. "guess": the outcome is unknown.
    charge: Literal["arrived", "guess", "nothing"]
    tries: Tries
    # None if the call fails for good.
    retry_in_s: float | None

    def having_cost(self, cost_nano: int | None) -> "Decision":
        return self._replace(tries=self.tries._replace(lost_nano=self.tries.lost_nano + (cost_nano or 0)))

    def backoff_s(self) -> float:
        """Calls that failed together should not all come back together."""
        return (self.retry_in_s or 0) * random.uniform(0.5, 1)


def decide(failure: Failure, tries: Tries, known: Circumstances) -> Decision:
    if known.is_process_to_blame and not (known.has_output or known.reader_left):
        cost: Literal["unsent", "free"] = "unsent" if failure.cost == "unsent" else "free"
        pushback = failure.pushback and failure.pushback._replace(blame="worker")
        return Decision(failure._replace(then="wait", cost=cost, pushback=pushback), "nothing", tries, 0.0)
    if failure.kind == "access" and not known.kind.has_own_key:
        failure, tries = _blame_denial(failure, tries, known)
    elif failure.pushback is not None:
        failure, tries = _blame_refusal(failure, tries, known)
    if known.is_streamed:
        failure = _as_streamed(failure, known)
    charge: Literal["arrived", "guess", "nothing"] = "guess" if failure.cost == "unknown" else "nothing"
    if known.has_output or (known.has_counts and charge == "guess"):
        charge = "arrived"
    if failure.then == "wait":
        tries = tries._replace(waits=tries.waits + 1)
    else:
        tries = tries._replace(attempts=tries.attempts + 1)
    goes_on = failure.then == "wait" or (failure.then == "retry" and tries.attempts < known.max_attempts)
    # The fleet's own slow-down does most of the waiting. This keeps one bad call from being tried without a break.
    backoff_s = min(0.25 * 2.0 ** min(2 * tries.attempts + tries.waits - 1, 10), _LONGEST_BACKOFF_S)
    return Decision(failure, charge, tries, backoff_s if goes_on else None)


def given_up(failure: Failure, whose: str, after_s: float) -> Failure:
    message = f"the provider refused {whose} for {after_s:g} s while other calls got through: {failure.message}"
    return failure._replace(kind="refused", message=message, then="fail")


def _blame_refusal(failure: Failure, tries: Tries, known: Circumstances) -> tuple[Failure, Tries]:
    pushback, since = failure.pushback, tries.refused_since
    assert pushback is not None
    if _is_kinds_own(failure, known.kind):
        pushback = pushback._replace(blame="kind")
    elif pushback.action not in ("window", "overload"):
        return failure, tries
    elif since is None and pushback.limit is None and pushback.delay_s is None:
        # One that names its limit or its delay is acted on at once, and needs no proof.
        tries = tries._replace(
            first_refusal=EarlierRefusal(pushback.action, failure.kind, pushback.counted, known.now, known.quota)
        )
    if since is None:
        return failure._replace(pushback=pushback), tries._replace(refused_since=known.now)
    pushback = pushback._replace(is_first=False)
    if known.last_answer_began_at > since:
        pushback = pushback._replace(blame="task") if pushback.blame == "quota" else pushback
        # Time in the queue, or in an outage that has just ended, is not the task's fault. Nor is a slowed quota's.
        step_s = 0 if known.is_slowed else min(known.now - since, 2 * (_LONGEST_BACKOFF_S + known.mean_latency_s))
        tries = tries._replace(refused_since=known.now, alone_s=tries.alone_s + step_s)
        if failure.then == "wait" and tries.alone_s >= known.give_up_after_s:
            failure = given_up(failure, "this call", known.give_up_after_s)
    return failure._replace(pushback=pushback), tries


def _is_kinds_own(failure: Failure, kind: CallKind) -> bool:
    if kind.name is None or failure.kind == "unreachable":
        return False
    # A tool can have a daily quota of its own.
    return kind.has_own_key or failure.kind not in _PROJECT_WIDE or (kind.has_tools and failure.kind == "daily")


def _blame_denial(failure: Failure, tries: Tries, known: Circumstances) -> tuple[Failure, Tries]:
    """A denial pauses the model only if nothing gets through. It is this call's own if a later call did."""
    if tries.denied_at is not None and known.last_answer_began_at > tries.denied_at:
        return failure._replace(then="retry", pushback=None), tries
    if known.answered_within_s is not None:
        failure = failure._replace(pushback=None)
    return failure, tries._replace(denied_at=known.now)


def _as_streamed(failure: Failure, known: Circumstances) -> Failure:
    if known.reader_left:
        return Failure("reader_left", "the reader left, so the call was stopped", "fail", "free")
    if known.has_output:
        # The reader has part of an answer, and another try would give them a different one.
        return failure._replace(kind="stream_broken", then="fail")
    if failure.kind != "timeout" and failure.cost == "unknown":
        # A stream shows what it generated, and this one showed nothing.
        return failure._replace(cost="free")
    return failure
