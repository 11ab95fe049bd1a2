"""What to do after a try has failed. These are pure functions of the failure and of what else is known.

The blame goes to the smallest thing that explains the failure: the process, the kind of call, the task, the quota last.
"""

from typing import Literal, NamedTuple

from tokenpace.calls.call import Again, Call, Failed, State
from tokenpace.calls.charges import lost_cost
from tokenpace.calls.failure import Failure
from tokenpace.calls.protocol import CallKind
from tokenpace.limiter.errors import OPEN_PAUSE_S, Overloaded, overloaded
from tokenpace.limiter.pacer import EarlierRefusal, PacerView, QuotaId

# A model that began an answered call this recently, plus twice its latency, is taken to be working.
_RECENT_S = 10.0
_LONGEST_BACKOFF_S = 60.0
# The provider says of these that they concern the whole project.
_PROJECT_WIDE = {"minute_quota", "daily", "credentials", "balance", "spend_cap", "spend_rate", "access"}


class Circumstances(NamedTuple):
    """What is known of a failed try beside its failure."""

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

    def beside(self, view: PacerView) -> "Circumstances":
        """With what the pacer knows of the quota's other calls."""
        return self._replace(
            now=view.at,
            is_slowed=view.factor < 1,
            last_answer_began_at=view.last_answer_began_at or 0,
            mean_latency_s=view.mean_latency_s or 0,
        )

    @property
    def answered_within_s(self) -> float | None:
        """A recent span in which another call was answered, if there is one."""
        span_s = _RECENT_S + 2 * self.mean_latency_s
        return span_s if self.now - self.last_answer_began_at < span_s else None


class RetryDecision(NamedTuple):
    """What a failed try is charged, and whether another follows."""

    failure: Failure
    # "arrived": what the provider had generated. "estimate": the outcome is unknown.
    charge: Literal["arrived", "estimate", "nothing"]
    state: State
    # None if the call fails for good.
    retry_in_s: float | None

    def having_cost(self, before: State, cost_nano: int | None) -> "RetryDecision":
        """With the try's charge added to what the call had lost before it."""
        return self._replace(state=self.state._replace(lost_nano=before.lost_nano + (cost_nano or 0)))


def decide(failure: Failure, state: State, known: Circumstances) -> RetryDecision:
    if known.is_process_to_blame and not (known.has_output or known.reader_left):
        cost: Literal["unsent", "free"] = "unsent" if failure.cost == "unsent" else "free"
        pushback = failure.pushback and failure.pushback._replace(blame="worker")
        return RetryDecision(failure._replace(then="wait", cost=cost, pushback=pushback), "nothing", state, 0.0)
    if failure.kind == "access" and not known.kind.has_own_key:
        failure, state = _blame_denial(failure, state, known)
    elif failure.pushback is not None:
        failure, state = _blame_refusal(failure, state, known)
    if known.is_streamed:
        failure = _as_streamed(failure, known)
    charge: Literal["arrived", "estimate", "nothing"] = "estimate" if failure.cost == "unknown" else "nothing"
    if known.has_output or (known.has_counts and charge == "estimate"):
        charge = "arrived"
    if failure.then == "wait":
        state = state._replace(waits=state.waits + 1)
    else:
        state = state._replace(attempts=state.attempts + 1)
    goes_on = failure.then == "wait" or (failure.then == "retry" and state.attempts < known.max_attempts)
    # The fleet's own slow-down does most of the waiting. This keeps one bad call from being tried without a break.
    backoff_s = min(0.25 * 2.0 ** min(2 * state.attempts + state.waits - 1, 10), _LONGEST_BACKOFF_S)
    return RetryDecision(failure, charge, state, backoff_s if goes_on else None)


def next_after(decision: RetryDecision, call: Call, now: float, jitter: float) -> Failed | Again:
    """The step's result, within the caller's own limits on retries and on waiting."""
    failure, _, state, retry_in_s = decision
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
    return Again(state, "refused", delay_s, retry_after_s=delay_s, failure=failure)


def overdue_error(model: str, view: PacerView, otherwise: str) -> Overloaded:
    """The error of a call whose `max_wait` ended away from the gates, with the reason that the pacer shows."""
    if view.paused_for:
        return overloaded(model, "paused", OPEN_PAUSE_S if view.paused_for == "operator" else view.resumes_in_s or 0)
    return overloaded(model, "refused" if view.slowed_by else "quota" if view.bound_by else otherwise)


def given_up(failure: Failure, whose: str, after_s: float) -> Failure:
    message = f"the provider refused {whose} for {after_s:g} s while other calls got through: {failure.message}"
    return failure._replace(kind="refused", message=message, then="fail")


def _blame_refusal(failure: Failure, state: State, known: Circumstances) -> tuple[Failure, State]:
    pushback, since = failure.pushback, state.refused_since
    assert pushback is not None
    if _is_kinds_own(failure, known.kind):
        pushback = pushback._replace(blame="kind")
    elif pushback.action not in ("window", "overload"):
        return failure, state
    elif since is None and pushback.limit is None and pushback.delay_s is None:
        # One that names its limit or its delay is acted on at once, and needs no proof.
        state = state._replace(
            first_refusal=EarlierRefusal(pushback.action, failure.kind, pushback.counted, known.now, known.quota)
        )
    if since is None:
        return failure._replace(pushback=pushback), state._replace(refused_since=known.now)
    pushback = pushback._replace(is_first=False)
    if known.last_answer_began_at > since:
        pushback = pushback._replace(blame="task") if pushback.blame == "quota" else pushback
        # Time in the queue, or in an outage that has just ended, is not the task's fault. Nor is a slowed quota's.
        step_s = 0 if known.is_slowed else min(known.now - since, 2 * (_LONGEST_BACKOFF_S + known.mean_latency_s))
        state = state._replace(refused_since=known.now, alone_s=state.alone_s + step_s)
        if failure.then == "wait" and state.alone_s >= known.give_up_after_s:
            failure = given_up(failure, "this call", known.give_up_after_s)
    return failure._replace(pushback=pushback), state


def _is_kinds_own(failure: Failure, kind: CallKind) -> bool:
    """Whether the refusal may concern only this kind of call, and not the whole quota."""
    if kind.name is None or failure.kind == "unreachable":
        return False
    # A tool can have a daily quota of its own.
    return kind.has_own_key or failure.kind not in _PROJECT_WIDE or (kind.has_tools and failure.kind == "daily")


def _blame_denial(failure: Failure, state: State, known: Circumstances) -> tuple[Failure, State]:
    """A denial pauses the model only if nothing gets through. It is this call's own if a later call did."""
    if state.denied_at is not None and known.last_answer_began_at > state.denied_at:
        return failure._replace(then="retry", pushback=None), state
    if known.answered_within_s is not None:
        failure = failure._replace(pushback=None)
    return failure, state._replace(denied_at=known.now)


def _as_streamed(failure: Failure, known: Circumstances) -> Failure:
    if known.reader_left:
        return Failure("reader_left", "the reader left, so the call was stopped", "fail", "free")
    if known.has_output:
        # The reader has part of an answer, and another try would give them a different one.
        return failure._replace(kind="stream_broken", then="fail", broken_by=failure.kind)
    if failure.kind != "timeout" and failure.cost == "unknown":
        # A stream shows what it generated, and this one showed nothing.
        return failure._replace(cost="free")
    return failure
