"""The two routes that go through the workers: flex and standard."""

import math
import time
from collections.abc import Callable
from typing import Any

from tokenpace.tasks.broker.results import Meta, stored_error
from tokenpace.tasks.bulk.rows import Row
from tokenpace.tasks.bulk.sending.collector import Collector
from tokenpace.tasks.bulk.sending.feeder import Feeder, task_id_for
from tokenpace.tasks.bulk.sending.remote import Remote
from tokenpace.tasks.bulk.storage.journal import Journal, SentRow
from tokenpace.tasks.bulk.tiers.book import JobBook
from tokenpace.tasks.bulk.tiers.savings import PAID_TWICE, Savings
from tokenpace.tasks.bulk.tiers.timetable import Timetable
from tokenpace.tasks.bulk.verdicts import Line
from tokenpace.tasks.bulk.worklist import Worklist

# A row's mark in the worklist is a sum of these.
NO_FLEX, NO_BATCH, IN_JOB = 1, 2, 4
# Ends the name of the broker's list of a run's flex tasks.
FLEX_SUFFIX = "-flex"
# The tier counts as not offered once it has rejected this many rows and answered none.
_REJECTIONS = 8
# With a short deadline, flex calls that hang must leave threads for standard ones.
_FLEX_THREADS = 0.4
_UNKNOWN_OUTCOMES = ("timeout", "no_answer", "worker_lost")


def is_flex(sent: SentRow) -> bool:
    return sent.flow.endswith(FLEX_SUFFIX)


class FlexRoute:
    """What the run has seen of the flex tier."""

    def __init__(self, remote: Remote, timetable: Timetable, *, is_wanted: bool) -> None:
        self.remote, self._timetable, self.is_wanted = remote, timetable, is_wanted
        self.rejected: set[str] = set()
        self._has_answered = False
        # Answers in this step of time, and in the one before. None until a step has passed.
        self._answers, self._step_ends_at = 0, time.monotonic() + timetable.margins.step_s
        self._earlier_answers: int | None = None
        # It answered nothing for a whole step, so for the next one its rows go to batch jobs.
        self.is_resting = False

    @property
    def is_open(self) -> bool:
        return self.is_wanted and (self._has_answered or len(self.rejected) < _REJECTIONS)

    @property
    def rows_a_step(self) -> int:
        if not self.is_open or self.is_resting:
            return 0
        if self._earlier_answers is None:
            return self._timetable.rows_in(self._timetable.margins.step_s)
        return max(self._answers, self._earlier_answers)

    def answered(self) -> None:
        self._has_answered, self._answers = True, self._answers + 1

    def take_stock(self, *, has_rows: bool, can_rest: bool) -> bool:
        """Review the flex tier's recent results, and say whether it begins a rest."""
        self.is_resting &= can_rest
        if time.monotonic() < self._step_ends_at:
            return False
        self.is_resting = can_rest and has_rows and not (self._answers or self.is_resting)
        # A step in which it was given nothing says nothing.
        self._earlier_answers = self._answers if has_rows or self._answers else self._earlier_answers
        self._answers, self._step_ends_at = 0, time.monotonic() + self._timetable.margins.step_s
        return self.is_resting


class RoutedCollector(Collector):
    """The collector of a run with tiers.

    A flex call that fails gives its row no line. The row goes again, by another route if it was at fault.
    """

    def __init__(self, *parts: Any, book: JobBook, timetable: Timetable, flex: FlexRoute, savings: Savings) -> None:
        super().__init__(*parts)
        self._book, self._timetable, self._flex, self._savings = book, timetable, flex, savings

    def _goes_again(self, sent: SentRow, meta: Meta) -> bool:
        if not is_flex(sent) or meta["status"] == "SUCCESS":
            return False
        if meta["status"] == "REVOKED":
            # A flex task expires at its run's deadline.
            return sent.task in self._inherited or self._timetable.left_s <= 0
        fields = stored_error(meta)[2]
        if (kind := fields.get("kind")) == "erased":
            return False
        if kind != "refused":
            self._worklist.mark(sent.key, add=NO_FLEX)
        if kind in _UNKNOWN_OUTCOMES:
            self._book.doubt([sent.key])
        elif kind != "refused" and fields.get("status"):
            self._flex.rejected.add(sent.key)
        return True

    def _line(self, sent: SentRow, fields: Line) -> Line:
        line = super()._line(sent, fields | ({PAID_TWICE: True} if self._book.is_in_doubt(sent.key) else {}))
        self._savings.add(line)
        if "usage" in line:
            # A row that came in a job has no flow.
            self._timetable.learn(line["usage"], used_quota=bool(sent.flow))
            if is_flex(sent):
                self._flex.answered()
        else:
            # The row was at fault, and not the tier.
            self._flex.rejected.discard(sent.key)
        return line


class RoutedFeeder(Feeder):
    """Takes the rows whose marks are among `flex_marks` or `standard_marks`."""

    def __init__(self, *parts: Any, timetable: Timetable, flex: FlexRoute, unsent: Callable[[], int]) -> None:
        super().__init__(*parts)
        self._timetable, self._flex, self._unsent = timetable, flex, unsent
        self._flex_marks: set[int] = set()
        self._marks: set[int] = set()
        self._next_pass_at = 0.0
        self._most_rows: int | None = None

    def steer(self, flex_marks: set[int], standard_marks: set[int], most_rows: int | None = None) -> None:
        """Choose which rows go to which tier. `most_rows` is how many more may be queued this time round."""
        self._most_rows = most_rows
        if flex_marks | standard_marks != self._marks:
            self._pass, self._next, self._next_pass_at = None, None, 0.0
        self._flex_marks, self._marks = flex_marks, flex_marks | standard_marks

    def _begin_pass(self) -> None:
        """Start a pass over the input. Rows come back from jobs and from the flex tier at any time."""
        if self._unsent() > 0 and time.monotonic() >= self._next_pass_at:
            self._pass = self._worklist.rows_to_send(marks=self._marks)
            self._next_pass_at = time.monotonic() + self._timetable.margins.poll_s

    def _take(self, room: int) -> tuple[list[tuple[SentRow, Row]], bool]:
        if self._flex_marks and not self._timetable.margins.outlasts_calls:
            room = min(room, math.ceil(self._timetable.threads * _FLEX_THREADS) - len(flex_rows(self._journal)))
        if self._most_rows is not None:
            room = min(room, self._most_rows)
        return super()._take(room)

    def _is_to_send(self, row: Row) -> bool:
        return super()._is_to_send(row) and self._worklist.mark_of(row.line) in self._marks

    def _sent_row(self, row: Row) -> SentRow:
        sent = super()._sent_row(row)
        if self._worklist.mark_of(row.line) not in self._flex_marks or "service_tier" in (row.config or {}):
            return sent
        return sent._replace(task_id=task_id_for([sent.task_id, "flex"]), flow=self._flex.remote.flow)

    def _send_one(self, sent: SentRow, row: Row) -> None:
        if is_flex(sent):
            as_flex = row._replace(config=(row.config or {}) | {"service_tier": "flex"})
            self._flex.remote.send(sent.task_id, as_flex, expires=max(self._timetable.left_s, 1))
        else:
            super()._send_one(sent, row)


def flex_rows(journal: Journal) -> list[SentRow]:
    return list(filter(is_flex, journal.in_flight.values()))


def mark_rows(worklist: Worklist, keys: list[str], *, add: int = 0, drop: int = 0) -> None:
    for key in keys:
        worklist.mark(key, add=add, drop=drop)
