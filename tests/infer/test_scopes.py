"""Tasks and bulk runs follow a scope."""

import pytest

from bench.servers import wait_for
from tests.fleets import sent
from tokenpace.gemini import scope
from tokenpace.tasks import InvalidRequest, bulk


@pytest.fixture(scope="module")
def running(open_fleet):
    with open_fleet() as fleet:
        yield fleet


def test_a_callback_that_is_used_again_goes_to_each_scope_in_turn(fleet, customer):
    callback, payers = fleet.infer.si("then"), [f"{customer}-a", f"{customer}-b"]
    for payer in payers:
        with scope(customer=payer):
            fleet.infer.apply_async(["first"], link=callback)
    wait_for(lambda: [[row.calls for row in fleet.limiter.export(payer)] for payer in payers] == [[2], [2]])
    assert "customer" not in callback.kwargs


def test_what_cannot_follow_a_scope_is_refused(fleet, customer):
    with scope(customer=customer), pytest.raises(InvalidRequest, match="cannot follow a scope"):
        fleet.infer.chunks([["a"], ["b"]], 1)


def test_a_bulk_run_takes_only_the_payer_from_a_scope(fleet, customer, tmp_path):
    with scope(customer=customer, deadline="1h"):
        bulk.run(bulk.Job([{"prompt": "row"}], tmp_path / "out.jsonl"), app=fleet.app, own_worker=False)
    assert [call.service_tier for call in sent(fleet)] == ["standard"]
    assert fleet.limiter.value(customer) > 0
