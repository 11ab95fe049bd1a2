"""Reading the ledger's events, from where a named consumer stopped."""

import json
import logging
import math
import time
from decimal import Decimal
from typing import Any, NamedTuple

from tokenpace.config import TokenpaceError
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.ledger import checks
from tokenpace.limiter.ledger.calendar import to_date
from tokenpace.limiter.store import Store
from tokenpace.limiter.store.scripts import LuaTable, Script, Step, ignore

logger = logging.getLogger(__name__)

_REGISTER, _ACKNOWLEDGE = Script(__file__, "register"), Script(__file__, "acknowledge")
_MOST_CONSUMERS = 100
_WARNING_GAP_S = 60.0
_TEXT_FIELDS = frozenset({"model", "hold", "task_id", "key", "reason", "member"})
_TOKEN_COUNTS = ("input_tokens", "cached_tokens", "output_tokens", "thinking_tokens")


class EventsLost(TokenpaceError):
    """The consumer fell further behind than `retention.unread_events`. `lost` says how many events it missed."""


class Event(NamedTuple):
    """`id` is unique, and serves as an idempotency key. `data` holds the fields of the event's type."""

    id: str
    seq: int
    type: str
    at: float
    customer: str
    entitlement: str
    data: dict[str, Any]


class Consumer:
    """A named reader. `read` gives the same events until they are acknowledged, so each arrives at least once."""

    def __init__(self, store: Store, name: str) -> None:
        self.name = checks.name("consumer", name)
        self._store = store
        self._position()

    def read(self, count: int = 100) -> list[Event]:
        """The oldest events that are not yet acknowledged. Raises `EventsLost` until `skip_lost` is called."""
        if type(count) is not int or count < 1:
            raise InvalidRequest(f"count must be a whole number above zero; got {count!r:.60}")
        seq, _, last_id = self._position()["cursor"].partition(" ")
        with self._store.reachable():
            entries = self._store.redis.xrange(self._store.key("events"), f"({last_id}", "+", count=count)
        events = [_event(*entry) for entry in entries]
        # A gap can also be events that were erased with their customer.
        if events and events[0].seq > int(seq) + 1 and (lost := self._position()["dropped"] - int(seq)) > 0:
            raise EventsLost(
                f"consumer {self.name!r} fell too far behind and {lost:,} events were dropped; "
                "reconcile from `tokenpace customer export`, then call skip_lost()",
                lost=lost,
            )
        return events

    def ack(self, event: Event) -> None:
        """Mark this event, and all before it, as handled."""
        self._store.run(Step(_ACKNOWLEDGE, {"name": self.name, "seq": event.seq, "id": event.id}, ignore))

    def skip_lost(self) -> None:
        """Accept the loss, and go on from the oldest event that is kept."""
        self._store.run(Step(_ACKNOWLEDGE, {"name": self.name, "seq": self._position()["dropped"]}, ignore))

    def _position(self) -> LuaTable:
        reply: LuaTable = self._store.run(Step(_REGISTER, {"name": self.name, "most": _MOST_CONSUMERS}, dict))
        if "full" in reply:
            raise InvalidRequest(f"there are already {_MOST_CONSUMERS} consumers; reuse a name, or remove one")
        return reply


class Events:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._warned_at = -math.inf

    def consumer(self, name: str) -> Consumer:
        """Register `name` at the oldest event that is kept, or resume it."""
        return Consumer(self._store, name)

    def unread(self) -> dict[str, int]:
        """How far behind each registered consumer is."""
        with self._store.reachable():
            cursors = self._store.redis.hgetall(self._store.key("events:consumers"))
            seq = int(self._store.redis.get(self._store.key("events:seq")) or 0)
        return {name: seq - int(cursor.partition(" ")[0]) for name, cursor in sorted(cursors.items())}

    def remove(self, name: str) -> bool:
        """Stop keeping events for a consumer. False if there is none of that name."""
        with self._store.reachable():
            return bool(self._store.redis.hdel(self._store.key("events:consumers"), checks.name("consumer", name)))

    def warn_lagging(self, name: str, unread: int, most: int) -> None:
        if time.monotonic() - self._warned_at > _WARNING_GAP_S:
            self._warned_at = time.monotonic()
            logger.log(
                logging.ERROR if unread > most else logging.WARNING,
                "Event consumer %r has %d unread events, and those past %d are dropped. "
                "Run it, or remove it with `tokenpace customer consumers --remove`.",
                *(name, unread, most),
            )


def _event(entry_id: str, fields: dict[str, str]) -> Event:
    seq, kind, customer, entitlement = (fields.pop(name) for name in ("seq", "type", "customer", "entitlement"))
    tags, tokens = fields.pop("tags", None), fields.pop("tokens", None)
    data = {name: _value(name, text) for name, text in fields.items()}
    if kind == "meter-changed":
        counts = (
            dict(zip(_TOKEN_COUNTS, map(int, tokens.split()), strict=True)) if tokens else dict.fromkeys(_TOKEN_COUNTS)
        )
        data = {"member": None, "task_id": None, "tags": json.loads(tags or "{}"), **counts, **data}
    return Event(entry_id, int(Decimal(seq)), kind, int(entry_id.partition("-")[0]) / 1000, customer, entitlement, data)


def _value(name: str, text: str) -> Any:
    if not text or name in _TEXT_FIELDS:
        return text or None
    if name == "share":
        return float(text)
    # Redis may write a large number with an exponent.
    number = int(Decimal(text))
    if name == "day":
        return to_date(number).isoformat()
    return bool(number) if name == "estimated" else number
