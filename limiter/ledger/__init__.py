"""The ledger, which protects each customer's budget."""

from tokenpace.limiter.ledger.checks import UNLIMITED, validate_customer
from tokenpace.limiter.ledger.events import Consumer, Event, EventsLost
from tokenpace.limiter.ledger.export import UsageRow
from tokenpace.limiter.ledger.ledger import HoldSize, Ledger
from tokenpace.limiter.ledger.results import Balance, Denial, Hold, Settlement, Spend, Totals, UnknownOutcome

__all__ = [
    "UNLIMITED",
    "Balance",
    "Consumer",
    "Denial",
    "Event",
    "EventsLost",
    "Hold",
    "HoldSize",
    "Ledger",
    "Settlement",
    "Spend",
    "Totals",
    "UnknownOutcome",
    "UsageRow",
    "validate_customer",
]
