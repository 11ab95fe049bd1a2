"""The results in Markdown. Every statement in it is computed from the figures."""

import itertools
import statistics
from collections import Counter
from collections.abc import Callable

from bench.peers.arena import SAMPLE_S
from bench.peers.contestants import CONTESTANTS, Contestant
from bench.peers.results import TPM, WINDOWS, Round, Score, Window
from bench.peers.search import best_clean, select
from bench.report import table

_HEADER = ["Limiter", "Limit", "Quota used", "429s", "Roughness", "p99 wait", "Redis round trips", "Redis commands"]
# For each measure: how to read it, how to show it, and the sign of an improvement.
_MEASURES: dict[str, tuple[Callable[[Score], float], str, int]] = {
    "Quota used": (lambda score: score.used, "{:.1%}", 1),
    "Roughness": (lambda score: score.roughness, "{:.2f}", -1),
    "p99 wait": (lambda score: score.p99_wait_s, "{:.1f} s", -1),
    "Redis round trips": (lambda score: score.round_trips, "{:.1f}", -1),
    "Redis commands": (lambda score: score.commands, "{:.1f}", -1),
}
_NOTE = (
    "Each limiter has a row at the full quota and, if that met a 429, a row for the best lowered limit that met none. "
    "Redis figures are for each call sent. Commands include those inside scripts. "
    "Celery's bucket lives in the worker, and its broker traffic is not counted."
)


def markdown(rounds: list[Round], known: list[Score], traces: list[str], versions: list[str]) -> str:
    parts = [f"{_NOTE} Peers: {', '.join(versions)}."]
    for trace, window in itertools.product(traces, WINDOWS):
        rows = [row for each in CONTESTANTS for row in _rows(each, select(known, each.name, trace, window))]
        parts += [f"**{trace}, {window} window**", table(_HEADER, rows), wins(known, trace, window)]
    header = ["Round", "Runs side by side", "Machine CPU", f"Busiest {SAMPLE_S} s", "Longest stall of a process"]
    parts.append(table(header, [[number, *load(played)] for number, played in enumerate(rounds, 1)]))
    errors = Counter((run.entry.contestant, name) for played in rounds for run in played.runs for name in run.errors)
    parts += [f"{contestant} failed {count} calls with {name}." for (contestant, name), count in errors.items()]
    return "\n\n".join(parts)


def load(played: Round) -> list[object]:
    stall_s = max(run.late_s for run in played.runs)
    return [len(played.runs), f"{statistics.fmean(played.cpu):.0%}", f"{max(played.cpu):.0%}", f"{stall_s:.2f} s"]


def wins(known: list[Score], trace: str, window: Window) -> str:
    """Every figure in which a peer beats tokenpace, with each at its best limit that met no 429."""
    tried = {each: select(known, each.name, trace, window) for each in CONTESTANTS}
    peers = [score for each in CONTESTANTS if not each.ours and (score := best_clean(tried[each]))]
    lines = ["Where a peer wins, among the runs that met no 429:", ""]
    for ours in (each for each in CONTESTANTS if each.ours):
        if own := best_clean(tried[ours]):
            found = [text for measure in _MEASURES if (text := _better(measure, own, peers))]
            lines += [f"- Against {ours.name}:{'' if found else ' nowhere.'}", *(f"  - {text}" for text in found)]
        else:
            names = ", ".join(peer.contestant for peer in peers) or "none"
            lines.append(f"- Against {ours.name}, which met a 429 in every run, these win: {names}.")
    return "\n".join(lines)


def _better(measure: str, own: Score, peers: list[Score]) -> str:
    read, form, sign = _MEASURES[measure]
    mine = form.format(read(own))
    ahead = [peer for peer in peers if sign * read(peer) > sign * read(own) and form.format(read(peer)) != mine]
    ahead.sort(key=lambda peer: -sign * read(peer))
    listed = ", ".join(f"{peer.contestant} {form.format(read(peer))}" for peer in ahead)
    return listed and f"{measure} ({mine}): {listed}."


def _rows(contestant: Contestant, tried: list[Score]) -> list[list[object]]:
    if not tried:
        major, minor = contestant.min_python
        return [[contestant.name, f"skipped: no Python {major}.{minor} or newer", *[""] * 6]]
    full = next(score for score in tried if score.limit == TPM)
    rows = [_row(contestant.name, full)]
    if full.refused and (clean := best_clean(tried)):
        rows.append(_row("↳ lowered", clean))
    elif len(tried) > 1 and full.refused:
        rows.append(_row("↳ lowest tried, still refused", min(tried, key=lambda score: score.limit)))
    return rows


def _row(label: str, score: Score) -> list[object]:
    used, *others = (form.format(read(score)) for read, form, _ in _MEASURES.values())
    return [label, f"{score.limit / TPM:.1%}", used, f"{score.refused:,}", *others]
