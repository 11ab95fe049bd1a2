"""Sizing a row before it is sent, and keeping a run under its maximum cost."""

from typing import NamedTuple

from tokenpace.limiter import Limiter
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.pricing import STANDARD, Terms
from tokenpace.limiter.usage import Usage
from tokenpace.tasks.bulk.job import BulkError
from tokenpace.tasks.bulk.source import Row
from tokenpace.tasks.gemini.sizing import request_features

# Allowed for an answer until this many have been seen. Thinking models often use 10,000 tokens.
_COLD_OUTPUT, _WARM_ANSWERS = 16_384, 20
# Reserved for a row that may search. No setting bounds its queries, and each costs more than most whole answers.
_MANY_SEARCHES = 20


class RowSize(NamedTuple):
    tokens: int
    cautious: int
    # More than the provider will count, unless it adds content of its own.
    most: int
    known: bool
    output_max: int | None
    terms: Terms = STANDARD
    # Why the worker will refuse the row.
    problem: str | None = None

    @classmethod
    def refused(cls, problem: str) -> "RowSize":
        return cls(0, 0, 0, True, 0, problem=problem)


def size_row(limiter: Limiter, model: str, row: Row) -> RowSize:
    # The SDK is slow to load, and a plain run has no use for it.
    from tokenpace.tasks.gemini.prompt import Prompt

    try:
        prompt = Prompt.parse(row.contents, row.config)
    except InvalidRequest as error:
        # The worker will refuse it too, at no cost.
        return RowSize.refused(str(error))
    features = request_features(model, *prompt.as_data(), None)
    estimate = limiter.inputs.estimate(model, features)
    # No token is shorter than a byte.
    most = max(features.bytes + 2 * features.media_tokens, 2 * estimate.cautious)
    return RowSize(estimate.tokens, estimate.cautious, most, estimate.known, prompt.output_max, prompt.terms)


def price_usd(
    limiter: Limiter, model: str, input_tokens: float, output_tokens: float, terms: Terms = STANDARD
) -> float | None:
    """Tokens may be fractions, as a mean is."""
    line = limiter.pricer.line(model, round(input_tokens), terms)
    return None if line is None else (line.input_nano + output_tokens * line.nano_per_output) / 1e9


def require_price(limiter: Limiter, model: str) -> None:
    if limiter.pricer.cost_nano(model, Usage(1)) is None:
        fix = "add prices = { input = ..., output = ... } to its [models] table"
        raise BulkError(f"a maximum cost cannot be kept, since model {model!r} has no known price; {fix}")


class Ceiling:
    """Admits a row only if it fits beside what is spent and the most that the rows in flight should cost."""

    def __init__(self, limiter: Limiter, model: str, max_cost_usd: float) -> None:
        self._limiter, self._model, self._max_usd = limiter, model, max_cost_usd
        self._reserved: dict[str, float] = {}
        self._free_usd = 0.0
        self._allowed_output = self._longest_output = 0

    def update(self, spent_usd: float, in_flight: list[str], answers: int, most_generated: int) -> None:
        # A task from an earlier run was sized by nobody, so it takes all the room until it ends.
        self._reserved = {task_id: self._reserved.get(task_id, self._max_usd) for task_id in in_flight}
        self._free_usd = self._max_usd - spent_usd - sum(self._reserved.values())
        self._longest_output = most_generated
        self._allowed_output = max(2 * most_generated, _COLD_OUTPUT if answers < _WARM_ANSWERS else 0)

    def admit(self, task_id: str, row: Row) -> bool:
        size = size_row(self._limiter, self._model, row)
        terms = size.terms.cautious
        generous = terms._replace(searches=terms.searches and _MANY_SEARCHES)
        reserve = needed = self._price(size, self._allowed_output, generous)
        if not self._reserved:
            # A row that goes alone needs less, or a small sum would send nothing.
            needed = self._price(size, self._longest_output, terms)
        if needed > self._free_usd:
            return False
        self._reserved[task_id] = reserve
        self._free_usd -= reserve
        return True

    def _price(self, size: RowSize, unbounded_output: int, terms: Terms) -> float:
        output = unbounded_output if size.output_max is None else size.output_max
        return price_usd(self._limiter, self._model, size.most, output, terms) or 0.0
