"""How many input tokens a request has, and how much the whole call will use."""

from tokenpace.limiter.estimators.features import Features, Structure, measure
from tokenpace.limiter.estimators.holds import Estimate, HoldEstimator
from tokenpace.limiter.estimators.inputs import InputEstimate, InputEstimator
from tokenpace.limiter.estimators.refit import Refitter

__all__ = [
    "Estimate",
    "Features",
    "HoldEstimator",
    "InputEstimate",
    "InputEstimator",
    "Refitter",
    "Structure",
    "measure",
]
