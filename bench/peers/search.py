"""Chooses each round's limits, to find the highest at which a contestant meets no 429."""

import itertools
from collections.abc import Iterable

from bench.peers.contestants import Contestant
from bench.peers.results import TPM, WINDOWS, Entry, Score, Window

_STEP = TPM // 1000
# A storm of refused calls overstates the excess, so one round lowers a limit by little more than half.
_DEEPEST_CUT = 0.48
_CAPACITY = 22


def plan(contestants: Iterable[Contestant], traces: Iterable[str], known: list[Score]) -> list[Entry]:
    """The next round: as many runs as two cores can serve, those first that have no clean run and the fewest tries."""
    wanted: dict[Entry, tuple[bool, int, int]] = {}
    for contestant, trace, window in itertools.product(contestants, traces, WINDOWS):
        tried = select(known, contestant.name, trace, window)
        if limit := next_limit(tried):
            entry = Entry(contestant.name, trace, limit, window if contestant.reacts else None)
            wanted.setdefault(entry, (best_clean(tried) is not None, len(tried), contestant.weight))
    entries, room = [], _CAPACITY
    for entry, (*_, weight) in sorted(wanted.items(), key=lambda item: item[1]):
        if weight <= room:
            entries.append(entry)
            room -= weight
    return entries


def select(known: list[Score], contestant: str, trace: str, window: Window) -> list[Score]:
    return [score for score in known if (score.contestant, score.trace, score.window) == (contestant, trace, window)]


def best_clean(tried: list[Score]) -> Score | None:
    """The run that used the most and met no 429."""
    return max((score for score in tried if not score.refused), key=lambda score: score.used, default=None)


def next_limit(tried: list[Score]) -> int | None:
    """Scale a limit by how far its fullest window was from the quota. None when there is nothing left to gain."""
    if not tried:
        return TPM
    clean = max((score for score in tried if not score.refused), key=lambda score: score.limit, default=None)
    if clean is None:
        lowest = min(tried, key=lambda score: score.limit)
        # The margin widens with each miss, so that the last round is likely to be clean.
        margin = 0.002 * 3 ** (len({score.limit for score in tried}) - 1)
        return _rounded(lowest.limit * max(min(1 / lowest.peak, 1) - margin, _DEEPEST_CUT))
    too_high = min((score.limit for score in tried if score.limit > clean.limit), default=clean.limit)
    scaled = clean.limit / clean.peak - _STEP
    limit = _rounded(scaled if scaled < too_high - _STEP else (clean.limit + too_high) / 2)
    return limit if limit > clean.limit + _STEP else None


def _rounded(limit: float) -> int:
    return int(limit // _STEP * _STEP)
