"""Why calls end unanswered: failures, and budgets that refuse them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tokenpace.limiter.failures import FailedCall, FailureCount, by_cause
from tokenpace.limiter.ledger import Spend
from tokenpace.limiter.pacer import HistoryPoint, PacerView
from tokenpace.tasks.runs import RunReport
from tokenpace.workers.dashboard.snapshot import Bottleneck
from tokenpace.workers.dashboard.wording import count, first_few, moment, money, quoted

_WORDS = {
    "zero_quota": "the project has no quota for this model",
    "not_found": "the provider does not know the model, or a file that the request names (404)",
    "rejected": "the provider rejects the request",
    "invalid": "the request is invalid",
    "too_large": "the request is too large",
    "refused": "the provider keeps refusing them",
    "server": "the provider has an internal error",
    "timeout": "the provider does not answer in time",
    "stream_broken": "the stream broke off",
    "worker_lost": "workers die with them",
    "unpriced": "a spend cap needs a price, and the model has none",
    "internal": "an unexpected error; see the worker's log",
    "budget": "the customer's limit is used up",
    "spend_cap": "the customer's spend cap is reached",
    "deployment_cap": "the deployment's spend cap is reached",
    "run_cap": "a run's max_cost is reached",
    "suspended": "the customer is suspended",
    "max_wait": "max_wait passed",
    "reader_left": "the reader left",
    "schema": "the answer breaks the schema",
    "not_json": "the answer is not JSON",
    "blocked": "the provider blocks the prompt or its answer",
    "empty": "the answer is empty",
}
# These end a call because somebody asked for that. They are counted, but do not make a model `failing`.
_INTENDED = {"budget", "spend_cap", "deployment_cap", "run_cap", "suspended", "max_wait", "reader_left"}
# One such failure speaks for every call.
_MODEL_WIDE = {"zero_quota", "not_found"}
_LEAST_IN_A_ROW, _LEAST_AMONG_ANSWERS, _FAILING_SHARE = 3, 5, 0.2
_STREAK_SPAN_S = 60


class BudgetRefusal(NamedTuple):
    """A budget's refusal of a call. The model is empty if the caller named none, and the reason is a `Denial`'s."""

    customer: str
    model: str
    reason: str
    # Set if it was the member's own limit.
    member: str = ""

    @property
    def whose(self) -> str:
        return f"the member {quoted(self.member)} of {quoted(self.customer)}" if self.member else quoted(self.customer)


def in_words(cause: str) -> str:
    return _WORDS.get(cause, cause.replace("_", " "))


def faults(by_cause: dict[str, int]) -> dict[str, int]:
    return {cause: calls for cause, calls in by_cause.items() if cause not in _INTENDED}


def faults_first(calls: Sequence[FailedCall]) -> list[FailedCall]:
    """Put last the ends that somebody asked for, so that a run's denied rows cannot push a fault out of a list."""
    return sorted(calls, key=lambda call: call.cause in _INTENDED)


def failing(
    counts: list[FailureCount], latest: Sequence[FailedCall], view: PacerView, history: list[HistoryPoint]
) -> Bottleneck | None:
    """A model is failing if a fifth of its calls lately failed, or if all have since the last answer."""
    steps = history[-3:]
    recent = faults(by_cause(counts, since=steps[0].at))
    failed, answered = sum(recent.values()), sum(point.calls for point in steps)
    answered_at = (view.last_answer_began_at or 0) + (view.mean_latency_s or 0)
    streak = faults(Counter(call.cause for call in latest if call.at > max(answered_at, view.at - _STREAK_SPAN_S)))
    if sum(streak.values()) >= _LEAST_IN_A_ROW or streak.keys() & _MODEL_WIDE:
        cause = max(streak, key=lambda cause: streak[cause])
    elif failed >= _LEAST_AMONG_ANSWERS and failed >= _FAILING_SHARE * (failed + answered):
        cause = next(iter(recent))
    else:
        return None
    calls = count(sum(faults(by_cause(counts, since=history[-7].at)).values()), "call")
    return Bottleneck("failing", f"Calls are failing: {in_words(cause)}. {calls} failed in the last minute.")


def failing_run(runs: Sequence[RunReport], now: float) -> Bottleneck | None:
    """A row can fail after its call was answered, as when the answer breaks the run's schema."""
    for run in runs:
        has_just_stopped = run.state == "failing" and now - run.reported_at < _STREAK_SPAN_S
        if run.failing_with and (has_just_stopped or (run.is_running and not run.waiting_for)):
            whose = f"Rows of the bulk run {quoted(run.output.rstrip('/').rpartition('/')[2])}"
            return Bottleneck(
                "failing", f"{whose} are failing: {in_words(run.failing_with)}. {run.failed:,} have so far."
            )
    return None


def deployment_capped(spend: Spend) -> Bottleneck:
    until = f"until {moment(spend.resets_at)}, or " if spend.resets_at else ""
    which = "Calls that need more than the rest" if spend.used_usd < (spend.cap_usd or 0) else "Calls"
    sentence = (
        f"The deployment's spend cap is reached: {money(spend.used_usd)} of {money(spend.cap_usd)}. "
        f"{which} are refused for every customer {until}until it is raised."
    )
    return Bottleneck("budget_refused", sentence, stops_all=True)


def who_refused(refusals: Sequence[BudgetRefusal]) -> str:
    """A phrase such as "a spend cap has refused calls for “ada”"."""
    limited, capped = (
        list(dict.fromkeys(each.whose for each in refusals if each.reason == reason)) for reason in ("limit", "cap")
    )
    parts = [f"a budget has refused calls for {first_few(limited)}"] if limited else []
    return ", and ".join(parts + ([f"a spend cap has refused calls for {first_few(capped)}"] if capped else []))
