"""What `infer` and `embed` raise. Each keeps its class and fields across Celery."""

from tokenpace.gemini.errors import ProviderError
from tokenpace.limiter.errors import BudgetExceeded, InvalidRequest, Overloaded

__all__ = ["BudgetExceeded", "InvalidRequest", "Overloaded", "ProviderError"]
