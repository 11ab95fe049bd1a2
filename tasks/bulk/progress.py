"""How a run is going, and how it ended."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Literal

from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.pacer import PacerControl
from tokenpace.tasks.application import App
from tokenpace.tasks.bulk.spending import Ceiling
from tokenpace.tasks.bulk.worklist import Worklist

Stop = Literal["interrupted", "max_cost", "budget"]

_RATE_SPAN_S = 120.0


@dataclass(frozen=True)
class Tally:
    """The input's rows, with those that earlier runs finished: rows = succeeded + failed + bad + left."""

    rows: int
    succeeded: int
    failed: int
    bad: int
    left: int
    # Of those left, how many are in the broker or with a worker.
    in_flight: int
    # Of everything that the output holds or has held. None if the model has no known price.
    cost_usd: float | None


@dataclass(frozen=True)
class Progress(Tally):
    # Of the whole fleet, since the quota is shared. All three are None while Redis is away.
    workers: int | None
    tokens_per_minute: float | None
    quota_per_minute: float | None
    left_s: float | None
    # An outage or a pause.
    waiting_for: str | None
    # Rows wait because at their largest they could pass the maximum cost too far.
    could_overshoot: bool = False


@dataclass(frozen=True)
class Summary(Tally):
    # Answers of this invocation that the output limit cut short.
    truncated: int
    # Lines of the output whose keys the input no longer has.
    extra: int
    stopped: Stop | None
    stop_detail: str | None

    @property
    def ok(self) -> bool:
        return self.succeeded == self.rows


class Watch:
    def __init__(self, app: App, model: str, worklist: Worklist, ceiling: Ceiling | None) -> None:
        self._ceiling = ceiling
        self._app, self._model, self._worklist = app, model, worklist
        self._control = PacerControl(app.limiter.store, app.settings)
        self._is_priced = app.limiter.pricer.tariff(model, 1) is not None
        self._samples: deque[tuple[float, float]] = deque()

    def tally(self, in_flight: int) -> Tally:
        worklist = self._worklist
        cost_usd = round(worklist.cost_usd, 9) if self._is_priced else None
        return Tally(
            worklist.rows, worklist.succeeded, worklist.failed, worklist.bad, worklist.left, in_flight, cost_usd
        )

    def progress(self, in_flight: int, outage: RedisUnavailable | None) -> Progress:
        workers = tokens = quota = None
        waiting_for = None if outage is None else str(outage)
        if not outage:
            view = self._control.view(self._model)
            tokens, quota = (count * 60 / view.window_s for count in (view.window_tokens, view.tpm))
            workers = len(self._app.flows.census().workers)
            if view.paused_for:
                waiting_for = f"{self._model} is paused ({view.paused_for}): {view.pause_detail or 'it will resume'}"
        return Progress(
            **vars(self.tally(in_flight)),
            workers=workers,
            tokens_per_minute=tokens,
            quota_per_minute=quota,
            left_s=self._left_s(),
            waiting_for=waiting_for,
            could_overshoot=self._ceiling is not None and self._ceiling.could_overshoot,
        )

    def _left_s(self) -> float | None:
        """By size rather than by rows, since the quota is in tokens."""
        now, left, samples = time.monotonic(), self._worklist.left_bytes, self._samples
        samples.append((now, left))
        # The wait for the first answer says nothing of the rate.
        while len(samples) > 1 and (samples[0][0] < now - _RATE_SPAN_S or samples[0][1] == samples[1][1]):
            samples.popleft()
        then, left_then = samples[0]
        return left * (now - then) / (left_then - left) if left_then > left else None
