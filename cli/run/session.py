"""The processes and signals around a bulk run."""

import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tokenpace.cli.run.options import own_queue
from tokenpace.cli.run.view import View
from tokenpace.cli.stack.embedded_redis import redis_for
from tokenpace.cli.stack.processes import Process, ask_to_stop, check_running, child_process
from tokenpace.config import Settings
from tokenpace.tasks import App, bulk

_EXIT_CODES = {"interrupted": 130, "max_cost": 3, "budget": 3}


def forecast(job: bulk.Job, settings: Settings) -> int:
    view = View(job)
    with redis_for(settings):
        result = bulk.forecast(job, app=App(settings), on_problem=view.problem)
    view.forecast(result)
    return 1 if result.bad else 0


def execute(job: bulk.Job, settings: Settings) -> int:
    view = View(job)
    queue = own_queue(settings, job)
    session = _Session(settings, queue, view)
    summary = bulk.run(
        job,
        app=App(settings),
        on_progress=session.report,
        on_problem=view.problem,
        stop=session.stop,
        fleet=session.fleet(),
        queue=queue,
    )
    view.summary(summary)
    return _EXIT_CODES[summary.stopped] if summary.stopped else int(not summary.ok)


class _Session:
    def __init__(self, settings: Settings, queue: str | None, view: View) -> None:
        self._settings, self._queue, self._view = settings, queue, view
        self._worker: Process | None = None
        self._log: Path | None = None
        self._left_at_start: int | None = None
        self.stop = threading.Event()

    @contextmanager
    def fleet(self) -> Iterator[None]:
        """With no `redis_url`, the embedded Redis and one worker."""
        with ExitStack() as stack:
            if self._queue is not None:
                stack.enter_context(redis_for(self._settings))
                self._log = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tokenpace-")), "worker.log")
                options = ["--queues", self._queue]
                self._worker = stack.enter_context(child_process(self._settings, "worker", *options, log=self._log))
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, self._interrupt))
            stack.callback(self._view.close)
            yield

    def report(self, progress: bulk.Progress) -> None:
        if self.stop.is_set():
            self._view.notice(
                "Stopping: queued rows are taken back, and calls in flight finish. Ctrl-C skips the wait."
            )
        else:
            if self._worker:
                check_running(self._worker, "the worker", self._log)
            self._check_quota(progress)
            if progress.could_overshoot:
                self._view.notice(
                    "Few rows run at once, lest they pass --max-cost. --max-output-tokens would let more."
                )
        self._view.progress(progress, has_own_worker=self._worker is not None)

    def _check_quota(self, progress: bulk.Progress) -> None:
        """Until a row is answered, Redis may still show the quota of a worker that has gone."""
        self._left_at_start = self._left_at_start or progress.left
        if self._settings.path is None and progress.quota_per_minute and progress.left < self._left_at_start:
            (table,) = self._settings.models.values()
            if progress.quota_per_minute != table.tpm:
                self._view.notice(
                    f"The quota in force is {progress.quota_per_minute:,.0f} tokens a minute, not --tpm {table.tpm}: "
                    "another command, an operator or the provider has set it."
                )

    def _interrupt(self, *_: object) -> None:
        if self.stop.is_set():
            raise KeyboardInterrupt
        self.stop.set()
        if self._worker:
            # It hands back the rows that it has not sent.
            ask_to_stop(self._worker)
