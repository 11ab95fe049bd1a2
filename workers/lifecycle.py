"""Starting and stopping a worker's own parts along with Celery's."""

import asyncio
import gc
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import bootsteps, signals
from celery.app import trace
from kombu.exceptions import OperationalError

from tokenpace.config import ConfigError, Settings
from tokenpace.config.liveness import TOUCH_EVERY_S, Pulse
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.estimators import Refitter
from tokenpace.limiter.store import Store, background, blocking, retry_while_away
from tokenpace.limiter.store.server_check import check_server
from tokenpace.tasks import App
from tokenpace.tasks.broker import Inbox
from tokenpace.tasks.broker.migration import adopt_queued
from tokenpace.tasks.celery.events import TaskEvents
from tokenpace.tasks.celery.request import delivery_of
from tokenpace.tasks.jobs.upkeep import tend_left_jobs
from tokenpace.workers import limits
from tokenpace.workers.intake import Intake
from tokenpace.workers.pool import AsyncioPool
from tokenpace.workers.tracing import export_traces
from tokenpace.workers.upkeep import Chores, Heartbeat, repeat

logger = logging.getLogger(__name__)

_YOUNG_OBJECTS = 20_000
_EVENTS_EVERY_S, _JOBS_EVERY_S, _CHORES_EVERY_S = 0.1, 2.0, 5.0


class Lifecycle(bootsteps.Step):  # type: ignore[misc]
    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        self._app = app = worker.app
        if not issubclass(worker.pool_cls, AsyncioPool):
            raise ConfigError("tokenpace workers have a pool of their own; leave out --pool")
        app.settings.require_models()
        self._end_pulse, self._end_traces = _start_pulse(app.settings), export_traces()
        _await_fit_server(app.limiter.store)
        _warm_up(app)
        trace.LOG_SUCCESS = "Task %(name)s[%(id)s] succeeded in %(runtime).3fs"
        trace.logger.addFilter(self._time_the_call)
        # The next link of a chain must get out, however long Redis is away.
        app.conf.task_publish_retry_policy = {"max_retries": 100_000, "interval_step": 0.2, "interval_max": 2}
        # Otherwise a queue that a chain has sent to would be served too, after the next reconnection.
        app.amqp.queues.select(list(app.amqp.queues.consume_from))
        limits.return_large_blocks()
        worker.concurrency = calls = limits.calls_in_flight(worker.concurrency)
        self._inbox = app.inbox = app.make_inbox(
            calls, limits.message_bytes(app.settings.worker.request_memory_mb, calls), app.runtime.health
        )
        self._stop, self._upkeep = threading.Event(), list[asyncio.Task[None]]()
        refitter = Refitter(app.limiter.store, app.settings)
        self._refit = threading.Thread(target=refitter.run, args=[self._stop], name="tokenpace-refit", daemon=True)
        signals.worker_ready.connect(self._start)
        signals.worker_shutting_down.connect(self._stop_taking)
        signals.worker_shutdown.connect(self._finish)

    def _time_the_call(self, record: logging.LogRecord) -> bool:
        """Celery has timed only the storing of the result."""
        delivery = delivery_of(task.request) if (task := self._app.current_worker_task) else None
        if delivery and record.msg == trace.LOG_SUCCESS and isinstance(record.args, dict):
            record.args["runtime"] = delivery.runtime_s
        return True

    def _start(self, sender: Any, **_: Any) -> None:
        self._app.task_events = TaskEvents(self._app, sender)
        self._refit.start()
        background.call_soon(self._start_on_loop, sender)

    def _start_on_loop(self, consumer: Any) -> None:
        events = repeat(partial(blocking.in_thread, self._send_events), _EVENTS_EVERY_S, "send events")
        self._upkeep = [background.spawn(events), *start_loops(self._app, self._inbox, consumer)]

    def _send_events(self) -> None:
        with suppress(OperationalError), self._app.limiter.store.reachable():
            self._app.task_events.flush()

    def _stop_taking(self, **_: Any) -> None:
        """Take no more tasks.

        Waiting tasks see this and go back to the broker. Calls in flight keep their leases until they end.
        """
        self._inbox.is_closing = True

    def _finish(self, **_: Any) -> None:
        self._inbox.drain()
        self._stop.set()
        if self._upkeep:
            with suppress(RedisUnavailable):
                background.run(self._leave())
                self._send_events()
            self._refit.join()
        self._end_traces()
        self._end_pulse()

    async def _leave(self) -> None:
        for task in self._upkeep:
            task.cancel()
        await self._app.limiter.store.batcher.drain()
        await self._inbox.heartbeat(None, recover=False)


def start_loops(app: App, inbox: Inbox, consumer: Any) -> list[asyncio.Task[None]]:
    """Start the intake, which ends when the inbox closes, and the upkeep, whose tasks it gives."""
    heartbeat, chores = Heartbeat(app.limiter, inbox, consumer.hostname), Chores(app.limiter)
    jobs: dict[str, tuple[Callable[[], object], float]] = {
        "free Redis's memory": (chores.mind_memory, heartbeat.every_s),
        "end overdue tasks": (app.waits.end_overdue, heartbeat.every_s),
        "forget erased customers": (chores.forget_erased, heartbeat.every_s),
        "expire holds": (app.limiter.ledger.sweep, heartbeat.every_s),
        "adopt an earlier release's tasks": (partial(adopt_queued, app.limiter.store), _CHORES_EVERY_S),
        "look after batch jobs that their run has left": (partial(tend_left_jobs, app.limiter), _JOBS_EVERY_S),
        "offer this worker's plans": (chores.offer_plans, _CHORES_EVERY_S),
        "offer this worker's quotas": (chores.offer_quotas, _CHORES_EVERY_S),
    }
    loops = [repeat(heartbeat.beat, heartbeat.every_s, "send the heartbeat")]
    loops += [
        repeat(client.keys.other_account, _CHORES_EVERY_S, "note the deployment's keys")
        for client in app.runtime.clients.values()
    ]
    loops += [repeat(partial(blocking.in_thread, job), every_s, what) for what, (job, every_s) in jobs.items()]
    upkeep = [background.spawn(each) for each in loops]
    background.spawn(Intake(app, inbox, consumer).run())
    return upkeep


def _start_pulse(settings: Settings) -> Callable[[], None]:
    """Show `tokenpace health` that the loop runs. Gives a function that ends this."""
    try:
        pulse = Pulse(settings)
    except OSError as error:
        logger.warning("`tokenpace health` will fail: %s; set TOKENPACE_STATE_DIR to a writable folder", error)
        return lambda: None
    background.call_soon(lambda: background.spawn(repeat(pulse.touch, TOUCH_EVERY_S, "show that the loop runs")))
    return pulse.end


def _await_fit_server(store: Store) -> None:
    try:
        check_server(store)
    except RedisUnavailable as error:
        logger.warning("%s. Waiting for it.", error)
        retry_while_away(lambda: check_server(store))


def _warm_up(app: App) -> None:
    """Load now what the first call would otherwise load on the event loop."""
    from tokenpace.tasks.execution import warm_up

    warm_up(app)
    for model in app.settings.models:
        if app.limiter.gates_for(model).pricer.tariff(model, 1) is None:
            logger.warning("Model %r has no known price, so its cost will be unknown; set its prices", model)
    # What is loaded by now stays, so the collector need not stop the loop to look through it.
    gc.freeze()
    # A call's objects are freed by their reference counts when it ends, and looking through them before then is waste.
    gc.set_threshold(_YOUNG_OBJECTS)
