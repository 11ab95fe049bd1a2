"""Days as the ledger counts them: local days since 1970-01-01. Lua finds the day and the period from Redis's clock."""

import functools
import struct
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

FOREVER = 10**6

_EPOCH = date(1970, 1, 1)
_YEAR_2020_S, _YEAR_2100_S, _WEEK_S = 1_577_836_800, 4_102_444_800, 7 * 86400


def to_date(day: int) -> date:
    return _EPOCH + timedelta(days=day)


def to_day(when: date) -> int:
    return when.toordinal() - _EPOCH.toordinal()


def starts_at(day: int, timezone: str) -> float | None:
    """Epoch seconds at the start of the day, or None for the end of a period that has none."""
    return None if day == FOREVER else datetime.combine(to_date(day), time(), ZoneInfo(timezone)).timestamp()


@functools.cache
def offset_table(timezone: str) -> bytes:
    """The zone's offsets for this century, so that the caller's own clock plays no part in choosing the period."""
    zone = ZoneInfo(timezone)

    def offset_s(at_s: int) -> int:
        return int((datetime.fromtimestamp(at_s, zone).utcoffset() or timedelta()).total_seconds())

    changes = [(0, offset_s(_YEAR_2020_S))]
    for high in range(_YEAR_2020_S, _YEAR_2100_S, _WEEK_S):
        if offset_s(high) != changes[-1][1]:
            low = high - _WEEK_S
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if offset_s(middle) == changes[-1][1] else (low, middle)
            changes.append((high, offset_s(high)))
    return b"".join(struct.pack(">Ii", *change) for change in changes)
