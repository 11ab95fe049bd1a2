"""Warnings about a cause that comes back with every call."""

import logging
import math
import time

logger = logging.getLogger("tokenpace.limiter")


class Notices:
    """Logs each message at most once a minute. Messages name settings, not requests, so there are few of them."""

    def __init__(self) -> None:
        self._logged_at: dict[str, float] = {}

    def warn(self, message: str) -> None:
        now = time.monotonic()
        if now - self._logged_at.get(message, -math.inf) >= 60:
            self._logged_at[message] = now
            logger.warning(message)
