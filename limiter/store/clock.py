"""This process's part in keeping the fleet's clock steady. `lua/chain.lua` has the rules."""

import statistics
import time
from typing import NamedTuple

# Both count while the machine sleeps, and neither can be set.
_TICKING = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
# How long scripts may go by this process's copy of the offset, which saves each of them a command.
_TRUSTED_US = 500_000


def ticks_us() -> int:
    return time.clock_gettime_ns(_TICKING) // 1000


class _Reading(NamedTuple):
    steady_us: int
    offset_us: int
    # In ticks.
    asked_us: int
    answered_us: int
    compared_us: int


class FleetClock:
    """The steady clock is Redis's clock plus an offset, which takes up every step that Redis's clock makes."""

    def __init__(self) -> None:
        self._last: _Reading | None = None

    def hint(self, asked_us: int) -> list[int | bool] | None:
        """The clock hint for a script: what the steady clock should show, and how long ago this process read it."""
        if (last := self._last) is None:
            return None
        age_us = asked_us - last.asked_us
        return [last.steady_us + age_us, age_us, last.offset_us, asked_us - last.compared_us < _TRUSTED_US]

    def update(self, asked_us: int, steady_us: int, offset_us: int, was_compared: bool) -> None:
        compared_us = asked_us if was_compared or self._last is None else self._last.compared_us
        self._last = _Reading(steady_us, offset_us, asked_us, ticks_us(), compared_us)

    @property
    def offset_s(self) -> float:
        """How far the steady clock is ahead of Redis's own, as of the last script."""
        return self._last.offset_us / 1e6 if self._last else 0.0

    def steady(self) -> float:
        """The steady clock in seconds.

        It is counted on from the last script, so a script must have run. It is never ahead.
        """
        last = self._last
        assert last is not None
        return (last.steady_us + ticks_us() - last.answered_us) / 1e6

    def date(self) -> float:
        """The date in epoch seconds. It is the median of three clocks, so that one wrong clock does no harm."""
        steady = self.steady()
        return statistics.median([steady, steady - self.offset_s, time.time()])
