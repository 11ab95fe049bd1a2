"""After a call: what it cost, what it teaches, and what becomes of the task."""

import logging
import random
from typing import Any

from tokenpace.limiter import Limiter
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.ledger import Hold
from tokenpace.limiter.pacer import PacerControl, PacerView, Slot
from tokenpace.limiter.store import Step
from tokenpace.limiter.usage import Usage
from tokenpace.tasks.counting import Size
from tokenpace.tasks.errors import ProviderError
from tokenpace.tasks.gemini.prompt import Prompt
from tokenpace.tasks.gemini.refusals import Failure, unknown
from tokenpace.tasks.gemini.reply import Reply
from tokenpace.tasks.outage import outlast
from tokenpace.tasks.record import Claim, Record, Tries
from tokenpace.tasks.request import Request
from tokenpace.tasks.seat import ComeBackLater
from tokenpace.tasks.streaming import StreamWriter

logger = logging.getLogger(__name__)

_RECENT_S = 10.0

# A result, or an error, as plain data that another worker can deliver.
Outcome = dict[str, Any]


def unpack(outcome: Outcome) -> dict[str, Any]:
    if "result" in outcome:
        result: dict[str, Any] = outcome["result"]
        return result
    raise (InvalidRequest if outcome["invalid"] else ProviderError)(outcome["message"], outcome["fields"])


class Settlement:
    def __init__(
        self, limiter: Limiter, request: Request, prompt: Prompt, record: Record, stream: StreamWriter | None
    ) -> None:
        self.tries = Tries()
        # With this, the call is charged even if Redis has lost the reservation.
        self.hold: Hold | None = None
        self._limiter, self._request, self._prompt, self._record, self._stream = (
            limiter,
            request,
            prompt,
            record,
            stream,
        )

    def context(self, size: Size) -> dict[str, Any]:
        """Holds are fitted against the input as it was known beforehand, since that is what predicts them."""
        return {"model": self._request.model, "input": size.tokens, "language": self._request.language}

    def close(self, hold: str, slot: Slot, size: Size, reply: Reply) -> dict[str, Any]:
        """Settle or release, however long Redis is away; then return the result, or raise."""
        if reply.failure is None:
            steps, outcome = self._answered(hold, slot, size, reply)
        else:
            steps, outcome = self._failed(hold, slot, size, reply)
        self._conclude(hold, steps, outcome)
        if outcome is None:
            raise ComeBackLater(delay_s=self._backoff_s())
        return unpack(outcome)

    def adopt(self, claim: Claim, size: Size) -> None:
        """End the hold of a worker that died."""
        assert claim.orphan is not None
        if not claim.sent:
            self._conclude(claim.orphan, [self._limiter.ledger.release_step(claim.orphan)], None)
            return
        step, _ = self._settle_step(claim.orphan, self._guess(size), estimated=True)
        self.tries.attempts += 1
        failure = unknown("worker_lost", "the worker died during the call")
        is_over = self.tries.attempts >= self._limiter.settings.max_attempts or (
            self._stream and self._stream.has_text()
        )
        self._conclude(claim.orphan, [step], self._error(failure) if is_over else None)

    def _answered(self, hold: str, slot: Slot, size: Size, reply: Reply) -> tuple[list[Step[Any]], Outcome | None]:
        limiter, request = self._limiter, self._request
        usage, estimated = reply.usage(size.tokens)
        settle, cost_nano = self._settle_step(hold, usage, reply, estimated=estimated)
        steps = [settle, limiter.pacer.correct_step(slot, usage, cost_nano=cost_nano, late_s=reply.late_s)]
        if not estimated:
            context = self.context(size)
            steps.append(limiter.holds.observe_step(request.customer, context, usage.total))
        if reply.prompt_tokens and not size.counted:
            steps.append(limiter.inputs.observe_step(request.model, size.features, reply.prompt_tokens, size.estimated))
        result = {
            **reply.answer(parse_json=self._prompt.wants_json),
            "model": request.model,
            "usage": {**usage._asdict(), "total": usage.total},
            "usage_estimated": estimated,
            "cost_usd": None if cost_nano is None else cost_nano / 1e9,
            "waited_s": round(slot.waited_s, 3),
            "held": self.hold and self.hold.amount,
            "attempts": self.tries.attempts + 1,
        }
        return steps, {"result": result}

    def _failed(self, hold: str, slot: Slot, size: Size, reply: Reply) -> tuple[list[Step[Any]], Outcome | None]:
        pacer, failure = self._limiter.pacer, reply.failure
        assert failure is not None
        if failure.kind == "access":
            failure = self._whose_fault(failure)
        if self._stream and self._stream.reader_left:
            failure = Failure("reader_left", "the reader left, so the call was stopped", "fail", "free")
        elif self._stream and reply.has_output:
            # The reader has part of an answer, and another try would give them a different one.
            failure = failure._replace(kind="stream_broken", then="fail")
        elif self._stream and failure.kind != "timeout":
            # A stream shows what it generated, and this one showed nothing.
            failure = failure._replace(cost="free") if failure.cost == "unknown" else failure

        if reply.has_output or (reply.counts and failure.cost == "unknown"):
            usage, estimated = reply.usage(size.tokens)
            settle, cost_nano = self._settle_step(hold, usage, reply, estimated=estimated)
            steps = [settle, pacer.correct_step(slot, usage, cost_nano=cost_nano, late_s=reply.late_s)]
        else:
            steps = [self._pacer_step(slot, failure, reply.late_s)]
            if failure.cost == "unknown":
                steps.append(self._settle_step(hold, self._guess(size), estimated=True)[0])
            else:
                steps.append(self._limiter.ledger.release_step(hold))

        level = logging.INFO if failure.kind in ("busy", "overload", "reader_left") else logging.WARNING
        logger.log(level, "Task %s on %s: %s: %s", self._record.task, slot.model, failure.kind, failure.message)
        self.tries.waits += failure.then == "wait"
        self.tries.attempts += failure.then != "wait"
        goes_on = failure.then == "wait" or (
            failure.then == "retry" and self.tries.attempts < self._limiter.settings.max_attempts
        )
        return steps, None if goes_on else self._error(failure)

    def _whose_fault(self, failure: Failure) -> Failure:
        """A denial pauses the model only if nothing gets through. It is this call's own if a later call did."""
        view, now = outlast(self._view), outlast(self._limiter.store.now)
        answered_at, denied_at = view.last_answer_began_at or 0, self.tries.denied_at
        if denied_at is not None and answered_at > denied_at:
            return failure._replace(then="retry", pushback=None)
        self.tries.denied_at = now
        if now - answered_at < _RECENT_S + 2 * (view.mean_latency_s or 0):
            return failure._replace(pushback=None)
        return failure

    def _view(self) -> PacerView:
        return PacerControl(self._limiter.store, self._limiter.settings).view(self._request.model)

    def _pacer_step(self, slot: Slot, failure: Failure, late_s: float) -> Step[None]:
        pacer = self._limiter.pacer
        if failure.pushback is not None:
            return pacer.refused_step(slot, failure.pushback)
        return pacer.cancel_step(slot) if failure.cost == "unsent" else pacer.correct_step(slot, None, late_s=late_s)

    def _settle_step(
        self, hold: str, usage: Usage, reply: Reply | None = None, *, estimated: bool
    ) -> tuple[Step[Any], int | None]:
        media, terms = (reply.media, reply.terms(self._prompt.terms)) if reply else (None, self._prompt.terms)
        cost_nano = self._limiter.pricer.cost_nano(self._request.model, usage, media, terms)
        step = self._limiter.ledger.settle_step(
            hold,
            usage.total,
            usage=usage,
            cost_nano=cost_nano,
            estimated=estimated,
            task_id=self._record.task,
            hold=self.hold,
        )
        return step, cost_nano

    def _guess(self, size: Size) -> Usage:
        """For a call whose outcome is unknown: its input, and on a task's first try the model's mean output."""
        if self.tries.attempts:
            return Usage(size.tokens)
        mean = outlast(self._view).mean_output or 0
        return Usage(size.tokens, output=round(min(mean, self._prompt.output_max or mean)))

    def _error(self, failure: Failure) -> Outcome:
        fields = {"kind": failure.kind, "status": failure.status, "attempts": self.tries.attempts}
        return {"invalid": failure.then == "invalid", "message": failure.message, "fields": fields}

    def _conclude(self, hold: str, steps: list[Step[Any]], outcome: Outcome | None) -> None:
        steps = [self._record.conclude_step(hold, self.tries, outcome), *steps]
        if self._stream and outcome is not None:
            steps.insert(0, self._stream.end_step())
        outlast(lambda: self._limiter.store.chain(*steps))

    def _backoff_s(self) -> float:
        """The fleet's own slow-down does most of the waiting; this keeps one bad call from using it all up."""
        return min(0.25 * 2.0 ** min(2 * self.tries.attempts + self.tries.waits - 1, 10), 60) * random.uniform(0.5, 1)
