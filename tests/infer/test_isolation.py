"""One customer's backlog, on default workers, must not hold up anyone else."""

import pytest

from bench.servers import wait_for
from tests.fleets import ROOMY, answers, sent, stage_count

BACKLOG = 2000
# Twenty calls a second.
CALL = {"model": "full", "input_tokens": 100}


@pytest.fixture(scope="module")
def fleet(open_fleet):
    with open_fleet(0, models={"m": ROOMY, "full": ROOMY | {"tpm": 120_000}}) as fleet:
        for _ in range(BACKLOG):
            fleet.infer.apply_async(["backlog [[input=100]]"], CALL | {"customer": "hog"}, ignore_result=True)
        fleet.add_workers()
        wait_for(lambda: sent(fleet))
        yield fleet


def test_the_backlog_stays_in_the_broker(fleet):
    census = fleet.app.flows.census()
    assert census.leased < 100
    assert census.queued["full"] + len(sent(fleet, "backlog")) > BACKLOG - 100


@pytest.mark.parametrize("options", [{"customer": "other"}, {"customer": "hog", "lane": "interactive"}])
def test_another_customer_and_an_urgent_call_pass_the_backlog(fleet, options):
    job = fleet.infer.delay(f"passing {options}", **CALL, **options)
    before = len(sent(fleet, "backlog"))
    job.get(timeout=60)
    [call] = sent(fleet, f"passing {options}")
    assert sum(earlier.index < call.index for earlier in sent(fleet, "backlog")) - before < 60


def test_two_backlogs_share_the_quota_evenly(fleet):
    answers([fleet.infer.delay("rival [[input=100]]", **CALL, customer="rival") for _ in range(30)])
    first, *_, last = sent(fleet, "rival")
    assert 20 <= sum(first.index < call.index < last.index for call in sent(fleet, "backlog")) <= 40


@pytest.mark.parametrize("parked", [False, True])
def test_another_model_is_served(fleet, parked):
    if parked:
        fleet.control.pause("full")
        wait_for(lambda: fleet.app.flows.census().leased == 0 and fleet.limiter.held("hog") == 0)
    assert {type(result) for result in answers([fleet.infer.delay("hi", model="m") for _ in range(300)])} == {dict}
    assert fleet.app.flows.census().queued["full"] > BACKLOG / 2


def test_customers_waiting_on_their_own_holds_leave_the_threads_free(fleet):
    customers = [f"blocked{number}" for number in range(5)]
    holds = []
    for customer in customers:
        fleet.limiter.ensure_customer(customer, plan="small")
        holds.append(fleet.limiter.reserve(customer, value=100_000))
    jobs = [fleet.infer.delay("own", model="m", customer=customer) for customer in customers for _ in range(120)]
    wait_for(lambda: stage_count(fleet, "blocked", "m") == 5 and fleet.app.flows.census().queued["m"] == 600)
    assert fleet.infer.delay("hi", model="m").get(timeout=60)["finish_reason"] == "STOP"
    for hold in holds:
        fleet.limiter.release(hold)
    assert {type(result) for result in answers(jobs)} == {dict}
