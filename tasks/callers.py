"""How a task waits at the gates in a worker's thread, from which it can go back to the broker."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tokenpace.gemini.caller import LONGEST_PAUSE_S, ComeBackLater, DirectCaller
from tokenpace.limiter.admission.caller import Duty
from tokenpace.limiter.ledger import Denial
from tokenpace.limiter.pacer import Answer, KindWait
from tokenpace.limiter.scripts import Step
from tokenpace.tasks.broker import Delivery, Inbox
from tokenpace.tasks.broker.inbox import Stage
from tokenpace.tasks.broker.record import TaskRecord
from tokenpace.tasks.errors import ProviderError
from tokenpace.tasks.streaming import StreamWriter

if TYPE_CHECKING:
    from tokenpace.gemini.attempt import Attempt


class Unwanted(Exception):
    """The task was revoked, has expired, or has its result already."""


class WorkerCaller(DirectCaller):
    """Keeps the task's record, the worker's inbox and Flower in step with one try."""

    def __init__(
        self, inbox: Inbox, delivery: Delivery, record: TaskRecord, attempt: "Attempt", stream: StreamWriter | None
    ) -> None:
        super().__init__(attempt.settings.give_up_after, attempt.model)
        self._inbox, self._delivery, self._record, self._attempt, self._stream = (
            inbox,
            delivery,
            record,
            attempt,
            stream,
        )
        self._is_shown_waiting = False

    def first_steps(self) -> Sequence[Step[Any]]:
        return [self._record.claim_step(self._attempt.id)]

    def turn_steps(self) -> Sequence[Step[Any]]:
        return [self._delivery.rescore_step()] if self._delivery.flow else []

    def go_steps(self) -> Sequence[Step[Any]]:
        return [self._record.sending_step(self._attempt.size.tokens)]

    def back_out_steps(self) -> Sequence[Step[Any]]:
        return [self._record.conclude_step(self._attempt.id)]

    def check(self) -> None:
        if self._delivery.is_cancelled():
            raise Unwanted
        if (
            self._delivery.is_lost
            or self._inbox.closing.is_set()
            or (self._inbox.health.is_out and not self._delivery.is_probe)
        ):
            raise ComeBackLater

    def check_before_asking(self) -> None:
        self.check()
        if self._stream and not self._stream.check_reader():
            raise ProviderError("the reader left before the call was sent", kind="reader_left", status=None, attempts=0)

    def budget_wait_s(self, denial: Denial) -> float:
        raise ComeBackLater(snooze_s=self._inbox.hold_back(self._delivery, for_budget=True))

    def kind_wait_s(self, wait: KindWait) -> float:
        patience_s = super().kind_wait_s(wait)
        if not wait.has_turn:
            self._inbox.hold_back(self._delivery, for_budget=False)
            raise ComeBackLater(snooze_s=min(wait.wait_s - 0.3, LONGEST_PAUSE_S))
        return patience_s

    def passed_budget(self) -> None:
        self._inbox.passed_budget(self._delivery)

    def quota_wait_s(self, answer: Answer | None) -> float:
        self._show_waiting()
        if answer is not None:
            # A booked slot is at most a second off, so the worker may fetch the next task now.
            self.move("other" if answer.verdict == "booked" else "waiting")
        return super().quota_wait_s(answer)

    def gives_up_on_redis(self, duty: Duty) -> bool:
        """A worker that is stopping leaves its hold to whoever takes the task over."""
        return duty == "back_out" and self._inbox.closing.is_set()

    def move(self, stage: Stage) -> None:
        if stage != self._delivery.stage:
            self._inbox.move(self._delivery, stage)

    def _show_waiting(self) -> None:
        if not self._is_shown_waiting:
            self._is_shown_waiting = True
            self._delivery.send_event("task-waiting")
