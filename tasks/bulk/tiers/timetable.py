"""How long the rest of a run would take at the standard price, and so how much slack it has."""

import math
import time
from bisect import bisect_right
from collections import deque
from dataclasses import replace

from tokenpace.gemini.protocols.requests.sizing import request_features
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.estimators import Features
from tokenpace.limiter.pacer import PacerControl, PacerView
from tokenpace.limiter.store.clock import ticks_us
from tokenpace.tasks.application import App
from tokenpace.tasks.bulk.forecasting.forecast import durations_s, limits_of
from tokenpace.tasks.bulk.sending.progress import with_pauses
from tokenpace.tasks.bulk.sending.spending import price_usd, wire_request
from tokenpace.tasks.bulk.tiers.margins import CAUTION, Margins
from tokenpace.tasks.bulk.worklist import Worklist

_SAMPLE_ROWS = 200
# Tokens in an answer, until the run or the pacer has seen one.
_GUESSED_OUTPUT = 500.0
# However busy others keep the quota, the run is taken to get this share, lest its estimate have no end.
_LEAST_SHARE = 0.1
# A worker keeps the rest of its threads for other callers.
_OWN_THREADS = 0.8
# Calls a second, well below what the benchmarks measure.
_WORKER_RATE = 100.0


class Timetable:
    """How long the rest of a run would take.

    Rows in batch jobs count as not begun, since a job may end with nothing.
    """

    def __init__(self, app: App, model: str, worklist: Worklist, margins: Margins, due_at: float) -> None:
        self._app, self._model, self._worklist = app, model, worklist
        self.margins = margins
        # Only the journal needs a date. From here on, no step of this machine's clock moves the deadline.
        self._due_us = ticks_us() + min(due_at - time.time(), margins.span_s) * 1e6
        self._sample: list[Features] = []
        self._sample_bytes, self._output_max = 0, 0.0
        # When each recent flex or standard call was collected, and the quota that it used.
        self._recent: deque[tuple[float, int]] = deque()
        self._answers = self._generated = 0
        self._others_share, self._looked_at = 0.0, 0.0
        # A row's time with the waits for a daily quota, and without.
        self._row_s = self._work_s = self._latency_s = 0.0
        self._view: PacerView | None = None
        self._calls_since_view = 0
        self.mean_output, self.threads = _GUESSED_OUTPUT, app.settings.worker.concurrency
        self.shortfall: str | None = None
        # An operator has paused the model, which is meant to stop its spending by every route.
        self.is_held = False

    @property
    def left_s(self) -> float:
        return (self._due_us - ticks_us()) / 1e6

    @property
    def spare_s(self) -> float:
        return self.margins.spare_s(self._latency_s)

    @property
    def slack_s(self) -> float:
        """How much longer every row that is left could wait."""
        return self.left_s - self.spare_s - self.time_for(self._worklist.left)

    def time_for(self, rows: int) -> float:
        return rows * self._row_s * CAUTION

    def rows_in(self, seconds: float) -> int:
        """How many of the rows that are left calls can do. A daily quota lets them through in steps."""
        rows = range(1, self._worklist.left + 1)
        return bisect_right(rows, seconds, key=lambda calls: self._with_pauses(calls * self._work_s * CAUTION, calls))

    def can_send_today(self, calls: int) -> bool:
        return not self._with_pauses(0, calls)

    def _with_pauses(self, work_s: float, calls: int) -> float:
        if self._view is None:
            return math.inf
        # Of pauses, only the daily one has a known end.
        return with_pauses(work_s, calls + self._calls_since_view, self._view, time.time()) or work_s

    def take_sample(self) -> None:
        settings, every = self._app.settings, math.ceil(self._worklist.left / _SAMPLE_ROWS) or 1
        for row in filter(None, self._worklist.rows_to_send(every=every)):
            try:
                request = wire_request(settings, self._model, row)
            except InvalidRequest:
                continue
            request = request.with_output_limit(settings.models[self._model].max_output_tokens)
            self._sample.append(request_features(request, None))
            self._sample_bytes += row.size_bytes
            self._output_max = max(self._output_max, request.output_max or math.inf)

    def learn(self, usage: dict[str, int], *, used_quota: bool) -> None:
        self._answers, self._generated = self._answers + 1, self._generated + usage["output"] + usage["thinking"]
        if used_quota:
            self._calls_since_view += 1
            counts = (usage[name] for name in ("input", "cached", "output", "thinking"))
            self._recent.append((time.monotonic(), self._app.settings.weights(self._model).weigh(*counts)))

    def update(self, in_workers: int, flex_in_workers: int) -> None:
        """Take new figures from the estimator and the pacer, both of which learn as the run goes."""
        app, model, rows = self._app, self._model, max(self._worklist.left, 1)
        workers = app.flows.census().workers
        view = PacerControl(app.limiter.store, app.settings).combined(model, by_file=not workers)
        self.is_held = view.paused_for == "operator"
        seen = self._generated / self._answers if self._answers else view.mean_output
        self.mean_output = min(_GUESSED_OUTPUT if seen is None else seen, self._output_max)
        sampled = sum(app.limiter.inputs.estimate(model, features).tokens for features in self._sample)
        inputs = sampled * self._worklist.left_bytes / (self._sample_bytes or 1)
        tokens = app.settings.weights(model).weigh(round(inputs), 0, round(self.mean_output * rows), 0)
        cost_usd = rows * (price_usd(app.limiter, model, inputs / rows, self.mean_output) or 0)
        self.threads = sum(worker.threads for worker in workers) or self.threads
        hanging = 0 if self.margins.outlasts_calls else flex_in_workers
        threads = max(round(self.threads * _OWN_THREADS) - hanging, 1)
        share = view.factor * max(1 - self._others(view, in_workers * tokens / rows), _LEAST_SHARE)
        durations = durations_s(view, rows, rows, tokens, cost_usd, threads)
        durations |= {name: durations[name] / share for name in durations.keys() & {"tpm", "rpm", "spend_per_10m"}}
        limits = limits_of(view, self.threads) | {"workers": len(workers) or 1}
        durations["workers"] = rows / limits["workers"] / _WORKER_RATE
        work_s = max(duration_s for name, duration_s in durations.items() if name != "rpd")
        self._view, self._calls_since_view = view, 0
        if view.rpd:
            durations["rpd"] = (with_pauses(0, rows, replace(view, paused_for=None), time.time()) or 0) + work_s
            if durations["rpd"] == work_s:
                del durations["rpd"]
        self._row_s, self._work_s = self._with_pauses(work_s, rows) / rows, work_s / rows
        self._latency_s = view.mean_latency_s or 0
        self.shortfall = self.margins.shortfall(durations, limits, max(self.left_s, 1))

    def _others(self, view: PacerView, own_in_workers: float) -> float:
        """The share of the quota that other callers have lately used."""
        now = time.monotonic()
        while self._recent and self._recent[0][0] < now - view.window_s:
            self._recent.popleft()
        own = own_in_workers + sum(tokens for _, tokens in self._recent)
        share = max(view.window_tokens - own, 0) / (view.tpm * view.factor)
        # The first look starts from nothing, since the window may still hold an earlier run's calls.
        elapsed_s, self._looked_at = now - (self._looked_at or now), now
        self._others_share += (share - self._others_share) * min(elapsed_s / self.margins.step_s, 1)
        return self._others_share
