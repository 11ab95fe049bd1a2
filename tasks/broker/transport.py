"""Carrying tasks through `Flows` and `Inbox`, in place of kombu's own lists.

Stock kombu pops a message and only then records it, gives it back on a timer that a live worker cannot extend, and
acknowledges through a channel that dies with its connection.
"""

import logging
from queue import Empty
from time import monotonic
from typing import Any

import redis
from kombu import Connection
from kombu.exceptions import KombuError
from kombu.transport import redis as kombu_redis
from kombu.transport import virtual
from kombu.utils.json import dumps, loads

from tokenpace.limiter.errors import InvalidRequest, RedisUnavailable
from tokenpace.limiter.redis_connections import connection_options
from tokenpace.tasks.broker import headers
from tokenpace.tasks.broker.flows import Flow
from tokenpace.tasks.broker.inbox import Delivery, Inbox
from tokenpace.tasks.broker.memory import RedisFull
from tokenpace.tasks.broker.timing import seconds_until

logger = logging.getLogger(__name__)

# How soon a worker notices what does not wake it: the end of a pause or a delay, and a stock app's message.
_POLL_S = 0.15
# What Flower and the logs show of a task's arguments.
SHOWN_KEYWORDS = ("model", "customer", "member", "lane")
TIMEOUTS = {"socket_timeout": 30, "socket_connect_timeout": 5}


class Message(virtual.Message):  # type: ignore[misc]
    """Acknowledged through the inbox, which outlives the channel."""

    inbox: Inbox
    delivery: Delivery

    def blanked(self) -> "Message":
        """For Celery's handlers of a bad message, which log it."""
        self.body = b"(hidden)"
        self.headers.update(argsrepr="(hidden)", kwargsrepr="(hidden)")
        return self

    def take_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Leave in the message only what Flower shows."""
        args, kwargs, canvas = self.payload
        shown = {name: kwargs[name] for name in SHOWN_KEYWORDS if name in kwargs}
        self._decoded_cache = [[], shown, canvas]
        self.body = dumps(self._decoded_cache).encode()
        return args, kwargs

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
            "max_connections": 10_000,
            "health_check_interval": self.health_check_interval,
            **TIMEOUTS,
        }
        params |= connection_options(self.app.settings)
        if asynchronous:
            channel = self
            base: Any = params["connection_class"]

            class Watched(base):  # type: ignore[misc]
                def disconnect(self, *args: Any, **kwargs: Any) -> None:
                    super().disconnect(*args, **kwargs)
                    if channel._registered:
                        channel._on_connection_disconnect(self)

            params["connection_class"] = Watched
        return params

    def _put(self, queue: str, message: dict[str, Any], **options: Any) -> None:
        if (flow := message["headers"].pop(headers.FLOW, None)) is None:
            super()._put(queue, message, **options)
            return
        sent = message["headers"]
        # Inside a worker this is the next link of a chain, and an error here would fail the task before it.
        links = sent.pop(headers.LINKS, {})
        fingerprints = links | {sent["id"]: sent[headers.REQUEST]} if self.app.inbox is None else {}
        try:
            flow_here = Flow(*flow)._replace(queue=queue)
            is_owed = self.app.inbox is not None
            self.app.flows.put(flow_here, dumps(message), sent[headers.PUBLICATION], fingerprints, is_owed=is_owed)
        except RedisFull:
            # Trying again at once would not help.
            raise
        except RedisUnavailable as error:
            # Celery's publish retries know this class.
            sent.update({headers.FLOW: flow, headers.LINKS: links})
            raise redis.ConnectionError(str(error)) from None

    def _purge(self, queue: str) -> int:
        return int(super()._purge(queue) + self.app.flows.purge(queue))

    def _brpop_start(self, timeout: float | None = None) -> None:
        if self.inbox is None:
            super()._brpop_start(timeout)
            return
        self._in_poll, self._brpop_sent_at = self.client.connection, monotonic()
        self.client.connection.send_command("BRPOP", *self.inbox.wake_keys, _POLL_S)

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
            flow = delivery.flow or self.app.sort(queue, message)
            delay_s = seconds_until("eta", message.headers, self.app.limiter.store.clock) or 0
        except (ValueError, TypeError, KeyError, KombuError) as error:
            logger.error("Dropped a message that is not a JSON task from queue %r (%s)", queue, type(error).__name__)
            if task_id:
                self.app.backend.mark_as_failure(task_id, InvalidRequest("send tasks with the json serializer"))
            inbox.ack(delivery)
            return
        if flow is not None and (flow := flow.for_size(delivery.size)) != delivery.flow and not flow.deaths:
            inbox.hand_back(delivery, flow=flow, task=task_id)
        elif delay_s > 0:
            # A countdown is waited out in Redis, not in this worker's memory.
            inbox.hand_back(delivery, delay_s=delay_s)
        else:
            message.inbox, message.delivery, message.headers["eta"] = inbox, delivery, None
            if flow is not None:
                delivery.arguments = message.take_arguments()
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
