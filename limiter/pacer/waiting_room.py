"""The order in which one process's callers ask Redis for a slot.

While the quota is full only the first of them asks, so Redis's load does not depend on how many wait.
"""

import bisect
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tokenpace.limiter.forks import reset_after_fork

# How many callers may ask at once while every answer is yes.
_WIDEST = 64


@dataclass(order=True)
class Place:
    rank: int
    # Start-time fair queueing: a flow's calls are spaced by their tokens, so flows share the quota evenly.
    tag: int
    arrival: int
    # Called, from any thread, when the place may have come to the front.
    wake: Callable[[], None] = field(compare=False)


class WaitingRoom:
    def __init__(self) -> None:
        self._reset()
        reset_after_fork(self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._places: list[Place] = []
        self._width = _WIDEST
        self._arrivals = itertools.count()
        self._served_tag: dict[int, int] = {}
        self._flow_end: dict[tuple[int, str], int] = {}

    @contextmanager
    def join(self, rank: int, flow: str, tokens: int, wake: Callable[[], None]) -> Iterator[Place]:
        with self._lock:
            tag = max(self._served_tag.get(rank, 0), self._flow_end.get((rank, flow), 0))
            end = self._flow_end[rank, flow] = tag + max(tokens, 1)
            place = Place(rank, tag, next(self._arrivals), wake)
            bisect.insort(self._places, place)
        try:
            yield place
        finally:
            with self._lock:
                index = bisect.bisect_left(self._places, place)
                del self._places[index]
                if index < self._width:
                    self._served_tag[rank] = max(self._served_tag.get(rank, 0), tag)
                if self._flow_end.get((rank, flow)) == end:
                    del self._flow_end[rank, flow]
                for front in self._places[: self._width]:
                    front.wake()

    def is_open(self) -> bool:
        """Whether a newcomer could ask at once without passing anyone."""
        return len(self._places) < self._width

    def granted(self) -> None:
        self._width = min(self._width + 1, _WIDEST)

    def refused(self) -> None:
        self._width = 1

    def is_turn(self, place: Place) -> bool:
        with self._lock:
            return bisect.bisect_left(self._places, place) < self._width
