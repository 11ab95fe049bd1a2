"""The one way in and out for every call: `Gates.admit` before it, and `Gates.finish` after it."""

from tokenpace.limiter.admission.forms import (
    Admission,
    BudgetNeed,
    CountedInput,
    Deferral,
    Demand,
    Outcome,
    QuotaNeed,
    Stage,
    Waiter,
)
from tokenpace.limiter.admission.gates import Gates

__all__ = [
    "Admission",
    "BudgetNeed",
    "CountedInput",
    "Deferral",
    "Demand",
    "Gates",
    "Outcome",
    "QuotaNeed",
    "Stage",
    "Waiter",
]
