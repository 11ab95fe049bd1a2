"""Access to Redis: connections, Lua operations, the fleet's clock, and the event loop on which calls wait."""

from tokenpace.limiter.store.store import Store, aretry_while_away, literal, retry_while_away, unavailable

__all__ = ["Store", "aretry_while_away", "literal", "retry_while_away", "unavailable"]
