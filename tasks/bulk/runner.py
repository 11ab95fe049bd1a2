"""One invocation of a bulk run, from reading the files to leaving them tidy."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress

from tokenpace import tasks
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.tasks.application import App
from tokenpace.tasks.bulk.collector import Collector
from tokenpace.tasks.bulk.feeder import Feeder
from tokenpace.tasks.bulk.job import BulkError, Job
from tokenpace.tasks.bulk.journal import Journal
from tokenpace.tasks.bulk.output import Output
from tokenpace.tasks.bulk.progress import Progress, Stop, Summary, Watch
from tokenpace.tasks.bulk.remote import Remote
from tokenpace.tasks.bulk.source import Source
from tokenpace.tasks.bulk.spending import Ceiling, require_price
from tokenpace.tasks.bulk.worklist import Problem, Worklist

_TICK_S, _REPORT_S, _AUDIT_S = 0.05, 0.5, 2.0
# How long an interrupted run waits for the rows that workers hold.
_GRACE_S = 15.0


def run(
    job: Job,
    *,
    app: App | None = None,
    on_progress: Callable[[Progress], object] = lambda _: None,
    on_problem: Callable[[Problem], object] = lambda _: None,
    stop: threading.Event | None = None,
    fleet: AbstractContextManager[object] | None = None,
    queue: str | None = None,
) -> Summary:
    """Send the rows that the output does not answer yet, and write their results.

    Setting `stop` ends the run cleanly. `fleet` is entered once the files have been checked, if there is work to do.
    `queue` is the Celery queue that its workers serve, if not the usual one.
    """
    app = app or tasks.app
    with file_errors(), ExitStack() as stack:
        source = Source(job, app.settings)
        if job.max_cost is not None:
            require_price(app.limiter, source.model)
        output = Output(job.output_path, has_journal=job.journal_path.exists())
        # A foreign file is refused before anything is put beside it.
        next(output.read(), None)
        journal = stack.enter_context(closing(Journal(job.journal_path)))
        worklist = stack.enter_context(closing(Worklist(job, source, output)))
        for problem in worklist.problems():
            on_problem(problem)
        output.mend()
        remote = Remote(app, source.common, journal.run_id, queue or app.settings.prefix)
        collector = Collector(worklist, output, journal, remote, on_problem)
        collector.write_bad_rows()
        ceiling = None if job.max_cost is None else Ceiling(app.limiter, source.model, job.max_cost)
        watch = Watch(app, source.model, worklist, ceiling)
        loop = _Loop(worklist, journal, remote, collector, Feeder(worklist, journal, remote, collector, ceiling))
        if worklist.left or journal.notes:
            with fleet or nullcontext():
                # An unknown customer or an unreachable Redis would otherwise fail, or hold up, every row.
                app.limiter.store.run(app.limiter.ledger.account_step(job.customer, job.entitlement))
                loop.run(
                    stop or threading.Event(), lambda outage: on_progress(watch.progress(len(journal.notes), outage))
                )
        if (offsets := worklist.offsets_to_keep()) is not None:
            output.compact(offsets)
        return Summary(
            **vars(watch.tally(len(journal.notes))),
            truncated=collector.truncated,
            extra=worklist.extra,
            stopped=loop.stopped if worklist.left else None,
            stop_detail=collector.denial,
        )


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BulkError(f"{error.filename or 'the output'}: {error.strerror}; fix that, and run again") from error
    except sqlite3.OperationalError as error:
        raise BulkError(f"the run's journal, or its index in TMPDIR: {error}; fix that, and run again") from error


class _Loop:
    def __init__(
        self, worklist: Worklist, journal: Journal, remote: Remote, collector: Collector, feeder: Feeder
    ) -> None:
        self._worklist, self._journal, self._remote = worklist, journal, remote
        self._collector, self._feeder = collector, feeder
        self._audit_at = 0.0
        self.stopped: Stop | None = None

    def run(self, stop: threading.Event, report: Callable[[RedisUnavailable | None], object]) -> None:
        # What an earlier run queued may since have changed or left the input, or exceed a lower maximum cost.
        self._recall()
        try:
            self._turn_until_done(stop, report)
        finally:
            with suppress(RedisUnavailable):
                self._recall()

    def _turn_until_done(self, stop: threading.Event, report: Callable[[RedisUnavailable | None], object]) -> None:
        report_at, leave_at = 0.0, float("inf")
        while (self._journal.notes or (self._worklist.left and not self.stopped)) and time.monotonic() < leave_at:
            if stop.is_set():
                self.stopped, leave_at = self.stopped or "interrupted", min(leave_at, time.monotonic() + _GRACE_S)
            try:
                has_more = self._turn()
                if time.monotonic() >= report_at:
                    report_at = time.monotonic() + _REPORT_S
                    report(None)
            except RedisUnavailable as outage:
                report(outage)
                if stop.is_set():
                    return
                has_more, self._audit_at = False, 0.0
                time.sleep(_REPORT_S)
            if not has_more:
                # Each turn asks after every task in flight, so with thousands of them it turns less often.
                time.sleep(min(_TICK_S * (1 + len(self._journal.notes) / 2000), _REPORT_S))

    def _turn(self) -> bool:
        if self.stopped:
            # Workers may hand rows back at any time.
            self._recall()
            self._collector.audit()
            return False
        queued = self._remote.broker.length(self._remote.flow)
        if time.monotonic() >= self._audit_at:
            # An earlier run's rows may come back to a queue that no worker serves any more.
            self._remote.broker.recall(self._journal.flows - {self._remote.flow})
            self._collector.audit()
            self._audit_at = time.monotonic() + _AUDIT_S
        else:
            self._collector.collect(skip_newest=queued)
        if self._collector.denial:
            self.stopped = "budget"
            return True
        has_more = self._feeder.top_up(queued)
        if self._feeder.is_capped and not self._journal.notes:
            self.stopped = "max_cost"
        return has_more

    def _recall(self) -> None:
        self._remote.broker.recall(self._journal.flows)
