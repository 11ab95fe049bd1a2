"""Starting and stopping a worker's own parts along with Celery's."""

import gc
import importlib
import logging
import resource
import threading
from typing import Any

from celery import bootsteps, signals
from celery.concurrency.thread import TaskPool

from tokenpace.config import ConfigError
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.estimators import Refitter
from tokenpace.limiter.server_check import check_server
from tokenpace.limiter.store import Store, retry_while_away
from tokenpace.tasks import App
from tokenpace.workers import memory
from tokenpace.workers.upkeep import Upkeep

logger = logging.getLogger(__name__)


class Lifecycle(bootsteps.Step):  # type: ignore[misc]
    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        app: App = worker.app
        if not issubclass(worker.pool_cls, TaskPool):
            raise ConfigError("tokenpace workers need the threads pool; leave out --pool")
        app.settings.require_models()
        _await_fit_server(app.limiter.store)
        # A line for every request would double the log.
        logging.getLogger("httpx2").setLevel(logging.WARNING)
        _raise_file_limit()
        _warm_up(app)
        # The next link of a chain must get out, however long Redis is away.
        app.conf.task_publish_retry_policy = {"max_retries": 100_000, "interval_step": 0.2, "interval_max": 2}
        memory.return_large_blocks()
        message_bytes = memory.message_bytes(app.settings.worker.request_memory_mb)
        self._inbox = app.inbox = app.make_inbox(worker.concurrency, message_bytes, app.services.health)
        self._stop = threading.Event()
        jobs = {
            "upkeep": Upkeep(app.limiter, self._inbox, worker.hostname, app.waits).run,
            "refit": Refitter(app.limiter.store, app.settings).run,
        }
        self._threads = [
            threading.Thread(target=job, args=[self._stop], name=f"tokenpace-{name}", daemon=True)
            for name, job in jobs.items()
        ]
        signals.worker_ready.connect(self._start)
        signals.worker_shutting_down.connect(self._stop_taking)
        signals.worker_shutdown.connect(self._finish)

    def _start(self, **_: Any) -> None:
        for thread in self._threads:
            thread.start()

    def _stop_taking(self, **_: Any) -> None:
        """Waiting tasks see this and go back to the broker. Calls in flight keep their leases until they end."""
        self._inbox.closing.set()

    def _finish(self, **_: Any) -> None:
        self._inbox.closing.set()
        self._inbox.drain()
        self._stop.set()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()


def _await_fit_server(store: Store) -> None:
    try:
        check_server(store)
    except RedisUnavailable as error:
        logger.warning("%s. Waiting for it.", error)
        retry_while_away(lambda: check_server(store))


def _raise_file_limit() -> None:
    """Each call in flight has a socket, and the usual soft limits are 256 and 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 24_000 if hard == resource.RLIM_INFINITY else min(hard, 24_000)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _warm_up(app: App) -> None:
    """Load now what the first call would otherwise load after the pacer had let it go."""
    importlib.import_module("tokenpace.tasks.execution")
    _ = app.services
    for model in app.settings.models:
        if app.limiter.pricer.tariff(model, 1) is None:
            logger.warning("Model %r has no known price, so its cost will be unknown; set its prices", model)
    # What is loaded by now stays, so the collector need not stop every thread to look through it.
    gc.freeze()
