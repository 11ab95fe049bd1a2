"""How a task waits at the gates: in a worker's thread, from which it can go back to the broker, or in its sender's."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tokenpace.gemini.decision import given_up
from tokenpace.gemini.refusals import Failure
from tokenpace.limiter.admission import Caller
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

# A longer pause is waited out in the broker, where it costs no thread and no hold.
_LONGEST_PAUSE_S = 3.0


class ComeBackLater(Exception):  # a signal, not an error
    """The task holds nothing and is to be tried again: alone after `delay_s`, or with its flow after `snooze_s`."""

    def __init__(self, *, delay_s: float = 0, snooze_s: float = 0) -> None:
        super().__init__()
        self.delay_s, self.snooze_s = delay_s, snooze_s


class Unwanted(Exception):
    """The task was revoked, has expired, or has its result already."""


class DirectCaller(Caller):
    """Outside a worker, as with `infer(...)`. It waits for the gates, and with an answer for Redis, without end."""

    renews_hold = True

    def __init__(self, give_up_after_s: float) -> None:
        self._give_up_after_s = give_up_after_s

    def kind_wait_s(self, wait: KindWait) -> float:
        if wait.is_hopeless:
            failure = given_up(Failure("", wait.detail, "fail", "unsent"), "calls of this kind", self._give_up_after_s)
            raise ProviderError(failure.message, kind=failure.kind, status=wait.status, attempts=0)
        return math.inf

    def budget_wait_s(self, denial: Denial) -> float:
        return math.inf

    def quota_wait_s(self, answer: Answer | None) -> float:
        if answer is not None and answer.verdict == "parked" and answer.wait_s > _LONGEST_PAUSE_S:
            raise ComeBackLater
        return math.inf

    def gives_up_on_redis(self, duty: Duty) -> bool:
        return duty == "back_out"


class WorkerCaller(DirectCaller):
    """Keeps the task's record, the worker's inbox and Flower in step with one try."""

    def __init__(
        self, inbox: Inbox, delivery: Delivery, record: TaskRecord, attempt: "Attempt", stream: StreamWriter | None
    ) -> None:
        super().__init__(attempt.settings.give_up_after)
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
        if self._inbox.closing.is_set() or (self._inbox.health.is_out and not self._delivery.is_probe):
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
            raise ComeBackLater(snooze_s=min(wait.wait_s - 0.3, _LONGEST_PAUSE_S))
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
