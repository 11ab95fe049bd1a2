"""Reading a snapshot from Redis."""

import math
from collections import Counter
from datetime import date, datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

from tokenpace.config import Settings
from tokenpace.limiter.admission.callers import CallStage, count_callers
from tokenpace.limiter.estimators import HoldEstimator, InputEstimator
from tokenpace.limiter.failures import KEPT, FailedCall, FailureCount, Failures, by_cause
from tokenpace.limiter.ledger import Ledger, Spend
from tokenpace.limiter.ledger.standings import Standings
from tokenpace.limiter.pricing import Pricer
from tokenpace.limiter.store import Store
from tokenpace.tasks.broker import Census, Flow, Flows
from tokenpace.tasks.broker.memory import RedisMemory, redis_memory
from tokenpace.tasks.runs import RunReport, read_reports
from tokenpace.workers.dashboard import causes, pauses
from tokenpace.workers.dashboard.causes import BudgetRefusal
from tokenpace.workers.dashboard.customer import CustomerView, members_page, read_month
from tokenpace.workers.dashboard.diagnosis import FULL_SHARE, Diagnosis
from tokenpace.workers.dashboard.directory import ROWS, Directory
from tokenpace.workers.dashboard.history import SPANS, History, last_hour_cost_usd, model_history
from tokenpace.workers.dashboard.load import MINUTE_STEPS
from tokenpace.workers.dashboard.routes import QuotaReading, combined, read_route, sharing_quota, unanswered_everywhere
from tokenpace.workers.dashboard.snapshot import Bottleneck, EndpointStatus, ModelStatus, Snapshot, Traffic
from tokenpace.workers.dashboard.task_list import TaskListing, TaskReader
from tokenpace.workers.dashboard.task_report import TaskReport

TIMEOUT_S = 2.0
# The ledger announces each budget's refusals once a minute.
_REFUSALS_SPAN_S = 65
# Refusals are what limits a fleet only when it settles few calls, and then its stream of events is short.
_REFUSALS_SCAN = 1000
# A call that waits for the overshoot bound asks again within this time.
_OVERSHOOT_SPAN_S = 5
# Of each model and cause, so that one cause does not fill the list.
_FAILURES_EACH = 5
_MOST_LOW = 100
# A link that another app's workers have not taken by then is worth a notice.
_UNTAKEN_S = 5
# Those due soonest, which is where retries are.
_DELAYED_SCAN = 1000
# A live worker reports within this time of Redis's start.
_RECONNECT_S = 15


class _Shared(NamedTuple):
    """What is read once for all the models."""

    now: float
    census: Census
    is_reconnecting: bool
    callers: dict[str, Counter[CallStage]]
    runs: list[RunReport]
    refusals: list[BudgetRefusal]
    overshoot_waits: list[tuple[str, str]]
    failure_counts: list[FailureCount]
    failed_calls: list[FailedCall]
    capped: Bottleneck | None
    memory: RedisMemory
    delayed_models: set[str]


class Monitor:
    """Reads the state of the fleet.

    Each method raises `RedisUnavailable` within a few seconds when Redis is stopped or frozen.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.store = store = Store(settings, timeout_s=TIMEOUT_S)
        self._flows, self._tasks, self._failures = Flows(store, settings), TaskReader(store, settings), Failures(store)
        self._ledger, self._standings = Ledger(store, settings), Standings(store, settings)
        self.directory = Directory(self._standings)
        self._inputs, self._holds = InputEstimator(store, settings), HoldEstimator(store, settings)
        self._views = {label: settings.at(label) for label in (settings.label, *settings.endpoints)}
        self._pricers = {label: Pricer(view) for label, view in self._views.items()}

    def snapshot(self) -> Snapshot:
        now, census, spend = self.store.now(), self._flows.census(), self._ledger.spend()
        cap = self._standings.deployment_cap()
        shared = _Shared(
            now,
            census,
            self._is_reconnecting(census),
            count_callers(self.store),
            read_reports(self.store),
            self._refusals(now),
            self._ledger.overshoot_waits(since=now - _OVERSHOOT_SPAN_S),
            self._failures.counts(),
            self._failures.latest(_FAILURES_EACH),
            causes.deployment_capped(spend) if cap and cap.level == "out" else None,
            redis_memory(self.store),
            self._delayed_models(),
        )
        models = [self._model(name, shared) for name in self._settings.models]
        refused = list(dict.fromkeys(each.customer for each in shared.refusals))
        low = self.directory.low(refused)
        out = {each.balance.customer for each in low if each.level == "out"}
        unconfigured = {name: tasks for name, tasks in census.queued.items() if name not in self._settings.models}
        return Snapshot(
            at=now,
            models=models,
            workers=len(census.workers),
            workers_wanted=self._workers_wanted(models, census),
            threads=sum(worker.threads for worker in census.workers),
            threads_busy=sum(worker.busy for worker in census.workers),
            unsorted=census.unsorted,
            delayed=census.delayed,
            unconfigured=unconfigured,
            unknown_to_workers=sum(
                tasks for name, tasks in unconfigured.items() if not any(each.knows(name) for each in census.workers)
            ),
            endpoint=self._settings.gemini.name,
            other_workers=census.other_workers,
            stranded=census.stranded,
            other_queues=[each for each in census.other_queues if each.waited_s > _UNTAKEN_S],
            workers_out={each.name: each.fault for each in census.workers if each.is_out and each.fault},
            workers_lacking={each.name: each.unknown for each in census.workers if each.unknown},
            memory=shared.memory,
            holds=self._ledger.totals(),
            spend=spend,
            is_cap_reached=shared.capped is not None,
            customers=self.directory.page("", only_low=False, number=1).rows,
            low_customers=low[:_MOST_LOW],
            customers_out=len(out),
            customers_near=len({each.balance.customer for each in low if each.level == "near"} - out),
            customers_with_members_out=len({each.balance.customer for each in low if each.members_out}),
            refused_customers=refused,
            refusal_summary=causes.who_refused(shared.refusals),
            bounded_customers=list(dict.fromkeys(customer for customer, _ in shared.overshoot_waits)),
            failed_calls=causes.faults_first(shared.failed_calls)[:ROWS],
            unknown_outcomes=self._ledger.unknown_outcomes(ROWS),
            unread_events=self._ledger.events.unread(),
            unread_events_limit=self._settings.retention.unread_events,
            runs=shared.runs,
        )

    def task(self, task_id: str) -> TaskReport:
        return self._tasks.report(task_id, self.snapshot)

    def tasks(self, search: str) -> TaskListing:
        return self._tasks.listing(search)

    def customer(
        self, customer: str, month: date | None = None, search: str = "", page: int = 1
    ) -> CustomerView | None:
        """`search` and `page` choose among the members. The month is the present one unless its first day is given."""
        if not (standings := self._standings.of(customer)):
            return None
        now = self.store.now()
        month = month or datetime.fromtimestamp(now, ZoneInfo(self._settings.timezone)).date().replace(day=1)
        members = members_page(self._standings.members_of(customer), search, page)
        failed = causes.faults_first([call for call in self._failures.latest(KEPT) if call.customer == customer])
        return CustomerView(standings, members, read_month(self.store, customer, month), failed[:ROWS], now)

    def history(self, model: str, span: str) -> History:
        return model_history(self.store, self._settings, model, SPANS[span])

    def run_spend(self, run: str) -> Spend | None:
        """What the calls that named this run have cost, if Redis knows of any."""
        spend = self._ledger.runs.spend(run)
        return spend if spend.used_usd or spend.held_usd or spend.cap_usd is not None else None

    def queue_lengths(self, queues: list[str]) -> dict[str, int]:
        counts = {queue: self._flows.census(queue) for queue in queues}
        return {queue: sum(census.queued.values()) + census.unsorted for queue, census in counts.items()}

    def _model(self, name: str, shared: _Shared) -> ModelStatus:
        settings = self._settings
        routes = {label: read_route(self.store, self._views[label], name) for label in settings.endpoints_of(name)}
        whole = combined(list(routes.values()))
        counts = [count for count in shared.failure_counts if count.model == name]
        failed = [call for call in shared.failed_calls if call.model == name]
        runs = [run for run in shared.runs if run.model == name]
        calling = _calls_in_silence(name, shared)
        diagnosis = Diagnosis(
            name,
            shared.now,
            whole.view,
            whole.history,
            shared.census,
            whole.load.share,
            [each for each in shared.refusals if each.model == name],
            [customer for customer, model in shared.overshoot_waits if model == name],
            shared.capped
            or causes.failing(counts, failed, whole.view, whole.history)
            or causes.failing_run(runs, shared.now),
            [label for label, route in routes.items() if route.is_open and len(routes) > 1],
            shared.memory.held_back,
            name in shared.delayed_models or shared.callers[name]["delayed"] > 0,
            shared.callers[name],
            # The rows of a run with a deadline go in batch jobs, which use none of the quota.
            [run for run in runs if run.is_running and run.due_in_s is None],
            unanswered_everywhere(list(routes.values()), calling),
            shared.is_reconnecting,
        )
        endpoints = [self._endpoint(name, label, route, calling) for label, route in routes.items()]
        has_price = all(each.usage.cost_usd is not None for each in endpoints)
        usage = _usage(whole, last_hour_cost_usd(self.store, name), has_price=has_price)
        return ModelStatus(
            name=name,
            limit=diagnosis.limit,
            pacer=whole.view,
            quota_per_minute=sum(each.quota_per_minute for each in endpoints),
            allowed_per_minute=sum(each.allowed_per_minute for each in endpoints),
            usage=usage,
            endpoints=endpoints,
            shares_quota_with=sharing_quota(settings, name),
            failures=by_cause(counts),
            recent_failures=by_cause(counts, since=whole.history[-1 - MINUTE_STEPS].at),
            tasks=diagnosis.tasks,
            drain_s=diagnosis.drain_s,
            threads_to_fill=diagnosis.threads_to_fill,
            threads_wanted=diagnosis.threads_wanted(cold=settings.worker.concurrency),
            input_estimator=self._inputs.health(name),
            hold_estimator=self._holds.health(name),
            history=whole.history,
        )

    def _endpoint(self, model: str, label: str, route: QuotaReading, calling: int) -> EndpointStatus:
        silence = pauses.unanswered(route.view, calling)
        if pause := silence or pauses.paused(model, route.view):
            state = pause.sentence
        elif route.fault:
            state = f"Not serving: {causes.in_words(route.fault)}."
        elif route.view.factor < 1:
            state = f"{pauses.slowed(route.view)}."
        else:
            state = "Full." if route.load.share >= FULL_SHARE else "Has room."
        cost_usd = sum(point.cost_usd for point in route.history)
        usage = _usage(route, cost_usd, has_price=self._pricers[label].tariff(model, 1) is not None)
        rates = (route.quota_per_minute, route.allowed_per_minute)
        return EndpointStatus(label, state, route.is_open, *rates, usage, is_unanswered=silence is not None)

    def _is_reconnecting(self, census: Census) -> bool:
        if census.workers or not census.lapsed:
            return False
        with self.store.reachable():
            return bool(self.store.redis.info("server").get("uptime_in_seconds", math.inf) < _RECONNECT_S)

    def _workers_wanted(self, models: list[ModelStatus], census: Census) -> int:
        each = max((worker.threads for worker in census.workers), default=self._settings.worker.concurrency)
        wanted = math.ceil(sum(model.threads_wanted for model in models) / each)
        if any(model.limit.reason == "slow_workers" for model in models):
            return max(wanted, len(census.workers) + 1)
        # Only a worker can sort messages, end a countdown, or bring back a dead worker's tasks.
        return max(wanted, 1 if census.unsorted or census.delayed or census.leased else 0)

    def _delayed_models(self) -> set[str]:
        with self.store.reachable():
            leases = self.store.redis.zrange(self.store.key("queue-delayed"), 0, _DELAYED_SCAN - 1)
        return {flow.model for lease in leases if (flow := Flow.parse(lease.partition(" ")[2]))}

    def _refusals(self, now: float) -> list[BudgetRefusal]:
        """The budgets' refusals, latest first. The deployment's cap is left out, as it is no customer's doing."""
        since_ms = round((now - _REFUSALS_SPAN_S) * 1000)
        with self.store.reachable():
            events = self.store.redis.xrevrange(self.store.key("events"), "+", since_ms, count=_REFUSALS_SCAN)
        refusals = (
            BudgetRefusal(event["customer"], event["model"], event.get("reason", "limit"), event.get("member", ""))
            for _, event in events
            if event["type"] in ("meter-limit", "cap-limit")
        )
        return list(dict.fromkeys(each for each in refusals if each.reason != "deployment_cap"))


def _calls_in_silence(model: str, shared: _Shared) -> int:
    """The calls in flight, unless one of them shows that a long time without an ended call is to be expected."""
    callers, workers = shared.callers[model], shared.census.workers
    if callers["answering"] or any(model in each.answering for each in workers):
        return 0
    return callers["calling"] + sum(each.calling.get(model, 0) for each in workers)


def _usage(reading: QuotaReading, cost_usd: float, *, has_price: bool) -> Traffic:
    history, load = reading.history, reading.load
    unpriced = sum(point.unpriced for point in history)
    return Traffic(
        span_s=load.span_s,
        quota_used=load.share,
        is_overfull=load.is_overfull,
        tokens_per_minute=load.tokens_per_minute,
        calls_per_minute=load.calls_per_minute,
        tokens=sum(point.tokens for point in history),
        calls=sum(point.calls for point in history),
        answered_tokens=sum(point.answered_tokens for point in history),
        refused=sum(point.refused for point in history),
        cost_usd=cost_usd if cost_usd or (has_price and not unpriced) else None,
        unpriced=unpriced,
    )
