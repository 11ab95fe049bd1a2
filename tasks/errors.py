"""What `infer` raises. Each keeps its class and fields across Celery."""

from tokenpace.config import TokenpaceError
from tokenpace.limiter.errors import BudgetExceeded, InvalidRequest


class ProviderError(TokenpaceError):
    """The provider gave no usable answer, and another try would not help or none is left."""

    # What went wrong, such as "zero_quota", "timeout" or "stream_broken"; docs/api.md lists them.
    kind: str
    status: int | None
    attempts: int


__all__ = ["BudgetExceeded", "InvalidRequest", "ProviderError"]
