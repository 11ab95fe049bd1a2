"""Making a cache is admitted and charged like a call, with its storage."""

import asyncio

import pytest

from tests.client.conftest import FLASH
from tests.fleets import sent
from tokenpace.gemini import BudgetExceeded, scope

# The fleet's price for a token of input, and Flash-Lite's for storing one for an hour.
INPUT_USD = STORAGE_USD = 1e-6
CONFIG = {"contents": ["word " * 5000], "ttl": "7200s"}


def cost_usd(fleet, customer):
    [row] = fleet.limiter.export(customer, by="total")
    return float(row.cost_usd)


def test_a_cache_costs_its_tokens_and_the_time_that_is_asked_for(fleet, client, customer):
    with scope(customer=customer):
        cache = client.caches.create(model=FLASH, config=CONFIG)
        tokens = cache.usage_metadata.total_token_count
        assert cost_usd(fleet, customer) == pytest.approx(tokens * (INPUT_USD + 2 * STORAGE_USD))
        client.caches.update(name=cache.name, config={"ttl": "60s"})
        asyncio.run(client.aio.caches.update(name=cache.name, config={"ttl": "3660s"}))
    client.caches.delete(name=cache.name)
    assert cost_usd(fleet, customer) == pytest.approx(tokens * (INPUT_USD + 3 * STORAGE_USD), rel=0.01)
    assert fleet.limiter.value(customer) == tokens > 1000


def test_a_spent_budget_makes_no_cache(fleet, client, customer):
    fleet.limiter.set_plan(customer, "spent")
    with scope(customer=customer), pytest.raises(BudgetExceeded):
        client.caches.create(model=FLASH, config=CONFIG)
    assert not sent(fleet)


def test_a_cache_of_a_file_is_counted_before_it_is_admitted(fleet, client, customer):
    video = {"file_data": {"file_uri": "https://example.invalid/files/video", "mime_type": "video/mp4"}}
    fleet.standin.configure(stored_tokens={video["file_data"]["file_uri"]: 900_000})
    # The fleet counts only where it must, as under a strict limit.
    fleet.limiter.set_plan(customer, "strict")
    fleet.limiter.set_cap(customer, 1.0)
    with scope(customer=customer), pytest.raises(BudgetExceeded):
        client.caches.create(model=FLASH, config={"contents": [{"role": "user", "parts": [video]}], "ttl": "86400s"})
    assert [call.verb for call in fleet.standin.log()] == ["count"]
