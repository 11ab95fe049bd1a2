"""The demo's settings, customers and calls."""

import random

from tokenpace.config import Settings, parse_settings
from tokenpace.limiter import Balance
from tokenpace.standin.samples import LANGUAGES, sample_size, sample_text
from tokenpace.tasks import App

MODEL = "gemini-3.5-flash-lite"
TPM = 1_000_000

# The free plan runs out within the first minute.
_PLAN_TOKENS = {"free": 50_000, "team": 200_000_000, "business": 2_000_000_000}
# Each customer's plan, and their share of the calls.
_CUSTOMERS = {"ada": ("free", 1), "bruno": ("team", 3), "chen": ("business", 6)}
_BACKLOG = 400


def demo_settings(standin_url: str) -> Settings:
    plans = {
        name: {"entitlements": {"chat": {"limit": {"credit": "ai_token", "value": tokens, "reset": "daily"}}}}
        for name, tokens in _PLAN_TOKENS.items()
    }
    return parse_settings(
        {
            "default_model": MODEL,
            "gemini": {"base_url": standin_url},
            "models": {MODEL: {"tpm": TPM}},
            "credits": {"ai_token": {"price": 0.000002}},
            "plans": plans,
            "worker": {"concurrency": 100},
            # A demo that is left running must not grow.
            "result_ttl": "2m",
            "retention": {"events": 5000, "unread_events": 5000},
        }
    )


class Workload:
    def __init__(self, app: App) -> None:
        self._app, self._rng = app, random.Random(0)
        for customer, (plan, _) in _CUSTOMERS.items():
            app.limiter.ensure_customer(customer, plan=plan)

    def top_up(self) -> int:
        """Keep more calls queued than the quota lets through. Returns how many were unfinished."""
        census = self._app.flows.census()
        backlog = sum(census.queued.values()) + census.delayed + census.leased
        shares = [share for _, share in _CUSTOMERS.values()]
        for customer in self._rng.choices(list(_CUSTOMERS), shares, k=max(_BACKLOG - backlog, 0)):
            self._app.infer.apply_async([self._prompt()], {"customer": customer}, ignore_result=True)
        return backlog

    def balances(self) -> list[Balance]:
        return [balance for customer in _CUSTOMERS for balance in self._app.limiter.ledger.balances(customer)]

    def _prompt(self) -> str:
        input_tokens, output_tokens = sample_size(self._rng)
        # The brackets tell the stand-in how long to make its answer.
        return f"[[output={output_tokens}]] {sample_text(self._rng, self._rng.choice(LANGUAGES), input_tokens)}"
