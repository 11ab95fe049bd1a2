"""Keeping the holds of a live process from expiring."""

import logging
import threading
import time

import redis

from tokenpace.config import Settings
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.forks import reset_after_fork
from tokenpace.limiter.ledger import Ledger

logger = logging.getLogger(__name__)


class Renewer:
    """One daemon thread renews every hold that was added, and ends when none is left."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._ledger = ledger
        # Two renewals in a row can fail before a hold expires.
        self._every_s = settings.hold_ttl / 4
        self._reset()
        reset_after_fork(self._reset)

    def _reset(self) -> None:
        # The garbage collector may close a stream, and so end its hold, in a thread that has the lock.
        self._lock = threading.RLock()
        self._ids: set[str] = set()
        self._is_running = False

    def add(self, hold_id: str) -> None:
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._run, name="tokenpace-renewer", daemon=True).start()
                self._is_running = True
            self._ids.add(hold_id)

    def discard(self, hold_id: str) -> None:
        with self._lock:
            self._ids.discard(hold_id)

    def _run(self) -> None:
        renewed = True
        while True:
            time.sleep(self._every_s if renewed else min(self._every_s, 1.0))
            with self._lock:
                if not (ids := list(self._ids)):
                    self._is_running = False
                    return
            try:
                self._ledger.renew(ids)
                renewed = True
            except (RedisUnavailable, redis.RedisError) as error:
                if renewed:
                    logger.warning("Could not renew %d holds, and will keep trying: %s", len(ids), error)
                renewed = False
