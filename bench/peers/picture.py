"""One panel for each trace and kind of window: the quota used without a 429, and the 429s at the full quota."""

import itertools
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.peers.contestants import CONTESTANTS
from bench.peers.results import TPM, WINDOWS, Score, Window
from bench.peers.search import best_clean, select

_OURS, _PEER, _REFUSED = "#1f6fb2", "#c3c9d0", "#b3261e"
_COLUMN = 128


def draw(known: list[Score], traces: list[str], path: Path) -> None:
    figure = Figure(figsize=(11, 0.5 + 3.1 * len(traces)), layout="constrained")
    figure.suptitle("Share of a 1M TPM quota used, at each limiter's best limit that met no 429", fontweight="bold")
    panels = figure.subplots(len(traces), len(WINDOWS), sharey=True, squeeze=False)
    for axes, (trace, window) in zip(panels.flat, itertools.product(traces, WINDOWS), strict=True):
        _panel(axes, known, trace, window)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=130)


def _panel(axes: Axes, known: list[Score], trace: str, window: Window) -> None:
    for row, contestant in enumerate(CONTESTANTS):
        tried = select(known, contestant.name, trace, window)
        if clean := best_clean(tried):
            bar = axes.barh(row, clean.used * 100, height=0.72, color=_OURS if contestant.ours else _PEER)
            axes.bar_label(bar, [f"{clean.used:.1%}"], padding=-42, color="white" if contestant.ours else "black")
        else:
            axes.text(1, row, "met a 429 at every limit tried" if tried else "skipped", va="center", color="dimgray")
        for full in (score for score in tried if score.limit == TPM):
            color = _REFUSED if full.refused else "black"
            axes.text(_COLUMN, row, f"{full.refused:,}", ha="right", va="center", color=color)
    axes.text(_COLUMN, -0.55, "429s with the\nlimit at 100%", ha="right", va="bottom", fontsize=9)
    axes.axvline(100, color="dimgray", linewidth=0.8, linestyle=":")
    axes.set_title(f"{trace}, {window} window", loc="left", fontsize=11, parse_math=False)
    axes.set_yticks(range(len(CONTESTANTS)), [contestant.name for contestant in CONTESTANTS])
    axes.set_xticks(range(0, 101, 25), [f"{share}%" for share in range(0, 101, 25)])
    axes.set(xlim=(0, _COLUMN + 4), ylim=(len(CONTESTANTS) - 0.4, -0.6))
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_bounds(0, 100)
