"""The quantile regression. Importing this module loads scikit-learn, so only the holder of the refit lease does."""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import QuantileRegressor

# A free slope always fits its own window a little better: by chance, about the loss of one or two calls.
_CHANCE_GAIN_CALLS = 4


def better_slope(bases: Sequence[float], used: Sequence[float], quantile: float, simple_slope: float) -> float | None:
    """The regression's slope, unless it beats `simple_slope` by no more than chance would."""
    x, y = np.array(bases, dtype=float), np.array(used, dtype=float)
    if np.ptp(x) == 0 or np.ptp(y) == 0:
        return None
    # The solver's tolerances are absolute, and amounts come in any unit.
    regressor = QuantileRegressor(quantile=quantile, alpha=0, solver="highs")
    regressor.fit(((x - x.mean()) / x.std())[:, np.newaxis], (y - y.mean()) / y.std())
    slope = max(float(regressor.coef_[0] * y.std() / x.std()), 0.0)

    def pinball_loss(candidate: float) -> float:
        rests = y - candidate * x
        misses = rests - np.quantile(rests, quantile, method="inverted_cdf")
        return float(np.maximum(quantile * misses, (quantile - 1) * misses).mean())

    return slope if pinball_loss(slope) * (1 + _CHANCE_GAIN_CALLS / len(x)) < pinball_loss(simple_slope) else None
