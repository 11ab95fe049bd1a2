"""Task events, sent to Flower many at a time. Celery would make a round trip to Redis for each."""

import os
from collections import deque
from typing import Any

from celery.events import Event, get_exchange
from celery.utils.time import utcoffset

# While Redis is away, the latest events are kept, up to this many.
_MOST_KEPT, _BATCH = 100_000, 1000


class TaskEvents:
    def __init__(self, app: Any, consumer: Any) -> None:
        self._app, self._consumer, self._pid = app, consumer, os.getpid()
        self._events: deque[dict[str, Any]] = deque(maxlen=_MOST_KEPT)
        self._utc_offset = utcoffset()

    def add(self, type: str, **fields: Any) -> None:
        """Any thread may do this. Celery's own commands turn the events on and off."""
        dispatcher = self._consumer.event_dispatcher
        if dispatcher is None or not dispatcher.groups or "task" in dispatcher.groups:
            whose = {"hostname": self._consumer.hostname, "pid": self._pid, "utcoffset": self._utc_offset}
            self._events.append(Event(type, fields, clock=self._app.clock.forward(), **whose))

    def flush(self) -> None:
        """Send what has gathered. Whatever cannot be sent is kept for the next time."""
        self._utc_offset = utcoffset()
        while batch := [self._events.popleft() for _ in range(min(len(self._events), _BATCH))]:
            try:
                with self._app.producer_or_acquire() as producer:
                    exchange = get_exchange(producer.connection, name=self._app.conf.event_exchange)
                    producer.publish(batch, "task.multi", exchange=exchange, declare=[exchange], serializer="json")
            except Exception:
                self._events.extendleft(reversed(batch))
                raise
