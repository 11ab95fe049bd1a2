"""The `infer` and `embed` tasks, as Celery sees them."""

import logging
import random
import time
from typing import TYPE_CHECKING, Any

from celery import Task
from celery.exceptions import Ignore

from tokenpace.gemini.caller import ComeBackLater
from tokenpace.gemini.options import configured_name
from tokenpace.gemini.routing.deadline import Deadline
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.failures import Failures
from tokenpace.tasks.arguments import EmbedArguments, InferArguments, as_json_data
from tokenpace.tasks.broker import Delivery, Inbox, headers
from tokenpace.tasks.broker.erasure import customer_mark
from tokenpace.tasks.broker.record import TaskRecord
from tokenpace.tasks.broker.whereabouts import SHOWN
from tokenpace.tasks.callers import Unwanted
from tokenpace.tasks.errors import BudgetExceeded, InvalidRequest, Overloaded, ProviderError
from tokenpace.tasks.result import InferResult
from tokenpace.tasks.streaming import StreamWriter

if TYPE_CHECKING:
    from tokenpace.tasks.execution import DeliveredTry

logger = logging.getLogger(__name__)

TASK_NAME, EMBED_NAME = "tokenpace.infer", "tokenpace.embed"
ARGUMENTS: dict[str, type[InferArguments]] = {TASK_NAME: InferArguments, EMBED_NAME: EmbedArguments}


class InferTask(Task):  # type: ignore[misc]
    throws = (BudgetExceeded, InvalidRequest, Overloaded, ProviderError)
    # Celery logs this many characters of a result.
    resultrepr_maxsize = 1

    def execute(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Call Gemini through the ledger and the pacer. docs/api.md has the arguments, the result and the errors."""
        settings, inbox = self.app.settings, self.app.inbox
        delivery = self._delivery()
        if delivery and delivery.arguments and delivery.flow:
            # A task that named no model keeps the one under which it was queued.
            args, kwargs = tuple(delivery.arguments[0]), delivery.arguments[1] | {"model": delivery.flow.model}
        arguments = ARGUMENTS[self.name].build(*as_json_data(args, kwargs, settings), settings)
        if not delivery:
            return self._run_directly(arguments)
        try:
            result = self._try_once(arguments, inbox, delivery)
        except ComeBackLater as later:
            inbox.hand_back(delivery, delay_s=later.delay_s, snooze_s=later.snooze_s)
            delivery.send_event("task-queued")
            raise Ignore from None
        except RedisUnavailable:
            # Its hold may have expired meanwhile, so the task starts afresh.
            inbox.hand_back(delivery)
            raise Ignore from None
        except Unwanted:
            delivery.announce_cancelled()
            raise Ignore from None
        except self.throws as error:
            self._log_end(arguments, type(error).__name__)
            raise
        delivery.summary = repr({name: result[name] for name in SHOWN if name in result})
        self._log_end(arguments, delivery.summary)
        return result

    def on_failure(self, error: Exception, task_id: str, _args: Any, kwargs: dict[str, Any], _info: Any) -> None:
        """Celery calls this however the task failed, and whether or not its result is kept."""
        delivery = self._delivery()
        # A direct call has been counted by `DirectCall`, and a task that ran out of time in the queue by `Waits`.
        if delivery is None or (isinstance(error, Overloaded) and self.app.waits.has_ended(task_id)):
            return
        model, customer = delivery.flow.model if delivery.flow else kwargs.get("model"), kwargs.get("customer")
        Failures(self.app.limiter.store).note(
            error,
            model if isinstance(model, str) and model in self.app.settings.models else "",
            customer[:256] if isinstance(customer, str) else None,
            began_at=delivery.taken_at,
            task_id=task_id,
        )

    def signature(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        """A signature may travel inside another task's message, or through the user's own app, before it is sent."""
        settings = self.app.settings
        signature = super().signature(*as_json_data(args, kwargs, settings), *more, **options)
        if isinstance(model := signature.kwargs.get("model"), str):
            self.app.check_model(configured_name(model, settings))
        signature.options.setdefault("queue", settings.prefix)
        signature.options["headers"] = {
            headers.ENDPOINT: settings.gemini.name,
            headers.ENDPOINTS: [endpoint.name for endpoint in settings.endpoints.values()],
            **(signature.options.get("headers") or {}),
        }
        return signature

    def AsyncResult(self, task_id: str, **options: Any) -> InferResult:
        return InferResult(task_id, app=self.app, **options)

    def _delivery(self) -> Delivery | None:
        inbox: Inbox | None = self.app.inbox
        return inbox.find((self.request.get("properties") or {}).get("delivery_tag")) if inbox else None

    def _log_end(self, arguments: InferArguments, end: str) -> None:
        """Celery's own line has only the task's id."""
        if arguments.tags or arguments.member:
            whose = {"customer": arguments.customer, "member": arguments.member, "tags": arguments.tags or {}}
            logger.info("Task %s for %r ended: %s", self.request.id, whose, end)

    def _run_directly(self, arguments: InferArguments) -> dict[str, Any]:
        # Only a process that makes calls loads the SDK.
        from tokenpace.tasks.execution import run_directly

        return run_directly(self.app.services, arguments)

    def _try_class(self) -> "type[DeliveredTry]":
        from tokenpace.tasks.execution import DeliveredTry

        return DeliveredTry

    def _deadline(self, arguments: InferArguments, delivery: Delivery) -> Deadline | None:
        if (whole_s := arguments.deadline_s) is None:
            return None
        store, at = self.app.limiter.store, self.request.headers.get(headers.DEADLINE)
        if at is None:
            # A stock Celery app sent it, so the time runs from when a worker first saw it.
            key = store.key("deadline", self.request.id)
            with store.reachable():
                store.redis.set(key, store.clock.steady() + whole_s, nx=True, ex=round(whole_s) + 86400)
                at = store.redis.get(key)
        ahead = self.app.flows.calls_ahead(delivery.flow) if delivery.flow else 0
        return Deadline(time.monotonic() + float(at) - store.clock.steady(), whole_s, ahead + 1)

    def _try_once(self, arguments: InferArguments, inbox: Inbox, delivery: Delivery) -> dict[str, Any]:
        delivery.begun = True
        delivery.has_next = bool(self.request.chain or self.request.callbacks or self.request.chord)
        sent = self.request.headers = self.request.headers or {}
        if headers.REQUEST not in sent:
            sent[headers.REQUEST] = sent.get(headers.LINK) or arguments.fingerprint(self.app.settings.gemini.name)
        if arguments.customer is not None and headers.CUSTOMER not in sent:
            sent[headers.CUSTOMER] = customer_mark(self.app.settings, arguments.customer)
        record = TaskRecord(
            self.request.id, delivery.lease, str(sent.get(headers.PUBLICATION, "")), sent[headers.REQUEST]
        )
        delivery.on_ack = record.close_step()
        stream = StreamWriter(self.app.readers, record.task, sent.get(headers.CUSTOMER)) if arguments.stream else None
        try:
            # A stock Celery app has no settings, so it names no endpoint and rules out none.
            endpoints = sent.get(headers.ENDPOINTS, () if headers.PUBLICATION in sent else None)
            limits = (self.app.waits, self._deadline(arguments, delivery), endpoints)
            return self._try_class()(self.app.services, inbox, delivery, record, stream, *limits).run(arguments)
        except InvalidRequest as error:
            kind = error.fields.get("kind")
            if kind == "unknown_plan":
                inbox.leave_to_others(delivery, str(error), whole_flow=True)
                raise ComeBackLater from None
            if kind in ("no_plan", "unknown_entitlement") and inbox.has_older_policy(sent.get(headers.POLICY)):
                inbox.leave_to_others(delivery, str(error), whole_flow=False)
                raise ComeBackLater(delay_s=random.uniform(1, 5)) from None
            raise


class EmbedTask(InferTask):
    def _run_directly(self, arguments: InferArguments) -> dict[str, Any]:
        from tokenpace.tasks.embedding import embed_directly

        return embed_directly(self.app.services, arguments)

    def _try_class(self) -> "type[DeliveredTry]":
        from tokenpace.tasks.embedding import DeliveredEmbed

        return DeliveredEmbed
