"""One try at one task: estimate, reserve, pace, send, settle."""

import json
import time
import uuid
from contextlib import suppress
from typing import Any

from tokenpace.limiter.errors import InvalidRequest, RedisUnavailable
from tokenpace.limiter.ledger import Denial
from tokenpace.limiter.pacer import Answer, Booking, Slot
from tokenpace.limiter.pacer.quota import check_model
from tokenpace.limiter.store import Step
from tokenpace.tasks.counting import Size
from tokenpace.tasks.errors import ProviderError
from tokenpace.tasks.gemini.client import CountFailed
from tokenpace.tasks.gemini.prompt import Prompt
from tokenpace.tasks.outage import outlast
from tokenpace.tasks.record import Claim, Record
from tokenpace.tasks.request import Request
from tokenpace.tasks.seat import ComeBackLater, Seat, Unwanted
from tokenpace.tasks.services import Services
from tokenpace.tasks.settlement import Settlement, unpack
from tokenpace.tasks.streaming import StreamWriter

# Held beside the input before any answer has been seen. Thinking models often use 10,000.
_COLD_OUTPUT = 16_384
# No single request yields more.
_LONGEST_OUTPUT = 65_536
# A longer pause is waited out in the broker, where it costs no thread and no hold.
_LONGEST_PAUSE_S = 3.0


class _Ended(Exception):
    """An earlier delivery got as far as the task's outcome."""


class Call:
    def __init__(self, services: Services, request: Request, record: Record, seat: Seat, flow: str) -> None:
        self._services = services
        self._limiter = limiter = services.limiter
        self._store, self._pacer = limiter.store, limiter.pacer
        self._request, self._record, self._seat, self._flow = request, record, seat, flow
        self._since = time.monotonic()
        self._id = uuid.uuid4().hex
        self._model = check_model(limiter.settings, request.model)
        self._prompt = Prompt.parse(request.contents, request.config)
        self._stream = StreamWriter(services.readers, record.task) if request.stream else None
        self._books = Settlement(limiter, request, self._prompt, record, self._stream)

    def run(self) -> dict[str, Any]:
        """The result; else the task's error, `ComeBackLater`, `Unwanted`, or `RedisUnavailable` if nothing was sent."""
        try:
            slot, size = self._pass_gates()
        except _Ended as ended:
            return unpack(json.loads(ended.args[0]))
        except BaseException:
            self._back_out()
            raise
        reply = self._services.gemini.generate(self._model, self._prompt, self._stream)
        if reply.failure and reply.failure.status == 429 and self._books.tries.waits:
            reply.failure = self._services.sizer.too_large(self._request, self._prompt, size) or reply.failure
        try:
            return self._books.close(self._id, slot, size, reply)
        finally:
            self._limiter.renewer.discard(self._id)

    def _pass_gates(self) -> tuple[Slot, Size]:
        size = self._services.sizer.size(self._request, self._prompt)
        self._seat.show_size(size.tokens)
        pause_s = 0.05
        while True:
            booking = self._booking(size)
            denial, answer = self._reserve(size, booking)
            if denial is None:
                break
            if denial.reason == "needs_exact":
                size = self._exact_size(size)
            elif not denial.blocked:
                raise denial.error()
            elif self._seat.may_wait_for_budget():
                self._seat.show_waiting()
                time.sleep(pause_s)
                pause_s = min(pause_s * 1.5, 0.5)
            else:
                raise ComeBackLater(snooze_s=0.25)
        self._limiter.renewer.add(self._id)
        self._seat.passed_budget()
        if answer is None or answer.verdict != "go":
            self._seat.show_waiting()
        slot = self._pacer.wait(booking, lambda: self._ask(booking), self._while_waiting, answer)
        self._seat.move("calling")
        return slot, size

    def _reserve(self, size: Size, booking: Booking) -> tuple[Denial | None, Answer | None]:
        """Hold room in the budget and, if nobody is waiting, book a slot in the same round trip."""
        claim_step = self._record.claim_step(self._id, self._limiter.settings.result_ttl)
        while True:
            try:
                self._check_wanted()
            except (Unwanted, ProviderError):
                # A dead worker's call must still be booked.
                if (claim := self._store.run(claim_step)).stop:
                    self._resolve(claim, size)
                raise
            gates = [self._pacer.fits_step(self._model, size.tokens), *self._budget_steps(size)]
            pacing = self._pacing_steps(booking) if self._pacer.is_open(self._model) else []
            claim, *replies = self._store.chain(claim_step, *gates, *pacing)
            self._books.tries = claim.tries
            if not claim.stop:
                break
            self._resolve(claim, size)
        reserved, paced = replies[len(gates) - 1], replies[len(gates) :]
        if isinstance(reserved, Denial):
            return reserved, None
        self._books.hold = reserved
        return None, _answer(paced) if paced else None

    def _resolve(self, claim: Claim, size: Size) -> None:
        """Deal with what another delivery of this task left. Returns if this one should claim again."""
        if claim.outcome is not None:
            raise _Ended(claim.outcome)
        if claim.finished:
            raise Unwanted
        if claim.orphan is not None:
            self._books.adopt(claim, size)
        else:
            # The other delivery's worker may yet die, so this copy stays until that one is done.
            raise ComeBackLater(delay_s=2.0)

    def _budget_steps(self, size: Size) -> list[Step[Any]]:
        request, ledger, output_max = self._request, self._limiter.ledger, self._prompt.output_max
        most = None if output_max is None else size.cautious + output_max
        ceiling = most or size.cautious + _LONGEST_OUTPUT * (self._prompt.config.candidate_count or 1)
        is_bounded = size.counted and not self._prompt.has_server_tools
        return [
            ledger.account_step(request.customer, request.entitlement),
            self._limiter.holds.predict_step(
                request.customer, self._books.context(size), floor=size.tokens, ceiling=ceiling
            ),
            ledger.reserve_step(
                hold_id=self._id,
                model=self._model,
                value=request.hold,
                cold=most or size.cautious + _COLD_OUTPUT,
                at_least=size.tokens + 1,
                strict_value=most if is_bounded else None,
                cost=self._limiter.pricer.line(self._model, size.tokens, self._prompt.terms.cautious),
            ),
        ]

    def _exact_size(self, size: Size) -> Size:
        if self._prompt.output_max is None or self._prompt.has_server_tools:
            raise InvalidRequest(
                "the customer's limit is strict, so the call's size must be known beforehand: "
                "set max_output_tokens in config, and use no tool that runs at the provider"
            )
        try:
            return self._services.sizer.count(self._request, self._prompt, size)
        except CountFailed as error:
            if error.failure.then in ("wait", "retry"):
                raise ComeBackLater(snooze_s=2.0) from None
            message = f"the customer's limit is strict, and the input cannot be counted: {error.failure.message}"
            raise InvalidRequest(message) from None

    def _booking(self, size: Size) -> Booking:
        # The pacer goes by what is likely and corrects afterwards; only the hold is cautious.
        cost = self._limiter.pricer.line(self._model, size.tokens, self._prompt.terms)
        if cost is None and self._limiter.settings.models[self._model].spend_per_10m:
            raise InvalidRequest(f"model {self._model!r} has spend_per_10m but no known price; set its prices")
        return Booking(
            self._model,
            size.tokens,
            size.cautious,
            self._request.lane,
            self._flow,
            self._prompt.output_max,
            cost and cost.input_nano,
            cost and cost.nano_per_output,
            id=self._id,
            since=self._since,
        )

    def _pacing_steps(self, booking: Booking) -> list[Step[Any]]:
        return [self._pacer.book_step(booking), self._record.sending_step()]

    def _ask(self, booking: Booking) -> Answer:
        self._check_wanted()
        return _answer(self._store.chain(*self._pacing_steps(booking)))

    def _check_wanted(self) -> None:
        self._seat.check()
        if self._stream and not self._stream.check_reader():
            raise ProviderError("the reader left before the call was sent", kind="reader_left", status=None, attempts=0)

    def _while_waiting(self, answer: Answer | None) -> None:
        self._seat.check()
        if answer is not None:
            # A booked slot is at most a second off, so the worker may fetch the next task now.
            self._seat.move("other" if answer.verdict == "booked" else "waiting")
            if answer.verdict == "parked" and answer.wait_s > _LONGEST_PAUSE_S:
                raise ComeBackLater

    def _back_out(self) -> None:
        """Give back whatever this try took. Each step does nothing if there was nothing."""
        self._limiter.renewer.discard(self._id)
        steps: list[Step[Any]] = [
            self._limiter.ledger.release_step(self._id),
            self._pacer.cancel_step(Slot(self._model, self._id, 0, self._pacer)),
            self._record.conclude_step(self._id, self._books.tries),
        ]
        # Given up on, the hold is left to whoever takes the task over, or to expire.
        with suppress(RedisUnavailable):
            outlast(lambda: self._store.chain(*steps), until=self._seat.impatient)


def _answer(paced: list[Any]) -> Answer:
    answer: Answer = paced[0]
    if answer.verdict == "go" and not paced[1]:
        raise Unwanted
    return answer
