"""`infer.delay(...)` and `embed.delay(...)`: Gemini calls through the ledger and the pacer."""

from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.tasks.application import App
from tokenpace.tasks.broker.memory import RedisFull, ResultDropped
from tokenpace.tasks.errors import BudgetExceeded, InvalidRequest, Overloaded, ProviderError

app = App()
infer, embed = app.infer, app.embed

__all__ = [
    "App",
    "BudgetExceeded",
    "InvalidRequest",
    "Overloaded",
    "ProviderError",
    "RedisFull",
    "RedisUnavailable",
    "ResultDropped",
    "app",
    "embed",
    "infer",
]
