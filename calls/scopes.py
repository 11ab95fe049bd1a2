"""`scope`: the options of the gated client's calls, carried by the thread's or the task's context."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from tokenpace.calls.options import OPTION_NAMES, CallOptions, check_keywords

Keywords = Mapping[str, Any]

# From the outermost to the innermost.
OPEN_SCOPES: ContextVar[tuple[Keywords, ...]] = ContextVar("tokenpace_scopes", default=())
# They name something of one customer's, so they do not pass to another.
_CUSTOMERS_OWN = ("entitlement", "member")


@contextmanager
def scope(**options: Any) -> Iterator[None]:
    """Say who pays for the `Client`'s calls in this block, and how they wait. The keywords are those of `infer`."""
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


def options_in_scope(defaults: Keywords) -> CallOptions:
    merged: dict[str, Any] = {}
    for inner in (defaults, *OPEN_SCOPES.get()):
        if merged.get("customer") not in (None, inner.get("customer", merged.get("customer"))):
            merged = {name: value for name, value in merged.items() if name not in _CUSTOMERS_OWN}
        for name, value in inner.items():
            # Tags add up.
            merged[name] = (merged.get(name) or {}) | value if isinstance(value, dict) else value
    return _options(merged)


def _options(keywords: Keywords) -> CallOptions:
    return CallOptions(**{name: value for name, value in keywords.items() if value is not None})
