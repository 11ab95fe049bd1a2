"""Judges each arrival against one model's limits. A refused call uses no quota."""

import math
import random
from bisect import bisect_left
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

from tokenpace.standin.options import ErrorKind, Pool, Quota
from tokenpace.standin.pool import phase_at

_PACIFIC = ZoneInfo("America/Los_Angeles")
# Gemini can name a delay of seconds for a quota that is gone until midnight.
_DAILY_DELAY_S = 5


@dataclass(frozen=True)
class Excess:
    kind: ErrorKind
    limit: int
    delay_s: int


class Window:
    """Amounts still in a window, kept as running totals so that no arrival has to add them up."""

    def __init__(self) -> None:
        self._expiries: list[float] = []
        self._totals: list[float] = []
        self._head = 0
        self._added = self._expired = 0.0

    def add(self, amount: float, expiry: float) -> None:
        self._added += amount
        self._expiries.append(expiry)
        self._totals.append(self._added)

    def wait_s(self, now: float, amount: float, limit: float) -> float:
        """How long until `amount` fits: 0 if it does now, infinite if it never will."""
        self._expire(now)
        if amount > limit:
            return math.inf
        must_expire = self._added + amount - limit
        if must_expire <= self._expired or self._head == len(self._totals):
            return 0
        return self._expiries[bisect_left(self._totals, must_expire, self._head, len(self._totals) - 1)] - now

    def _expire(self, now: float) -> None:
        while self._head < len(self._expiries) and self._expiries[self._head] <= now:
            self._expired = self._totals[self._head]
            self._head += 1
        if self._head * 2 > len(self._expiries):
            del self._expiries[: self._head], self._totals[: self._head]
            self._head = 0


def weigh(quota: Quota, input_tokens: int, output_tokens: int, thinking_tokens: int) -> float:
    return (
        input_tokens * quota.input_weight
        + output_tokens * quota.output_weight
        + thinking_tokens * quota.thinking_weight
    )


class Meter:
    """One model's use. The quota is an argument, so it can change without the past being forgotten."""

    def __init__(self) -> None:
        self._tokens, self._requests, self._spend = Window(), Window(), Window()
        self._searches, self._flex_tokens = Window(), Window()
        self._day = self._requests_today = 0
        # For a pool: when the first call came, and what draws its chances.
        self._began_at: float | None = None
        self._dice = random.Random()

    def extra_latency_s(self, quota: Quota) -> float:
        return quota.pool.longest_call_s * self._dice.random() ** 4 if quota.pool else 0.0

    def admit(
        self,
        quota: Quota,
        now: float,
        tokens: float,
        cost_usd: float,
        *,
        searches: int = 0,
        is_flex: bool = False,
        requests: int = 1,
    ) -> Excess | None:
        day = datetime.fromtimestamp(now, _PACIFIC).toordinal()
        if day != self._day:
            self._day, self._requests_today = day, 0
        if excess := quota.pool and self._pools_excess(quota.pool, quota.window_s, now, tokens):
            return excess
        if excess := self._excess(quota, now, tokens, cost_usd, requests):
            return excess
        if searches and quota.searches is not None and self._searches.wait_s(now, searches, quota.searches):
            return Excess("search_quota", quota.searches, 0)
        if is_flex and quota.flex_tpm is not None and self._flex_tokens.wait_s(now, tokens, quota.flex_tpm):
            return Excess("flex_full", quota.flex_tpm, 0)
        expiry = now + quota.window_s if quota.window == "sliding" else (now // quota.window_s + 1) * quota.window_s
        self._tokens.add(tokens, expiry)
        self._requests.add(requests, expiry)
        if searches and quota.searches is not None:
            self._searches.add(searches, expiry)
        if is_flex and quota.flex_tpm is not None:
            self._flex_tokens.add(tokens, expiry)
        self._spend.add(cost_usd, now + quota.spend_window_s)
        self._requests_today += requests
        return None

    def _pools_excess(self, pool: Pool, window_s: float, now: float, tokens: float) -> Excess | None:
        if self._began_at is None:
            self._began_at, self._dice = now, random.Random(pool.seed)
        phase = phase_at(pool, now - self._began_at)
        if not phase.tpm or self._dice.random() < phase.refused_share:
            return Excess(phase.error, 0, 0)
        return Excess("bare", 0, 0) if self._tokens.wait_s(now, tokens, phase.tpm * window_s / 60) else None

    def _excess(self, quota: Quota, now: float, tokens: float, cost_usd: float, requests: int) -> Excess | None:
        if quota.rpd and self._requests_today + requests > quota.rpd:
            return Excess("daily", quota.rpd, _DAILY_DELAY_S)
        if self._spend.wait_s(now, cost_usd, quota.spend_usd or math.inf):
            return Excess("spend_rate", 0, 0)
        gates: list[tuple[ErrorKind, Window, float, int | None]] = [
            ("per_minute", self._tokens, tokens, quota.tpm),
            ("per_minute_requests", self._requests, requests, quota.rpm),
        ]
        for kind, window, amount, limit in gates:
            if wait_s := window.wait_s(now, amount, limit or math.inf):
                return Excess(kind, limit or 0, math.ceil(min(wait_s, quota.window_s)))
        return None
