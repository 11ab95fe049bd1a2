"""Celery's worker, made to take its tasks from the `Inbox` and to show nothing of them."""

import logging
import threading
import time
import weakref
from typing import Any

from celery.worker import state as worker_state
from celery.worker.consumer import Consumer as StockConsumer
from celery.worker.request import Request as StockRequest

from tokenpace.tasks.broker.timing import seconds_until
from tokenpace.tasks.broker.transport import Message

logger = logging.getLogger(__name__)

# Past this many events, whoever adds one sends them.
_EVENTS_EVERY_S, _MOST_EVENTS = 0.1, 2000


class InboxConsumer(StockConsumer):  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        # Gossip sends every worker's events to every other, and mingle only shares revocations, which Redis has.
        super().__init__(*args, **options | {"without_gossip": True, "without_mingle": True})
        self._has_events = threading.Event()
        threading.Thread(target=self._send_events, name="tokenpace-events", daemon=True).start()

    def loop_args(self) -> Any:
        self.task_consumer.channel.inbox = self.app.inbox
        self.app.event_dispatcher = self.event_dispatcher
        self.event_dispatcher.buffer_limit = _MOST_EVENTS
        return super().loop_args()

    def on_send_event_buffered(self) -> None:
        """Celery sends them from its event loop, which then takes in one task for each round trip to Redis."""
        if not self._has_events.is_set():
            self._has_events.set()

    def _send_events(self) -> None:
        while self._has_events.wait():
            time.sleep(_EVENTS_EVERY_S)
            self._has_events.clear()
            # While Redis is away, the dispatcher keeps what it could not send.
            if dispatcher := self.event_dispatcher:
                try:
                    dispatcher.flush()
                except Exception:
                    logger.exception("Could not send events")

    def on_unknown_task(self, body: Any, message: Message, error: Exception) -> None:
        super().on_unknown_task(None, message.blanked(), error)

    def on_invalid_task(self, body: Any, message: Message, error: Exception) -> None:
        super().on_invalid_task(None, message.blanked(), error)

    def call_soon_ack(self, acknowledge: Any, *args: Any, **kwargs: Any) -> None:
        """At once, in the task's thread: the event loop stops at a shutdown and forgets its work at a reconnection."""
        acknowledge(*args, **kwargs)


class DiscreetRequest(StockRequest):  # type: ignore[misc]
    """Shows no prompt or answer, and leaves revocation to the task, which may have a hold to end first."""

    def __init__(self, message: Message, *args: Any, **options: Any) -> None:
        super().__init__(message, *args, **options)
        self._argsrepr = self._request_dict["argsrepr"] = "(hidden)"
        self._kwargsrepr = self._request_dict["kwargsrepr"] = self._app.describe(self._kwargs)
        # A cycle would keep the prompt in memory until the next full collection.
        delivery, request = message.delivery, weakref.proxy(self)
        delivery.is_cancelled = lambda: bool(request.maybe_expire()) or request.id in worker_state.revoked
        delivery.announce_cancelled = lambda: StockRequest.revoked(request)
        delivery.send_event = lambda name: request.send_event(name)

    def maybe_expire(self) -> bool:
        left_s = seconds_until("expires", self._request_dict, self._app.limiter.store.clock)
        if has_expired := left_s is not None and left_s < 0:
            worker_state.revoked.add(self.id)
        return has_expired

    def revoked(self) -> bool:
        return False

    def terminate(self, pool: Any, signal: Any = None) -> None:
        """A thread cannot be killed. A waiting task sees the revocation, and a call in flight is already paid for."""

    def cancel(self, pool: Any, *args: Any, **options: Any) -> None:
        """As `terminate`, for a cold shutdown."""

    def info(self, safe: bool = False) -> dict[str, Any]:
        return dict(super().info(safe=True))

    def send_event(self, type: str, **fields: Any) -> None:
        if type in ("task-waiting", "task-calling", "task-succeeded"):
            fields["result"] = self._message.delivery.summary
        # The dispatcher is replaced at each reconnection.
        self._eventer = self._app.event_dispatcher
        super().send_event(type, **fields)
