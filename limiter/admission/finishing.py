"""What ends an admitted call in Redis: settling its hold, correcting its slot, and teaching the estimators."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tokenpace.limiter.admission.forms import Admission, Outcome
from tokenpace.limiter.estimators import HoldEstimator, InputEstimator
from tokenpace.limiter.ledger import Ledger, Settlement
from tokenpace.limiter.pacer import Pacer
from tokenpace.limiter.store.scripts import Step

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finisher:
    ledger: Ledger
    pacer: Pacer
    inputs: InputEstimator
    holds: HoldEstimator

    def steps(self, admission: Admission, outcome: Outcome, also: Sequence[Step[Any]]) -> list[Step[Any]]:
        """The steps that finish a call.

        The charge goes first, and the steps after it are optional, so that none can undo it or raise.
        """
        books = [self._ledger_step(admission, outcome)] if admission.has_hold else []
        steps: list[Step[Any]] = [
            *books,
            *self._slot_steps(admission, outcome),
            *also,
            *self._lessons(admission, outcome),
        ]
        return [steps[0], *(step.optional() for step in steps[1:])]

    def _ledger_step(self, admission: Admission, outcome: Outcome) -> Step[Settlement]:
        if outcome.used is None:
            return self.ledger.release_step(admission.id, hold=admission.hold, goes_on=outcome.goes_on)
        return self.ledger.settle_step(
            admission.id,
            outcome.used,
            cost_nano=outcome.cost_nano,
            estimated=outcome.is_estimate,
            task_id=outcome.task_id,
            hold=admission.hold,
            is_ours=outcome.is_ours,
            goes_on=outcome.goes_on,
            tier=outcome.tier,
        )

    def _slot_steps(self, admission: Admission, outcome: Outcome) -> list[Step[Any]]:
        if (booking := admission.booking) is None:
            return []
        if outcome.pushback is not None:
            return [self.pacer.blame_step(booking, outcome.pushback)]
        if not outcome.was_sent:
            return [self.pacer.cancel_step(booking)]
        return [
            self.pacer.correct_step(
                booking,
                outcome.counted,
                cost_nano=outcome.cost_nano,
                late_s=outcome.late_s,
                waited_s=admission.waited_s,
                is_output_known=outcome.is_output_known,
                is_unanswered=outcome.is_unanswered,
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
