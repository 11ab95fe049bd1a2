"""Checking what callers pass in, before anything reaches Redis."""

import numbers
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tokenpace.config.fields import parse_duration
from tokenpace.config.policy import MAX_AMOUNT, MAX_USD, Shares, check_name
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.usage import Usage

UNLIMITED, ERASED = "(unlimited)", "(erased)"
NANO = 10**9

_LONGEST_S = 50 * 365 * 86400
_MOST_TAGS, _MOST_TAG_BYTES = 10, 512
_SHARES: TypeAdapter[list[float]] = TypeAdapter(Shares)


def name(what: str, text: object) -> str:
    try:
        return check_name(text)
    except ValueError as error:
        raise InvalidRequest(f"{what} {error}; got {text!r:.60}") from None


def optional_name(what: str, text: object) -> str | None:
    return None if text is None else name(what, text)


def validate_customer(customer: object) -> str:
    """The id under which the customer is kept. None is the built-in unlimited account."""
    if customer == UNLIMITED:
        raise InvalidRequest(f"customer {UNLIMITED!r} is reserved for calls that name no customer")
    if customer == ERASED:
        raise InvalidRequest(f"customer {ERASED!r} is reserved for the use of customers who were erased")
    return UNLIMITED if customer is None else name("customer", customer)


def member(given: object, customer: object) -> str | None:
    if given is not None and customer is None:
        raise InvalidRequest("a member is a user inside a customer, so name the customer too")
    return optional_name("member", given)


def tags(given: object) -> dict[str, str]:
    """Check a call's tags. Whole numbers become text."""
    if not isinstance(given, Mapping):
        raise InvalidRequest(f'tags must be a dict such as {{"feature": "chat"}}, not a {type(given).__name__}')
    if len(given) > _MOST_TAGS:
        raise InvalidRequest(f"a call may have {_MOST_TAGS} tags, and this one has {len(given):,}")
    found = {}
    for key, value in given.items():
        text = str(value) if type(value) is int and abs(value) < 10**30 else value
        found[name("a tag's key", key)] = text if text == "" else name(f"the tag {key!r}", text)
    if (size := sum(len(text.encode()) for pair in found.items() for text in pair)) > _MOST_TAG_BYTES:
        raise InvalidRequest(f"a call's tags may come to {_MOST_TAG_BYTES} bytes, and these come to {size:,}")
    return found


def shares(given: object) -> list[float]:
    try:
        return _SHARES.validate_python(given)
    except ValidationError:
        raise InvalidRequest(f"warn_at must be up to 10 shares, such as [0.8, 1.0]; got {given!r:.60}") from None


def amount(what: str, value: Any) -> int:
    if type(value) is int and 0 <= value <= MAX_AMOUNT:
        return value
    if not (_within(value, MAX_AMOUNT) and value == int(value)):
        raise InvalidRequest(f"{what} must be a whole number from 0 to {MAX_AMOUNT:,}; got {value!r:.60}")
    return int(value)


def optional_amount(what: str, value: object) -> int | None:
    return None if value is None else amount(what, value)


def count_or_zero(value: Any) -> int:
    """Check a figure that a caller need not give. It may be any kind of number, such as NumPy's."""
    if type(value) is int and 0 <= value <= MAX_AMOUNT:
        return value
    return round(float(value)) if _within(value, MAX_AMOUNT) else 0


def usage(counts: Usage) -> Usage:
    """Check a `Usage`. Providers leave out any count that they like, so None counts as zero."""
    return Usage._make(0 if count is None else amount("a token count", count) for count in counts)


def used(what: str, value: int | Usage) -> int | Usage:
    if not isinstance(value, Usage):
        return amount(what, value)
    amount(what, (counts := usage(value)).total)
    return counts


def nano(what: str, usd: Any) -> int:
    if not _within(usd, MAX_USD):
        raise InvalidRequest(f"{what} must be a number of USD from 0 to {MAX_USD:,}; got {usd!r:.60}")
    return round(Decimal(str(float(usd))) * NANO)


def lifetime_us(expires_in: float | str | None) -> int | None:
    if expires_in is None:
        return None
    try:
        seconds = parse_duration(expires_in)
    except ValueError as error:
        raise InvalidRequest(f"expires_in: {error}") from None
    if seconds > _LONGEST_S:
        raise InvalidRequest("expires_in is a duration of at most 50 years, not a date; leave it out for no expiry")
    return round(seconds * 1e6)


def _within(value: Any, most: int) -> bool:
    if isinstance(value, Decimal):
        return value.is_finite() and 0 <= value <= most
    return not isinstance(value, bool) and isinstance(value, numbers.Real) and not value < 0 and value <= most
