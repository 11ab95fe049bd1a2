"""One request of the gated client: tried through the gates until it is answered, and handed on as it came."""

from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing
from functools import partial

from tokenpace.gemini.attempt import Attempt, Conclusion
from tokenpace.gemini.direct import DirectCall, finish
from tokenpace.gemini.refusals import Failure
from tokenpace.gemini.reply import Received, Reply
from tokenpace.gemini.request import Json
from tokenpace.gemini.routing.itinerary import Itinerary
from tokenpace.limiter.admission import Admission, Outcome
from tokenpace.limiter.admission.waiting import wait_in_coroutine, wait_in_thread
from tokenpace.limiter.errors import RedisUnavailable


class RawAttempt(Attempt):
    waits_for_redis = False

    def _bought(self, outcome: Outcome, reply: Reply, charges: Json) -> Conclusion:
        """The SDK reads the reply, and asks for the rest of a long answer, by itself."""
        return Conclusion(outcome, charges)


class GatedRequest:
    """Both forms give a stream's chunks as they come, or else the one reply once it has been charged."""

    def __init__(self, itinerary: Itinerary, *, is_streamed: bool) -> None:
        self._services, self._is_streamed = itinerary.services, is_streamed
        self._call = DirectCall(self._services, itinerary.model, lambda: itinerary, itinerary.options.max_wait_s)

    def replies(self) -> Generator[Received, None, None]:
        while True:
            admission, reply, whole = wait_in_thread(self._call.admitting), Reply(), []
            request = self._call.attempt.leaving(self._call.tries)
            try:
                with closing(
                    self._call.attempt.site.gemini.receive(request, reply, is_streamed=self._is_streamed)
                ) as chunks:
                    for chunk in chunks:
                        if self._is_streamed:
                            yield chunk
                        else:
                            whole.append(chunk)
            except BaseException:
                self._abandon(admission, reply)
                raise
            if self._is_answered(admission, reply):
                yield from whole
                return

    async def async_replies(self) -> AsyncGenerator[Received, None]:
        threads = self._services.threads
        while True:
            admission = await wait_in_coroutine(self._call.admitting, threads, self._give_back, starts_slow=True)
            request, reply, whole = self._call.attempt.leaving(self._call.tries), Reply(), []
            gemini = self._call.attempt.site.gemini
            try:
                async with aclosing(gemini.async_receive(request, reply, is_streamed=self._is_streamed)) as chunks:
                    async for chunk in chunks:
                        if self._is_streamed:
                            yield chunk
                        else:
                            whole.append(chunk)
            except BaseException:
                await threads.run(partial(self._abandon, admission, reply))
                raise
            # A refusal may lead to a count.
            if await threads.run(partial(self._is_answered, admission, reply), is_slow=reply.failure is not None):
                for chunk in whole:
                    yield chunk
                return

    def _is_answered(self, admission: Admission, reply: Reply) -> bool:
        """Charges the try. False if there is to be another; raises if there is not."""
        try:
            conclusion = self._call.attempt.conclude(admission, self._call.tries, reply, is_streamed=self._is_streamed)
        except RedisUnavailable:
            # No other try could be admitted, so this failure is the last word.
            assert reply.failure is not None
            if reply.has_output or reply.failure.cost == "unknown":
                self._abandon(admission, reply)
            else:
                self._finish(admission, Outcome(was_sent=reply.failure.cost != "unsent"))
            raise _error(reply, reply.failure, self._call.tries.attempts + 1) from None
        self._finish(admission, conclusion.outcome)
        if (decision := conclusion.decision) is None:
            return True
        if self._call.goes_on(conclusion):
            return False
        raise _error(reply, decision.failure, decision.tries.attempts)

    def _abandon(self, admission: Admission, reply: Reply) -> None:
        self._finish(admission, self._call.attempt.abandoned(reply))

    def _give_back(self, admission: Admission) -> None:
        self._finish(admission, Outcome(was_sent=False))

    def _finish(self, admission: Admission, outcome: Outcome) -> None:
        """If Redis is away the caller has its answer at once, and the charge follows when Redis is back."""
        gates = self._call.attempt.gates
        try:
            gates.finish(admission, outcome)
        except RedisUnavailable:
            self._services.threads.backlog.submit(finish, gates, admission, outcome, self._call.caller)
        except Exception:  # noqa: BLE001 - `finish` tries again, and logs what it cannot record
            finish(gates, admission, outcome, self._call.caller)


def _error(reply: Reply, failure: Failure, attempts: int) -> Exception:
    """Code that was written for the SDK expects its errors."""
    return reply.error or failure.error(attempts)
