"""A model's history as shapes. Positions are percentages: x from the left, y from the top."""

from typing import NamedTuple

from tokenpace.limiter.pacer.control import HISTORY_STEP_S
from tokenpace.workers.dashboard.load import span_steps
from tokenpace.workers.dashboard.snapshot import ModelStatus
from tokenpace.workers.dashboard.wording import short

# Minutes shown, and between ticks: a phone has room for four.
# The chart takes the shortest span that leaves out none of the hour's calls.
_SPANS = {3: 1, 10: 5, 30: 10, 60: 20}


class Chart(NamedTuple):
    minutes: int
    line: list[tuple[float, float]]
    quota_y: float
    # Set while less than the quota is in force.
    allowed_y: float | None
    y_ticks: list[tuple[float, str]]
    x_ticks: list[tuple[float, str]]
    # Where steps met 429s, and how many.
    refusals: list[tuple[float, int]]


def draw(model: ModelStatus) -> Chart:
    history, quota, steps = model.history, model.quota_per_minute, span_steps(model.pacer.window_s)
    # The last step is unfinished, so "now" is where it began.
    now = history[-1].at
    first = next((point.at for point in history if point.tokens or point.refused), now - 3600)
    minutes = next(minutes for minutes in _SPANS if now - first <= minutes * 60)
    rates = {
        history[end].at: sum(point.tokens for point in history[end - steps : end]) * 60 / (steps * HISTORY_STEP_S)
        for end in range(steps, len(history))
        if now - history[end].at <= minutes * 60
    }
    # The last point is the figure beside the chart, which does not lag while a run of calls is young.
    rates[now] = model.usage.tokens_per_minute
    top = 1.12 * max(quota, *rates.values())

    def x(at: float) -> float:
        return round(min(100 - (now - at) / (minutes * 60) * 100, 100), 2)

    def y(rate: float) -> float:
        return round(100 - rate / top * 100, 2)

    return Chart(
        minutes=minutes,
        line=[(x(at), y(rate)) for at, rate in rates.items()],
        quota_y=y(quota),
        allowed_y=y(model.allowed_per_minute) if 0 < model.allowed_per_minute < quota else None,
        y_ticks=[(y(rate), short(rate)) for rate in (0, quota / 2, quota)],
        x_ticks=[
            (x(now - 60 * ago), f"−{ago} min" if ago else "now") for ago in range(0, minutes + 1, _SPANS[minutes])
        ],
        refusals=[(x(point.at + HISTORY_STEP_S), point.refused) for point in history if point.refused],
    )
