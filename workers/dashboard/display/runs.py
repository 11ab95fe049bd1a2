"""Bulk runs as text, so that the page and the terminal say the same."""

from tokenpace.tasks.runs import RunReport
from tokenpace.workers.dashboard.causes import in_words
from tokenpace.workers.dashboard.display.figures import Figure, is_stopped
from tokenpace.workers.dashboard.display.tables import NONE, Link
from tokenpace.workers.dashboard.snapshot import Snapshot
from tokenpace.workers.dashboard.wording import UNKNOWN, ago, duration, moment, money

RUN_COLUMNS = ("Run", "State", "Customer", "Model", "Rows done", "Failed", "Cost", "Time left")

_RESUME = "The same command resumes it."
# For each state of a run that is not under way: its name, its tone, and what it means.
_ENDINGS = {
    "done": ("Done", "good", "Every row has its line in the output."),
    "limit": ("Stopped", "quiet", "It has sent as many rows as it was asked to."),
    "interrupted": ("Stopped", "quiet", f"It was interrupted. {_RESUME}"),
    "max_cost": ("At its maximum cost", "warn", "It reached its maximum cost. A higher --max-cost resumes it."),
    "budget": ("Out of budget", "warn", f"A budget refused its rows. {_RESUME}"),
    "failing": ("Failing", "bad", "It stopped, since row after row failed in the same way."),
    "stuck": ("Stuck", "bad", f"It stopped, since its rows could not be sent. {_RESUME}"),
    "crashed": ("Crashed", "bad", f"It ended with an error. {_RESUME}"),
    "silent": ("Silent", "bad", f"It has stopped reporting: its process is gone, or cannot reach Redis. {_RESUME}"),
}


def state(run: RunReport, snapshot: Snapshot) -> tuple[str, str, str]:
    """The name of the run's state, its tone, and a sentence about it."""
    cause = run.failing_with and f"Its latest rows fail: {in_words(run.failing_with)}."
    if run.is_running and cause:
        return "Failing", "bad", cause
    if run.is_running and run.waiting_for:
        return "Waiting", "warn", f"It waits. {run.waiting_for}"
    limit = next((model.limit for model in snapshot.models if model.name == run.model), None)
    if run.is_running and run.in_flight and limit and is_stopped(limit):
        return "Waiting", "bad", limit.sentence
    if run.is_running and run.in_jobs and not run.in_flight:
        return "In batch jobs", "good", "Its rows are in batch jobs, and it waits for their answers."
    if run.is_running:
        return "Running", "good", "It is sending its rows."
    name, tone, sentence = _ENDINGS.get(run.state, ("Stopped", "quiet", _RESUME))
    if run.state == "done" and run.failed:
        name, tone = "Done, with failures", "warn"
    return name, "bad" if cause else tone, f"{sentence} {cause or ''}".strip()


def name(run: RunReport) -> str:
    return run.output + (f" (shard {run.shard})" if run.shard else "")


def run_row(run: RunReport, snapshot: Snapshot) -> tuple[str, ...]:
    whose = (Link(name(run), run.id), state(run, snapshot)[0], run.customer or NONE, run.model)
    return (*whose, f"{run.rows - run.left:,} of {_rows(run)}", f"{run.failed:,}", money(run.cost_usd), _left(run))


def run_figures(run: RunReport, now: float) -> list[Figure]:
    done = run.rows - run.left
    on_their_way = f"{run.in_flight:,} queued or with workers" + f", {run.in_jobs:,} in batch jobs" * bool(run.in_jobs)
    cap = "" if run.max_cost_usd is None else f", with a maximum of {money(run.max_cost_usd)}"
    unread = ", without the rows in batch jobs" * bool(run.in_jobs)
    return [
        Figure("Rows done", f"{done:,}", f"of {_rows(run)}, which is {done * 100 // max(run.rows, 1)}%"),
        Figure("Failed", f"{run.failed:,}", "of those; the output has each error", "bad" if run.failing_with else None),
        Figure("Rows left", f"{run.left:,}", on_their_way),
        Figure("Cost", money(run.cost_usd), f"of {'this shard' if run.shard else 'the whole output'}{unread}{cap}"),
        Figure("Time left", _left(run), ""),
        Figure("Last report", ago(now - run.reported_at), f"it began on {moment(run.first_began_at)}"),
    ]


def _rows(run: RunReport) -> str:
    return f"{run.rows:,}" + f" ({run.past_limit:,} more are past --limit)" * bool(run.past_limit)


def _left(run: RunReport) -> str:
    if not run.is_running:
        return NONE
    if run.due_in_s is not None:
        return f"due in {duration(run.due_in_s)}" if run.due_in_s > 0 else "past its deadline"
    return UNKNOWN if run.left_s is None else f"about {duration(run.left_s)}"
