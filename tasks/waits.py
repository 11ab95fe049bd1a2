"""`max_wait` for queued tasks. No worker fetches those of a paused model, so they are ended where they lie."""

from contextlib import suppress
from functools import cache
from typing import Any

from tokenpace.calls.retries import overdue_error
from tokenpace.config import Settings
from tokenpace.limiter.errors import Overloaded, RedisUnavailable, overloaded
from tokenpace.limiter.failures import Failures
from tokenpace.limiter.ledger import Ledger, validate_customer
from tokenpace.limiter.pacer import PacerControl
from tokenpace.limiter.store import Store
from tokenpace.limiter.store.scripts import Script, Step
from tokenpace.tasks.arguments import InferArguments
from tokenpace.tasks.broker.erasure import customer_mark
from tokenpace.tasks.broker.record import WAITING_KEPT_S, failure_outcome

_WAIT_UNTIL, _OVERDUE, _GIVE_UP = (Script(__file__, name) for name in ("wait_until", "overdue", "give_up"))
# A task that waits for its budget asks again within this time.
_LATELY_S = 5.0


class Waits:
    def __init__(self, store: Store, settings: Settings, backend: Any) -> None:
        self._store, self._settings, self._backend = store, settings, backend
        self._ledger = Ledger(store, settings)

    def left_step(
        self, task: str, fingerprint: str, call: InferArguments, *, delay_s: float = 0, is_sender: bool = False
    ) -> Step[float]:
        """Gives the seconds that are left of a task's `max_wait`.

        The wait begins with the sender's call, or with a worker's first if a stock Celery app sent the task.
        """
        assert call.max_wait_s is not None
        args = {
            "task": task,
            "fingerprint": fingerprint,
            "model": call.model,
            "mark": customer_mark(self._settings, call.customer) if call.customer else "",
            "customer": call.customer,
            "wait_us": round(min(delay_s + call.max_wait_s, WAITING_KEPT_S) * 1e6),
            "is_sender": is_sender,
        }
        return Step(_WAIT_UNTIL, args | {"ttl_s": WAITING_KEPT_S}, lambda reply: reply["left_us"] / 1e6)

    def end_overdue(self, task: str | None = None) -> None:
        """Each worker does this every second, and a caller who waits for a result does it for that task."""
        error_for, began_at = cache(self.error), self._store.monotonic()
        for due in self._store.run(Step(_OVERDUE, {"task": task}, dict))["tasks"]:
            error = error_for(due["model"], due.get("customer"))
            outcome = failure_outcome(error)
            if self._store.run(Step(_GIVE_UP, {**due, "outcome": outcome, "ttl_s": WAITING_KEPT_S}, dict)):
                self._backend.fail_queued(due["task"], due["fingerprint"], due["mark"], error)
                Failures(self._store).note(
                    error, due["model"], due.get("customer"), began_at=began_at, task_id=due["task"]
                )

    def has_ended(self, task: str) -> bool:
        """Whether `end_overdue` ended the task."""
        with suppress(RedisUnavailable), self._store.reachable():
            return bool(self._store.redis.hexists(self._store.key("call", task), "overdue"))
        return False

    def error(self, model: str, customer: str | None) -> Overloaded:
        if model not in self._settings.models:
            return overloaded(model, "queue")
        waits = self._ledger.overshoot_waits(self._store.now() - _LATELY_S)
        if (validate_customer(customer), model) in waits:
            return overloaded(model, "budget", could_overshoot=True)
        return overdue_error(model, PacerControl(self._store, self._settings).view(model, kinds=0), "queue")
