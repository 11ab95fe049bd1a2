"""The `infer` and `embed` tasks, as Celery sees them.

In a worker, the pool first awaits `call`. Celery then runs `execute` in a thread, which only hands on the outcome.
"""

import logging
from typing import Any

from celery import Task
from celery.exceptions import Ignore

from tokenpace.calls import tracing
from tokenpace.calls.call import Done, Dropped, Failed
from tokenpace.calls.options import configured_name
from tokenpace.limiter.errors import BudgetExceeded, InvalidRequest, Overloaded, ProviderError
from tokenpace.limiter.failures import Failures
from tokenpace.limiter.store.blocking import offload
from tokenpace.tasks.arguments import ARGUMENTS, InferArguments, as_json_data
from tokenpace.tasks.broker import Delivery, headers
from tokenpace.tasks.broker.whereabouts import SHOWN
from tokenpace.tasks.celery.links import check_scope
from tokenpace.tasks.celery.request import DELIVERY, delivery_of, strategy
from tokenpace.tasks.celery.result import InferResult

logger = logging.getLogger(__name__)


class InferTask(Task):  # type: ignore[misc]
    Strategy = f"{strategy.__module__}:{strategy.__name__}"
    throws = (BudgetExceeded, InvalidRequest, Overloaded, ProviderError)
    # Celery logs this many characters of a result.
    resultrepr_maxsize = 1

    def execute(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Call Gemini through the ledger and the pacer. docs/api.md has the arguments, the result and the errors."""
        if (delivery := delivery_of(self.request)) is None:
            # Only a process that makes calls loads the SDK.
            from tokenpace.tasks.execution import call_directly

            return call_directly(self.app, self._arguments(args, ARGUMENTS[self.name].in_scope(kwargs)))
        outcome, delivery.outcome = delivery.outcome, None
        if isinstance(outcome, Done):
            return outcome.result
        if isinstance(outcome, Failed | Exception):
            raise outcome.error if isinstance(outcome, Failed) else outcome
        if isinstance(outcome, Dropped):
            delivery.announce_cancelled()
        raise Ignore

    async def call(self, sent: dict[str, Any], canvas: dict[str, Any]) -> None:
        """Make a delivered task's call, and leave what came of it for `execute`."""
        from tokenpace.tasks.execution import DeliveredCall

        delivery: Delivery = sent["properties"][DELIVERY]
        (args, kwargs), flow = delivery.arguments, delivery.flow
        delivery.arguments, taken_at = ([], {}), delivery.taken_at
        # A task that named no model keeps the one under which it was queued.
        kwargs = kwargs | {"model": flow.model} if flow else kwargs
        try:
            arguments = await offload(lambda: self._arguments(args, kwargs), when=delivery.is_heavy)
            has_next = any(canvas.get(name) for name in ("chain", "callbacks", "chord"))
            result = await DeliveredCall(self.app, self.app.inbox, delivery, sent).run(arguments, has_next=has_next)
        except Exception as error:  # noqa: BLE001 - Celery makes it the task's failure
            delivery.outcome = error
            return
        delivery.outcome, delivery.runtime_s = result, self.app.limiter.store.monotonic() - taken_at
        if isinstance(result, Done):
            delivery.summary = repr({name: result.result[name] for name in SHOWN if name in result.result})
        if isinstance(result, Done | Failed) and (arguments.tags or arguments.member):
            # Celery's own line has only the task's id.
            whose = {"customer": arguments.customer, "member": arguments.member, "tags": arguments.tags or {}}
            end = delivery.summary if isinstance(result, Done) else type(result.error).__name__
            logger.info("Task %s for %r ended: %s", sent["id"], whose, end)

    def on_failure(self, error: Exception, task_id: str, _args: Any, kwargs: dict[str, Any], _info: Any) -> None:
        """Celery calls this however the task failed, and whether or not its result is kept."""
        delivery = delivery_of(self.request)
        # The engine has counted a direct call, and `Waits` a task that ran out of time in the queue.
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
        kwargs = ARGUMENTS[self.name].in_scope(kwargs or {})
        signature = super().signature(*as_json_data(args, kwargs, settings), *more, **options)
        if isinstance(model := signature.kwargs.get("model"), str):
            self.app.check_model(configured_name(model, settings))
        signature.options.setdefault("queue", settings.prefix)
        signature.options["headers"] = {
            headers.ENDPOINT: settings.gemini.name,
            headers.ENDPOINTS: [endpoint.name for endpoint in settings.endpoints.values()],
            **tracing.message_headers({}),
            **(signature.options.get("headers") or {}),
        }
        return signature

    def chunks(self, it: Any, n: int) -> Any:
        return self._outside_scope(super().chunks(it, n))

    def map(self, it: Any) -> Any:
        return self._outside_scope(super().map(it))

    def starmap(self, it: Any) -> Any:
        return self._outside_scope(super().starmap(it))

    def _outside_scope(self, signature: Any) -> Any:
        """It is checked again when it is sent."""
        check_scope("celery.map")
        return signature

    def AsyncResult(self, task_id: str, **options: Any) -> InferResult:
        return InferResult(task_id, app=self.app, **options)

    def _arguments(self, args: Any, kwargs: dict[str, Any]) -> InferArguments:
        settings = self.app.settings
        return ARGUMENTS[self.name].build(*as_json_data(args, kwargs, settings), settings)
