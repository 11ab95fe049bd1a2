"""Usage, cost, revenue and margin by customer, model and period."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from datetime import date
from decimal import Decimal
from itertools import groupby
from typing import Literal, NamedTuple, TextIO

import msgpack

from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.ledger import checks
from tokenpace.limiter.ledger.calendar import FOREVER, to_date, to_day
from tokenpace.limiter.store import Store

Grouping = Literal["day", "month", "total"]

_LABELS = {"day": "%Y-%m-%d", "month": "%Y-%m", "total": "total"}
# What a spreadsheet would run as a formula, and the quote itself so that two ids never come out alike.
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠']")


class UsageRow(NamedTuple):
    """`cost_usd` and `margin_usd` are None if any call had no known price; `known_cost_usd` covers the others."""

    period: str
    customer: str
    entitlement: str
    model: str | None
    # From here to `thinking_tokens`, the order is that of the counters in lua/lib/record.lua.
    calls: int
    used: int
    granted: int
    overage: int
    estimated_calls: int
    estimated_used: int
    unpriced_calls: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    thinking_tokens: int
    known_cost_usd: Decimal
    cost_usd: Decimal | None
    revenue_usd: Decimal
    margin_usd: Decimal | None


def usage_rows(
    store: Store, customer: str | None, since: date | None, until: date | None, by: Grouping
) -> Iterator[UsageRow]:
    """One period at a time, so memory follows the customers of one period and not the length of the history."""
    if by not in _LABELS:
        raise InvalidRequest(f"by must be one of {', '.join(_LABELS)}; got {by!r}")
    if not (isinstance(since, date | None) and isinstance(until, date | None)):
        raise InvalidRequest(f"since and until must be datetime.date objects; got {since!r:.60} and {until!r:.60}")
    if since and until and since > until:
        raise InvalidRequest(f"since ({since}) is after until ({until})")
    pattern = "*" if customer is None else re.sub(r"[\\*?\[\]]", r"\\\g<0>", checks.name("customer", customer)) + "\t*"
    first, last = to_day(since) if since else 0, to_day(until) if until else FOREVER
    with store.reachable():
        days = [int(day) for day in store.redis.zrangebyscore(store.key("usage"), first, last)]
    periods = groupby(days, lambda day: to_date(day).strftime(_LABELS[by]))
    return (row for label, group in periods for row in _period_rows(store, label, group, pattern))


def write_csv(rows: Iterable[UsageRow], file: TextIO) -> None:
    writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(UsageRow._fields)
    writer.writerows(map(_cell, row._replace(model=row.model or "")) for row in rows)


def write_json(rows: Iterable[UsageRow], file: TextIO) -> None:
    file.write("[")
    for index, row in enumerate(rows):
        file.write(f"{',' if index else ''}\n{json.dumps(row._asdict(), default=float, ensure_ascii=False)}")
    file.write("\n]\n")


def _period_rows(store: Store, label: str, days: Iterable[int], pattern: str) -> Iterator[UsageRow]:
    sums: dict[bytes, list[int]] = {}
    for day in days:
        for field, packed in _day(store, day, pattern).items():
            counters = [int(each) for each in msgpack.unpackb(packed)]
            sums[field] = [a + b for a, b in zip(sums[field], counters, strict=True)] if field in sums else counters
    for field, (*counts, cost_nano, revenue_nano) in sorted(sums.items()):
        customer, entitlement, model = field.decode().split("\t")
        cost, revenue = Decimal(cost_nano) / checks.NANO, Decimal(revenue_nano) / checks.NANO
        row = UsageRow._make(
            [label, customer, entitlement, model or None, *counts, cost, cost, revenue, revenue - cost]
        )
        yield row._replace(cost_usd=None, margin_usd=None) if row.unpriced_calls else row


def _day(store: Store, day: int, pattern: str) -> dict[bytes, bytes]:
    # A scan may give a field twice, hence the dict.
    rows: dict[bytes, bytes] = {}
    cursor = None
    while cursor != 0:
        command = ("HSCAN", store.key("usage", str(day)), cursor or 0, "MATCH", pattern, "COUNT", 1000)
        with store.reachable():
            cursor, page = store.redis.execute_command(*command, NEVER_DECODE=True)
        rows.update(page)
    return rows


def _cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    if isinstance(value, Decimal):
        return f"{value:f}"
    return "unknown" if value is None else value
