"""A hold whose caller has gone silent, and the room that a waiting call claims."""

from contextlib import ExitStack

import pytest

from tests.fleets import POLICY
from tokenpace.limiter import BudgetExceeded, Limiter, Usage


@pytest.fixture
def limiter(make_settings, clock):
    limiter = Limiter(make_settings(**POLICY), clock=clock)
    limiter.set_plan("ada", "small")
    return limiter


@pytest.mark.parametrize(("used", "charged"), [(30_000, 30_000), (10, 1000)])
def test_a_late_settle_adds_what_the_estimate_lacked(limiter, clock, used, charged):
    with limiter.call("ada", value=1000) as call:
        for _ in range(2):
            clock.advance(60)
            limiter.ledger.sweep()
        assert (limiter.value("ada"), limiter.held("ada")) == (1000, 0)
        call.record(Usage(used))
    limiter.settle(call.hold, Usage(used))
    assert [(row.calls, row.used) for row in limiter.export("ada")] == [(1, charged)]


def test_room_for_an_urgent_call_is_a_small_part_of_what_is_left(limiter):
    with limiter.call("ada", value=60_000, lane="interactive") as call:
        call.record(0)
    with ExitStack() as calls, pytest.raises(BudgetExceeded) as denied:
        for _ in range(100):
            calls.enter_context(limiter.call("ada", value=1000))
    assert (denied.value.held, limiter.value("ada")) == (100_000, 80_000)


def test_a_call_that_will_not_wait_claims_no_room(limiter):
    with limiter.call("ada", value=60_000) as first:
        first.record(0)
        with pytest.raises(BudgetExceeded), limiter.call("ada", value=60_000, lane="interactive"):
            pass
        with limiter.call("ada", value=30_000) as third:
            third.record(5)
    assert limiter.value("ada") == 5
