"""The scopes that are open in this thread or task. Every entry point reads them to learn who pays for a call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Keywords = Mapping[str, Any]

# From the outermost to the innermost.
OPEN_SCOPES: ContextVar[tuple[Keywords, ...]] = ContextVar("tokenpace_scopes", default=())
# They name something of one customer's, so they do not pass to another.
_CUSTOMERS_OWN = ("entitlement", "member")


def in_scope(own: Keywords, defaults: Keywords | None = None) -> dict[str, Any]:
    """A call's keywords: its `own` that are not None, over those of the open scopes, over the `defaults`."""
    merged: dict[str, Any] = {}
    stated = {name: value for name, value in own.items() if value is not None}
    for inner in (defaults or {}, *OPEN_SCOPES.get(), stated):
        if merged.get("customer") not in (None, inner.get("customer", merged.get("customer"))):
            merged = {name: value for name, value in merged.items() if name not in _CUSTOMERS_OWN}
        for name, value in inner.items():
            adds_up = name == "tags" and isinstance(value, Mapping)
            merged[name] = {**(merged.get(name) or {}), **value} if adds_up else value
    return merged


@contextmanager
def no_scope() -> Iterator[None]:
    token = OPEN_SCOPES.set(())
    try:
        yield
    finally:
        OPEN_SCOPES.reset(token)
