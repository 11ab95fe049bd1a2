"""The `infer` task: from a Celery delivery to a `Call`, and back."""

import time
import uuid
from contextlib import suppress
from typing import Any

from celery import Task
from celery.exceptions import Ignore

from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.tasks.errors import BudgetExceeded, InvalidRequest, ProviderError
from tokenpace.tasks.record import PUBLICATION_HEADER, Record
from tokenpace.tasks.request import SHARE_HEADER, Request, plain_arguments
from tokenpace.tasks.seat import ComeBackLater, Seat, Unwanted, WorkerSeat
from tokenpace.tasks.streaming import InferResult

TASK_NAME = "tokenpace.infer"


class InferTask(Task):  # type: ignore[misc]
    throws = (BudgetExceeded, InvalidRequest, ProviderError)
    # Celery logs this many characters of a result.
    resultrepr_maxsize = 1

    def execute(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Call Gemini through the ledger and the pacer. docs/api.md has the arguments, the result and the errors."""
        request = Request.build(*plain_arguments(args, kwargs, self.app.settings), self.app.settings)
        inbox = self.app.inbox
        delivery = inbox and inbox.find((self.request.get("properties") or {}).get("delivery_tag"))
        if not delivery:
            return self._execute_here(request)
        seat = WorkerSeat(inbox, delivery)
        record = Record(self.request.id, seat.owner, self._header(PUBLICATION_HEADER), leased=True)
        delivery.on_ack = record.close_step()
        try:
            result = self._try(request, record, seat)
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
        delivery.summary = repr({name: result[name] for name in ("usage", "finish_reason", "cost_usd", "waited_s")})
        return result

    def signature(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        """A signature may travel inside another task's message, or through the user's own app, before it is sent."""
        signature = super().signature(*plain_arguments(args, kwargs, self.app.settings), *more, **options)
        signature.options.setdefault("queue", self.app.settings.prefix)
        return signature

    def AsyncResult(self, task_id: str, **options: Any) -> InferResult:
        return InferResult(task_id, app=self.app, **options)

    def _execute_here(self, request: Request) -> dict[str, Any]:
        seat = Seat()
        record = Record(uuid.uuid4().hex, seat.owner, "", leased=False)
        try:
            while True:
                try:
                    return self._try(request, record, seat)
                except ComeBackLater as later:
                    time.sleep(later.delay_s or later.snooze_s or 1.0)
        finally:
            with suppress(RedisUnavailable):
                self.app.limiter.store.run(record.close_step())

    def _try(self, request: Request, record: Record, seat: Seat) -> dict[str, Any]:
        # Only a process that makes calls loads the SDK.
        from tokenpace.tasks.call import Call

        flow = request.flow("", self._header(SHARE_HEADER)).whose
        return Call(self.app.services, request, record, seat, flow).run()

    def _header(self, name: str) -> str:
        return str((self.request.headers or {}).get(name) or "")
