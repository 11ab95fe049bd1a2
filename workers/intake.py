"""A worker's intake: it fetches messages through the inbox, and hands each to Celery as a task."""

import logging
from collections.abc import Callable
from typing import Any

from celery.exceptions import TaskError
from celery.worker.consumer import Consumer
from kombu.exceptions import KombuError
from kombu.message import Message

from tokenpace.limiter.errors import InvalidRequest, RedisUnavailable
from tokenpace.limiter.store.background import call_soon, spawn
from tokenpace.limiter.store.blocking import in_redis_thread, offload
from tokenpace.tasks import App
from tokenpace.tasks.arguments import ARGUMENTS
from tokenpace.tasks.broker import Delivery, Inbox
from tokenpace.tasks.broker.envelope import unpack
from tokenpace.tasks.broker.producer import Outgoing
from tokenpace.tasks.broker.timing import seconds_until
from tokenpace.tasks.celery.request import DELIVERY

logger = logging.getLogger(__name__)


class QuietConsumer(Consumer):  # type: ignore[misc]
    """Celery's consumer, which here only answers commands and sends the worker's own events."""

    def __init__(self, *args: Any, **options: Any) -> None:
        # Gossip sends every worker's events to every other, and mingle only shares revocations, which Redis has.
        super().__init__(*args, **options | {"without_gossip": True, "without_mingle": True})


class InboxMessage(Message):  # type: ignore[misc]
    """A message that is acknowledged through the inbox. Any thread may do that, and none waits for Redis."""

    def __init__(
        self, inbox: Inbox, delivery: Delivery, envelope: dict[str, Any], body: str | bytes | None = None
    ) -> None:
        properties = envelope["properties"]
        super().__init__(
            body,
            delivery.tag,
            envelope.get("content-type"),
            envelope.get("content-encoding"),
            delivery_info=properties.get("delivery_info"),
            properties=properties,
            headers=envelope["headers"],
            accept={"application/json"},
        )
        self._inbox, self._delivery = inbox, delivery

    def ack(self, multiple: bool = False) -> None:
        call_soon(lambda: spawn(self._inbox.ack(self._delivery)))

    def reject(self, requeue: bool = False) -> None:
        if requeue:
            call_soon(lambda: spawn(self._inbox.hand_back(self._delivery, delay_s=1.0)))
        else:
            self.ack()


class Intake:
    def __init__(self, app: App, inbox: Inbox, consumer: Any) -> None:
        self._app, self._inbox, self._consumer = app, inbox, consumer

    async def run(self) -> None:
        spawn(self._inbox.listen())
        while not self._inbox.is_closing:
            try:
                self._start_all(await self._inbox.fetch())
            except RedisUnavailable:
                # The heartbeat logs the outage.
                pass
            except Exception:
                logger.exception("Could not fetch tasks")
            await self._inbox.wait_for_work()

    def _start_all(self, fetched: list[tuple[Delivery, str]]) -> None:
        for delivery, text in fetched:
            spawn(self._start(delivery, [text]))

    async def _start(self, delivery: Delivery, texts: list[str]) -> None:
        """The text comes in a list, so that it is freed as soon as it has been decoded."""
        app, inbox, envelope = self._app, self._inbox, dict[str, Any]()

        def decode() -> tuple[InboxMessage, Any, Outgoing | None]:
            found, body = unpack(texts.pop(), delivery.task, delivery.queue)
            envelope.update(found)
            message = InboxMessage(inbox, delivery, envelope, body)
            if [type(part) for part in message.payload] != [list, dict, dict] or "id" not in message.headers:
                raise ValueError("not arguments, keywords and a canvas")
            if delivery.flow is not None:
                return message, message.payload, None
            text = message.body if isinstance(message.body, str) else message.body.decode()
            return message, message.payload, app.sort(delivery.queue, envelope, text, message.payload)

        try:
            message, payload, sorted_ = await offload(decode, when=delivery.is_heavy or delivery.flow is None)
            delay_s = seconds_until("eta", message.headers, app.limiter.store.clock) or 0
            message.headers["eta"] = None
            if sorted_ is not None:
                await inbox.ack(delivery, then=sorted_.owed_step())
            elif delay_s > 0 and not delivery.is_revoked:
                # A countdown is waited out in Redis, not in this worker's memory.
                await inbox.hand_back(delivery, delay_s=delay_s)
            elif message.headers.get("task") in ARGUMENTS:
                envelope["properties"][DELIVERY] = delivery
                self._hand_to_celery(InboxMessage(inbox, delivery, envelope), payload)
            else:
                await in_redis_thread(lambda: self._hand_to_celery(message, None))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, KombuError, TaskError) as error:
            await self._drop(delivery, envelope, error)
        except Exception:
            logger.exception("Could not start a task, so it goes back to its queue")
            await inbox.hand_back(delivery, delay_s=1.0)

    def _hand_to_celery(self, message: InboxMessage, payload: Any) -> None:
        start: Callable[..., object] | None = self._consumer.strategies.get(name := message.headers.get("task"))
        if start is not None:
            start(message, payload, message.ack_log_error, message.reject_log_error, [])
            return
        # Celery logs the message of a task that it does not know.
        message.body = b"(hidden)"
        message.headers.update(argsrepr="(hidden)", kwargsrepr="(hidden)")
        self._consumer.on_unknown_task(None, message, KeyError(name))

    async def _drop(self, delivery: Delivery, envelope: dict[str, Any], error: Exception) -> None:
        logger.error(
            "Dropped a message that is not a JSON task from queue %r (%s)", delivery.queue, type(error).__name__
        )
        if isinstance(sent := envelope.get("headers"), dict) and isinstance(task_id := sent.get("id"), str):
            failure = InvalidRequest("send tasks with the json serializer")
            await in_redis_thread(lambda: self._app.backend.mark_as_failure(task_id, failure))
        await self._inbox.ack(delivery)
