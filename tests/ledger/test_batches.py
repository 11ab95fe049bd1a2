"""Chains that share one call to Redis."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from bench.servers import wait_for
from tokenpace.limiter import RedisUnavailable, Usage


@pytest.fixture
def together(limiter, monkeypatch):
    """Runs the jobs so that the first is alone in its call to Redis, and all the others wait for the next."""
    execute, opened, calls = limiter.store.kept.execute, threading.Event(), []

    def run(jobs, then=execute):
        def gated(*command, **options):
            calls.append(command[0])
            opened.wait()
            return (execute if len(calls) == 1 else then)(*command, **options)

        monkeypatch.setattr(limiter.store.kept, "execute", gated)
        with ThreadPoolExecutor(len(jobs)) as pool:
            futures = []
            for job in jobs:
                futures.append(pool.submit(job))
                wait_for(lambda: sum(map(len, limiter.store.batcher._queues.values())) == len(futures))
            opened.set()
        monkeypatch.undo()
        return [future.exception() or future.result() for future in futures], calls.count("EVALSHA")

    return run


def test_each_chain_of_a_batch_sees_those_before_it_and_gets_its_own_reply(limiter, together):
    holds = [limiter.reserve("ada", value=10, context={"model": "m", "input": 5}) for _ in range(12)]
    limiter.settle(holds.pop(), Usage(1))
    settled, calls = together([lambda hold=hold: limiter.settle(hold, Usage(2)) for hold in holds])
    assert ([each.used for each in settled], calls) == (list(range(3, 25, 2)), 2)
    assert (limiter.spend().used_usd, limiter.ledger.totals().holds) == (pytest.approx(23e-6), 0)
    assert limiter.estimate("ada", context={"model": "m", "input": 5}).samples == 12


def test_a_chain_that_fails_costs_the_others_of_its_batch_nothing(limiter, together):
    limiter.store.redis.set(limiter.store.key("customer", "damaged"), "not a hash")
    ends, _ = together([lambda who=who: limiter.allow(who, value=1, overhead=1) for who in ["a", "b", "damaged", "c"]])
    assert [end is True for end in ends] == [True, True, False, True] and isinstance(ends[2], redis.ResponseError)
    assert limiter.spend().used_usd == 3


def test_an_outage_is_met_once_by_a_whole_batch(limiter, together):
    def away(*_command, **_options):
        raise redis.ConnectionError("away")

    limiter.allow("ada")
    ends, calls = together([lambda: limiter.allow("ada")] * 6, then=away)
    assert ([type(end) for end in ends[1:]], calls) == ([RedisUnavailable] * 5, 2)
    assert limiter.allow("ada") and limiter.value("ada") == 3
