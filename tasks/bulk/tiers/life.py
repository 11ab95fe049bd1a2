"""One batch job, from its file to the deletion of all that it left at the provider.

Each stage is in the journal before it begins, and is safe to repeat. So a resumed run, or one that lost Redis for a
while, simply starts the job's life again at that stage. Only creation is not repeated: the job is looked for instead.
"""

import io
import itertools
import math
import tempfile
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from typing import IO, Any, Literal, TypeVar, cast

from tokenpace.gemini.batch_lines import LineForm, response_line, settle_line, settle_lost_line
from tokenpace.gemini.sdk.batch_jobs import BatchJobs, JobCallFailed, JobStatus
from tokenpace.limiter.usage import Usage
from tokenpace.tasks.bulk.tiers.book import JobEntry, JobRow
from tokenpace.tasks.bulk.tiers.calls import NO_BATCH, mark_rows
from tokenpace.tasks.bulk.tiers.drafting import CHUNK_ROWS, BatchContext, Steps
from tokenpace.tasks.bulk.verdicts import answer_fields

T = TypeVar("T")
Verdict = Literal["answered", "fruitless", "full", "not_offered", "unreachable", "no_rows"]

# As long as the provider keeps results. A finished job's money is spent, whether or not anybody has collected it.
_HOLD_S = 42 * 86400.0
_LONGEST_SEARCH_S = 600.0
_RESULTS_GRACE_S = 10.0


class _GivenUp(Exception):
    """The run can wait no longer for the provider."""


class JobLife:
    def __init__(self, context: BatchContext, job: JobEntry, tell: Callable[[Verdict, str], None]) -> None:
        self._context, self.job, self._tell, self._margins = context, job, tell, context.timetable.margins
        self._status = JobStatus("PENDING")
        self._has_run = False
        # An earlier run created the job, and it may have finished since.
        self._is_unheard_of = job.stage == "running"
        self._give_up_at = math.inf
        # The run is about to end, so a job that could not be found is looked for one last time.
        self.is_last_look = False
        # Its customer was erased, so its answers are paid for but not kept.
        self.is_erased = False

    @property
    def is_cancelled(self) -> bool:
        return self._give_up_at < math.inf

    @property
    def progress(self) -> tuple[bool, float]:
        """How far the job has come. Cancelling the one with the least wastes least."""
        return self._status.has_ended, self._status.answered or self._has_run

    def cancel(self) -> None:
        self._give_up_at = min(self._give_up_at, time.monotonic() + self._margins.step_s)

    def steps(self, fill: Callable[[JobEntry, IO[bytes]], Steps] | None = None) -> Steps:
        """The steps of a job's life. `fill` is for a new job. A draft that was cut short is given up."""
        job = self.job
        with suppress(_GivenUp):
            if fill:
                yield from self._create(fill)
            if job.stage == "creating":
                yield from self._find()
            if job.stage == "running":
                yield from self._follow()
        if job.stage != "cleaning":
            yield from self._end_unanswered(0)
        self._give_up_at = math.inf
        yield from self._clean()
        self._context.book.remove_job(job)

    @cached_property
    def _provider(self) -> BatchJobs:
        return self._context.provider(self.job)

    def _create(self, fill: Callable[[JobEntry, IO[bytes]], Steps]) -> Steps:
        context, job = self._context, self.job
        with tempfile.TemporaryFile() as file:
            for has_more in fill(job, file):
                yield has_more
                if self.is_cancelled:
                    return
            if not context.book.loads[job.label].rows:
                self._tell("no_rows", "")
                return
            file.seek(0)
            try:
                yield from self._call(self._provider.upload, job.label, file)
                if self.is_cancelled:
                    return
                context.app.limiter.ledger.renew([row.hold.id for row in context.book.rows(job)], _HOLD_S)
                job.stage, job.asked_at = "creating", time.time()
                context.book.save(job)
                job.name = yield from self._call(self._provider.create, job.label, context.source.model)
                job.stage = "running"
            except JobCallFailed as error:
                if not error.may_have_acted:
                    job.stage, job.asked_at = "drafting", None
                verdict: Verdict = "unreachable" if error.may_pass else "not_offered"
                self._tell("full" if error.status == 429 else verdict, str(error))
            context.book.save(job)

    def _find(self) -> Steps:
        """Find the job at the provider.

        Nothing says how soon a new job is listed, so it is looked for more than once.
        """
        job = self.job
        searched_s = max(time.time() - (job.asked_at or 0), 0)
        until = time.monotonic() + min(2 * self._margins.step_s, _LONGEST_SEARCH_S) - searched_s
        while True:
            is_last = time.monotonic() >= until
            job.name = yield from self._insist(self._provider.find, job.label)
            if job.name:
                job.stage = "running"
                self._context.book.save(job)
            if job.name or is_last:
                return
            yield from self._pause()

    def _follow(self) -> Steps:
        job, has_cancelled = self.job, False
        while True:
            if (status := (yield from self._insist(self._provider.status, job.name, unless=(404,)))) is None:
                return
            self._status, self._has_run = status, self._has_run or status.state in ("RUNNING", "SUCCEEDED")
            self._is_unheard_of = False
            if status.has_ended:
                break
            if self.is_cancelled and not has_cancelled:
                yield from self._insist(self._provider.cancel, job.name, unless=(400, 404, 409))
                has_cancelled = True
            else:
                yield from self._pause()
        answers, job.results_file = 0, status.results_file
        if job.results_file:
            with tempfile.TemporaryFile() as file:
                yield from self._insist(self._download, file, unless=(400, 403, 404))
                file.seek(0)
                answers = yield from self._collect(file)
        if answers or not self.is_cancelled:
            self._tell("answered" if answers else "fruitless", status.state)
        yield from self._end_unanswered(answers)

    def _download(self, file: IO[bytes]) -> None:
        assert self.job.results_file
        file.seek(0)
        file.truncate()
        self._provider.download(self.job.results_file, cast(io.IOBase, file))

    def _collect(self, file: IO[bytes]) -> Generator[bool, None, int]:
        """Charge for the job's answers, write them, and only then remove them from the journal.

        Gives their number, with those that an earlier run took.
        """
        context, job, answered = self._context, self.job, set()
        waiting = {str(row.place): row for row in context.book.rows(job)}
        while lines := [response_line(raw) for raw in itertools.islice(file, CHUNK_ROWS)]:
            ended, done, failed = [], [], []
            for key, response in lines:
                if response is not None:
                    answered.add(key)
                if (row := waiting.pop(key or "", None)) is None:
                    continue
                done.append(row)
                if response is None:
                    failed.append(row)
                else:
                    result = settle_line(context.app.limiter.gates, row.hold, self._form(row), row.tokens, response)
                    ended.append((row.as_sent(job.server), answer_fields(result)))
            context.collector.write([] if self.is_erased else ended)
            context.release([row.hold.id for row in failed])
            mark_rows(context.worklist, [row.key for row in failed], add=NO_BATCH)
            context.take_out(job, done)
            yield True
        return len(answered)

    def _end_unanswered(self, answers: int) -> Steps:
        """End the rows that have no answer.

        The provider says how many requests it answered, but not which. So all are listed, and as many charged.
        """
        context, job, status = self._context, self.job, self._status
        rows, lost_usd = context.book.rows(job), 0.0
        billed = len(rows) * self._has_run if status.answered is None else max(status.answered - answers, 0)
        for count, row in enumerate(rows[:billed], 1):
            usage = Usage(row.tokens, output=round(context.timetable.mean_output))
            lost_usd += settle_lost_line(context.app.limiter.gates, row.hold, self._form(row), usage)
            if count % CHUNK_ROWS == 0:
                yield True
        # A draft that was cut short may have holds that the journal has not.
        unnoted = range(len(rows), len(rows) + CHUNK_ROWS) if job.stage == "drafting" else ()
        context.release([*(row.hold.id for row in rows[billed:]), *map(job.hold_id, unnoted)])
        if status.state == "SUCCEEDED":
            mark_rows(context.worklist, [row.key for row in rows], add=NO_BATCH)
        in_doubt = billed > 0 or (job.asked_at is not None and not status.has_ended)
        job.stage = "cleaning"
        context.take_out(job, rows, in_doubt=in_doubt, lost_usd=lost_usd)

    def _clean(self) -> Steps:
        job, gone = self.job, (400, 403, 404, 409, 501)
        for file in filter(None, [f"files/{job.label}", job.results_file]):
            yield from self._insist(self._provider.delete_file, file, unless=gone)
        while job.asked_at and not job.name:
            is_last = self.is_last_look
            job.name = yield from self._insist(self._provider.find, job.label, unless=gone)
            if is_last:
                break
            yield from self._pause()
        if job.name:
            if not self._status.has_ended:
                yield from self._insist(self._provider.cancel, job.name, unless=gone)
            yield from self._insist(self._provider.delete_job, job.name, unless=gone)

    def _form(self, row: JobRow) -> LineForm:
        return LineForm(*self.job.forms[row.form])

    def _insist(
        self, call: Callable[..., T], *args: Any, unless: tuple[int, ...] = ()
    ) -> Generator[bool, None, T | None]:
        """Try until it works, or give None for a status in `unless`. A wrong key must not cost the job's results."""
        while True:
            try:
                return (yield from self._call(call, *args))
            except JobCallFailed as error:
                if error.status in unless:
                    return None
                self._tell("unreachable", str(error))
            yield from self._pause()

    def _call(self, call: Callable[..., T], *args: Any) -> Generator[bool, None, T]:
        """Call the provider in a thread, so that it cannot hold up the other tiers or the process's exit."""
        future: Future[T] = Future()

        def work() -> None:
            try:
                future.set_result(call(*args))
            except Exception as error:  # noqa: BLE001 - it is raised again in the run's own thread
                future.set_exception(error)

        threading.Thread(target=work, name="tokenpace-batch", daemon=True).start()
        while not future.done():
            yield from self._give_way()
        return future.result()

    def _pause(self) -> Steps:
        until, was = time.monotonic() + self._margins.poll_s, (self.is_cancelled, self.is_last_look)
        while time.monotonic() < until and was == (self.is_cancelled, self.is_last_look):
            yield from self._give_way()

    def _give_way(self) -> Steps:
        # Results that are there to be had are worth a little lateness.
        grace_s = _RESULTS_GRACE_S if self._status.has_ended or self._is_unheard_of else 0
        if time.monotonic() >= self._give_up_at + grace_s:
            raise _GivenUp
        yield False
