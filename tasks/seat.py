"""Where a call waits: in a worker's thread, from which it can go back to the broker, or in the caller's own."""

import threading
import uuid

from tokenpace.tasks.broker import Delivery, Inbox
from tokenpace.tasks.broker.inbox import Stage


class ComeBackLater(Exception):  # a signal, not an error
    """The task holds nothing now and should be delivered again: alone after `delay_s`, or with its flow."""

    def __init__(self, *, delay_s: float = 0, snooze_s: float = 0) -> None:
        super().__init__()
        self.delay_s, self.snooze_s = delay_s, snooze_s


class Unwanted(Exception):
    """The task was revoked, has expired, or is done or being done elsewhere."""


class Seat:
    """Outside a worker, as with `infer(...)` or `infer.apply(...)`."""

    def __init__(self) -> None:
        self.owner = uuid.uuid4().hex
        # While this is set, a call that has sent nothing does not wait for Redis to come back.
        self.impatient = threading.Event()
        self.impatient.set()

    def check(self) -> None:
        """Raise if the call should stop waiting."""

    def move(self, stage: Stage) -> None:
        """Record what the call is doing."""

    def show_size(self, tokens: int) -> None:
        """Give Flower the call's input, until its usage is known."""

    def show_waiting(self) -> None:
        """Tell Flower that the call has to wait."""

    def passed_budget(self) -> None:
        """The customer's budget had room."""

    def may_wait_for_budget(self) -> bool:
        return True


class WorkerSeat(Seat):
    def __init__(self, inbox: Inbox, delivery: Delivery) -> None:
        self.owner = delivery.lease
        self._inbox = inbox
        self._delivery = delivery
        self._shown_waiting = False
        self.impatient = inbox.closing
        delivery.begun = True

    def check(self) -> None:
        if self._delivery.is_cancelled():
            raise Unwanted
        if self._inbox.closing.is_set():
            raise ComeBackLater

    def move(self, stage: Stage) -> None:
        if stage != self._delivery.stage:
            self._inbox.move(self._delivery, stage)
            if stage == "calling":
                self._delivery.send_event("task-calling")

    def show_size(self, tokens: int) -> None:
        self._delivery.summary = f"about {tokens:,} input"

    def show_waiting(self) -> None:
        if not self._shown_waiting:
            self._shown_waiting = True
            self._delivery.send_event("task-waiting")

    def passed_budget(self) -> None:
        self._inbox.passed_budget(self._delivery)

    def may_wait_for_budget(self) -> bool:
        return self._inbox.may_wait_for_budget(self._delivery)
