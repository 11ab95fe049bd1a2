"""Reserve, pace and back out; then settle, correct and learn. Each is one round trip unless the call has to wait."""

import logging
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from tokenpace.config import Settings
from tokenpace.config.policy import MAX_AMOUNT
from tokenpace.limiter.admission.caller import Caller
from tokenpace.limiter.admission.forms import Admission, BudgetNeed, Demand, Outcome, QuotaNeed
from tokenpace.limiter.admission.waiting import Pause, Waiting, Wake, wait_in_thread
from tokenpace.limiter.errors import OPEN_PAUSE_S, InvalidRequest, Overloaded, RedisUnavailable, overloaded
from tokenpace.limiter.estimators import HoldEstimator, InputEstimator
from tokenpace.limiter.ledger import Denial, Hold, Ledger, Settlement
from tokenpace.limiter.pacer import LANES, Answer, Booking, Pacer, quota_of
from tokenpace.limiter.pacer.booking import lane_rank
from tokenpace.limiter.pacer.waiting_room import WaitingRoom
from tokenpace.limiter.pricing import Pricer
from tokenpace.limiter.renewal import Renewer
from tokenpace.limiter.scripts import Step
from tokenpace.limiter.store import Store, retry_while_away

logger = logging.getLogger(__name__)

# A waiting call asks again at least this often, since another call's end or an operator can bring its turn forward.
_ASK_EVERY_S = 0.5
_DEFAULT_CALLER = Caller()


class Gates:
    def __init__(self, store: Store, settings: Settings) -> None:
        self.store, self.settings = store, settings
        self.ledger = Ledger(store, settings)
        self.pacer = Pacer(store, settings)
        self.inputs = InputEstimator(store, settings)
        self.holds = HoldEstimator(store, settings)
        self.pricer = Pricer(settings)
        self.renewer = Renewer(self.ledger, settings)
        self._rooms = {quota_of(settings, model): WaitingRoom() for model in settings.models}

    def admit(self, demand: Demand, caller: Caller = _DEFAULT_CALLER) -> Admission | Denial:
        """Hold room in the budget, then wait for a slot. A call that is denied, or raises, has taken neither."""
        return wait_in_thread(lambda wake: self.admitting(demand, caller, wake))

    def admitting(self, demand: Demand, caller: Caller, wake: Wake) -> Waiting[Admission | Denial]:
        """`admit`, for a caller that does its own sleeping."""
        booking = demand.quota and self._booking(demand, demand.quota)
        has_hold = demand.budget is not None
        try:
            hold, answer = yield from self._enter(demand, booking, caller)
            if isinstance(hold, Denial):
                self._back_out(Admission(demand.id, None, has_hold=False), caller)
                return hold
            if has_hold and caller.renews_hold:
                self.renewer.add(demand.id)
            caller.passed_budget()
            if booking is not None:
                yield from self._pass_pacer(booking, answer, caller, wake)
        except BaseException as error:
            self.renewer.discard(demand.id)
            # Left alone, the hold and the slot expire.
            if not (isinstance(error, RedisUnavailable) and caller.gives_up_on_redis("back_out")):
                self._back_out(Admission(demand.id, None, booking, has_hold=has_hold), caller)
            raise
        return Admission(demand.id, hold, booking, time.monotonic() - demand.since, has_hold)

    def finish(
        self, admission: Admission, outcome: Outcome, caller: Caller = _DEFAULT_CALLER, also: Sequence[Step[Any]] = ()
    ) -> Settlement:
        """Settle or release the hold, correct the slot and learn, with the steps in `also`. A repeat has no effect.

        The charge goes first, and nothing after it can undo it or raise.
        """
        # A hold that expires meanwhile is still settled.
        self.renewer.discard(admission.id)
        books = [self._ledger_step(admission, outcome)] if admission.has_hold else []
        steps: list[Step[Any]] = [*books, *self._slot_steps(admission, outcome), *also]
        steps += self._lessons(admission, outcome)
        first, *rest = steps
        replies = retry_while_away(
            lambda: self.store.chain(first, *(step.optional() for step in rest), can_wait=True),
            gives_up=lambda: caller.gives_up_on_redis("finish"),
        )
        return replies[books[0]] if books else Settlement("repeat")

    def budget_steps(self, need: BudgetNeed) -> list[Step[Any]]:
        """What comes before the ledger's decision."""
        steps: list[Step[Any]] = [self.ledger.account_step(need.customer, need.entitlement, need.member, need.tags)]
        if need.size.value is None:
            ceiling = MAX_AMOUNT if need.ceiling is None else need.ceiling
            steps.append(self.holds.predict_step(need.customer, need.context, floor=need.floor, ceiling=ceiling))
        return steps

    def _booking(self, demand: Demand, need: QuotaNeed) -> Booking:
        lane_rank(need.lane)
        # The pacer goes by what is likely and corrects afterwards; only the hold is cautious.
        tariff = self.pricer.tariff(model := need.model or need.quota.model, need.tokens, need.terms)
        if tariff is None and self.settings.models[model].spend_per_10m:
            raise InvalidRequest(f"model {model!r} has spend_per_10m but no known price; set its prices")
        return Booking(
            need.quota,
            need.tokens,
            need.cautious,
            lane=need.lane,
            customer=(demand.budget and demand.budget.customer) or "",
            kind=need.kind,
            turns_of=need.turns_of,
            requests=need.requests,
            output_max=need.output_max,
            input_nano=tariff and tariff.input_nano,
            nano_per_output=tariff and tariff.nano_per_output,
            id=demand.id,
            since=demand.since,
        )

    def _enter(
        self, demand: Demand, booking: Booking | None, caller: Caller
    ) -> Waiting[tuple[Hold | Denial | None, Answer | None]]:
        """Get as far as a hold and a turn. If nobody in this process waits, a slot is booked in the same round trip."""
        need, pause_s = demand.budget, 0.02
        reserve = need and self.ledger.reserve_step(demand.id, need.model, need.size)
        budget = [*self.budget_steps(need), reserve] if need and reserve else []
        fits = [self.pacer.fits_step(booking.quota, booking.tokens)] if booking else []
        turn = [self.pacer.turn_step(booking), *caller.turn_steps()] if booking else []
        kind = self.pacer.kind_step(booking) if booking and booking.kind else None
        began_at = caller.began_at
        while True:
            caller.check_before_asking()
            first = [*caller.first_steps(), *fits, *filter(None, [kind])]
            if need and need.customer is not None and began_at is not None:
                first.append(self.ledger.not_erased_step(need.customer, time.monotonic() - began_at))
            began_at = began_at or demand.since
            is_next = booking is not None and self._rooms[booking.quota].is_open()
            asks = booking is not None and (is_next or booking.lane == LANES[0])
            book = self.pacer.book_step(booking, only_borrows=not is_next) if booking and asks else None
            pacing = [book, *caller.go_steps()] if book else []
            replies = self.ledger.decide(*first, *budget, *turn, *pacing)
            hold, answer = replies.get(reserve), replies.get(book)
            if booking and (wait := replies.get(kind)):
                if caller.kind_wait_s(wait) < wait.wait_s:
                    raise overloaded(booking.quota.model, "refused", wait.wait_s)
                yield Pause(min(wait.wait_s, _ASK_EVERY_S))
                kind = None if wait.has_turn else kind
            elif isinstance(hold, Denial) and hold.blocked and (left_s := caller.budget_wait_s(hold)) > 0:
                yield Pause(min(pause_s, left_s))
                pause_s = min(1.5 * pause_s, _ASK_EVERY_S)
            else:
                # A call that could not borrow has yet to ask in its turn.
                return hold, None if answer and answer.verdict == "full" and not is_next else answer

    def _pass_pacer(self, booking: Booking, answer: Answer | None, caller: Caller, wake: Wake) -> Waiting[None]:
        while answer is None or answer.verdict != "go":
            if answer is not None and answer.verdict == "booked":
                if caller.quota_wait_s(answer) < answer.wait_s:
                    raise self._too_late(booking, answer)
                yield Pause(answer.wait_s)
                answer = self._ask_pacer(booking, caller)
            else:
                answer = yield from self._take_turns(booking, answer, caller, wake)

    def _take_turns(self, booking: Booking, answer: Answer | None, caller: Caller, wake: Wake) -> Waiting[Answer]:
        """Ask the pacer, whenever nobody in this process is ahead, until it gives a slot."""
        room = self._rooms[booking.quota]
        assert booking.turn is not None
        with room.join(lane_rank(booking.lane), booking.turn["own"], booking.tokens, wake) as place:
            while True:
                if answer is not None:
                    room.refused(answer)
                    if answer.gap:
                        room.offer_gap(place, answer.gap)
                    # The jitter keeps workers from waking in a fixed order.
                    pause_s = min(answer.wait_s, _ASK_EVERY_S) + random.uniform(0.002, 0.03)
                    yield Pause(self._within_patience(pause_s, booking, caller, answer))
                while not room.is_turn(place):
                    yield Pause(self._within_patience(_ASK_EVERY_S, booking, caller, None), ends_on_wake=True)
                overtakes, place.overtakes = place.overtakes, False
                answer = self._ask_pacer(booking, caller, overtakes=overtakes)
                if answer.verdict in ("go", "booked"):
                    room.granted(answer)
                    return answer

    def _ask_pacer(self, booking: Booking, caller: Caller, *, overtakes: bool = False) -> Answer:
        caller.check_before_asking()
        book = self.pacer.book_step(booking, overtakes=overtakes)
        return self.store.chain(book, *caller.go_steps())[book]

    def _back_out(self, taken: Admission, caller: Caller) -> None:
        """Each step does nothing if there is nothing to give back."""
        steps: list[Step[Any]] = [self.ledger.release_step(taken.id)] if taken.has_hold else []
        steps += [*self._slot_steps(taken, Outcome(was_sent=False)), *caller.back_out_steps()]
        if steps:
            with suppress(RedisUnavailable):
                retry_while_away(
                    lambda: self.store.chain(*steps), gives_up=lambda: caller.gives_up_on_redis("back_out")
                )

    def _ledger_step(self, admission: Admission, outcome: Outcome) -> Step[Settlement]:
        if outcome.used is None:
            return self.ledger.release_step(admission.id, hold=admission.hold)
        return self.ledger.settle_step(
            admission.id,
            outcome.used,
            cost_nano=outcome.cost_nano,
            estimated=outcome.is_estimate,
            task_id=outcome.task_id,
            hold=admission.hold,
        )

    def _slot_steps(self, admission: Admission, outcome: Outcome) -> list[Step[None]]:
        if (booking := admission.booking) is None:
            return []
        if outcome.pushback is not None:
            return [self.pacer.refused_step(booking, outcome.pushback)]
        if not outcome.was_sent:
            return [self.pacer.cancel_step(booking)]
        return [
            self.pacer.correct_step(
                booking,
                outcome.counted,
                cost_nano=outcome.cost_nano,
                late_s=outcome.late_s,
                refusal=outcome.earlier_refusal,
            )
        ]

    def _lessons(self, admission: Admission, outcome: Outcome) -> Iterator[Step[None]]:
        try:
            if outcome.context and outcome.used is not None and admission.hold is not None:
                yield self.holds.observe_step(admission.hold.customer, outcome.context)
            if outcome.counted_input is not None:
                yield self.inputs.observe_step(*outcome.counted_input)
        except Exception:
            logger.exception("A call is charged but not learned from")

    def _within_patience(self, pause_s: float, booking: Booking, caller: Caller, answer: Answer | None) -> float:
        caller.check()
        if (left_s := caller.quota_wait_s(answer)) <= 0:
            raise self._too_late(booking, answer)
        return min(pause_s, left_s)

    def _too_late(self, booking: Booking, answer: Answer | None) -> Overloaded:
        """A call that never had its turn goes by what the one at the front was told."""
        answer = answer or self._rooms[booking.quota].last_refusal or Answer("full")
        if answer.verdict != "parked":
            return overloaded(booking.quota.model, "quota", answer.wait_s)
        return overloaded(booking.quota.model, "paused", OPEN_PAUSE_S if answer.reason == "operator" else answer.wait_s)
