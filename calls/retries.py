"""What to do after a try has failed. These are pure functions of the failure, and of whom the pacer blamed for it."""

from typing import Literal, NamedTuple

from tokenpace.calls.call import Again, Call, Failed, State
from tokenpace.calls.charges import lost_cost
from tokenpace.calls.failure import Failure
from tokenpace.calls.routing.kinds import CallKind
from tokenpace.limiter.errors import OPEN_PAUSE_S, Overloaded, overloaded
from tokenpace.limiter.pacer import Blame, PacerView

_LONGEST_BACKOFF_S = 60.0
# The provider says of these that they concern the whole project.
_PROJECT_WIDE = {"minute_quota", "daily", "credentials", "balance", "spend_cap", "spend_rate", "access"}

Charge = Literal["arrived", "estimate", "nothing"]


class Circumstances(NamedTuple):
    """What is known of a failed try beside its failure."""

    max_attempts: int
    give_up_after_s: float = 900.0
    # What had arrived when the try failed.
    has_output: bool = False
    has_counts: bool = False
    # The error came in a reply with HTTP 200, for which the provider may bill the input.
    was_accepted: bool = False
    is_streamed: bool = False
    reader_left: bool = False


class RetryDecision(NamedTuple):
    """What a failed try is charged, and whether another follows."""

    failure: Failure
    # "arrived": what the provider had generated. "estimate": the outcome is unknown.
    charge: Charge
    state: State
    # None if the call fails for good.
    retry_in_s: float | None
    # The next try has no time to go through a queue.
    is_urgent: bool = False

    def having_cost(self, before: State, cost_nano: int | None) -> "RetryDecision":
        """With the try's charge added to what the call had lost before it."""
        return self._replace(state=self.state._replace(lost_nano=before.lost_nano + (cost_nano or 0)))


def charge_for(failure: Failure, known: Circumstances) -> Charge:
    if failure.cost == "unknown":
        return "arrived" if known.has_output or known.has_counts else "estimate"
    return "arrived" if known.has_output or (known.is_streamed and known.was_accepted) else "nothing"


def decide(failure: Failure, state: State, blame: Blame, known: Circumstances) -> RetryDecision:
    charge = charge_for(failure, known)
    if blame.scope == "worker":
        return RetryDecision(failure._replace(then="wait"), charge, state, 0.0)
    state = state._replace(breaker=blame.task or state.breaker)
    if blame.alone_s is not None and failure.kind == "access":
        failure = failure._replace(then="retry")
    elif blame.alone_s is not None and blame.alone_s >= known.give_up_after_s and failure.then == "wait":
        failure = given_up(failure, "this call", known.give_up_after_s)
    if known.is_streamed:
        failure = _as_streamed(failure, known)
    if failure.then == "wait":
        state = state._replace(waits=state.waits + 1)
    else:
        state = state._replace(attempts=state.attempts + 1)
    goes_on = failure.then == "wait" or (failure.then == "retry" and state.attempts < known.max_attempts)
    # Attempts are few, so they are spread over a while.
    backoff_s = min(0.5 * 4.0 ** min(state.attempts - 1, 5), _LONGEST_BACKOFF_S) if failure.then == "retry" else 0
    return RetryDecision(failure, charge, state, max(backoff_s, blame.retry_in_s) if goes_on else None)


def next_after(decision: RetryDecision, call: Call, now: float, jitter: float) -> Failed | Again:
    """The step's result, within the caller's own limits on retries and on waiting."""
    failure, _, state, retry_in_s, is_urgent = decision
    most_tries, statuses = call.retry_limit
    tries = state.attempts + state.waits + len(state.no_flex_on)
    is_allowed = tries < most_tries and (statuses is None or failure.status is None or failure.status in statuses)
    if retry_in_s is None or not is_allowed:
        return Failed(failure.error(state.attempts + state.losses, **lost_cost(state.lost_nano)), failure)
    # Calls that failed together should not all come back together.
    delay_s = retry_in_s * jitter
    if now + delay_s > call.must_start_by(state):
        error = overloaded(call.model, "refused", delay_s)
        return Failed(Overloaded(str(error), error.fields, **lost_cost(state.lost_nano)), failure)
    return Again(state, "next" if is_urgent else "refused", delay_s, retry_after_s=delay_s, failure=failure)


def overdue_error(model: str, view: PacerView, otherwise: str) -> Overloaded:
    """The error of a call whose `max_wait` ended away from the gates, with the reason that the pacer shows."""
    if view.paused_for:
        return overloaded(model, "paused", OPEN_PAUSE_S if view.paused_for == "operator" else view.resumes_in_s or 0)
    return overloaded(model, "refused" if view.slowed_by else "quota" if view.bound_by else otherwise)


def given_up(failure: Failure, whose: str, after_s: float) -> Failure:
    message = f"the provider refused {whose} for {after_s:g} s while other calls got through: {failure.message}"
    return failure._replace(kind="refused", message=message, then="fail")


def concerns_kind(failure: Failure, kind: CallKind) -> bool:
    """Whether the failure may concern only this kind of call, and not the whole route."""
    if kind.name is None or failure.kind == "unreachable":
        return False
    if kind.account is not None or (kind.has_own_credentials and failure.kind in ("credentials", "access")):
        return True
    if kind.has_own_credentials and "," not in kind.name:
        return False
    # A tool can have a daily quota of its own.
    return failure.kind not in _PROJECT_WIDE or (kind.has_tools and failure.kind == "daily")


def _as_streamed(failure: Failure, known: Circumstances) -> Failure:
    if known.reader_left:
        return Failure("reader_left", "the reader left, so the call was stopped", "fail", failure.cost)
    if known.has_output:
        # The reader has part of an answer, and another try would give them a different one.
        return failure._replace(kind="stream_broken", then="fail", broken_by=failure.kind)
    return failure
