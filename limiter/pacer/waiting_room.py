"""The order in which one process's callers ask Redis for a slot.

While the quota is full only the first of them asks, so Redis's load does not depend on how many wait.
"""

import asyncio
import bisect
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from tokenpace.limiter.pacer.booking import Answer
from tokenpace.limiter.store.forks import reset_after_fork

# How many callers may ask at once while every answer is yes.
_WIDEST = 64


@dataclass(order=True)
class Place:
    """One call's place in the line."""

    rank: int
    # The customer's own virtual time (see lua/lib/turns.lua), so that one who was idle passes this process's backlog.
    turn: float
    arrival: int
    tokens: int = field(compare=False)
    # It may ask once out of turn, since it fits a gap that the call at the front cannot use.
    overtakes: bool = field(compare=False, default=False)
    # Set when the place may have come to the front.
    moved: asyncio.Event = field(compare=False, default_factory=asyncio.Event)

    async def wait(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self.moved.wait()
        self.moved.clear()


class WaitingRoom:
    def __init__(self) -> None:
        self._reset()
        reset_after_fork(self._reset)

    def _reset(self) -> None:
        self._places: list[Place] = []
        self._width = _WIDEST
        self.last_refusal: Answer | None = None
        self._arrivals = itertools.count()

    @contextmanager
    def join(self, rank: int, turn: float, tokens: int) -> Iterator[Place]:
        bisect.insort(self._places, place := Place(rank, turn, next(self._arrivals), tokens))
        try:
            yield place
        finally:
            del self._places[bisect.bisect_left(self._places, place)]
            for front in self._places[: self._width]:
                front.moved.set()

    def is_open(self) -> bool:
        """Whether a newcomer could ask at once without passing anyone."""
        return len(self._places) < self._width

    def is_turn(self, place: Place) -> bool:
        return place.overtakes or bisect.bisect_left(self._places, place) < self._width

    def granted(self, answer: Answer) -> None:
        """Let as many ask together as the pacer has room for, so that a distant Redis does not set the pace."""
        totals = itertools.accumulate(place.tokens for place in self._places[:_WIDEST])
        fitting = sum(total <= answer.more for total in totals)
        self._width, self.last_refusal = min(max(self._width + 1, fitting), _WIDEST), None

    def refused(self, answer: Answer) -> None:
        self._width, self.last_refusal = 1, answer

    def offer_gap(self, front: Place, gap: int) -> None:
        """Let the largest call of the same lane that fits go first. Tiny ones would only keep the gap from growing."""
        nearest = self._places[:_WIDEST]
        fitting = [place for place in nearest if place.rank == front.rank and front.tokens / 20 < place.tokens <= gap]
        if (best := max(fitting, key=lambda place: place.tokens, default=None)) is not None and best is not front:
            best.overtakes = True
            best.moved.set()
