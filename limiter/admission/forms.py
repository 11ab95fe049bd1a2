"""What a caller hands to the gates, and what it gets back."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenpace.limiter.estimators import Features
from tokenpace.limiter.ledger import Hold, HoldSize
from tokenpace.limiter.pacer import Booking, EarlierRefusal, Pushback, QuotaId
from tokenpace.limiter.pricing import STANDARD, Terms
from tokenpace.limiter.usage import Usage


class BudgetNeed(NamedTuple):
    """What a call needs of the ledger."""

    customer: str | None
    entitlement: str | None
    model: str | None
    size: HoldSize
    # Describes the call to the hold estimator, whose prediction is kept from `floor` to `ceiling`.
    context: Mapping[str, Any]
    floor: int = 0
    ceiling: int | None = None
    member: str | None = None
    tags: Mapping[str, str] | None = None


class QuotaNeed(NamedTuple):
    """What a call needs of the pacer. `tokens` is its expected input, and `cautious` that plus the usual error."""

    quota: QuotaId
    tokens: int
    cautious: int | None = None
    lane: str = "default"
    # What sets the call apart from ordinary ones, such as a tool. A kind that is refused backs off by itself.
    kind: str | None = None
    output_max: int | None = None
    terms: Terms = STANDARD
    # How many requests the provider counts for it.
    requests: int = 1
    # The model that is called, if it draws on another's quota; and see `Booking`.
    model: str | None = None
    turns_of: QuotaId | None = None


@dataclass(frozen=True, slots=True)
class Demand:
    """One call, before the gates. It skips a gate of which it needs nothing."""

    budget: BudgetNeed | None = None
    quota: QuotaNeed | None = None
    # Names the hold and the slot, so that a repeat of any step takes no second one.
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    since: float = field(default_factory=time.monotonic)


class Admission(NamedTuple):
    """Leave to send one call now."""

    id: str
    # None also for a hold of which only the id is known, as a dead worker's.
    hold: Hold | None
    booking: Booking | None = None
    waited_s: float = 0.0
    has_hold: bool = True


class CountedInput(NamedTuple):
    """The provider's count of a request, for the input estimator to learn from."""

    model: str
    features: Features
    tokens: int
    estimated: int


class Outcome(NamedTuple):
    """What became of an admitted call."""

    # What to charge. None releases the hold.
    used: int | Usage | None = None
    # Unset, the ledger works it out from the hold.
    cost_nano: int | None = None
    # `used` is not the provider's own figure.
    is_estimate: bool = False
    task_id: str | None = None
    # False gives the slot back. Otherwise the quota counts `counted`, or with none the size that was booked.
    was_sent: bool = True
    counted: Usage | None = None
    # How long after its slot the request left.
    late_s: float = 0.0
    pushback: Pushback | None = None
    earlier_refusal: EarlierRefusal | None = None
    # What the estimators may learn from.
    context: Mapping[str, Any] | None = None
    counted_input: CountedInput | None = None
