"""Waiting for Redis to come back."""

import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from tokenpace.limiter.errors import RedisUnavailable

T = TypeVar("T")


def outlast(operation: Callable[[], T], *, until: threading.Event | None = None) -> T:
    """Repeat an operation for as long as Redis is away, or give up with its error once `until` is set."""
    while True:
        try:
            return operation()
        except RedisUnavailable:
            if until is not None and until.is_set():
                raise
        time.sleep(random.uniform(0.2, 0.8))
