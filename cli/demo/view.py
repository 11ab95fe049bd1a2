"""What the demo shows. Every rate comes from the stand-in's log, and none from the pacer's own figures."""

import time
from collections import deque
from dataclasses import dataclass

from rich.console import Group
from rich.table import Table
from rich.text import Text

from tokenpace.cli.demo.workload import TPM
from tokenpace.limiter import Balance
from tokenpace.standin import Arrival, QuotaUse, StandIn, summarize

BIN_S = 5
# About ten minutes of calls.
LOG_SIZE = 10_000
_ROWS = 12
_QUOTA_CELLS, _BAR_CELLS = 32, 36


@dataclass(frozen=True)
class Bin:
    ends_at_s: int
    tpm: float
    refused: int

    def describe(self) -> str:
        return f"{self.tpm:>9,.0f} tokens/min {self.tpm / TPM:4.0%}  429s: {self.refused}"


class LogReader:
    """Follows the stand-in's log, and keeps only its latest part."""

    def __init__(self, standin: StandIn) -> None:
        self._standin = standin
        self._calls: deque[Arrival] = deque(maxlen=LOG_SIZE)
        self._offset = 0
        self._began_at: float | None = None
        self._read_at = 0.0
        self.bins: deque[Bin] = deque(maxlen=_ROWS)

    @property
    def elapsed_s(self) -> float:
        """The seconds from the first call to the last reading."""
        return 0.0 if self._began_at is None else max(self._read_at - self._began_at, 0.0)

    def read(self) -> list[Bin]:
        """Returns the bins that have ended since the last reading."""
        self._read_at = time.time()
        for arrival in self._standin.log(self._offset):
            self._offset = arrival.index + 1
            if arrival.verb != "count":
                self._calls.append(arrival)
                self._began_at = self._began_at or arrival.arrived_at
        last_end_s = self.bins[-1].ends_at_s if self.bins else 0
        ends = range(last_end_s + BIN_S, int(self.elapsed_s) + 1, BIN_S)
        ended = [self._bin(end_s) for end_s in ends[-_ROWS:]]
        self.bins.extend(ended)
        return ended

    def summary(self, limit_s: float) -> QuotaUse:
        if self._began_at is None:
            return summarize([], TPM)
        forgotten_s = self._calls[0].arrived_at - self._began_at
        return summarize(self._calls, TPM, min(self.elapsed_s, limit_s) - forgotten_s, bin_s=BIN_S)

    def _bin(self, end_s: int) -> Bin:
        ended_at = (self._began_at or 0.0) + end_s
        calls = [call for call in self._calls if ended_at - BIN_S <= call.arrived_at < ended_at]
        tokens = sum(call.quota_tokens for call in calls if call.status == 200)
        return Bin(end_s, tokens * 60 / BIN_S, sum(call.status == 429 for call in calls))


def live_view(reader: LogReader, backlog: int, balances: list[Balance]) -> Group:
    heading = Text(f"\n{reader.elapsed_s:.0f} s, {backlog} calls waiting or in flight. The │ marks the quota.")
    rows = [Text.assemble(f"{each.ends_at_s:>5} s ", _bar(each), each.describe()) for each in reader.bins]
    return Group(heading, *rows, Text(), budgets(balances))


def text_row(ended: Bin) -> str:
    return f"{ended.ends_at_s:>5} s {ended.describe()}"


def budgets(balances: list[Balance]) -> Table:
    table = Table("Customer", "Plan", box=None, pad_edge=False)
    for name in ("Tokens used", "Held", "Budget", "Used"):
        table.add_column(name, justify="right")
    for each in balances:
        assert each.limit
        amounts = (f"{amount:,}" for amount in (each.used, each.held, each.limit))
        table.add_row(each.customer, each.plan, *amounts, f"{each.used / each.limit:.1%}")
    return table


def summary_text(summary: QuotaUse) -> str:
    lines = [
        f"Measured at the stand-in, over the last {summary.span_s:.0f} s:",
        f"  Calls accepted   {summary.calls:,}",
        f"  Input tokens     {summary.tokens:,.0f}",
        f"  Quota used       {summary.used:.1%} of {TPM:,} tokens a minute",
        f"  Refused (429)    {summary.refused}",
    ]
    if summary.span_s >= 60:
        lines.append(f"  Fullest minute   {summary.fullest_window:.1%} (the quota counts minutes, not {BIN_S} s steps)")
    if len(summary.bins) > 1:
        lines.append(f"  Variation        {summary.variation:.3f} (standard deviation over mean, per {BIN_S} s)")
    return "\n".join(lines)


def _bar(ended: Bin) -> Text:
    cells = ("█" * round(ended.tpm / TPM * _QUOTA_CELLS)).ljust(_BAR_CELLS)[:_BAR_CELLS]
    return Text.assemble((cells[:_QUOTA_CELLS], "green"), "│", (cells[_QUOTA_CELLS:], "yellow"))
