"""The input estimator's regression: weighted least squares, drawn towards a prior while calls are few.

Redis keeps only sums of products, so a fit is one small inverse, which is quicker in pure Python than loading NumPy.
A row has six sizes, and for a request with a `Structure` its sizes too. The two kinds are never summed together.
"""

import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

from tokenpace.limiter.estimators.features import Features

Vector = Sequence[float]

_BYTES, _CHARS, _MEDIA, _CONSTANT = 0, 1, 4, 5
# Where a row of text alone has its count.
_TOKENS = 6
# Four characters or four bytes a token, whatever the tokenizer; media as the provider's rules say.
NEUTRAL: Vector = (0.125, 0.125, 0.0, 0.0, 1.0, 0.0)
# How far each coefficient is expected to lie from the prior's.
_PRIOR_SPREAD = (0.04, 0.08, 0.3, 0.3, 0.5, 4.0, 0.1, 0.15, 10.0, 0.1, 0.05, 100.0)
# Tokens for each size in a `Structure`. The Developer API counts the thinking behind open signatures; Vertex does not.
STRUCTURE_PRIORS = {"developer": (0.25, 0.1, 10.0, 0.2, 0.0, 0.0), "vertex": (0.15, 0.15, 3.0, 0.0, 0.0, 0.0)}
# A rough size of any row, for weighing it and for telling a wild count.
ROUGH: Vector = (*NEUTRAL[:_CONSTANT], 4.0, 0.25, 0.1, 10.0, 0.1, 0.0, 0.0)
# The variance of a count is assumed to be this many times `_noise_shape`, with the weight of a few calls.
_PRIOR_NOISE, _PRIOR_NOISE_CALLS = 1.0, 2


def row(features: Features) -> Vector:
    sizes = (features.bytes, features.chars, features.words, features.marks, features.media_tokens, 1)
    return (*sizes, *features.structure) if any(features.structure) else sizes


def with_extras(coefficients: Vector, constant: float = 0.0) -> Vector:
    """Coefficients that count media by the provider's rules, and add this much to each request."""
    return (*coefficients[:_MEDIA], 1.0, coefficients[_CONSTANT] + constant, *coefficients[_CONSTANT + 1 :])


def dot(left: Vector, right: Vector) -> float:
    return float(sum(map(mul, left, right)))


def weight(sizes: Vector) -> float:
    return 1 / _noise_shape(sizes)


def _noise_shape(sizes: Vector) -> float:
    """How an estimate's error grows with its size.

    Errors of single words average out as a text grows; a difference of subject or style does not.
    """
    tokens = dot(ROUGH, sizes)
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
    """Fit a regression.

    `sums` is as lua/lib/sums.lua lays it out. `open_ended` requests have a part that no feature measures.
    """
    width = len(prior)
    totals, products = sums[: width + 1], _square(sums[width + 1 :], width + 1)
    start = _start(totals, prior, open_ended)
    precision = [values[:width] for values in products[:width]]
    gradient = [values[width] - dot(values, start) for values in products[:width]]
    # Where counts scatter widely about the start, it takes more to move a coefficient.
    stiffness = max(_noise(start, products, totals), _PRIOR_NOISE) if open_ended else _PRIOR_NOISE
    for index, spread in enumerate(_PRIOR_SPREAD[:width]):
        precision[index][index] += stiffness / spread**2
    inverse = _invert(precision)
    coefficients = [value + dot(values, gradient) for value, values in zip(start, inverse, strict=True)]
    # Weights favour short texts, but the pacer needs the sum to be right.
    scale = (totals[-1] + 4) / (max(dot(coefficients, totals), 0) + 4)
    return Fit([scale * value for value in coefficients], inverse, _noise(coefficients, products, totals), totals)


def _noise(coefficients: Vector, products: Sequence[Vector], totals: Vector) -> float:
    signed = [*coefficients, -1.0]
    squares = max(dot(signed, [dot(values, signed) for values in products]), 0)
    return (squares + _PRIOR_NOISE * _PRIOR_NOISE_CALLS) / (totals[_CONSTANT] - 1 + _PRIOR_NOISE_CALLS)


def _start(totals: Vector, prior: Vector, open_ended: bool) -> Vector:
    """The starting coefficients: the prior with one correction, which is good from the first call.

    The regression explains what is left.
    """
    expected = max(dot(prior, totals), 0)
    if open_ended and totals[-1] > expected:
        more = (totals[-1] - expected) / totals[_CONSTANT]
        return [value + more * (index == _CONSTANT) for index, value in enumerate(prior)]
    if totals[_MEDIA] and (rate := prior[_MEDIA] + (totals[-1] - expected) / totals[_MEDIA]) > 0:
        # The rest of the prior was learned from requests without media, so it is the media that is off.
        return [rate if index == _MEDIA else value for index, value in enumerate(prior)]
    return [value * (totals[-1] + 4) / (expected + 4) for value in prior]


def blend(first: Fit, second: Fit) -> Vector | None:
    """Coefficients for any mix of two scripts, if their bytes per character tell them apart."""
    a, b = first.totals, second.totals
    determinant = a[_BYTES] * b[_CHARS] - a[_CHARS] * b[_BYTES]
    if abs(determinant) <= 0.4 * a[_CHARS] * b[_CHARS]:
        return None
    per_byte = (a[_TOKENS] * b[_CHARS] - a[_CHARS] * b[_TOKENS]) / determinant
    per_char = (a[_BYTES] * b[_TOKENS] - a[_TOKENS] * b[_BYTES]) / determinant
    return (per_byte, per_char, *NEUTRAL[2:])


def _square(triangle: Vector, width: int) -> list[list[float]]:
    size = range(width)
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
