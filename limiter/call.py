"""The `with` form: one call, or one stream, of the user's own."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tokenpace.limiter.errors import InvalidRequest, RedisUnavailable
from tokenpace.limiter.ledger import Denial, Hold, Settlement, checks
from tokenpace.limiter.pacer import Answer, Booking, Slot
from tokenpace.limiter.usage import Usage

if TYPE_CHECKING:
    from tokenpace.limiter.limiter import Limiter

# The tokens are spent by the time the block ends, so the settle is worth a wait for Redis to come back.
_FINISH_WITHIN_S = 15.0


class Request(NamedTuple):
    customer: str | None
    entitlement: str | None
    value: int | None
    context: dict[str, Any]
    model: str | None
    input_tokens: int
    lane: str
    wait_s: float
    timeout_s: float | None


class Call:
    """Made by `Limiter.call`. How the block ends decides what is charged:

    - after `record`, the last figure recorded, even if the block then failed;
    - with an error and no `record`, nothing; but after `sent`, the outcome is unknown, as in the next case;
    - with no error and no `record`, the amount held, marked as an estimate.
    """

    hold: Hold
    slot: Slot | None = None
    settlement: Settlement | None = None

    def __init__(self, limiter: "Limiter", request: Request) -> None:
        self._limiter = limiter
        self._request = request
        self._used: int | Usage | None = None
        self._overhead: float | None = None
        self._sent = self._entered = False
        self._abandoned = threading.Event()

    def record(self, used: int | Usage, *, overhead: float | None = None) -> None:
        """Note what the call has used so far: a running total, not an increase. It does no I/O."""
        used = checks.usage(used) if isinstance(used, Usage) else used
        total = checks.amount("used", used.total if isinstance(used, Usage) else used)
        if overhead is not None:
            checks.nano("overhead", overhead)
            self._overhead = overhead
        # Some chunks of a stream carry a usage with no counts in it.
        if total or not isinstance(used, Usage):
            self._used = used

    def sent(self) -> None:
        """Note that the provider has accepted the call, so that a later error does not make it free."""
        self._sent = True

    def __enter__(self) -> Self:
        if self._entered:
            raise InvalidRequest("a call can be entered only once; ask limiter.call(...) for another")
        self._entered = True
        request, pacer = self._request, self._limiter.pacer
        if request.model is not None:
            pacer.check(request.model, request.input_tokens)
        self.hold = self._reserve()
        self._limiter.renewer.add(self.hold.id)
        try:
            if request.model is not None:
                self.slot = self._pace(request.model)
        except BaseException:
            self._give_back()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        deadline = time.monotonic() + _FINISH_WITHIN_S
        try:
            while True:
                try:
                    return self._finish(failed=kind is not None)
                except RedisUnavailable:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.25)
        finally:
            self._limiter.renewer.discard(self.hold.id)

    async def __aenter__(self) -> Self:
        # A thread of its own: calls that wait for the pacer must not take the threads that others need to settle.
        thread = ThreadPoolExecutor(1, "tokenpace-call")
        entering = thread.submit(self.__enter__)
        try:
            return await asyncio.wrap_future(entering)
        except asyncio.CancelledError:
            self._abandoned.set()
            thread.submit(self._undo, entering)
            raise
        finally:
            thread.shutdown(wait=False)

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._limiter.aio.run(self.__exit__, kind)

    def _reserve(self) -> Hold:
        request = self._request
        deadline, pause_s = time.monotonic() + request.wait_s, 0.01
        while True:
            outcome = self._limiter.admit(request.customer, request.entitlement, request.value, context=request.context)
            if not isinstance(outcome, Denial):
                return outcome
            left_s = deadline - time.monotonic()
            if not outcome.blocked or left_s <= 0 or self._abandoned.wait(min(pause_s, left_s)):
                raise outcome.error()
            pause_s = min(2 * pause_s, 0.5)

    def _pace(self, model: str) -> Slot:
        """As `Pacer.pace`, but customers take turns, and a cancelled task leaves the line."""
        request, pacer, store = self._request, self._limiter.pacer, self._limiter.store
        booking = Booking(model, request.input_tokens, lane=request.lane, flow=request.customer or "")

        def leave_if_unwanted(_answer: Answer | None) -> None:
            late = request.timeout_s is not None and time.monotonic() - booking.since > request.timeout_s
            if late or self._abandoned.is_set():
                store.run(pacer.cancel_step(booking))
                raise (
                    TimeoutError(f"no slot for model {model!r} within {request.timeout_s} s")
                    if late
                    else CancelledError
                )

        return pacer.wait(booking, lambda: store.run(pacer.book_step(booking)), leave_if_unwanted)

    def _finish(self, *, failed: bool) -> None:
        limiter, used = self._limiter, self._used
        if used is None and failed and not self._sent:
            limiter.release(self.hold)
        elif self.settlement is None and used is None:
            # A cold hold can be smaller than the input, which was certainly sent.
            guess = max(self.hold.amount, self._request.input_tokens if self._request.value is None else 0)
            self.settlement = limiter.settle(self.hold, guess, estimated=True)
        elif self.settlement is None and used is not None:
            self.settlement = limiter.settle(self.hold, used, overhead=self._overhead, learn=not failed)
        if self.slot is not None:
            usage = used if isinstance(used, Usage) else None
            cost_nano = self.settlement.cost_nano if self.settlement else None
            limiter.store.run(limiter.pacer.correct_step(self.slot, usage, cost_nano=cost_nano))

    def _undo(self, entering: Future[Self]) -> None:
        if not entering.cancelled() and entering.exception() is None:
            self._give_back()

    def _give_back(self) -> None:
        self._limiter.renewer.discard(self.hold.id)
        # With Redis away, both expire by themselves.
        with contextlib.suppress(RedisUnavailable):
            self._limiter.release(self.hold)
            if self.slot is not None:
                self.slot.cancel()
