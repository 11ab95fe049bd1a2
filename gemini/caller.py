"""How a call to Gemini waits at the gates."""

import math
import time

from tokenpace.gemini.decision import given_up
from tokenpace.gemini.errors import ProviderError
from tokenpace.gemini.refusals import Failure
from tokenpace.limiter.admission import Caller
from tokenpace.limiter.admission.caller import Duty
from tokenpace.limiter.errors import overloaded
from tokenpace.limiter.ledger import Denial
from tokenpace.limiter.pacer import Answer, KindWait

# A longer pause is waited out away from the gates, where it costs no hold, and in a worker no thread.
LONGEST_PAUSE_S = 3.0


class ComeBackLater(Exception):  # a signal, not an error
    """The call holds nothing and is to be tried again: alone after `delay_s`, or with its flow after `snooze_s`."""

    def __init__(self, *, delay_s: float = 0, snooze_s: float = 0) -> None:
        super().__init__()
        self.delay_s, self.snooze_s = delay_s, snooze_s


class GoElsewhere(Exception):  # a signal, not an error
    """The call holds nothing, and is to choose its route and tier again at once."""


class DirectCaller(Caller):
    """Waits for the gates until `wait_until`, by `time.monotonic`; and with an answer, for Redis without end."""

    renews_hold = True
    # Whether the call goes on waiting for a kind of call that seems hopeless.
    is_patient = False

    def __init__(self, give_up_after_s: float, model: str = "", wait_until: float = math.inf) -> None:
        self._give_up_after_s, self._model, self.wait_until = give_up_after_s, model, wait_until

    @property
    def left_s(self) -> float:
        return self.wait_until - time.monotonic()

    def kind_wait_s(self, wait: KindWait) -> float:
        if wait.is_hopeless and not self.is_patient:
            failure = given_up(Failure("", wait.detail, "fail", "unsent"), "calls of this kind", self._give_up_after_s)
            raise ProviderError(failure.message, kind=failure.kind, status=wait.status, attempts=0)
        return self.left_s

    def budget_wait_s(self, denial: Denial) -> float:
        if (left_s := self.left_s) <= 0:
            raise overloaded(self._model, "budget")
        return left_s

    def quota_wait_s(self, answer: Answer | None) -> float:
        left_s = self.left_s
        if left_s > 0 and answer is not None and answer.verdict == "parked" and answer.wait_s > LONGEST_PAUSE_S:
            raise ComeBackLater
        return left_s

    def gives_up_on_redis(self, duty: Duty) -> bool:
        return duty == "back_out"
