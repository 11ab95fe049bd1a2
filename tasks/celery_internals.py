"""Everything that relies on the internals of Celery and kombu. `pyproject.toml` bounds both to one minor version.

Stock kombu pops a message and only then records it, gives it back on a timer that a live worker cannot extend, and
acknowledges through a channel that dies with its connection. Here tasks go through `broker.Inbox` instead.
"""

import logging
import weakref
from collections.abc import Callable
from datetime import UTC, datetime
from queue import Empty
from time import monotonic
from typing import Any

import redis
from celery import Celery
from celery.backends.redis import RedisBackend
from celery.loaders.base import BaseLoader
from celery.utils.time import maybe_iso8601, maybe_make_aware
from celery.worker import state as worker_state
from celery.worker.consumer import Consumer as StockConsumer
from celery.worker.request import Request as StockRequest
from kombu import Connection
from kombu.exceptions import KombuError
from kombu.transport import redis as kombu_redis
from kombu.transport import virtual
from kombu.utils.json import dumps, loads
from redis.connection import parse_url

from tokenpace.limiter.errors import InvalidRequest, RedisUnavailable
from tokenpace.tasks.broker import Delivery, Flow, Inbox
from tokenpace.tasks.outage import outlast
from tokenpace.tasks.record import PUBLICATION_HEADER, has_left

logger = logging.getLogger(__name__)

# A message header with the lane, model and customer, so that the channel need not open the body.
FLOW_HEADER = "tokenpace_flow"
# How soon a worker notices what rings no bell: the end of a pause or a delay, and a stock app's message.
_POLL_S = 0.15
_TIMEOUTS = {"socket_timeout": 30, "socket_connect_timeout": 5}


class Message(virtual.Message):  # type: ignore[misc]
    """Acknowledged through the inbox, which outlives the channel."""

    inbox: Inbox
    delivery: Delivery

    def blanked(self) -> "Message":
        """For Celery's handlers of a bad message, which log it."""
        self.body = b"(hidden)"
        self.headers.update(argsrepr="(hidden)", kwargsrepr="(hidden)")
        return self

    def ack(self, multiple: bool = False) -> None:
        self.inbox.ack(self.delivery)

    def reject(self, requeue: bool = False) -> None:
        if requeue:
            self.inbox.hand_back(self.delivery, delay_s=1.0)
        else:
            self.inbox.ack(self.delivery)


class Channel(kombu_redis.Channel):  # type: ignore[misc]
    # Set on the channel from which a worker takes its tasks.
    inbox: Inbox | None = None

    def __init__(self, connection: Any, **options: Any) -> None:
        self.app = connection.client.transport_options["app"]
        self._task_callbacks: dict[str, Any] = {}
        super().__init__(connection, **options)

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        """The same address, TLS included, as the limiter's. The stock method fails once the channel has closed."""
        params: dict[str, Any] = {
            "db": 0,
            "max_connections": 10_000,
            "health_check_interval": self.health_check_interval,
            **_TIMEOUTS,
        }
        params |= parse_url(self.app.settings.redis_address)  # type: ignore[no-untyped-call]
        if asynchronous:
            channel = self

            class Watched(params.get("connection_class", redis.Connection)):  # type: ignore[misc]
                def disconnect(self, *args: Any, **kwargs: Any) -> None:
                    super().disconnect(*args, **kwargs)
                    if channel._registered:
                        channel._on_connection_disconnect(self)

            params["connection_class"] = Watched
        return params

    def _put(self, queue: str, message: dict[str, Any], **options: Any) -> None:
        if (flow := message["headers"].pop(FLOW_HEADER, None)) is None:
            super()._put(queue, message, **options)
            return
        try:
            self.app.flows.put(
                Flow(*flow)._replace(queue=queue), dumps(message), message["headers"][PUBLICATION_HEADER]
            )
        except RedisUnavailable as error:
            # Celery's publish retries know this class.
            message["headers"][FLOW_HEADER] = flow
            raise redis.ConnectionError(str(error)) from None

    def _purge(self, queue: str) -> int:
        return int(super()._purge(queue) + self.app.flows.purge(queue))

    def _brpop_start(self, timeout: float | None = None) -> None:
        if self.inbox is None:
            super()._brpop_start(timeout)
            return
        self._in_poll, self._brpop_sent_at = self.client.connection, monotonic()
        self.client.connection.send_command("BRPOP", *self.inbox.bells, _POLL_S)

    def _brpop_read(self, **options: Any) -> bool:
        if self.inbox is None:
            return bool(super()._brpop_read(**options))
        try:
            self.client.parse_response(self.client.connection, "BRPOP", **options)
        except self.connection_errors:
            self.client.connection.disconnect()
            raise
        finally:
            self._in_poll = None
        try:
            fetched = self.inbox.fetch(self.active_queues) if self.active_queues and not self._closing else []
        except RedisUnavailable:
            raise Empty from None
        try:
            while fetched:
                self._deliver(self.inbox, *fetched[0])
                del fetched[0]
        finally:
            for delivery, _ in fetched:
                self.inbox.forget(delivery)
        return True

    def _deliver(self, inbox: Inbox, delivery: Delivery, raw: str) -> None:
        queue = delivery.flow.queue if delivery.flow else delivery.lease.partition(" =")[2].partition(self.sep)[0]
        task_id = None
        try:
            payload = loads(raw)
            task_id = payload["headers"]["id"]
            payload["properties"]["delivery_tag"] = delivery.tag
            message = Message(payload, channel=self, accept={"application/json"})
            # The message keeps this dict, and has decoded a copy of the body.
            del payload["body"]
            if [type(part) for part in message.payload] != [list, dict, dict]:
                raise ValueError("not arguments, keywords and a canvas")
            flow = None if delivery.flow else self.app.sort(queue, message)
            eta = maybe_iso8601(message.headers.get("eta"))
        except (ValueError, TypeError, KeyError, KombuError) as error:
            logger.error("Dropped a message that is not a JSON task from queue %r (%s)", queue, type(error).__name__)
            if task_id:
                self.app.backend.mark_as_failure(task_id, InvalidRequest("send tasks with the json serializer"))
            inbox.ack(delivery)
            return
        if flow is not None:
            inbox.hand_back(delivery, flow=flow)
        elif eta and (delay_s := (maybe_make_aware(eta) - datetime.now(UTC)).total_seconds()) > 0:
            # A countdown is waited out in Redis, not in this worker's memory.
            inbox.hand_back(delivery, delay_s=delay_s)
        else:
            message.inbox, message.delivery, message.headers["eta"] = inbox, delivery, None
            self._task_callbacks[queue](message)

    def basic_consume(self, queue: str, no_ack: bool, callback: Any, consumer_tag: str, **options: Any) -> None:
        self._task_callbacks[queue] = callback
        super().basic_consume(queue, no_ack, callback, consumer_tag, **options)


class Transport(kombu_redis.Transport):  # type: ignore[misc]
    Channel = Channel
    supports_batch_publish = False


class OwnConnection(Connection):  # type: ignore[misc]
    def as_uri(self, *args: Any, **options: Any) -> str:
        """As logs and Flower show it."""
        return str(self.transport_options["app"].conf["broker_url"])

    def info(self) -> dict[str, Any]:
        return {"uri": self.as_uri()}


class Backend(RedisBackend):  # type: ignore[misc]
    """Stock results under stock keys, so that any Celery app can read them."""

    def on_task_call(self, producer: Any, task_id: str) -> None:
        """Subscribe to the result. With Redis away, the stock method would retry for 20 s and then advise a restart."""
        if self.app.inbox is None:
            with self.app.limiter.store.reachable():
                self.client.ping()
            super().on_task_call(producer, task_id)

    def store_result(self, *args: Any, **options: Any) -> Any:
        return self._insist(super().store_result, *args, **options)

    def on_chord_part_return(self, *args: Any, **options: Any) -> Any:
        return self._insist(super().on_chord_part_return, *args, **options)

    def mark_as_revoked(self, task_id: str, *args: Any, **options: Any) -> None:
        """Every idle worker does this for a revoked id, but a call that has left will have its answer."""
        if not has_left(self.app.limiter.store, task_id):
            super().mark_as_revoked(task_id, *args, **options)

    def _insist(self, write: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """A worker waits for Redis to take a paid answer. Celery would fail the task on a full memory or disk."""

        def attempt() -> Any:
            with self.app.limiter.store.reachable():
                return write(*args, **options)

        return attempt() if self.app.inbox is None else outlast(attempt)

    def _get_pool(self, **_params: Any) -> redis.ConnectionPool:
        # The stock pool raises when it is full.
        return redis.BlockingConnectionPool.from_url(
            self.app.settings.redis_address, max_connections=100, timeout=None, **_TIMEOUTS
        )


class Loader(BaseLoader):  # type: ignore[misc]
    def read_configuration(self, env: str = "") -> dict[str, Any]:
        """CELERY_CONFIG_MODULE belongs to the user's own Celery app."""
        return {}


class OwnRedisApp(Celery):  # type: ignore[misc]
    """Uses tokenpace's Redis whatever CELERY_BROKER_URL says, and keeps its password out of Celery's settings."""

    backend_cls = f"{__name__}:Backend"

    def _connection(self, url: str | None, *args: Any, **options: Any) -> Connection:
        return OwnConnection(transport=f"{__name__}:Transport", transport_options={"app": self, "ack_emulation": False})


class Consumer(StockConsumer):  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        # Gossip sends every worker's events to every other, and mingle only shares revocations, which Redis has.
        super().__init__(*args, **options | {"without_gossip": True, "without_mingle": True})

    def loop_args(self) -> Any:
        self.task_consumer.channel.inbox = self.app.inbox
        self.app.event_dispatcher = self.event_dispatcher
        return super().loop_args()

    def on_unknown_task(self, body: Any, message: Message, error: Exception) -> None:
        super().on_unknown_task(None, message.blanked(), error)

    def on_invalid_task(self, body: Any, message: Message, error: Exception) -> None:
        super().on_invalid_task(None, message.blanked(), error)

    def call_soon_ack(self, acknowledge: Any, *args: Any, **kwargs: Any) -> None:
        """At once, in the task's thread: the event loop stops at a shutdown and forgets its work at a reconnection."""
        acknowledge(*args, **kwargs)


class InferRequest(StockRequest):  # type: ignore[misc]
    """Shows no prompt or answer, and leaves revocation to the task, which may have a hold to end first."""

    def __init__(self, message: Message, *args: Any, **options: Any) -> None:
        super().__init__(message, *args, **options)
        self._argsrepr = self._request_dict["argsrepr"] = "(hidden)"
        self._kwargsrepr = self._request_dict["kwargsrepr"] = self._app.describe(self._kwargs)
        # The task decodes the body again in its own thread, so this copy of the prompt would only take memory.
        self._args[:] = []
        # A cycle would keep the prompt in memory until the next full collection.
        delivery, request = message.delivery, weakref.proxy(self)
        delivery.is_cancelled = lambda: bool(request.maybe_expire()) or request.id in worker_state.revoked
        delivery.announce_cancelled = lambda: StockRequest.revoked(request)
        delivery.send_event = lambda name: request.send_event(name)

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
