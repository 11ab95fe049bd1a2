"""The tries at one request by a caller with no worker, which waits between them in its own thread or coroutine."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from tokenpace.gemini.attempt import Attempt, Conclusion
from tokenpace.gemini.caller import ComeBackLater, DirectCaller, GoElsewhere
from tokenpace.gemini.counting import CountLater
from tokenpace.gemini.decision import Tries
from tokenpace.gemini.provider import Sink
from tokenpace.gemini.routing.itinerary import Itinerary
from tokenpace.gemini.routing.services import Services
from tokenpace.limiter.admission import Admission, Caller, Gates, Outcome
from tokenpace.limiter.admission.waiting import Pause, Waiting, Wake, wait_in_thread
from tokenpace.limiter.errors import overloaded
from tokenpace.limiter.failures import Failures
from tokenpace.limiter.scripts import Step

logger = logging.getLogger(__name__)

_FINISH_TRIES = 4
_ASK_AGAIN_S = 1.0


class DirectCall:
    """Admit, send, and pass the conclusion to `goes_on`, until that says no."""

    # The try that was last made.
    attempt: Attempt

    def __init__(
        self,
        services: Services,
        model: str,
        plan: Callable[[], Itinerary],
        max_wait_s: float | None,
        began_at: float | None = None,
    ) -> None:
        """`began_at` is for a call that takes several requests."""
        self._model, self._plan = model, plan
        wait_until = time.monotonic() + (max_wait_s or math.inf)
        self.caller = DirectCaller(services.settings.give_up_after, model, wait_until)
        self.tries = Tries()
        self._backoff_s = 0.0
        self._failures, self._began_at = Failures(services.gates.store), began_at or time.monotonic()
        self.caller.began_at = self._began_at
        self._customer: str | None = None

    def admitting(self, wake: Wake) -> Waiting[Admission]:
        """Raises `BudgetExceeded`, `InvalidRequest` or `Overloaded`. Its first step is a slow one."""
        try:
            return (yield from self._admitting(wake))
        except Exception as error:
            self._note_failure(error)
            raise

    def _admitting(self, wake: Wake) -> Waiting[Admission]:
        if self._backoff_s:
            if self._backoff_s > self.caller.left_s:
                raise overloaded(self._model, "refused", self._backoff_s)
            yield Pause(self._backoff_s, then_slow=True)
        while True:
            try:
                itinerary = self._plan()
                itinerary.wait_until, self._customer = self.caller.wait_until, itinerary.options.customer
                self.attempt = itinerary.attempt(self.tries)
                self.caller.is_patient = self.attempt.guide.is_patient
                return (yield from self.attempt.admitting(self.caller, wake))
            except GoElsewhere:
                yield Pause(0, then_slow=True)
                continue
            except (ComeBackLater, CountLater) as reason:
                if isinstance(reason, CountLater) and self.caller.left_s <= 0:
                    raise overloaded(self._model, "count") from None
            yield Pause(max(min(_ASK_AGAIN_S, self.caller.left_s), 0), then_slow=True)

    def goes_on(self, conclusion: Conclusion) -> bool:
        if (decision := conclusion.decision) is None:
            return False
        if decision.retry_in_s is None:
            self._note_failure(decision.failure.error(decision.tries.attempts))
            return False
        # With no other process to take the call, one that is to blame must not try again at once.
        self.tries, self._backoff_s = decision.tries, decision.backoff_s() or _ASK_AGAIN_S
        return True

    def run(self, sink: Sink | None = None) -> Conclusion:
        """All the tries, in this thread."""
        while True:
            admission = wait_in_thread(self.admitting)
            conclusion = send(self.attempt, admission, self.tries, sink)
            finish(self.attempt.gates, admission, conclusion.outcome, self.caller)
            if not self.goes_on(conclusion):
                return conclusion

    def _note_failure(self, error: Exception) -> None:
        self._failures.note(error, self._model, self._customer, began_at=self._began_at)


def send(attempt: Attempt, admission: Admission, tries: Tries, sink: Sink | None) -> Conclusion:
    try:
        return attempt.send(admission, tries, sink)
    except BaseException:
        # Such as Ctrl-C. The request may have left, so it is not free.
        attempt.gates.finish(admission, attempt.unknown_outcome())
        raise


def finish(
    gates: Gates, admission: Admission, outcome: Outcome, caller: Caller, also: Sequence[Step[Any]] = ()
) -> None:
    """An outage is waited out. Any other error, such as a damaged key, must not cost the caller a paid answer."""
    for tries_left in reversed(range(_FINISH_TRIES)):
        try:
            gates.finish(admission, outcome, caller, also)
            return
        except Exception:
            if not tries_left:
                logger.exception("Task %s: could not record %s for %s", outcome.task_id, outcome.used, admission.hold)
                return
        time.sleep(0.25)
