"""What a call costs, from the configured prices or the table that ships with genai-prices."""

import functools
import math
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Any, NamedTuple

from tokenpace.config import Settings
from tokenpace.limiter.usage import Usage

# A dated or numbered release of the same model.
_RELEASE = r"(-preview|-latest|[-@]\d{2,})*"


MEDIA = tuple(f"{side}_{kind}" for side in ("input", "output") for kind in ("audio", "image", "video"))


class CostLine(NamedTuple):
    """The money that a hold stands for: its input at full price, and the rest of it as output."""

    input_tokens: int
    input_nano: int
    nano_per_output: float


class _Rates(NamedTuple):
    """Nano-USD a token, and a request, for calls with more than `above` input tokens."""

    above: int
    input: float
    cached: float
    output: float
    request: float = 0.0
    # For each of MEDIA that has a price of its own, how much more it costs than text.
    surcharges: Mapping[str, float] = MappingProxyType({})


class Pricer:
    def __init__(self, settings: Settings) -> None:
        self._overrides = {
            name: _Rates(0, p.input * 1e3, (p.input if p.cached is None else p.cached) * 1e3, p.output * 1e3)
            for name, model in settings.models.items()
            if (p := model.prices)
        }

    def cost_nano(self, model: str, usage: Usage, media: Mapping[str, int] | None = None) -> int | None:
        """None if the model has no known price. `media` says how many of the tokens were of each kind in MEDIA."""
        if (rates := self._rates(model, usage.input)) is None:
            return None
        cached = min(usage.cached, usage.input)
        input_nano = (usage.input - cached) * rates.input + cached * rates.cached
        media_nano = sum(tokens * rates.surcharges.get(kind, 0) for kind, tokens in (media or {}).items())
        return round(rates.request + media_nano + input_nano + (usage.output + usage.thinking) * rates.output)

    def line(self, model: str, input_tokens: int) -> CostLine | None:
        if (rates := self._rates(model, input_tokens)) is None:
            return None
        # A model that can answer in pictures or sound is held as if it would.
        output = rates.output + max([0, *(more for kind, more in rates.surcharges.items() if "output" in kind)])
        return CostLine(input_tokens, math.ceil(rates.request + input_tokens * rates.input), output)

    def _rates(self, model: str, input_tokens: int) -> _Rates | None:
        if model in self._overrides:
            return self._overrides[model]
        for rates in _listed_rates(model, int(time.time() // 60)):
            if input_tokens > rates.above:
                return rates
        return None


@functools.lru_cache(maxsize=1024)
def _listed_rates(model: str, minute: int) -> tuple[_Rates, ...]:
    """The tiers in force, dearest first. Asking the library for each call would cost more than the call to Redis."""
    # The table takes a fifth of a second to load. It is only read: nothing here starts the library's updater.
    from genai_prices.data_snapshot import get_snapshot

    name = model.lower().rpartition("models/")[2]
    try:
        _, info = get_snapshot().find_provider_model(name, None, None, None)
    except LookupError:
        return ()
    # The table matches by prefix, which would give a new "x-flash-lite" the price of "x-flash".
    matched_loosely = info.is_match(f"{name}-unlisted")
    if matched_loosely and not re.fullmatch(re.escape(info.id.lower()) + _RELEASE, name):
        return ()
    prices = info.get_prices(datetime.fromtimestamp(minute * 60, UTC))
    if prices.input_mtok is None:
        return ()
    cached = prices.input_mtok if prices.cache_read_mtok is None else prices.cache_read_mtok
    kinds = (prices.input_mtok, cached, prices.output_mtok or 0)
    starts = {-1} | {tier.start for kind in kinds for tier in getattr(kind, "tiers", ())}
    # The table gives this one by the thousand, not by the million.
    request = _nano_each(prices.requests_kcount or 0, 0) * 1000

    def tier(start: int) -> _Rates:
        input, cached, output = (_nano_each(kind, start) for kind in kinds)
        surcharges = {
            kind: _nano_each(price, start) - (input if "input" in kind else output)
            for kind in MEDIA
            if (price := getattr(prices, f"{kind}_mtok", None)) is not None
        }
        return _Rates(start, input, cached, output, request, surcharges)

    return tuple(map(tier, sorted(starts, reverse=True)))


def _nano_each(price: Any, above: int) -> float:
    reached = [tier.price for tier in getattr(price, "tiers", ()) if tier.start <= above]
    return float((reached[-1] if reached else getattr(price, "base", price)) * 1000)
