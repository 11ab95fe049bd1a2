"""One invocation of a bulk run, from reading the files to leaving them tidy."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress

from tokenpace import tasks
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.tasks.application import App
from tokenpace.tasks.bulk.job import Job, file_errors
from tokenpace.tasks.bulk.journal import Journal
from tokenpace.tasks.bulk.output import output_of
from tokenpace.tasks.bulk.sending.collector import Collector
from tokenpace.tasks.bulk.sending.display import Display
from tokenpace.tasks.bulk.sending.embed_feeder import EmbedFeeder
from tokenpace.tasks.bulk.sending.feeder import Feeder
from tokenpace.tasks.bulk.sending.own_stack import OwnStack, has_fleet, own_queue
from tokenpace.tasks.bulk.sending.progress import NO_WORKER, Progress, Stop, Summary, Watch
from tokenpace.tasks.bulk.sending.remote import Remote
from tokenpace.tasks.bulk.sending.spending import Ceiling, require_price
from tokenpace.tasks.bulk.source import Source
from tokenpace.tasks.bulk.worklist import Problem, Worklist

_TICK_S, _REPORT_S, _AUDIT_S = 0.05, 0.5, 2.0
# How long an interrupted run waits for the rows that workers hold.
_GRACE_S = 15.0


def run(
    job: Job,
    *,
    app: App | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    on_problem: Callable[[Problem], object] | None = None,
    stop: threading.Event | None = None,
    display: Display | None = None,
    own_worker: bool | None = None,
    while_sending: AbstractContextManager[object] | None = None,
    queue: str | None = None,
) -> Summary:
    """Send the rows that the output does not answer yet, and write their results.

    Progress and problems go to the `display`, unless a callback takes them. Setting `stop` ends the run cleanly.
    `own_worker` says whether to start a worker; by default the run does if it finds no fleet.
    `while_sending` is entered once the files have been checked, if there is work to do.
    `queue` is the Celery queue that the workers serve, if not the usual one.
    """
    app, stop, display = app or tasks.app, stop or threading.Event(), display or Display(job)
    on_problem = on_problem or display.problem
    with file_errors(), ExitStack() as stack:
        source = Source(job, app.settings)
        if job.max_cost is not None:
            require_price(app.limiter, source.model)
        output = output_of(job)
        # A foreign file is refused before anything is put beside it.
        next(output.read(), None)
        journal = stack.enter_context(closing(Journal(job.journal_path)))
        journal.refuse_erased(job.customer)
        worklist = stack.enter_context(closing(Worklist(job, source, output, journal.keys)))
        for problem in worklist.problems():
            on_problem(problem)
        output.mend()
        journal.keep(source.recipe_to_keep(worklist.servers_seen() | {note.server for note in journal.notes.values()}))
        own_worker = not has_fleet(app) if own_worker is None else own_worker
        queue = queue or (own_queue(app.settings, job) if own_worker else app.settings.prefix)
        remote = Remote(app, source.common, journal.run_id, queue)
        collector = Collector(worklist, output, journal, remote, on_problem, source.shared_schema)
        collector.write_bad_rows()
        ceiling = None if job.max_cost is None else Ceiling(app.limiter, source.model, job.max_cost)
        watch = Watch(app, source.model, worklist, ceiling, has_own_worker=own_worker)
        parts = worklist, journal, remote, collector
        loop = _Loop(*parts, EmbedFeeder(*parts, ceiling, source) if job.embed else Feeder(*parts, ceiling))
        if worklist.left or journal.notes:
            own = OwnStack(app.settings, queue if own_worker else None)

            def report(outage: RedisUnavailable | None) -> None:
                if stop.is_set():
                    own.stop_worker()
                own.check()
                progress = watch.progress(len(journal.notes), outage)
                # A callback may look only at the counts, and the run would then wait in silence for ever.
                if progress.waiting_for == NO_WORKER:
                    display.waiting(NO_WORKER)
                (on_progress or display.progress)(progress)

            with own, while_sending or nullcontext(), closing(display):
                # An unknown customer or an unreachable Redis would otherwise fail, or hold up, every row.
                app.limiter.store.run(app.limiter.ledger.account_step(job.customer, job.entitlement))
                loop.run(stop, report)
            # The erasure may have met the last rows, or a run that was stopping.
            journal.refuse_erased(job.customer)
        if (offsets := worklist.offsets_to_keep()) is not None:
            output.compact(offsets)
        return Summary(
            **vars(watch.tally(len(journal.notes))),
            truncated=collector.truncated,
            extra=worklist.extra,
            stopped=loop.stopped if worklist.left else "limit" if worklist.past_limit else None,
            stop_detail=collector.denial,
        )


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
        self._journal.refuse_erased(self._remote.customer)
        if self._collector.denial:
            self.stopped = "budget"
            return True
        has_more = self._feeder.top_up(queued)
        if self._feeder.is_capped and not self._journal.notes:
            self.stopped = "max_cost"
        return has_more

    def _recall(self) -> None:
        self._remote.broker.recall(self._journal.flows)
