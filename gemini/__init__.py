"""Gemini: its wire formats for the call engine, and the gated `Client`."""

from typing import TYPE_CHECKING, Any

from tokenpace.calls.scopes import scope
from tokenpace.gemini.errors import BudgetExceeded, InvalidRequest, Overloaded, ProviderError

if TYPE_CHECKING:
    from tokenpace.gemini.sdk.client import Client

__all__ = ["BudgetExceeded", "Client", "InvalidRequest", "Overloaded", "ProviderError", "scope"]


def __getattr__(name: str) -> Any:
    """Import the client at its first use.

    The SDK is slow to load, and a process that only sends tasks has no use for it.
    """
    if name != "Client":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tokenpace.gemini.sdk.client import Client

    return Client
