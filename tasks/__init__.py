"""`infer.delay(...)`: a Gemini call through the ledger and the pacer."""

from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.tasks.application import App
from tokenpace.tasks.errors import BudgetExceeded, InvalidRequest, ProviderError

app = App()
infer = app.infer

__all__ = ["App", "BudgetExceeded", "InvalidRequest", "ProviderError", "RedisUnavailable", "app", "infer"]
