"""What `tokenpace run` shows. Progress and problems go to standard error, and the outcome to standard output."""

import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from tokenpace.tasks import bulk

_LOG_EVERY_S = 5.0
# Past this, failures of rows with keys are only in the output.
_MOST_PROBLEMS = 100
_LIMITS = {
    "tpm": "tokens per minute (tpm)",
    "rpm": "requests per minute (rpm)",
    "rpd": "requests per day (rpd)",
    "spend_per_10m": "spend per ten minutes (spend_per_10m)",
    "threads": "the workers' threads; add workers to fill the quota",
}


class View:
    def __init__(self, job: bulk.Job) -> None:
        self._job = job
        # A key or a provider's message is never read as markup.
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._line_at = 0.0
        self._problems = 0
        self._notice: str | None = None
        self._waiting_for: str | None = None

    def problem(self, problem: bulk.Problem) -> None:
        self._problems += problem.key is not None
        if problem.key is None or self._problems <= _MOST_PROBLEMS:
            self._say(f"{self._job.input}, {problem}")
        elif self._problems == _MOST_PROBLEMS + 1:
            self._say(f'More rows have problems; a run lists them in {self._job.output}, on the lines with "error".')

    def notice(self, text: str) -> None:
        if text != self._notice:
            self._notice = text
            self._say(text)

    def progress(self, progress: bulk.Progress, *, has_own_worker: bool) -> None:
        waiting_for = progress.waiting_for
        if progress.workers == 0 and not has_own_worker:
            waiting_for = "No worker is listening; start one with `tokenpace worker`"
        if waiting_for and waiting_for != self._waiting_for:
            self._say(f"Waiting. {waiting_for}")
        self._waiting_for = waiting_for
        if self._console.is_terminal:
            self._draw(progress)
        elif time.monotonic() >= self._line_at:
            self._line_at = time.monotonic() + _LOG_EVERY_S
            self._say(_figures(progress))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def summary(self, summary: bulk.Summary) -> None:
        counts = {"failed": summary.failed, "bad": summary.bad, "left": summary.left}
        others = "".join(f", {count:,} {name}" for name, count in counts.items() if count)
        print(f"{summary.succeeded:,} of {summary.rows:,} rows succeeded{others}; {_cost(summary.cost_usd)}.")
        print(f"Results are in {self._job.output}.")
        stops = {
            None: "",
            "interrupted": "Interrupted. Run the same command to resume.",
            "max_cost": f"Stopped: the next row might pass --max-cost {self._job.max_cost}. Raise it and run again.",
            "budget": f"Stopped: the budget is spent: {summary.stop_detail}. Raise it and run again.",
        }
        notes = {
            stops[summary.stopped]: summary.stopped,
            f"{summary.in_flight:,} rows are still with workers; the next run collects them.": summary.in_flight,
            "--retry-failed sends the failed rows again.": summary.failed,
            f'{summary.truncated:,} answers were cut short by the output limit ("truncated").': summary.truncated,
            f"{summary.extra:,} results are for keys that the input no longer has; they are kept.": summary.extra,
        }
        for note in filter(notes.get, notes):
            print(note)

    def forecast(self, forecast: bulk.Forecast) -> None:
        done, bad = forecast.rows - forecast.left - forecast.bad, forecast.bad
        cost = f"unknown, since {forecast.model} has no known price"
        if forecast.cost_usd is not None and forecast.cost_low_usd is not None and forecast.cost_high_usd is not None:
            cost = f"{_usd(forecast.cost_usd)} ({_usd(forecast.cost_low_usd)} to {_usd(forecast.cost_high_usd)})"
            cost += f", after {_usd(forecast.spent_usd)} already spent" if forecast.spent_usd else ""
        lines = {
            "Model": forecast.model,
            "Rows": f"{forecast.left:,} to send, of {forecast.rows:,} ({done:,} done, {bad:,} bad)",
            "Tokens": f"{forecast.input_tokens:,} input, {forecast.output_tokens:,} output",
            "Duration": _duration(forecast.duration_s),
            "Limit": _LIMITS[forecast.bound_by],
            "Cost": cost,
        }
        for name, value in lines.items():
            print(f"{name:9} {value}")
        if forecast.left and not (forecast.input_known and forecast.output_known):
            print("These figures are guesses: no call like these has been seen. Run a few rows with --max-cost first.")
        if self._job.max_cost is not None and forecast.spent_usd + (forecast.cost_usd or 0) > self._job.max_cost:
            print(f"--max-cost {self._job.max_cost} is likely to stop the run before its end.")

    def _draw(self, progress: bulk.Progress) -> None:
        if self._bar is None:
            figures = TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold"))
            self._bar = Progress(BarColumn(20), figures, console=self._console, auto_refresh=False, transient=True)
            self._bar.add_task("", total=progress.rows)
            self._bar.start()
        done = progress.rows - progress.left
        self._bar.update(self._bar.task_ids[0], completed=done, description=_figures(progress), refresh=True)

    def _say(self, text: str) -> None:
        self._console.print("".join(character if character.isprintable() else " " for character in text))


def _figures(progress: bulk.Progress) -> str:
    parts = [f"{progress.rows - progress.left:,}/{progress.rows:,} rows"]
    if progress.tokens_per_minute is not None and progress.quota_per_minute:
        share = progress.tokens_per_minute / progress.quota_per_minute
        parts.append(f"{progress.tokens_per_minute:,.0f}/{progress.quota_per_minute:,.0f} tokens/min ({share:.0%})")
    parts += [_cost(progress.cost_usd), f"{progress.failed + progress.bad:,} failed"]
    if progress.left_s is not None:
        parts.append(f"{_duration(progress.left_s)} left")
    return ", ".join(parts)


def _cost(usd: float | None) -> str:
    return "cost unknown" if usd is None else f"cost {_usd(usd)}"


def _usd(usd: float) -> str:
    return f"${usd:,.{2 if usd >= 1 else 4}f}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days:,}d {hours}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"
