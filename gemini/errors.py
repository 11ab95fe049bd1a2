"""What a call to Gemini can raise. Results that are stored in Redis name `ProviderError` by this module."""

from tokenpace.limiter.errors import BudgetExceeded, InvalidRequest, Overloaded, ProviderError

__all__ = ["BudgetExceeded", "InvalidRequest", "Overloaded", "ProviderError"]
