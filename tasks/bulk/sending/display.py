"""A run's progress and problems on standard error, for a terminal, a notebook or a log."""

import os
import sys
import time
import unicodedata

from rich.console import Console

from tokenpace.tasks.bulk.job import Job
from tokenpace.tasks.bulk.sending.progress import Progress, Routes
from tokenpace.tasks.bulk.worklist import Problem

_LOG_EVERY_S = 5.0
# Past this, failures of rows with keys are only in the output.
_MOST_PROBLEMS = 100
_USUAL_COLUMNS, _BAR_COLUMNS = 80, 20
_ERASE_BELOW = "\x1b[J"


class Display:
    def __init__(self, job: Job) -> None:
        self._job = job
        console = Console(stderr=True)
        self._is_notebook = console.is_jupyter
        self._is_terminal = console.is_terminal and not (console.is_dumb_terminal or self._is_notebook)
        self._is_drawn = False
        self._line_at = 0.0
        self._problems = 0
        self._notice: str | None = None
        self._waiting_for: str | None = None

    def problem(self, problem: Problem) -> None:
        self._problems += problem.key is not None
        if problem.key is None or self._problems <= _MOST_PROBLEMS:
            self._say(str(problem) if problem.file else f"{self._job.input_label}, {problem}")
        elif self._problems == _MOST_PROBLEMS + 1:
            self._say(f'More rows have problems; a run lists them in {self._job.output}, on the lines with "error".')

    def notice(self, text: str) -> None:
        if text != self._notice:
            self._notice = text
            self._say(text)

    def waiting(self, reason: str | None) -> None:
        if reason and reason != self._waiting_for:
            self._say(f"Waiting. {reason}")
        self._waiting_for = reason

    def progress(self, progress: Progress) -> None:
        self.waiting(progress.waiting_for)
        if self._is_terminal:
            # The cursor rests at the line's start. If a resize wraps the line, the next draw still erases all of it.
            self._draw(f"\r{_ERASE_BELOW}{progress_line(progress, _terminal_columns() - 1, with_bar=True)}\r")
        elif self._is_notebook:
            self._draw(f"\r{progress_line(progress, _USUAL_COLUMNS):{_USUAL_COLUMNS}}")
        elif time.monotonic() >= self._line_at:
            self._line_at = time.monotonic() + _LOG_EVERY_S
            self._say(progress_line(progress, _USUAL_COLUMNS))

    def close(self) -> None:
        """Take the progress line away."""
        if self._is_drawn:
            self._draw(f"\r{' ' * _USUAL_COLUMNS}\r" if self._is_notebook else f"\r{_ERASE_BELOW}")
            self._is_drawn = False

    def _draw(self, text: str) -> None:
        self._is_drawn = True
        print(text, end="", file=sys.stderr, flush=True)

    def _say(self, text: str) -> None:
        self.close()
        print(printable(text), file=sys.stderr, flush=True)


def progress_line(progress: Progress, columns: int, *, with_bar: bool = False) -> str:
    """The fullest form that fits."""
    total, done = progress.rows - progress.past_limit, progress.rows - progress.left
    rows, percent = f"{done:,}/{total:,} rows", f"{done * 100 // total}%"
    tokens = share = ""
    if progress.tokens_per_minute is not None and progress.quota_per_minute:
        used = f"{progress.tokens_per_minute / progress.quota_per_minute:.0%}"
        tokens = f"{progress.tokens_per_minute:,.0f}/{progress.quota_per_minute:,.0f} tokens/min ({used})"
        share = f"{used} of quota"
    cost, usd = cost_text(progress.cost_usd), "" if progress.cost_usd is None else usd_text(progress.cost_usd)
    failed = f"{progress.failed + progress.bad:,} failed"
    left = "waiting" if progress.waiting_for else ""
    if progress.left_s is not None:
        left = f"{duration_text(progress.left_s)} left"
    forms = [
        (rows, tokens, cost, failed, left),
        (rows, share, usd, failed, left),
        (percent, share, usd, failed, left),
        (percent, usd, failed, left),
        (percent, left),
    ]
    if routes := progress.routes:
        split = routes_text(routes)
        due = f"due in {duration_text(routes.due_in_s)}" if routes.due_in_s > 0 else "overdue"
        failed = failed if progress.failed + progress.bad else ""
        forms = [
            (rows, split, share, usd, failed, due),
            (percent, split, usd, failed, due),
            (percent, split, due),
            (percent, split),
            (percent, due),
        ]
    lines = (", ".join(filter(None, form)) for form in forms)
    line = next((line for line in lines if len(line) <= columns), percent[:columns])
    if with_bar and (width := min(columns - len(line) - 3, _BAR_COLUMNS)) >= 5:
        return f"[{'#' * (width * done // total):{width}}] {line}"
    return line


def routes_text(routes: Routes) -> str:
    waiting = {"batch": f" (+{routes.in_jobs:,})" if routes.in_jobs else ""}
    return ", ".join(f"{name} {count:,}{waiting.get(name, '')}" for name, count in routes.rows.items())


def _terminal_columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or _USUAL_COLUMNS
    except (OSError, ValueError):
        return _USUAL_COLUMNS


def printable(text: str, keep: str = "") -> str:
    """A key, a prompt or a provider's message must not steer the terminal."""
    return "".join(" " if unicodedata.category(each) in ("Cc", "Cs") and each not in keep else each for each in text)


def cost_text(usd: float | None) -> str:
    return "cost unknown" if usd is None else f"cost {usd_text(usd)}"


def usd_text(usd: float) -> str:
    return f"${usd:,.{2 if usd >= 1 else 4}f}"


def duration_text(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days:,}d {hours}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"
