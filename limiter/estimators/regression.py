"""The input estimator's regression: weighted least squares, drawn towards a prior while calls are few.

Redis keeps only sums of products, so a fit is one 6 x 6 inverse, which is quicker in pure Python than loading NumPy.
"""

import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

from tokenpace.limiter.estimators.features import Features

Vector = Sequence[float]

_BYTES, _CHARS, _CONSTANT, _TOKENS = 0, 1, 5, 6
# Four characters or four bytes a token, whatever the tokenizer; media as the provider's rules say.
NEUTRAL: Vector = (0.125, 0.125, 0.0, 0.0, 1.0, 0.0)
# How far each coefficient is expected to lie from the prior's.
_PRIOR_SPREAD = (0.04, 0.08, 0.3, 0.3, 0.5, 4.0)
# The variance of a count is assumed to be this many times `_noise_shape`, with the weight of a few calls.
_PRIOR_NOISE, _PRIOR_NOISE_CALLS = 1.0, 2


def row(features: Features) -> Vector:
    return (features.bytes, features.chars, features.words, features.marks, features.media_tokens, 1)


def dot(left: Vector, right: Vector) -> float:
    return float(sum(map(mul, left, right)))


def weight(sizes: Vector) -> float:
    return 1 / _noise_shape(sizes)


def _noise_shape(sizes: Vector) -> float:
    """Errors of single words average out as a text grows; a difference of subject or style does not."""
    tokens = dot(NEUTRAL, sizes) + 4
    return tokens * (1 + tokens / 1000)


class Fit(NamedTuple):
    coefficients: Vector
    # Of the coefficients, in units of `noise`.
    covariance: Sequence[Vector]
    noise: float
    # The sums of the rows and of their true counts.
    totals: Vector

    def error(self, sizes: Vector) -> float:
        """The standard error of a prediction. It grows for a request unlike those seen."""
        doubt = dot(sizes, [dot(values, sizes) for values in self.covariance])
        # Near copies of one prompt fit exactly, which says nothing of other prompts.
        return math.sqrt(self.noise * _noise_shape(sizes) + max(self.noise, _PRIOR_NOISE) * max(doubt, 0))


def fit(sums: Vector, prior: Vector, *, open_ended: bool = False) -> Fit:
    """`sums` is as lua/lib/sums.lua lays it out. `open_ended` requests have a part that no feature measures."""
    totals, products = sums[: _TOKENS + 1], _square(sums[_TOKENS + 1 :])
    start = _start(totals, prior, open_ended)
    precision = [values[:_TOKENS] for values in products[:_TOKENS]]
    gradient = [values[_TOKENS] - dot(values, start) for values in products[:_TOKENS]]
    # Where counts scatter widely about the start, it takes more to move a coefficient.
    stiffness = max(_noise(start, products, totals), _PRIOR_NOISE) if open_ended else _PRIOR_NOISE
    for index, spread in enumerate(_PRIOR_SPREAD):
        precision[index][index] += stiffness / spread**2
    inverse = _invert(precision)
    coefficients = [value + dot(values, gradient) for value, values in zip(start, inverse, strict=True)]
    # Weights favour short texts, but the pacer needs the sum to be right.
    scale = (totals[_TOKENS] + 4) / (max(dot(coefficients, totals), 0) + 4)
    return Fit([scale * value for value in coefficients], inverse, _noise(coefficients, products, totals), totals)


def _noise(coefficients: Vector, products: Sequence[Vector], totals: Vector) -> float:
    signed = [*coefficients, -1.0]
    squares = max(dot(signed, [dot(values, signed) for values in products]), 0)
    return (squares + _PRIOR_NOISE * _PRIOR_NOISE_CALLS) / (totals[_CONSTANT] - 1 + _PRIOR_NOISE_CALLS)


def _start(totals: Vector, prior: Vector, open_ended: bool) -> Vector:
    """One correction of the prior, which is good from the first call. The regression explains what it leaves."""
    expected = max(dot(prior, totals), 0)
    if open_ended and totals[_TOKENS] > expected:
        return [*prior[:_CONSTANT], prior[_CONSTANT] + (totals[_TOKENS] - expected) / totals[_CONSTANT]]
    return [value * (totals[_TOKENS] + 4) / (expected + 4) for value in prior]


def blend(first: Fit, second: Fit) -> Vector | None:
    """Coefficients for any mix of two scripts, if their bytes per character tell them apart."""
    a, b = first.totals, second.totals
    determinant = a[_BYTES] * b[_CHARS] - a[_CHARS] * b[_BYTES]
    if abs(determinant) <= 0.4 * a[_CHARS] * b[_CHARS]:
        return None
    per_byte = (a[_TOKENS] * b[_CHARS] - a[_CHARS] * b[_TOKENS]) / determinant
    per_char = (a[_BYTES] * b[_TOKENS] - a[_TOKENS] * b[_BYTES]) / determinant
    return (per_byte, per_char, *NEUTRAL[2:])


def _square(triangle: Vector) -> list[list[float]]:
    size = range(_TOKENS + 1)
    return [[triangle[i * (i + 1) // 2 + j if j <= i else j * (j + 1) // 2 + i] for j in size] for i in size]


def _invert(matrix: list[list[float]]) -> list[list[float]]:
    """Gauss-Jordan in place. The prior makes the matrix positive definite, so it needs no pivoting."""
    for index in range(len(matrix)):
        pivot, matrix[index][index] = matrix[index][index], 1.0
        unit = matrix[index] = [value / pivot for value in matrix[index]]
        for other, values in enumerate(matrix):
            if other != index:
                factor, values[index] = values[index], 0.0
                matrix[other] = [value - factor * step for value, step in zip(values, unit, strict=True)]
    return matrix
