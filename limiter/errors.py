"""Errors that the limiter raises."""

from tokenpace.config import TokenpaceError


class InvalidRequest(TokenpaceError, ValueError):
    """The call can never succeed as it stands. Nothing was sent or charged."""


class BudgetExceeded(TokenpaceError):
    """The customer's budget has no room for the call. Its fields are those of `Denial`."""


class RedisUnavailable(TokenpaceError):
    """Redis is away or refuses writes. The operation is safe to repeat."""
