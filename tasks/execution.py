"""Running `infer`: one try for each delivery in a worker, or as many as it takes in the sender's own thread.

Importing this loads the SDK.
"""

import json
import logging
import random
import time
import uuid
from collections.abc import Sequence
from typing import Any

from tokenpace.gemini.attempt import Attempt, CallOptions, Conclusion, Services
from tokenpace.gemini.continuation import Hops
from tokenpace.gemini.counting import CountLater
from tokenpace.gemini.decision import Decision, Tries
from tokenpace.gemini.request import Json
from tokenpace.gemini.sdk import to_wire
from tokenpace.limiter.admission import Admission, Caller, Gates, Outcome
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.pacer.quota import check_model
from tokenpace.limiter.scripts import Step
from tokenpace.limiter.usage import Usage
from tokenpace.tasks.arguments import InferArguments
from tokenpace.tasks.broker import Delivery, Inbox
from tokenpace.tasks.broker.capacity import ALONE_AFTER_DEATHS
from tokenpace.tasks.broker.record import Claim, ClaimLost, ClaimRefused, HopsFound, TaskRecord
from tokenpace.tasks.callers import ComeBackLater, DirectCaller, Unwanted, WorkerCaller
from tokenpace.tasks.errors import BudgetExceeded, ProviderError
from tokenpace.tasks.streaming import DiscardingSink, StreamWriter

logger = logging.getLogger(__name__)

_COUNT_AGAIN_S = 3.0
_FINISH_TRIES = 4

# A result or an error, as JSON that another worker can deliver.
Ending = dict[str, Any]


def run_directly(services: Services, arguments: InferArguments) -> Json:
    tries, caller, task_id = Tries(), DirectCaller(services.gates.settings.give_up_after), uuid.uuid4().hex
    hops: Hops | None = None
    while True:
        try:
            attempt = _attempt(services, arguments, task_id, hops)
            admission = attempt.admit(caller)
        except (BudgetExceeded, InvalidRequest) as error:
            if hops is None:
                raise
            return attempt.cut_short(str(error))
        except (ComeBackLater, CountLater):
            time.sleep(1.0)
            continue
        conclusion = _send(services.gates, attempt, admission, tries, DiscardingSink() if arguments.stream else None)
        _finish(services.gates, admission, conclusion.outcome, caller)
        if conclusion.hops is not None:
            hops, tries = conclusion.hops, Tries()
            continue
        if (ending := _ending(conclusion, attempt)) is not None:
            return _deliver(ending)
        assert conclusion.decision is not None
        tries = conclusion.decision.tries
        # With no other process to take the call, one that is to blame must not try again at once.
        time.sleep(_backoff_s(conclusion.decision) or 1.0)


class DeliveredTry:
    def __init__(
        self, services: Services, inbox: Inbox, delivery: Delivery, record: TaskRecord, stream: StreamWriter | None
    ) -> None:
        self._services, self._gates = services, services.gates
        self._inbox, self._delivery, self._record, self._stream = inbox, delivery, record, stream

    def run(self, arguments: InferArguments) -> Json:
        """The result; else the task's error, `ComeBackLater`, `Unwanted`, or `RedisUnavailable` if nothing was sent."""
        if self._delivery.flow and self._delivery.flow.deaths > ALONE_AFTER_DEATHS:
            return self._end_killer()
        hops = Hops(**self._record.hops) if self._record.hops else None
        if self._stream:
            self._stream.start_after(hops.pieces if hops else 0)
        try:
            attempt = _attempt(self._services, arguments, self._record.task, hops)
            self._delivery.summary = f"about {attempt.size.tokens:,} input"
            caller = WorkerCaller(self._inbox, self._delivery, self._record, attempt, self._stream)
            admission = self._admit(attempt, caller)
        except HopsFound:
            return self.run(arguments)
        except (BudgetExceeded, InvalidRequest) as error:
            if hops is None:
                raise
            return attempt.cut_short(str(error))
        except CountLater:
            raise ComeBackLater(delay_s=_COUNT_AGAIN_S) from None
        except ClaimLost:
            # If another worker has the task, there is no lease left to hand back.
            raise ComeBackLater from None
        if not isinstance(admission, Admission):
            return _deliver(admission)
        caller.move("calling")
        self._delivery.send_event("task-calling")
        conclusion = _send(self._gates, attempt, admission, self._tries, self._stream)
        if conclusion.hops is not None:
            self._keep_hops(admission, conclusion.outcome, conclusion.hops, caller)
            raise ComeBackLater
        if (ending := self._conclude(attempt, admission, conclusion, caller)) is not None:
            return _deliver(ending)
        assert conclusion.decision is not None
        raise ComeBackLater(delay_s=_backoff_s(conclusion.decision))

    @property
    def _tries(self) -> Tries:
        return Tries(**self._record.tries or {})

    def _admit(self, attempt: Attempt, caller: WorkerCaller) -> Admission | Ending:
        """Leave to send, or how an earlier delivery ended the task."""
        while True:
            try:
                try:
                    return attempt.admit(caller)
                except (Unwanted, ProviderError):
                    # The task may end before it has been claimed, and a dead worker's call must still be booked.
                    self._gates.store.run(self._record.claim_step(attempt.id))
                    raise
            except ClaimRefused as refused:
                if refused.claim.outcome is not None:
                    ending: Ending = json.loads(refused.claim.outcome)
                    return ending
                self._take_over(refused.claim, attempt, caller)

    def _end_killer(self) -> Json:
        """The task was all that its last worker held when it died, so nothing more is done with its request."""
        caller = DirectCaller(self._gates.settings.give_up_after)
        try:
            self._gates.store.run(self._record.claim_step(uuid.uuid4().hex))
        except ClaimRefused as refused:
            if refused.claim.outcome is not None:
                return _deliver(json.loads(refused.claim.outcome))
            orphan, sent = self._orphan(refused.claim), refused.claim.sent
            outcome = Outcome(None if sent is None else Usage(sent), is_estimate=True, task_id=self._record.task)
            self._gates.finish(orphan, outcome, caller, [self._record.conclude_step(orphan.id)])
        deaths = ALONE_AFTER_DEATHS + 1
        message = f"{deaths} workers in a row died with this task, the last of them with no other task"
        raise ProviderError(message, kind="worker_lost", status=None, attempts=deaths)

    def _orphan(self, claim: Claim) -> Admission:
        """The hold of a worker that died. Raises if there is none, since the task is then not this delivery's."""
        if claim.taken:
            logger.error("Task %s was not run: its id belongs to another request", self._record.task)
        if claim.finished or claim.taken:
            raise Unwanted
        if claim.orphan is None:
            # The other delivery's worker may yet die, so this copy stays until that one is done.
            raise ComeBackLater(delay_s=2.0)
        return Admission(claim.orphan, None)

    def _take_over(self, claim: Claim, attempt: Attempt, caller: WorkerCaller) -> None:
        orphan = self._orphan(claim)
        if claim.sent is not None:
            can_repeat = not (self._stream and self._stream.has_text())
            self._conclude(attempt, orphan, attempt.lost(self._tries, can_repeat=can_repeat), caller)
        else:
            self._gates.finish(orphan, Outcome(), caller, [self._record.conclude_step(orphan.id)])

    def _keep_hops(self, admission: Admission, outcome: Outcome, hops: Hops, caller: Caller) -> None:
        """In the script that charges the hop, so that no crash can part what was paid from what it bought."""
        self._record.hops = hops._replace(pieces=self._stream.pieces if self._stream else 0)._asdict()
        steps = [self._record.conclude_step(admission.id, tries={})]
        _finish(self._gates, admission, outcome, caller, steps + ([self._stream.flush_step()] if self._stream else []))

    def _conclude(
        self, attempt: Attempt, admission: Admission, conclusion: Conclusion, caller: Caller
    ) -> Ending | None:
        if (ending := _ending(conclusion, attempt)) is not None:
            steps = [self._record.conclude_step(admission.id, outcome=ending)]
            steps += [self._stream.end_step()] if self._stream else []
        else:
            assert conclusion.decision is not None
            steps = [self._record.conclude_step(admission.id, tries=_as_json(conclusion.decision.tries))]
        _finish(self._gates, admission, conclusion.outcome, caller, steps)
        return ending


def _attempt(services: Services, arguments: InferArguments, task_id: str, hops: Hops | None) -> Attempt:
    settings, given = services.gates.settings, arguments
    request = to_wire(settings.gemini, check_model(settings, given.model), given.contents, given.config)
    options = CallOptions(
        given.customer, given.entitlement, given.language, given.input_tokens, given.hold, given.lane, task_id
    )
    return Attempt(services, request, options, hops)


def _send(
    gates: Gates, attempt: Attempt, admission: Admission, tries: Tries, sink: StreamWriter | DiscardingSink | None
) -> Conclusion:
    try:
        return attempt.send(admission, tries, sink)
    except BaseException:
        # Such as Ctrl-C. The request may have left, so it is not free.
        gates.finish(admission, attempt.unknown_outcome())
        raise


def _finish(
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


def _ending(conclusion: Conclusion, attempt: Attempt) -> Ending | None:
    """None if there will be another try."""
    if (decision := conclusion.decision) is None:
        return {"result": conclusion.result}
    if decision.retry_in_s is not None:
        return None
    failure = decision.failure
    # A reader who has text beyond the earlier hops, or has left, is told of the failure instead.
    is_broken_stream = failure.then == "fail" and failure.kind in ("stream_broken", "reader_left", "worker_lost")
    if attempt.earlier is not None and not is_broken_stream:
        return {"result": attempt.cut_short(failure.message)}
    attempts = decision.tries.attempts + decision.tries.losses
    fields = {"kind": failure.kind, "status": failure.status, "attempts": attempts}
    return {"invalid": failure.then == "invalid", "message": failure.message, "fields": fields}


def _as_json(tries: Tries) -> dict[str, Any]:
    return {name: value for name, value in tries._asdict().items() if value}


def _deliver(ending: Ending) -> Json:
    if "result" in ending:
        result: Json = ending["result"]
        return result
    raise (InvalidRequest if ending["invalid"] else ProviderError)(ending["message"], ending["fields"])


def _backoff_s(decision: Decision) -> float:
    """Calls that failed together should not all come back together."""
    return (decision.retry_in_s or 0) * random.uniform(0.5, 1)
