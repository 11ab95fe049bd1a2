"""Reading a snapshot from Redis."""

import math

from tokenpace.config import Settings
from tokenpace.limiter.estimators import HoldEstimator, InputEstimator
from tokenpace.limiter.ledger import Balance, Ledger
from tokenpace.limiter.pacer import HistoryPoint, PacerControl
from tokenpace.limiter.pacer.control import HISTORY_STEP_S
from tokenpace.limiter.pricing import Pricer
from tokenpace.limiter.store import Store
from tokenpace.tasks.broker import Census, Flows
from tokenpace.workers.dashboard.diagnosis import Diagnosis, span_steps
from tokenpace.workers.dashboard.snapshot import ModelStatus, Snapshot, Traffic

ROWS = 20
TIMEOUT_S = 2.0
# The ledger announces each budget's refusals once a minute.
_REFUSALS_SPAN_S = 65
# Refusals are what limits a fleet only when it settles few calls, and then its stream of events is short.
_REFUSALS_SCAN = 1000
# A call that waits for the overshoot bound asks again within this time.
_OVERSHOOT_SPAN_S = 5


class Monitor:
    """Each method raises `RedisUnavailable` within a few seconds when Redis is stopped or frozen."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._store = store = Store(settings, timeout_s=TIMEOUT_S)
        self._control = PacerControl(store, settings)
        self._flows = Flows(store, settings)
        self._ledger = Ledger(store, settings)
        self._inputs, self._holds = InputEstimator(store, settings), HoldEstimator(store, settings)
        self._pricer = Pricer(settings)

    def snapshot(self) -> Snapshot:
        now, census = self._store.now(), self._flows.census()
        refusals, served_at = self._refusals(now), self._flows.served_at()
        overshoot_waits = self._ledger.overshoot_waits(since=now - _OVERSHOOT_SPAN_S)
        models = []
        for name in self._settings.models:
            refused = [customer for customer, model in refusals if model == name]
            view, history = self._control.view(name), self._control.history(name)
            unserved_s = now - served_at.get(name, now)
            bounded = [customer for customer, model in overshoot_waits if model == name]
            models.append(self._model(Diagnosis(name, now, view, history, census, refused, unserved_s, bounded)))
        return Snapshot(
            at=now,
            models=models,
            workers=len(census.workers),
            workers_wanted=self._workers_wanted(models, census),
            threads=sum(worker.threads for worker in census.workers),
            threads_busy=sum(worker.busy for worker in census.workers),
            unsorted=census.unsorted,
            delayed=census.delayed,
            unconfigured={name: tasks for name, tasks in census.queued.items() if name not in self._settings.models},
            endpoint=self._settings.gemini.name,
            other_workers=census.other_workers,
            stranded=census.stranded,
            workers_out={each.name: each.fault for each in census.workers if each.is_out and each.fault},
            workers_lacking={each.name: each.unknown for each in census.workers if each.unknown},
            holds=self._ledger.totals(),
            spend=self._ledger.spend(),
            customers=self.customers(""),
            refused_customers=list(dict.fromkeys(customer for customer, _ in refusals)),
            bounded_customers=list(dict.fromkeys(customer for customer, _ in overshoot_waits)),
            unknown_outcomes=self._ledger.unknown_outcomes(ROWS),
            unread_events=self._ledger.events.unread(),
            unread_events_limit=self._settings.retention.unread_events,
        )

    def customers(self, search: str) -> list[Balance]:
        return self._ledger.top_customers(ROWS, search)

    def queue_lengths(self, queues: list[str]) -> dict[str, int]:
        counts = {queue: self._flows.census(queue) for queue in queues}
        return {queue: sum(census.queued.values()) + census.unsorted for queue, census in counts.items()}

    def _model(self, diagnosis: Diagnosis) -> ModelStatus:
        name, view, history = diagnosis.model, diagnosis.view, diagnosis.history
        quota_per_minute = view.tpm * 60 / view.window_s
        return ModelStatus(
            name=name,
            limit=diagnosis.limit,
            pacer=view,
            quota_per_minute=quota_per_minute,
            allowed_per_minute=0.0 if view.paused_for else quota_per_minute * view.factor,
            usage=self._usage(name, history, span_steps(view.window_s)),
            tasks=diagnosis.tasks,
            drain_s=diagnosis.drain_s,
            threads_to_fill=diagnosis.threads_to_fill,
            threads_wanted=diagnosis.threads_wanted(cold=self._settings.worker.concurrency),
            input_estimator=self._inputs.health(name),
            hold_estimator=self._holds.health(name),
            history=history,
        )

    def _usage(self, name: str, history: list[HistoryPoint], steps: int) -> Traffic:
        recent, span_s = history[-1 - steps : -1], steps * HISTORY_STEP_S
        cost_usd, unpriced = sum(point.cost_usd for point in history), sum(point.unpriced for point in history)
        is_known = cost_usd or (not unpriced and self._pricer.tariff(name, 1) is not None)
        return Traffic(
            span_s=span_s,
            tokens_per_minute=sum(point.tokens for point in recent) * 60 / span_s,
            calls_per_minute=sum(point.calls for point in recent) * 60 / span_s,
            tokens=sum(point.tokens for point in history),
            calls=sum(point.calls for point in history),
            refused=sum(point.refused for point in history),
            cost_usd=cost_usd if is_known else None,
            unpriced=unpriced,
        )

    def _workers_wanted(self, models: list[ModelStatus], census: Census) -> int:
        each = max((worker.threads for worker in census.workers), default=self._settings.worker.concurrency)
        wanted = math.ceil(sum(model.threads_wanted for model in models) / each)
        if any(model.limit.reason == "slow_workers" for model in models):
            return max(wanted, len(census.workers) + 1)
        # Only a worker can sort messages, end a countdown, or bring back a dead worker's tasks.
        return max(wanted, 1 if census.unsorted or census.delayed or census.leased else 0)

    def _refusals(self, now: float) -> list[tuple[str, str]]:
        """Customer and model, latest first. The model is empty if the caller named none."""
        since_ms = round((now - _REFUSALS_SPAN_S) * 1000)
        with self._store.reachable():
            events = self._store.redis.xrevrange(self._store.key("events"), "+", since_ms, count=_REFUSALS_SCAN)
        refusals = (event for _, event in events if event["type"] in ("meter-limit", "cap-limit"))
        return list(dict.fromkeys((event["customer"], event["model"]) for event in refusals))
