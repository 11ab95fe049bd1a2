"""A worker's heartbeat: it keeps its own leases, and brings back what dead workers left."""

import logging
import threading
import time
from contextlib import suppress

from tokenpace.limiter import Limiter
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.pacer import PacerControl
from tokenpace.tasks.broker import Inbox
from tokenpace.tasks.broker.memory import TIGHT, WORKERS_WAIT, drop_read_results, redis_memory
from tokenpace.tasks.waits import Waits

logger = logging.getLogger(__name__)

_CHORES_EVERY_S = 5.0


class Upkeep:
    def __init__(self, limiter: Limiter, inbox: Inbox, name: str, waits: Waits) -> None:
        self._waits = waits
        self._limiter = limiter
        self._control = PacerControl(limiter.store, limiter.settings)
        self._inbox = inbox
        self._name = name
        self._lease_s = limiter.settings.worker.recover_after
        self._heard_at = self._in_touch_since = self._chores_at = -float("inf")
        self._is_away = self._was_out = False
        self._overruled: set[str] = set()

    def run(self, stop: threading.Event) -> None:
        while True:
            try:
                self._beat()
            except RedisUnavailable as error:
                if not self._is_away:
                    logger.warning("%s. No call will start until it is back.", error)
                self._is_away = True
            except Exception:
                logger.exception("The heartbeat failed")
            if stop.wait(min(self._lease_s / 8, 1.0)):
                break
        with suppress(RedisUnavailable):
            self._inbox.heartbeat(None, recover=False)

    def _beat(self) -> None:
        # After an outage every lease may have lapsed, so live workers get time to renew before any counts as dead.
        grace_s = self._lease_s / 3
        now = time.monotonic()
        if self._is_away or now - self._heard_at > grace_s:
            self._in_touch_since = now
        self._mind_memory()
        recovered = self._inbox.heartbeat(self._name, recover=now - self._in_touch_since > grace_s)
        if recovered:
            logger.warning("Brought back %d tasks whose worker stopped answering", recovered)
        if self._was_out != (health := self._inbox.health).is_out:
            self._was_out = health.is_out
            logger.warning(
                f"Leaving tasks to the other workers: {health.fault}" if health.is_out else "Taking tasks again"
            )
        if self._is_away:
            logger.warning("Redis is back")
        self._heard_at, self._is_away = now, False
        self._waits.end_overdue()
        if now - self._chores_at > _CHORES_EVERY_S:
            self._chores_at = now
            self._limiter.ledger.sweep()
            self._offer_quotas()

    def _mind_memory(self) -> None:
        """It comes before the heartbeat, which a Redis that is quite full refuses."""
        store = self._limiter.store
        used_bytes, limit_bytes = drop_read_results(store, self._limiter.settings)
        if used_bytes > limit_bytes * TIGHT:
            self._limiter.ledger.shed(limit_bytes)
        is_full = used_bytes > limit_bytes * WORKERS_WAIT and redis_memory(store).is_holding_workers
        if is_full != self._inbox.is_redis_full:
            logger.warning(
                "Unread results fill Redis, so no task is taken. Read or forget() them, or raise maxmemory."
                if is_full
                else "Redis has room again"
            )
        self._inbox.is_redis_full = is_full

    def _offer_quotas(self) -> None:
        overruled = {model for model in self._limiter.settings.models if not self._control.offer_file(model)}
        for model in overruled - self._overruled:
            logger.warning(
                "The fleet's quota for %r comes from an operator or a newer file, not from this worker's; "
                "`tokenpace status` shows it",
                model,
            )
        self._overruled = overruled
