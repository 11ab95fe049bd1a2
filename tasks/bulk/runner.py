"""One invocation of a bulk run, from reading the files to leaving them tidy."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import replace

import redis

from tokenpace import tasks
from tokenpace.config.errors import TokenpaceError
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.store.server_check import check_server
from tokenpace.tasks.application import App
from tokenpace.tasks.bulk.caching import sharing_of
from tokenpace.tasks.bulk.forecasting.limits import SizeLimits
from tokenpace.tasks.bulk.job import Job, file_errors
from tokenpace.tasks.bulk.run_files import RunFiles
from tokenpace.tasks.bulk.sending.collector import Collector
from tokenpace.tasks.bulk.sending.cost_cap import CostCap
from tokenpace.tasks.bulk.sending.display import Display
from tokenpace.tasks.bulk.sending.embed_feeder import EmbedFeeder
from tokenpace.tasks.bulk.sending.feeder import Feeder
from tokenpace.tasks.bulk.sending.loop import Loop
from tokenpace.tasks.bulk.sending.own_stack import OwnStack, has_fleet, own_queue
from tokenpace.tasks.bulk.sending.progress import NO_WORKER, Progress, Stop, Summary, Watch
from tokenpace.tasks.bulk.sending.remote import Remote
from tokenpace.tasks.bulk.sending.reporter import Reporter, was_cut_off
from tokenpace.tasks.bulk.sending.spending import require_price, size_row
from tokenpace.tasks.bulk.source import Source
from tokenpace.tasks.bulk.storage.lines import SAME_AS
from tokenpace.tasks.bulk.worklist import Problem, Worklist

_LONGEST_WARMING_S = 60.0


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
    # A job takes from the scope that it is run in whatever it did not take from the one that it was made in.
    job = replace(job)
    app, stop, display = app or tasks.app, stop or threading.Event(), display or Display(job)
    on_problem = on_problem or display.problem
    with file_errors(), ExitStack() as stack:
        source = Source(job, app.settings)
        if job.max_cost is not None:
            require_price(app.limiter, source.model)
        files = stack.enter_context(closing(RunFiles(app, job, source, display.notice)))
        worklist, output, journal, book = files.worklist, source.output, files.journal, files.book
        for problem in worklist.problems():
            on_problem(problem)
        files.begin()
        own_worker = not has_fleet(app) if own_worker is None else own_worker
        queue = queue or (own_queue(app.settings, job) if own_worker else app.settings.prefix)
        cap = CostCap(app.limiter, files.cap_name, job.max_cost, is_new=files.is_new)
        source.common = replace(source.common, run=cap.run)
        remote = Remote(app, source.common, files.run_id, queue)
        watch = Watch(app, source.model, worklist, cap, has_own_worker=own_worker)
        written = worklist, output, journal
        if book:
            # It loads the SDK, which is slow.
            from tokenpace.tasks.bulk.tiers.assembly import tiered_loop

            loop: Loop = tiered_loop(app, job, source, written, book, remote, cap, on_problem, display.notice)
        else:
            parts = worklist, journal, remote, Collector(*written, remote, on_problem, source.shared_schema)
            loop = Loop(*parts, EmbedFeeder(*parts, source) if job.embed else Feeder(*parts), cap)
        collector, store = loop.collector, app.limiter.store
        collector.write_bad_rows()
        collector.copy_earlier_answers()

        def new_reporter() -> Reporter:
            return Reporter(store, job, source.model, collector.streak, watch.tally(0), worklist)

        if loop.has_work:
            if worklist.left > 1 and sharing_of(source, worklist).at_start:
                loop.warm_cache(_LONGEST_WARMING_S)
            own = OwnStack(app.settings, queue if own_worker else None)

            def report(outage: RedisUnavailable | None) -> None:
                if stop.is_set():
                    own.stop_worker()
                own.check()
                files.check()
                progress = watch.progress(len(journal.in_flight), outage, loop.routes())
                if watch.stuck_because:
                    loop.halt("stuck", watch.stuck_because)
                # A callback may look only at the counts, and the run would then wait in silence for ever.
                if progress.waiting_for == NO_WORKER:
                    display.waiting(NO_WORKER)
                if outage is None:
                    reporter.running(progress)
                (on_progress or display.progress)(progress)

            with own, while_sending or nullcontext(), closing(display):
                check_server(store)
                if not job.embed:
                    if files.has_unknown_tasks:
                        loop.take_over_tasks()
                    _refuse_too_long(app, source.model, worklist, on_problem)
                    collector.write_bad_rows()
                loop.prepare()
                if not loop.stopped:
                    # An unknown customer would otherwise fail every row.
                    store.run(app.limiter.ledger.account_step(job.customer, job.entitlement))
                files.begin_sending()
                reporter = new_reporter()
                state = "crashed"
                try:
                    loop.run(stop, report)
                    state = _why_stopped(loop, worklist) or "done"
                finally:
                    reporter.ended(watch.tally(len(journal.in_flight)), state, loop.routes())
        else:
            # The run before may have been killed after its last row. This one must succeed whatever ails Redis.
            with suppress(TokenpaceError, redis.RedisError):
                if was_cut_off(store, job):
                    new_reporter().ended(watch.tally(0), _why_stopped(loop, worklist) or "done", loop.routes())
        files.end()
        # The erasure may have met the last rows, or a run that was stopping.
        journal.refuse_erased(job.customer)
        return Summary(
            **vars(watch.tally(len(journal.in_flight))),
            truncated=collector.truncated,
            extra=worklist.extra,
            stopped=_why_stopped(loop, worklist),
            stop_detail=loop.stop_detail,
            routes=loop.routes(is_final=True),
            failed_at_limit=worklist.failed_at_limit,
            copied=output.sums[SAME_AS],
            cache_saved_usd=round(output.sums["cache_saved_usd"], 9),
        )


def _why_stopped(loop: Loop, worklist: Worklist) -> Stop | None:
    return loop.stopped if worklist.left else "limit" if worklist.past_limit else None


def _refuse_too_long(app: App, model: str, worklist: Worklist, on_problem: Callable[[Problem], object]) -> None:
    """Count as bad the rows that a dry run calls too long. That goes by an estimate, so a retry does send them."""
    limits = SizeLimits.of(app, model, embeds=False)
    for row in filter(None, worklist.rows_to_send(over_bytes=limits.most_tokens)):
        is_new = worklist.entry(row.key or "") is None
        if is_new and (problem := limits.problem(size_row(app.limiter, model, row).tokens)):
            worklist.refuse(row, problem)
            on_problem(worklist.problem(row.line, row.key, problem))
