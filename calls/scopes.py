"""`scope`: who pays for the calls in a block and how they wait, carried by the thread's or the task's context."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from tokenpace.calls.options import OPTION_NAMES, CallOptions, check_keywords
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.scopes import OPEN_SCOPES, Keywords, in_scope

_NO_PAYER = (
    "no scope says who pays for this call. Make it inside scope(customer=...), which a thread must open for itself; "
    "or use Client(customer=None) to put such calls on the unlimited account"
)


@contextmanager
def scope(**options: Any) -> Iterator[None]:
    """Say who pays for the calls in this block, and how they wait. The keywords are those of `infer`."""
    token = OPEN_SCOPES.set((*OPEN_SCOPES.get(), checked_keywords("scope", options)))
    try:
        yield
    finally:
        # A server may run each step of a generator in a context of its own, and the first is gone by now.
        with suppress(ValueError):
            OPEN_SCOPES.reset(token)


def checked_keywords(taker: str, options: Keywords) -> Keywords:
    check_keywords(taker, options, OPTION_NAMES, f"it takes {', '.join(OPTION_NAMES)}")
    given = {name: dict(value) if isinstance(value, Mapping) else value for name, value in options.items()}
    # The customer may be named by another scope.
    _options({"customer": "any"} | {name: value for name, value in given.items() if value is not None})
    return given


def options_in_scope(defaults: Keywords, *, needs_payer: bool) -> CallOptions:
    """With `needs_payer`, a call is refused unless a customer is named for it, be that None."""
    keywords = in_scope({}, defaults)
    if needs_payer and "customer" not in keywords:
        raise InvalidRequest(_NO_PAYER, kind="no_customer")
    return _options(keywords)


def _options(keywords: Keywords) -> CallOptions:
    return CallOptions(**{name: value for name, value in keywords.items() if value is not None})
