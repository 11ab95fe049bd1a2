"""The call engine: one `step` sizes, admits, sends and finishes every call, whichever entry point it came through.

It knows neither Celery nor any provider's SDK. A wire format plugs in as a `Protocol`.
"""

from tokenpace.calls.scopes import scope

__all__ = ["scope"]
