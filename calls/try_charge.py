"""What one try is charged, however it ended: by its reply, by what had arrived of it, or by an estimate."""

from collections.abc import Callable

from tokenpace.calls import charges
from tokenpace.calls.admission import Admitted
from tokenpace.calls.call import Call
from tokenpace.calls.failure import Failure
from tokenpace.calls.http import Exchange
from tokenpace.calls.journal import Sink
from tokenpace.calls.protocol import ReportedUsage
from tokenpace.calls.retries import Charge
from tokenpace.limiter.admission import CountedInput, Outcome

# A measured speed above this is not a model's, as when a gateway answers from its cache.
_MOST_OUTPUT_PER_S = 1000


class TryCharge:
    """The charge for an admitted request, read from its exchange with the provider."""

    def __init__(
        self, call: Call, admitted: Admitted, exchange: Exchange, sink: Sink, now: Callable[[], float]
    ) -> None:
        self._call, self._exchange, self._sink, self._now = call, exchange, sink, now
        _, self._admission, routing, _, self._size, self._admitted_at = admitted
        route, _, self._measure, _ = routing.choice
        self._pricer = route.gates.pricer

    def of_answer(self, reported: ReportedUsage) -> Outcome:
        """Unlike a failed try's, this outcome also teaches the estimators."""
        measure, size = self._measure, self._size
        teaches_input = not size.counted and measure.known_input is None and not measure.history
        return self._reported(reported)._replace(
            context=None
            if reported.is_estimate or measure.terms.stored_s
            else charges.hold_context(measure, size, self._call.options),
            counted_input=CountedInput(measure.model, measure.features, reported.prompt_tokens, size.estimated)
            if reported.prompt_tokens and teaches_input
            else None,
        )

    def of_failure(self, failure: Failure, charge: Charge) -> Outcome:
        if charge == "arrived":
            # More may have been on its way than a stream's last counts say.
            arrived = self._arrived()
            return arrived._replace(is_estimate=arrived.is_estimate or failure.kind == "timeout")
        outcome = self._estimated() if charge == "estimate" else Outcome(was_sent=failure.cost != "unsent")
        return outcome._replace(late_s=self._late_s)

    def _reported(self, reported: ReportedUsage) -> Outcome:
        outcome = charges.reported_charge(self._pricer, self._measure.model, reported, self._call.task_id, self._ran_s)
        return outcome._replace(late_s=self._late_s)

    def _arrived(self) -> Outcome:
        reported = self._exchange.reader.usage(self._size.tokens)
        if reported.hides_thinking:
            thinking = max(min(self._likely_output, self._measure.output_largest) - reported.counted.output, 0)
            reported = reported._replace(counted=reported.counted._replace(thinking=thinking))
        return self._reported(reported)

    def _estimated(self) -> Outcome:
        """A stream that broke before any output may still have had the provider's count of its input."""
        input_tokens = self._exchange.reader.usage(0).prompt_tokens or self._size.tokens
        return charges.estimated_charge(
            self._pricer, self._measure, input_tokens, self._likely_output, self._call.task_id
        )

    @property
    def _likely_output(self) -> int:
        """The route's mean, or what it generates in the time that the caller allowed, if that is more.

        A caller's timeout cuts just the long answers, and the mean is of the others.
        """
        booking = self._admission.booking
        assert booking is not None
        # A call on the flex tier may have spent its time in the provider's queue.
        if not self._was_cut_by_caller or self._measure.terms.service_tier == "flex":
            return booking.likely_output
        return max(booking.likely_output, round(min(booking.output_per_s, _MOST_OUTPUT_PER_S) * self._ran_s))

    @property
    def _was_cut_by_caller(self) -> bool:
        """`call_timeout` does not count, since it outlasts any answer. Nor does a stream that was left half read."""
        if (failure := self._exchange.failure) is None or self._sink.reader_left:
            return not self._exchange.reader.has_output
        return failure.kind == "timeout" and failure.then == "fail"

    @property
    def _ran_s(self) -> float:
        """How long ago the request left."""
        return self._now() - (self._exchange.sent_at or self._exchange.began_at)

    @property
    def _late_s(self) -> float:
        """How long after its slot the request left."""
        return (self._exchange.sent_at or self._exchange.began_at) - self._admitted_at
