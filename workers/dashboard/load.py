"""How full a quota is now."""

import math
from typing import NamedTuple

from tokenpace.limiter.pacer import HistoryPoint, PacerView
from tokenpace.limiter.pacer.control import HISTORY_STEP_S, GuardWindows

MINUTE_STEPS = 60 // HISTORY_STEP_S
# A gap this much longer than the pacer asks for ends a run of calls.
_LULL_S = 3.0


class QuotaLoad(NamedTuple):
    """How much of a quota is in use.

    Rates are averaged over `span_s`. The share is of the token quota or the request quota, whichever is fuller.
    """

    share: float
    span_s: float
    tokens_per_minute: float
    calls_per_minute: float
    # The window holds more than the quota, which has been lowered since.
    is_overfull: bool = False


def span_steps(window_s: float) -> int:
    """The steps over which rates are averaged: the quota's own window, kept between one step and a minute."""
    return min(math.ceil(window_s / HISTORY_STEP_S), MINUTE_STEPS)


def measure(view: PacerView, history: list[HistoryPoint], windows: GuardWindows) -> QuotaLoad:
    """Measure a quota's load.

    An average must not reach back to before the calls began or the quota changed, or it describes neither.
    """
    steps = span_steps(view.window_s)
    recent, span_s = history[-1 - steps : -1], float(steps * HISTORY_STEP_S)
    tokens, calls = sum(point.tokens for point in recent), float(sum(point.calls for point in recent))
    since = max(windows.changed_at, _run_began_at(view, history, windows))
    if since > recent[0].at and windows.tokens:
        since = max(since, view.at - min(view.window_s, 60))
        tokens = _sum(windows.tokens, since, view.at)
        calls = _sum(windows.calls, since, view.at) if view.rpm else tokens / (view.mean_tokens or math.inf)
        # The pacer leaves time after each call, and that time belongs to it.
        span_s = max(view.at - since, _worth_s(view, tokens, calls), 1.0)
    held = _worth_s(view, view.window_tokens, _sum(windows.calls, view.at - view.window_s, view.at)) / view.window_s
    share = max(_worth_s(view, tokens, calls) / span_s, held)
    return QuotaLoad(min(share, 1.0), span_s, tokens * 60 / span_s, calls * 60 / span_s, is_overfull=held > 1.05)


def _run_began_at(view: PacerView, history: list[HistoryPoint], windows: GuardWindows) -> float:
    """When the calls that now wait for the pacer began to flow. Zero if that is long ago, or if none wait."""
    sent = [(at, tokens) for at, tokens in windows.tokens if tokens > 0 and at <= view.at]
    if not (view.bound_by and sent):
        return 0.0
    for (before, tokens), (after, _) in zip(sent[-2::-1], sent[:0:-1], strict=True):
        if after - before > _LULL_S + 2 * _worth_s(view, tokens, 1) / view.factor:
            return after
    return 0.0 if all(point.tokens for point in history[-2 - span_steps(view.window_s) : -1]) else sent[0][0]


def _worth_s(view: PacerView, tokens: float, calls: float) -> float:
    return view.window_s * max(tokens / view.tpm, calls / (view.rpm or math.inf))


def _sum(buckets: tuple[tuple[float, int], ...], since: float, until: float) -> int:
    return sum(amount for at, amount in buckets if since <= at <= until)
