"""Renewing the holds of a live process, so that they do not expire during a long wait or call."""

import logging
from collections.abc import Iterable

import redis

from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.ledger import Ledger
from tokenpace.limiter.store import Store
from tokenpace.limiter.store.periodic import Periodic

logger = logging.getLogger(__name__)


class Renewer:
    def __init__(self, store: Store, ledger: Ledger, ttl_s: float) -> None:
        self._store, self._ledger, self._ttl_s = store, ledger, ttl_s
        # Renewing this often leaves time for several failures before a hold expires.
        self._every_s = ttl_s / 4
        self._renewed_at, self._is_failing = store.monotonic(), False
        self._holds: Periodic[str, None] = Periodic(min(self._every_s, 1.0), self._renew_if_due)

    def add(self, hold_id: str) -> None:
        self._holds.add(hold_id, None)

    def discard(self, hold_id: str) -> None:
        self._holds.discard(hold_id)

    async def _renew_if_due(self, hold_ids: Iterable[str]) -> None:
        if (now := self._store.monotonic()) - self._renewed_at < self._every_s:
            return
        try:
            for step in self._ledger.renew_steps(list(hold_ids), self._ttl_s):
                await self._store.arun(step)
        except (RedisUnavailable, redis.RedisError) as error:
            if not self._is_failing:
                logger.warning("Could not renew the open holds, and will keep trying: %s", error)
            self._is_failing = True
        else:
            self._renewed_at, self._is_failing = now, False
