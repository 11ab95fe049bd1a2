"""One try at one request, through the gates: size it, admit it, send it, and work out what to record."""

import logging
import math
import secrets
import time
from typing import Any, NamedTuple

from tokenpace.gemini.answer import answer_of
from tokenpace.gemini.continuation import Hops, hops_to_continue, whole_charges, whole_reply
from tokenpace.gemini.counting import CountLater, InputSize, Sizer
from tokenpace.gemini.decision import Circumstances, Decision, Tries, decide, lost_cost, lost_in
from tokenpace.gemini.health import Health
from tokenpace.gemini.kinds import kind_of
from tokenpace.gemini.options import CallOptions
from tokenpace.gemini.provider import CountFailed, Gemini, Sink
from tokenpace.gemini.refusals import unknown
from tokenpace.gemini.reply import Reply
from tokenpace.gemini.request import Json, WireRequest
from tokenpace.gemini.sizing import COLD_OUTPUT, largest_hop
from tokenpace.limiter.admission import Admission, BudgetNeed, Caller, CountedInput, Demand, Gates, Outcome, QuotaNeed
from tokenpace.limiter.admission.waiting import Pause, Waiting, Wake, wait_in_thread
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.ledger import Denial, HoldSize
from tokenpace.limiter.pacer import EarlierRefusal, PacerControl, PacerView, QuotaId, quota_of
from tokenpace.limiter.store import retry_while_away
from tokenpace.limiter.usage import Usage

logger = logging.getLogger(__name__)


class Site:
    """What one process's calls to one endpoint share. Its gates have that endpoint's view of the settings."""

    def __init__(self, gates: Gates, gemini: Gemini) -> None:
        self.gates, self.settings, self.gemini = gates, gates.settings, gemini
        self.sizer = Sizer(gates, gemini)
        self.health = Health()


class Conclusion(NamedTuple):
    """`outcome` goes to `Gates.finish`. An answered try has a `result` or `hops`, and a failed one a `decision`."""

    outcome: Outcome
    result: Json | None = None
    decision: Decision | None = None
    # The answer goes on in another try, which starts from these.
    hops: Hops | None = None


class Guide:
    """What a call that has a choice of routes or tiers does differently. This one has none."""

    turns_of: QuotaId | None = None
    # It has another tier to turn to, so it never fails for being refused.
    is_patient = False

    def watch(self, admitting: Waiting[Admission]) -> Waiting[Admission]:
        return admitting

    def leaving(self, request: WireRequest) -> WireRequest:
        return request

    def review(self, reply: Reply, conclusion: Conclusion) -> Conclusion:
        return conclusion


class Attempt:
    guide = Guide()
    # Whether judging a failed try waits out an outage of Redis. If not, it raises `RedisUnavailable`.
    waits_for_redis = True

    def __init__(
        self,
        site: Site,
        request: WireRequest,
        options: CallOptions,
        task_id: str | None = None,
        earlier: Hops | None = None,
    ) -> None:
        """Sizes the request, which may ask the provider for a count or raise `CountLater`."""
        self.id = secrets.token_hex(16)
        self._since, self._task_id, self.model = time.monotonic(), task_id, request.model
        self.site, self.gates, self._options = site, site.gates, options
        self.settings = settings = site.settings
        self._quota = quota_of(settings, request.model)
        self._request = request.with_output_limit(settings.models[request.model].max_output_tokens)
        self._kind, self.earlier = kind_of(request), earlier
        if earlier is None:
            self.size = site.sizer.size(self._request, options.language, options.input_tokens)
        else:
            self._request = earlier.next_request(self._request)
            self.size = earlier.next_size(self._request)

    def admit(self, caller: Caller) -> Admission:
        """Raises `BudgetExceeded`, `InvalidRequest`, `CountLater`, or what `caller` does."""
        return wait_in_thread(lambda wake: self.admitting(caller, wake))

    def admitting(self, caller: Caller, wake: Wake) -> Waiting[Admission]:
        """`admit`, for a caller that does its own sleeping."""
        return self.guide.watch(self._admitting(caller, wake))

    def _admitting(self, caller: Caller, wake: Wake) -> Waiting[Admission]:
        admission = yield from self.gates.admitting(self._demand(), caller, wake)
        if isinstance(admission, Denial) and admission.reason == "needs_exact":
            yield Pause(0, then_slow=True)
            self.size = self._exact_size()
            yield Pause(0)
            admission = yield from self.gates.admitting(self._demand(), caller, wake)
        if isinstance(admission, Denial):
            raise admission.error()
        return admission

    def send(self, admission: Admission, tries: Tries, sink: Sink | None = None) -> Conclusion:
        reply = self.site.gemini.generate(self.leaving(tries), sink)
        reader_left = sink is not None and sink.reader_left
        return self.conclude(admission, tries, reply, is_streamed=sink is not None, reader_left=reader_left)

    def leaving(self, tries: Tries) -> WireRequest:
        """The request to send now, for a caller that does its own sending and then calls `conclude` or `abandoned`."""
        self._began_at = time.monotonic()
        self._number = self.site.health.number() if tries == Tries() and self._kind.name is None else None
        return self.guide.leaving(self._request)

    def conclude(
        self, admission: Admission, tries: Tries, reply: Reply, *, is_streamed: bool, reader_left: bool = False
    ) -> Conclusion:
        # A busy event loop may come to a call some time after the gates have let it go.
        reply.late_s += self._began_at - (self._since + admission.waited_s)
        return self.guide.review(reply, self._conclude(admission, tries, reply, is_streamed, reader_left))

    def _conclude(
        self, admission: Admission, tries: Tries, reply: Reply, is_streamed: bool, reader_left: bool
    ) -> Conclusion:
        health, number = self.site.health, self._number
        if reply.failure is None:
            health.answered(self._began_at)
            return self._answered(admission, tries, reply)
        failure = reply.failure
        if failure.status == 429 and tries.waits:
            failure = self.site.sizer.too_large(self._request, self.size) or failure
        known = Circumstances(
            self.settings.max_attempts,
            math.inf if self.guide.is_patient else self.settings.give_up_after,
            self._kind,
            quota=self._quota,
            has_output=reply.has_output,
            has_counts=reply.counts is not None,
            is_streamed=is_streamed,
            reader_left=reader_left,
        )
        if failure.pushback is not None:
            known = self._with_other_calls(known)
            if not known.reader_left and (failure.kind == "unreachable" or not self._kind.has_own_key):
                known = known._replace(is_process_to_blame=health.is_to_blame(failure, number, known.answered_within_s))
        decision = decide(failure, tries, known)
        failure = decision.failure
        level = logging.INFO if failure.kind in ("busy", "overload", "reader_left") else logging.WARNING
        logger.log(level, "Task %s on %s: %s: %s", self._task_id, self.model, failure.kind, failure.message)
        if decision.charge == "arrived":
            outcome = self._arrived(reply)
            return Conclusion(outcome, decision=decision.having_cost(outcome.cost_nano))
        outcome = self._guessed(tries) if decision.charge == "guess" else Outcome(was_sent=failure.cost != "unsent")
        decision = decision.having_cost(outcome.cost_nano)
        return Conclusion(outcome._replace(pushback=failure.pushback, late_s=reply.late_s), decision=decision)

    def abandoned(self, reply: Reply) -> Outcome:
        """The caller stopped the call. One that had left costs its input at least."""
        if reply.has_output or reply.counts:
            return self._arrived(reply)
        return self.unknown_outcome() if reply.was_sent else Outcome(was_sent=False)

    def lost(self, tries: Tries, *, can_repeat: bool) -> Conclusion:
        """For an earlier try at this request, whose process died after sending it."""
        failure = unknown("worker_lost", "the worker died during the call")
        decision = Decision(failure, "guess", tries._replace(losses=tries.losses + 1), 0.0 if can_repeat else None)
        outcome = self._guessed(tries)
        return Conclusion(outcome, decision=decision.having_cost(outcome.cost_nano))

    def cut_short(self, why: str, lost_nano: int = 0) -> Json:
        """The result of the earlier hops alone, which are paid for, when this one cannot be had."""
        assert self.earlier is not None
        charges = self.earlier.charges | lost_cost(lost_nano + lost_in(self.earlier.charges))
        return self._result(self.earlier.as_reply(), charges) | {"cut_short": why}

    def unknown_outcome(self, output: float = 0) -> Outcome:
        """The charge for a call that may have been sent: its input, and this much output."""
        usage = Usage(self.size.tokens, output=round(min(output, self._request.output_largest)))
        cost_nano = self.gates.pricer.cost_nano(self._request.model, usage, terms=self._request.terms)
        return Outcome(usage, cost_nano, is_estimate=True, task_id=self._task_id)

    def _demand(self) -> Demand:
        request, options, size, pricer = self._request, self._options, self.size, self.gates.pricer
        largest, largest_tariff = largest_hop(pricer, request, size.largest, size.features)
        is_bounded = size.counted and request.output_max is not None and not request.adds_own_input
        # Embeddings cannot be counted beforehand, but no token is shorter than a byte.
        is_bounded |= request.is_embedding and not size.features.unsized
        ceiling = size.cautious + request.output_largest
        hold_size = HoldSize(
            value=options.hold,
            strict_value=largest if is_bounded else None,
            cold=size.cautious + COLD_OUTPUT if request.output_max is None else ceiling,
            at_least=size.tokens + (not request.is_embedding),
            largest=largest,
            input=size.tokens,
            largest_input=largest - request.output_largest,
            tariff=pricer.tariff(request.model, size.tokens, request.terms.cautious),
            largest_tariff=largest_tariff,
        )
        return Demand(
            BudgetNeed(
                options.customer,
                options.entitlement,
                request.model,
                hold_size,
                self._context,
                size.tokens,
                ceiling,
                options.member,
                options.tags,
            ),
            QuotaNeed(
                self._quota,
                size.tokens,
                size.cautious,
                options.lane,
                self._kind.name,
                request.output_max,
                request.terms,
                # The Developer API counts each input of an embedding request as a request.
                max(len(request.inputs), 1) if self.settings.gemini.backend == "developer" else 1,
                request.model,
                self.guide.turns_of,
            ),
            self.id,
            self._since,
        )

    @property
    def _context(self) -> dict[str, Any]:
        """Holds are fitted against the input as it was known beforehand, since that is what predicts them."""
        return {"model": self._request.model, "input": self.size.tokens, "language": self._options.language}

    def _exact_size(self) -> InputSize:
        if self._request.output_max is None or self._request.adds_own_input:
            raise InvalidRequest(
                "the customer's limit is strict, so the call's size must be known beforehand: set max_output_tokens "
                "in config, and use neither agentic video nor a tool that runs at the provider"
            )
        try:
            return self.site.sizer.count(self._request, self.size)
        except CountFailed as error:
            if error.failure.may_pass:
                raise CountLater from None
            message = f"the customer's limit is strict, and the input cannot be counted: {error.failure.message}"
            raise InvalidRequest(message) from None

    def _answered(self, admission: Admission, tries: Tries, reply: Reply) -> Conclusion:
        request, size, outcome = self._request, self.size, self._arrived(reply)
        if tries.first_refusal is not None:
            outcome = outcome._replace(earlier_refusal=EarlierRefusal(*tries.first_refusal))
        if not outcome.is_estimate:
            outcome = outcome._replace(context=self._context)
        if reply.prompt_tokens and not size.counted and self.earlier is None:
            counted = CountedInput(request.model, size.features, reply.prompt_tokens, size.estimated)
            outcome = outcome._replace(counted_input=counted)
        assert outcome.counted is not None and isinstance(outcome.used, Usage) and admission.hold is not None
        charges = {
            "tier": reply.terms(request.terms).service_tier,
            "usage": {**outcome.used._asdict(), "total": outcome.used.total},
            "unbilled_input": outcome.counted.input - outcome.used.input,
            "estimated_input": size.estimated,
            "usage_estimated": outcome.is_estimate,
            "cost_usd": None if outcome.cost_nano is None else outcome.cost_nano / 1e9,
            "waited_s": round(admission.waited_s, 3),
            "held": admission.hold.amount,
            "attempts": tries.attempts + tries.losses + 1,
            "hops": 1,
            **lost_cost(tries.lost_nano),
        }
        return self._bought(outcome, reply, charges)

    def _bought(self, outcome: Outcome, reply: Reply, charges: Json) -> Conclusion:
        assert isinstance(outcome.used, Usage)
        request, size = self._request, self.size
        whole, charges = whole_reply(self.earlier, reply), whole_charges(self.earlier, charges)
        if hops := hops_to_continue(request, whole, charges, reply.prompt_tokens or size.tokens, outcome.used):
            return Conclusion(outcome, hops=hops._replace(route=self.settings.route_name(self.model)))
        return Conclusion(outcome, self._result(whole, charges))

    def _result(self, reply: Reply, charges: Json) -> Json:
        answer = answer_of(reply, self.settings.gemini.backend, self._request.answer_format)
        return {**answer, "model": self._request.model, "endpoint": self.settings.label, **charges}

    def _arrived(self, reply: Reply) -> Outcome:
        # Whether unbilled tokens use quota is not documented, so the pacer counts them.
        counted, is_estimate = reply.usage(self.size.tokens)
        unbilled = reply.unbilled_input(self._request.provider_tools, self.settings.gemini.backend)
        usage = counted._replace(input=counted.input - unbilled)
        cost_nano = self.gates.pricer.cost_nano(
            self._request.model, usage, reply.media, reply.terms(self._request.terms)
        )
        return Outcome(usage, cost_nano, is_estimate, self._task_id, counted=counted, late_s=reply.late_s)

    def _guessed(self, tries: Tries) -> Outcome:
        """Only the first try is taken to have generated anything, so that a run of timeouts costs little."""
        return self.unknown_outcome(0 if tries.attempts or tries.losses else self._view().mean_output or 0)

    def _with_other_calls(self, known: Circumstances) -> Circumstances:
        view = self._view()
        return known._replace(
            now=view.at,
            is_slowed=view.factor < 1,
            last_answer_began_at=view.last_answer_began_at or 0,
            mean_latency_s=view.mean_latency_s or 0,
        )

    def _view(self) -> PacerView:
        control = PacerControl(self.gates.store, self.settings)
        return retry_while_away(lambda: control.view(self.model, kinds=0), gives_up=lambda: not self.waits_for_redis)
