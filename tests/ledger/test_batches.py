"""Chains that share one call to Redis."""

import asyncio

import pytest
import redis

from tokenpace.limiter import RedisUnavailable, Usage
from tokenpace.limiter.admission import Admission
from tokenpace.limiter.call import measured
from tokenpace.limiter.store import background, scripts


@pytest.fixture
def together(limiter, monkeypatch):
    """Runs the coroutines at the same moment. Gives what each came to, and how many calls to Redis they made."""
    connections, calls = limiter.store.async_connections, []

    def run(coroutines, execute=connections.execute):
        async def gathered():
            return await asyncio.gather(*coroutines, return_exceptions=True)

        monkeypatch.setattr(connections, "execute", lambda *command: calls.append(command[0]) or execute(*command))
        ends = background.run(gathered())
        monkeypatch.undo()
        return ends, calls.count("EVALSHA")

    return run


async def allow(limiter, customer):
    step = limiter.ledger.allow_step(1, cost_nano=10**9)
    return (await limiter.store.achain(limiter.ledger.account_step(customer, None), step))[step] is None


def test_each_chain_of_a_batch_sees_those_before_it_and_gets_its_own_reply(limiter, together):
    def settle(hold):
        outcome = measured(limiter.gates, hold, Usage(2), None)._replace(context=hold.context)
        return limiter.gates.afinish(Admission(hold.id, hold), outcome)

    holds = [limiter.reserve("ada", value=10, context={"model": "m", "input": 5}) for _ in range(12)]
    limiter.settle(holds.pop(), Usage(1))
    settled, calls = together([settle(hold) for hold in holds])
    assert ([each.used for each in settled], calls) == (list(range(3, 25, 2)), 1)
    assert (limiter.spend().used_usd, limiter.ledger.totals().holds) == (pytest.approx(23e-6), 0)
    assert limiter.estimate("ada", context={"model": "m", "input": 5}).samples == 12


def test_a_chain_that_fails_costs_the_others_of_its_batch_nothing(limiter, together):
    limiter.store.redis.set(limiter.store.key("customer", "damaged"), "not a hash")
    ends, _ = together([allow(limiter, who) for who in ["a", "b", "damaged", "c"]])
    assert [end is True for end in ends] == [True, True, False, True] and isinstance(ends[2], redis.ResponseError)
    assert limiter.spend().used_usd == 3


def test_an_outage_is_met_once_by_all_that_wait(limiter, together):
    async def away(*_command):
        raise redis.ConnectionError("away")

    limiter.allow("ada")
    ends, calls = together([allow(limiter, "ada") for _ in range(200)], execute=away)
    assert ({type(end) for end in ends}, calls) == ({RedisUnavailable}, 1)
    assert limiter.allow("ada") and limiter.value("ada") == 2


def test_releasing_any_number_of_holds_caches_one_script(limiter):
    def release(count):
        holds = [limiter.reserve("ada", value=1) for _ in range(count)]
        limiter.store.run_each([limiter.ledger.release_step(hold.id) for hold in holds])
        return scripts.link.cache_info().currsize

    assert release(1) == release(7) == release(150)
    assert limiter.held("ada") == 0
