"""A Celery app that is put together from this package's transport, backend and worker."""

import functools
import threading
from typing import Any

from celery import Celery
from celery.loaders.base import BaseLoader
from kombu import Connection, pools

from tokenpace.limiter.forks import reset_after_fork
from tokenpace.tasks.broker.backend import Backend
from tokenpace.tasks.broker.transport import Channel, OwnConnection, Transport


class _Loader(BaseLoader):  # type: ignore[misc]
    def read_configuration(self, env: str = "") -> dict[str, Any]:
        """CELERY_CONFIG_MODULE belongs to the user's own Celery app."""
        return {}


class OwnRedisApp(Celery):  # type: ignore[misc]
    """Uses tokenpace's Redis whatever CELERY_BROKER_URL says, and keeps its password out of Celery's settings."""

    backend_cls = f"{Backend.__module__}:Backend"

    def __init__(self, name: str) -> None:
        super().__init__(name, set_as_current=False, loader=_Loader, fixups=[])
        reset_after_fork(self._publish_afresh)

    def _connection(self, url: str | None, *args: Any, **options: Any) -> Connection:
        transport = f"{Transport.__module__}:Transport"
        return OwnConnection(transport=transport, transport_options={"app": self, "ack_emulation": False})

    def _publish_afresh(self) -> None:
        """The producers that the parent's other threads were using would never come back to the pool."""
        self._finalize_mutex = threading.RLock()
        # Each cached property has one lock for all instances, which another thread may have held while it connected.
        for owner in (*Channel.__mro__, *Backend.__mro__, *OwnConnection.__mro__):
            for member in vars(owner).values():
                if isinstance(member, functools.cached_property):
                    vars(member)["lock"] = threading.RLock()
        if self._pool is not None:  # type: ignore[has-type]
            self._pool = self.connection_for_write().Pool(limit=pools.get_limit())
            self.amqp._producer_pool = pools.ProducerPool(self._pool, limit=pools.get_limit())
