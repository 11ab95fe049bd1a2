"""What a round records, and the figures that follow from it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel

from tokenpace.standin import summarize
from tokenpace.standin.log import Arrival
from tokenpace.standin.options import Quota
from tokenpace.standin.quota import Meter

TPM = 1_000_000
Window = Literal["sliding", "fixed"]
WINDOWS: tuple[Window, ...] = ("sliding", "fixed")


@dataclass(frozen=True)
class Entry:
    contestant: str
    trace: str
    limit: int
    # None: the stand-in accepts everything, and both kinds of window are applied to the arrivals afterwards.
    window: Window | None


class Run(BaseModel):
    entry: Entry
    arrivals: list[tuple[float, int, int]]  # epoch seconds, input tokens, status
    waits_s: list[float]
    errors: list[str]
    round_trips: int
    commands: int
    cpu_s: float
    late_s: float


class Round(BaseModel):
    seconds: float
    cpu: list[float]  # the busy share of the whole machine, for each few seconds
    runs: list[Run]


@dataclass(frozen=True)
class Score:
    contestant: str
    trace: str
    window: Window
    limit: int
    used: float
    refused: int
    roughness: float
    p99_wait_s: float
    round_trips: float  # for each call sent, like commands
    commands: float
    peak: float  # the most tokens sent in one window, refused or not, as a share of the quota


def scores(rounds: list[Round]) -> list[Score]:
    return [
        score(run, window, played.seconds)
        for played in rounds
        for run in played.runs
        for window in WINDOWS
        if run.entry.window in (window, None)
    ]


def score(run: Run, window: Window, seconds: float) -> Score:
    entry, sent = run.entry, len(run.arrivals)
    summary = summarize(_judged(run, window), TPM, seconds)
    return Score(
        entry.contestant, entry.trace, window, entry.limit, summary.used, summary.refused, summary.variation,
        float(np.percentile(run.waits_s, 99)), run.round_trips / sent, run.commands / sent, _peak(run, window),
    )  # fmt: skip


def _judged(run: Run, window: Window) -> list[Arrival]:
    meter, quota, log = Meter(), Quota(tpm=TPM, window=window), []
    for index, (at, tokens, status) in enumerate(run.arrivals):
        if run.entry.window is None and meter.admit(quota, at, tokens, 0):
            status = 429
        charged = tokens if status == 200 else 0
        log.append(Arrival(index, at, "", "generate", "developer", status=status, quota_tokens=charged))
    return log


def _peak(run: Run, window: Window) -> float:
    times, tokens, _ = np.array(run.arrivals).T
    totals = np.concatenate([[0], tokens.cumsum()])
    opens = times - 60 if window == "sliding" else times // 60 * 60
    return float((totals[1:] - totals[times.searchsorted(opens)]).max() / TPM)
