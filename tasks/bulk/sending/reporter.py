"""Telling the fleet how a run is going, for the dashboard's page of runs."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import redis

from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.store import Store
from tokenpace.tasks.bulk.job import Job
from tokenpace.tasks.bulk.sending.progress import Progress, Routes, Tally
from tokenpace.tasks.bulk.sending.streak import Streak
from tokenpace.tasks.bulk.worklist import Worklist
from tokenpace.tasks.runs import RunReport, read_reports, save_report

_EVERY_S = 1.0
_LONGEST_TEXT = 300


class Reporter:
    def __init__(self, store: Store, job: Job, model: str, streak: Streak, tally: Tally, worklist: Worklist) -> None:
        self._store, self._streak, self._due_at, self._worklist = store, streak, 0.0, worklist
        self._report = RunReport(
            id=job.shard_digest,
            output=str(job.output_path)[-_LONGEST_TEXT:],
            shard="/".join(map(str, job.shard_of)) if job.shard else None,
            model=model,
            customer=job.customer,
            state="running",
            max_cost_usd=job.max_cost,
            began_at=store.now(),
            **self._counts(tally),
        )

    def running(self, progress: Progress) -> None:
        if time.monotonic() < self._due_at:
            return
        self._due_at, routes = time.monotonic() + _EVERY_S, progress.routes
        in_jobs = routes.in_jobs if routes else 0
        self._save(
            progress,
            in_jobs=in_jobs,
            unsent=max(progress.left - progress.past_limit - progress.in_flight - in_jobs, 0),
            left_s=progress.left_s,
            due_in_s=routes and routes.due_in_s,
            waiting_for=progress.waiting_for and progress.waiting_for[:_LONGEST_TEXT],
        )

    def ended(self, tally: Tally, state: str, routes: Routes | None) -> None:
        self._save(tally, state=state, in_jobs=routes.in_jobs if routes else 0)

    def _save(self, tally: Tally, **fields: Any) -> None:
        """A report that Redis cannot take is lost, since the rows matter more."""
        report = replace(self._report, **self._counts(tally), failing_with=self._streak.failing_with, **fields)
        with suppress(RedisUnavailable, redis.RedisError):
            save_report(self._store, report)

    def _counts(self, tally: Tally) -> dict[str, Any]:
        past_limit = self._worklist.past_limit
        shown = {name: getattr(tally, name) for name in ("succeeded", "in_flight", "cost_usd")}
        return shown | {
            "rows": tally.rows - past_limit,
            "left": tally.left - past_limit,
            "past_limit": past_limit,
            "failed": tally.failed + tally.bad,
        }


def was_cut_off(store: Store, job: Job) -> bool:
    """Whether the latest run of this job was killed or crashed, so that its report lacks the last rows."""
    states = {report.state for report in read_reports(store) if report.id == job.shard_digest}
    return not states.isdisjoint(("running", "silent", "crashed"))
