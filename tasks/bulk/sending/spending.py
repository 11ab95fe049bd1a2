"""Sizing a row before it is sent, and keeping a run under its maximum cost."""

from dataclasses import replace
from typing import NamedTuple

from tokenpace.calls.bounds import COLD_OUTPUT, largest_input, shown_input
from tokenpace.config import Settings
from tokenpace.gemini.batch import as_batch_line
from tokenpace.gemini.protocols.requests.request import WireRequest
from tokenpace.gemini.protocols.requests.sizing import largest_call, request_features
from tokenpace.limiter import Limiter
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.pricing import STANDARD, Terms
from tokenpace.limiter.usage import Usage
from tokenpace.tasks.bulk.embeddings import as_input
from tokenpace.tasks.bulk.job import BulkError
from tokenpace.tasks.bulk.rows import Row

# Until this many answers have been seen, the next is allowed `COLD_OUTPUT`.
_WARM_ANSWERS = 20


class RowSize(NamedTuple):
    tokens: int
    cautious: int
    # More than the provider will count, unless it adds content of its own.
    most: int
    known: bool
    output_max: int | None
    terms: Terms = STANDARD
    # The most that the call can cost.
    largest_usd: float = 0.0
    # Why the worker will refuse the row.
    problem: str | None = None
    # Of its input, the tokens that are priced as media. Only an embedding counts them: they are most of its cost.
    media_tokens: int = 0

    @classmethod
    def refused(cls, problem: str) -> "RowSize":
        return cls(0, 0, 0, True, 0, problem=problem)


def wire_request(settings: Settings, model: str, row: Row) -> WireRequest:
    """A row's request as it would be sent. Raises `InvalidRequest`."""
    # The SDK is slow to load, and a run with no maximum cost has no use for it.
    from tokenpace.gemini.sdk.convert import embedding_to_wire, to_wire

    if row.embeds:
        return embedding_to_wire(settings.gemini, model, [as_input(row.contents)], row.config)
    return to_wire(settings.gemini, model, row.contents, row.config)


def size_row(limiter: Limiter, model: str, row: Row, *, in_job: bool = False) -> RowSize:
    try:
        request = wire_request(limiter.settings, model, row)
    except InvalidRequest as error:
        # The worker will refuse it too, at no cost.
        return RowSize.refused(str(error))
    request = request.with_output_limit(limiter.settings.models[model].max_output_tokens)
    request = as_batch_line(request) if in_job else request
    features = request_features(request, None)
    estimate = limiter.inputs.estimate(model, features)
    largest_usd, most_input = 0.0, largest_input(model, features, estimate)
    # Any of the model's routes may answer, and the dearest bounds the cost.
    for name in (model, *limiter.settings.models[model].fallback):
        for label in limiter.settings.endpoints_of(name):
            largest, tariff = largest_call(
                limiter.gates_at(label).pricer, replace(request, model=name), most_input, features
            )
            largest_usd = max(largest_usd, tariff.cost_nano(largest) / 1e9 if tariff else 0.0)
    return RowSize(
        estimate.tokens,
        estimate.cautious,
        shown_input(features, estimate),
        estimate.known,
        request.output_max,
        request.terms,
        largest_usd,
        media_tokens=features.media_tokens if row.embeds else 0,
    )


def price_usd(
    limiter: Limiter, model: str, input_tokens: float, output_tokens: float, terms: Terms = STANDARD
) -> float | None:
    """The price of these tokens. They may be fractions, as a mean is."""
    tariff = limiter.pricer.tariff(model, round(input_tokens), terms)
    return None if tariff is None else tariff.cost_nano(tariff.input_tokens + output_tokens) / 1e9


def require_price(limiter: Limiter, model: str) -> None:
    if limiter.pricer.cost_nano(model, Usage(1)) is None:
        fix = "add prices = { input = ..., output = ... } to its [models] table"
        raise BulkError(f"a maximum cost cannot be kept, since model {model!r} has no known price; {fix}")


class Reserve(NamedTuple):
    likely_usd: float = 0.0
    largest_usd: float = 0.0


class Ceiling:
    """Admits a row by the ledger's two tests: its reserve must fit, and the overshoot must stay in its bound."""

    def __init__(self, limiter: Limiter, model: str, max_cost_usd: float) -> None:
        self._limiter, self._model, self._max_usd = limiter, model, max_cost_usd
        self._reserved: dict[str, Reserve] = {}
        # For the rows in batch jobs, and for what jobs were charged and did not return.
        self.in_jobs = Reserve()
        self._free_usd = self._free_at_worst_usd = 0.0
        self._allowed_output = self._longest_output = 0
        # The last row was held back by the overshoot bound alone.
        self.could_overshoot = False

    def update(self, spent_usd: float, in_flight: list[str], answers: int, most_generated: int) -> None:
        """Bring the reserves up to date. `in_flight` has the keys of the rows that are out."""
        # A task from an earlier run was sized by nobody, so it takes all the room until it ends.
        unknown = Reserve(self._max_usd, self._max_usd)
        self._reserved = {key: self._reserved.get(key, unknown) for key in in_flight}
        reserves = [self.in_jobs, *self._reserved.values()]
        self._free_usd = self._max_usd - spent_usd - sum(each.likely_usd for each in reserves)
        self._free_at_worst_usd = self._max_usd - spent_usd - sum(each.largest_usd for each in reserves)
        self._longest_output = most_generated
        self._allowed_output = max(2 * most_generated, COLD_OUTPUT if answers < _WARM_ANSWERS else 0)

    def admit(self, key: str, row: Row) -> bool:
        if reserve := self._reserve(size_row(self._limiter, self._model, row), may_go_alone=True):
            self._reserved[key] = reserve
        return reserve is not None

    def admit_to_job(self, row: Row) -> Reserve | None:
        """Admit a row to a batch job. The caller adds the reserve to `in_jobs` before the next `update`."""
        return self._reserve(size_row(self._limiter, self._model, row, in_job=True), may_go_alone=False)

    def _reserve(self, size: RowSize, *, may_go_alone: bool) -> Reserve | None:
        reserve = needed = self._price(size, self._allowed_output, size.terms.dearest)
        if may_go_alone and not self._reserved:
            # A row that goes alone needs less, or a small sum would send nothing.
            needed = self._price(size, self._longest_output, size.terms.cautious)
        overshoot_usd = max(self._limiter.settings.overshoot * self._max_usd, size.largest_usd)
        self.could_overshoot = needed <= self._free_usd and size.largest_usd - self._free_at_worst_usd > overshoot_usd
        if needed > self._free_usd or self.could_overshoot:
            return None
        self._free_usd -= reserve
        self._free_at_worst_usd -= size.largest_usd
        return Reserve(reserve, size.largest_usd)

    def _price(self, size: RowSize, unbounded_output: int, terms: Terms) -> float:
        if size.media_tokens:
            return size.largest_usd
        output = unbounded_output if size.output_max is None else size.output_max
        return price_usd(self._limiter, self._model, size.most, output, terms) or 0.0
