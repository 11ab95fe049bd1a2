"""A model's tokens, quota, 429s and costs over a span of up to 90 days."""

import csv
import io
import math
from collections import Counter
from datetime import UTC, datetime
from typing import NamedTuple

from tokenpace.config import Settings
from tokenpace.limiter.pacer import PacerControl, QuotaId
from tokenpace.limiter.pricing import BATCH, SERVICE_TIERS
from tokenpace.limiter.store import Store
from tokenpace.limiter.store.history import SCALES, past_endpoints, read_history

SPANS = {
    "1h": 3600,
    "6h": 6 * 3600,
    "24h": 86400,
    "3d": 3 * 86400,
    "7d": 7 * 86400,
    "30d": 30 * 86400,
    "90d": 90 * 86400,
}
TIERS = (BATCH, *SERVICE_TIERS)


class Period(NamedTuple):
    """One step of a history, summed over the model's endpoints."""

    at: int
    tokens: int
    tokens_per_minute: float
    # As it was at the step's calls, or else at the last ones before. None before the first.
    quota_per_minute: float | None
    refused: int
    # The known costs in USD, by tier.
    costs: dict[str, float]


class History(NamedTuple):
    step_s: int
    # Oldest first. The last is unfinished.
    periods: list[Period]

    def to_csv(self) -> str:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        figures = ("start_utc", "seconds", "tokens", "tokens_per_minute", "quota_per_minute", "refused_429")
        writer.writerow([*figures, *(f"{tier}_cost_usd" for tier in TIERS)])
        for each in self.periods:
            start = f"{datetime.fromtimestamp(each.at, UTC):%Y-%m-%dT%H:%M:%SZ}"
            rates = (round(each.tokens_per_minute), each.quota_per_minute and round(each.quota_per_minute))
            costs = (f"{each.costs[tier]:.9f}" for tier in TIERS)
            writer.writerow([start, self.step_s, each.tokens, *rates, each.refused, *costs])
        return text.getvalue()


def model_history(store: Store, settings: Settings, model: str, span_s: int) -> History:
    """The history in the finest steps that reach back so far."""
    step_s = next(step_s for step_s, reach_s in SCALES.items() if span_s <= reach_s)
    present = {PacerControl(store, settings.at(label)).quota(model) for label in settings.endpoints_of(model)}
    past = {QuotaId(name, endpoint) for name, _ in present for endpoint in past_endpoints(store, name)}
    costs, routes = read_history(store, model, None, step_s, span_s), []
    for quota in past:
        steps = read_history(store, quota.model, quota.endpoint, step_s, span_s)
        routes.append((steps, _quotas(steps, is_present=quota in present)))
    periods, now = [], store.now()
    # A step can end between two readings, so the first says which there are.
    for at, by_tier in costs.items():
        tokens, refused = (sum(steps[at][name] for steps, _ in routes if at in steps) for name in ("tokens", "refused"))
        quota_per_minute = sum(quotas.get(at, 0) for _, quotas in routes) or None
        usd = {tier: by_tier[tier] / 1e9 for tier in TIERS}
        elapsed_s = min(max(now - at, min(SCALES)), step_s)
        periods.append(Period(at, tokens, tokens * 60 / elapsed_s, quota_per_minute, refused, usd))
    return History(step_s, periods)


def last_hour_cost_usd(store: Store, model: str) -> float:
    """The model's known costs as the ledger charged them. The pacer sees no batch job, and no estimated charge."""
    steps = read_history(store, model, None, min(SCALES), SPANS["1h"])
    return sum(by_tier.total() for by_tier in steps.values()) / 1e9


def _quotas(steps: dict[int, Counter[str]], *, is_present: bool) -> dict[int, float]:
    """One route's quota in each step since its first call. It is read only when calls go, so idle steps repeat it.

    That of a route which has left the configuration ends with its last call.
    """
    read = {at: figures["quota"] / figures["readings"] for at, figures in steps.items() if figures["readings"]}
    quota, last_at = 0.0, math.inf if is_present else max(read, default=0)
    return {at: (quota := read.get(at, quota)) for at in steps if at <= last_at}
