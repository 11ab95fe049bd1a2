"""What `infer` and `embed` raise. Results that release 0.1.0 stored in Redis name these classes by this module."""

from tokenpace.gemini.errors import BudgetExceeded, InvalidRequest, Overloaded, ProviderError

__all__ = ["BudgetExceeded", "InvalidRequest", "Overloaded", "ProviderError"]
