"""The one way in and out for every call: `Gates.admit` before it, and `Gates.finish` after it."""

from tokenpace.limiter.admission.caller import Caller, TimedCaller
from tokenpace.limiter.admission.forms import Admission, BudgetNeed, CountedInput, Demand, Outcome, QuotaNeed
from tokenpace.limiter.admission.gates import Gates

__all__ = [
    "Admission",
    "BudgetNeed",
    "Caller",
    "CountedInput",
    "Demand",
    "Gates",
    "Outcome",
    "QuotaNeed",
    "TimedCaller",
]
