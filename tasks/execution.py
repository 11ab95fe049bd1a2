"""Running `infer`: one try for each delivery in a worker, or as many as it takes in the sender's own thread.

Importing this loads the SDK.
"""

import json
import logging
import math
import time
import uuid
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from tokenpace.gemini.attempt import Attempt, Conclusion
from tokenpace.gemini.caller import ComeBackLater, DirectCaller, GoElsewhere
from tokenpace.gemini.continuation import Hops
from tokenpace.gemini.counting import CountLater
from tokenpace.gemini.decision import Tries
from tokenpace.gemini.direct import DirectCall, finish, send
from tokenpace.gemini.request import Json
from tokenpace.gemini.routing.deadline import Deadline, from_now
from tokenpace.gemini.routing.itinerary import Itinerary
from tokenpace.gemini.routing.services import Services
from tokenpace.gemini.sdk import to_wire
from tokenpace.limiter.admission import Admission, Caller, Outcome
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.usage import Usage
from tokenpace.tasks.arguments import InferArguments
from tokenpace.tasks.broker import Delivery, Inbox
from tokenpace.tasks.broker.capacity import ALONE_AFTER_DEATHS
from tokenpace.tasks.broker.record import Claim, ClaimLost, ClaimRefused, HopsFound, TaskRecord
from tokenpace.tasks.callers import Unwanted, WorkerCaller
from tokenpace.tasks.errors import BudgetExceeded, Overloaded, ProviderError
from tokenpace.tasks.streaming import DiscardingSink, StreamWriter
from tokenpace.tasks.waits import Waits

logger = logging.getLogger(__name__)

_COUNT_AGAIN_S = 3.0

# A result or an error, as JSON that another worker can deliver.
Ending = dict[str, Any]


def run_directly(services: Services, arguments: InferArguments) -> Json:
    task_id, hops, deadline = uuid.uuid4().hex, None, from_now(arguments.deadline_s)
    began_at = time.monotonic()
    while True:
        plan = partial(_itinerary, services, arguments, task_id, hops, deadline)
        call = DirectCall(services, arguments.model, plan, None if hops else arguments.max_wait_s, began_at)
        try:
            conclusion = call.run(DiscardingSink() if arguments.stream else None)
        except (BudgetExceeded, InvalidRequest, ProviderError) as error:
            if hops is None:
                raise
            return call.attempt.cut_short(str(error))
        if (hops := conclusion.hops) is None:
            ending = ending_of(conclusion, call.attempt)
            assert ending is not None
            return deliver(ending)


class DeliveredTry:
    def __init__(
        self,
        services: Services,
        inbox: Inbox,
        delivery: Delivery,
        record: TaskRecord,
        stream: StreamWriter | None,
        waits: Waits,
        deadline: Deadline | None,
        endpoints: Collection[str] | None,
    ) -> None:
        self._deadline, self._endpoints = deadline, endpoints
        self._waits, self._wait_until = waits, math.inf
        self._services, self._gates = services, services.gates
        self._inbox, self._delivery, self._record, self._stream = inbox, delivery, record, stream

    def run(self, arguments: InferArguments) -> Json:
        """The result; else the task's error, `ComeBackLater`, `Unwanted`, or `RedisUnavailable` if nothing was sent."""
        if self._delivery.flow and self._delivery.flow.deaths > ALONE_AFTER_DEATHS:
            return self._end_killer()
        self._wait_until = self._waits.left_s(self._record.task, self._record.fingerprint, arguments) + time.monotonic()
        while True:
            with suppress(HopsFound, GoElsewhere):
                result = self._run(arguments)
                break
        if self._record.is_erased:
            # Celery would hand the answer to the next link of a chain.
            raise Unwanted
        return result

    def _run(self, arguments: InferArguments) -> Json:
        hops = Hops(**self._record.hops) if self._record.hops else None
        if self._stream:
            self._stream.start_after(hops.pieces if hops else 0)
        try:
            attempt = self._attempt(_itinerary(self._services, arguments, self._record.task, hops))
            caller, admission = self._enter(attempt)
        except (BudgetExceeded, InvalidRequest, ProviderError) as error:
            if hops is None or error.fields.get("kind") == "reader_left":
                raise
            return attempt.cut_short(str(error))
        except Unwanted:
            if hops is None or not self._delivery.is_cancelled():
                raise
            return attempt.cut_short("the task expired or was revoked")
        except CountLater:
            raise ComeBackLater(delay_s=_COUNT_AGAIN_S) from None
        if not isinstance(admission, Admission):
            return deliver(admission)
        conclusion = send(attempt, admission, self._tries, self._stream)
        if conclusion.hops is not None:
            self._keep_hops(attempt, admission, conclusion.outcome, conclusion.hops, caller)
            raise ComeBackLater
        return self._end_try(attempt, admission, conclusion, caller)

    def _attempt(self, itinerary: Itinerary) -> Attempt:
        itinerary.deadline, itinerary.endpoints = self._deadline, self._endpoints
        if itinerary.has_choices():
            # A claim reads them too, but only after the route is chosen.
            self._record.read_tries(self._gates.store)
            itinerary.wait_until = math.inf if self._record.hops else self._wait_until
        return itinerary.attempt(self._tries)

    def _enter(self, attempt: Attempt) -> tuple[WorkerCaller, Admission | Ending]:
        self._delivery.summary = f"about {attempt.size.tokens:,} input"
        caller = WorkerCaller(self._inbox, self._delivery, self._record, attempt, self._stream)
        caller.is_patient = attempt.guide.is_patient
        # Once part of the answer is paid for, the task waits for the rest.
        caller.wait_until = math.inf if self._record.hops else self._wait_until
        try:
            admission = self._admit(attempt, caller)
        except ClaimLost:
            # If another worker has the task, there is no lease left to hand back.
            raise ComeBackLater from None
        if isinstance(admission, Admission):
            caller.move("calling")
            self._delivery.send_event("task-calling")
        return caller, admission

    def _end_try(self, attempt: Attempt, admission: Admission, conclusion: Conclusion, caller: Caller) -> Json:
        if (ending := self._conclude(attempt, admission, conclusion, caller)) is not None:
            return deliver(ending)
        assert conclusion.decision is not None
        raise ComeBackLater(delay_s=conclusion.decision.backoff_s())

    @property
    def _tries(self) -> Tries:
        return Tries(**self._record.tries or {})

    def _admit(self, attempt: Attempt, caller: WorkerCaller) -> Admission | Ending:
        """Leave to send, or how an earlier delivery ended the task."""
        while True:
            try:
                try:
                    if caller.left_s <= 0:
                        raise self._waits.error(attempt.model)
                    return attempt.admit(caller)
                except (Unwanted, Overloaded, ProviderError):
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
                return deliver(json.loads(refused.claim.outcome))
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

    def _keep_hops(self, attempt: Attempt, admission: Admission, outcome: Outcome, hops: Hops, caller: Caller) -> None:
        """In the script that charges the hop, so that no crash can part what was paid from what it bought."""
        self._record.hops = hops._replace(pieces=self._stream.pieces if self._stream else 0)._asdict()
        steps = [self._record.conclude_step(admission.id, tries={})]
        finish(attempt.gates, admission, outcome, caller, steps + ([self._stream.flush_step()] if self._stream else []))

    def _conclude(
        self, attempt: Attempt, admission: Admission, conclusion: Conclusion, caller: Caller
    ) -> Ending | None:
        if (ending := ending_of(conclusion, attempt)) is not None:
            steps = [self._record.conclude_step(admission.id, outcome=ending)]
            steps += [self._stream.end_step()] if self._stream else []
        else:
            assert conclusion.decision is not None
            steps = [self._record.conclude_step(admission.id, tries=_as_json(conclusion.decision.tries))]
        finish(attempt.gates, admission, conclusion.outcome, caller, steps)
        return ending


def _itinerary(
    services: Services, given: InferArguments, task_id: str, hops: Hops | None, deadline: Deadline | None = None
) -> Itinerary:
    return Itinerary(
        services,
        given.model,
        given,
        lambda endpoint, model: to_wire(endpoint, model, given.contents, given.config),
        lambda site, request: Attempt(site, request, given, task_id, hops),
        deadline=deadline,
        route=hops.route if hops else None,
    )


def ending_of(conclusion: Conclusion, attempt: Attempt) -> Ending | None:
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


def deliver(ending: Ending) -> Json:
    if "result" in ending:
        result: Json = ending["result"]
        return result
    error = Overloaded if "overloaded" in ending else InvalidRequest if ending["invalid"] else ProviderError
    raise error(ending["message"], ending["fields"])
