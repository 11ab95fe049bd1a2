"""Gemini: a request in wire form, its size, its reply, one try at it through the gates, and the gated `Client`."""

from typing import TYPE_CHECKING, Any

from tokenpace.gemini.errors import ProviderError
from tokenpace.gemini.scopes import scope
from tokenpace.limiter.errors import BudgetExceeded, InvalidRequest, Overloaded

if TYPE_CHECKING:
    from tokenpace.gemini.client import Client

__all__ = ["BudgetExceeded", "Client", "InvalidRequest", "Overloaded", "ProviderError", "scope"]


def __getattr__(name: str) -> Any:
    """The SDK is slow to load, and a process that only sends tasks has no use for it."""
    if name != "Client":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tokenpace.gemini.client import Client

    return Client
