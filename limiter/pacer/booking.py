"""What a caller asks of the pacer, and what it can be told."""

import uuid
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.pacer.quota import QuotaId

# Most urgent first.
LANES = ("interactive", "default", "bulk")


def lane_rank(lane: object) -> int:
    if not isinstance(lane, str) or lane not in LANES:
        raise InvalidRequest(f"lane must be one of {', '.join(LANES)}")
    return LANES.index(lane)


@dataclass
class Booking:
    """One call that wants a slot. `tokens` is its expected input, and `cautious` that plus the usual error."""

    quota: QuotaId
    tokens: int
    cautious: int | None = None
    lane: str = "default"
    customer: str = ""
    # What sets the call apart from ordinary ones, such as a tool. A kind that is refused backs off by itself.
    kind: str | None = None
    # Its place among the lane's customers, once `turn_step` has run.
    turn: dict[str, Any] | None = None
    # A model with several endpoints has one order of customers for them all, kept under this quota.
    turns_of: QuotaId | None = None
    requests: int = 1
    output_max: int | None = None
    input_nano: int | None = None
    nano_per_output: float | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    # When it began to wait, by the store's monotonic clock.
    since: float | None = None


class Answer(NamedTuple):
    """The pacer's reply to a booking.

    `go`: start now. `booked`: sleep, then ask again to confirm. `full` or `parked`: ask again later.
    """

    verdict: Literal["go", "booked", "full", "parked"]
    wait_s: float = 0.0
    reason: str = ""
    # A call of up to this many tokens could go while this one waits for room.
    gap: int = 0
    # After a booking: about how many more tokens could be booked now.
    more: float = 0.0


class KindWait(NamedTuple):
    """A kind of call is backing off. With `has_turn`, go on after the wait; otherwise ask again then."""

    wait_s: float
    has_turn: bool
    # It has been refused for `give_up_after` while others got through.
    is_hopeless: bool
    # Of its last refusal.
    detail: str
    status: int | None


class Outlook(NamedTuple):
    """What a call would find at a quota. `lua/outlook.lua` explains the fields."""

    tpm: float
    factor: float
    window_s: float
    wait_s: float
    room: float
    rpm: float | None = None
    rpd: float | None = None
    stopped: str | None = None


class EarlierRefusal(NamedTuple):
    """What a task met before it was answered, and when by Redis's clock."""

    action: str
    reason: str
    counted: bool
    at: float
    # The answer may have come from another.
    quota: QuotaId | None = None


class Pushback(NamedTuple):
    """A provider's refusal, as what the fleet should do about it. `lua/refused.lua` explains the actions."""

    action: Literal["window", "overload", "daily", "probe"]
    reason: str
    detail: str = ""
    status: int | None = None
    delay_s: float | None = None
    meter: Literal["tpm", "rpm"] | None = None
    limit: int | None = None
    # The call failed at the provider, yet may have used quota.
    counted: bool = False
    blame: Literal["worker", "task", "kind", "quota"] = "quota"
    # The task had not been refused before.
    is_first: bool = True
