import random

import pytest

from tests.fleets import POLICY, ROOMY, answers, billed, limited, sent
from tokenpace.tasks import BudgetExceeded, InvalidRequest
from tokenpace.workers.dashboard.display import figures
from tokenpace.workers.dashboard.monitor import Monitor


@pytest.fixture(scope="module")
def running(open_fleet):
    plans = {**POLICY["plans"], "strict": limited(100_000, strict=True), "tiny": limited(500)}
    plans["million"] = limited(1_000_000)
    models = {"m": ROOMY, "cold": ROOMY, "colder": ROOMY, "thinker": ROOMY, "unpriced": {"tpm": 10**9}}
    models["filed"] = ROOMY
    models["shifting"] = ROOMY | {"max_output_tokens": 4000}
    models["searcher"] = ROOMY | {"prices": ROOMY["prices"] | {"search": 1.0}}
    with open_fleet(2, plans=plans, models=models, default_model="m", standin={"latency_per_token_s": 0.0005}) as fleet:
        yield fleet


def race(fleet, customer, **options):
    """300 tasks, all queued before any starts. Short answers come back first, as they do from a real model."""
    rng = random.Random(0)
    fleet.control.pause(options["model"])
    prompts = [f"{'word ' * rng.randint(100, 500)}[[output={rng.randint(20, 700)}]]" for _ in range(300)]
    jobs = [fleet.infer.delay(prompt, customer=customer, **options) for prompt in prompts]
    fleet.control.resume(options["model"])
    results = answers(jobs)
    assert {type(result) for result in results} == {dict, BudgetExceeded}
    assert sum(isinstance(result, dict) for result in results) == len(sent(fleet))
    assert (fleet.limiter.value(customer), fleet.limiter.held(customer)) == (billed(sent(fleet)), 0)
    return fleet.limiter.value(customer), results


def test_a_cold_race_fills_a_hard_limit_and_overshoots_by_less_than_a_call(fleet, customer):
    fleet.limiter.ensure_customer(customer, plan="small")
    used, results = race(fleet, customer, model="cold", config={"max_output_tokens": 2048})
    assert 95_000 <= used < 100_000 + max(call.billed_tokens for call in sent(fleet))
    denial = next(result for result in results if isinstance(result, BudgetExceeded))
    assert (denial.customer, denial.reason, denial.limit) == (customer, "limit", 100_000)


def test_a_strict_limit_is_never_exceeded(fleet, customer):
    fleet.limiter.ensure_customer(customer, plan="strict")
    used, _ = race(fleet, customer, model="m", config={"max_output_tokens": 600})
    assert 95_000 <= used <= 100_000


@pytest.mark.parametrize("options", [{}, {"hold": 5}])
def test_a_strict_limit_needs_a_bound_on_the_output(fleet, customer, options):
    fleet.limiter.ensure_customer(customer, plan="strict")
    with pytest.raises(InvalidRequest, match="max_output_tokens"):
        fleet.infer.delay("hi", customer=customer, **options).get(timeout=60)


def test_tasks_blocked_by_holds_wait_and_then_succeed(fleet, customer):
    fleet.limiter.ensure_customer(customer, plan="small")
    prompt = "[[input=300 output=100 latency=0.2]]"
    results = answers([fleet.infer.delay(prompt, customer=customer, hold=20_000) for _ in range(40)])
    assert [result["usage"]["total"] for result in results] == [400] * 40
    assert fleet.standin.stats().peak_in_flight <= 5


def test_a_small_budget_is_not_refused_because_nothing_is_learned(fleet, customer):
    fleet.limiter.ensure_customer(customer, plan="tiny")
    job = fleet.infer.delay("[[input=10 output=30]]", customer=customer, model="colder")
    assert job.get(timeout=60)["usage"]["total"] == 40


def test_other_customers_long_answers_do_not_lock_out_a_small_budget(fleet, customer):
    answers([fleet.infer.delay("[[thinking=12000 latency=0]]", model="thinker", customer="other") for _ in range(6)])
    fleet.limiter.ensure_customer(customer, plan="tiny")
    assert fleet.infer.delay("hi", customer=customer, model="thinker").get(timeout=60)["held"] == 500


@pytest.mark.parametrize(
    ("config", "searches", "each_usd"),
    [({"service_tier": "priority"}, 0, 1.8 * 0.0012), ({"tools": [{"google_search": {}}]}, 3, 0.0012 + 3 * 0.001)],
)
def test_calls_with_extra_costs_race_for_a_cap_and_stay_under_it(fleet, customer, config, searches, each_usd):
    fleet.limiter.set_cap(customer, 10.5 * each_usd)
    prompt = f"[[input=1000 output=100 latency=0.3 searches={searches}]]"
    options = {"customer": customer, "model": "searcher", "config": config, "input_tokens": 1000, "hold": 1100}
    results = answers([fleet.infer.delay(prompt, **options) for _ in range(30)])
    assert len(sent(fleet)) == sum(isinstance(result, dict) for result in results) == 10


def test_a_denied_call_uses_no_quota(fleet, customer):
    fleet.limiter.set_cap(customer, 1.0)
    with pytest.raises(BudgetExceeded, match="no known price"):
        fleet.infer.delay("hi", customer=customer, model="unpriced").get(timeout=60)
    assert (sent(fleet), fleet.control.view("unpriced").calls_today) == ([], 0)


@pytest.mark.parametrize("gate", ["limit", "cap"])
def test_answers_that_turn_long_stay_within_the_bound_and_status_says_what_would_help(
    fleet, customer, gate, monkeypatch
):
    fleet.limiter.ensure_customer(customer, plan="small" if gate == "limit" else "big")
    fleet.limiter.set_cap(customer, 0.2 if gate == "cap" else None)
    options = {"customer": customer, "model": "shifting"}
    answers([fleet.infer.delay("[[output=5]]", **options) for _ in range(30)])
    # They all come to the ledger together, however slowly they were queued, and the notice outlasts the test.
    monkeypatch.setattr("tokenpace.workers.dashboard.monitor._OVERSHOOT_SPAN_S", 3600)
    fleet.control.pause("shifting")
    jobs = [fleet.infer.delay("[[output=9000 latency=0.5]]", **options) for _ in range(60)]
    fleet.control.resume("shifting")
    assert {type(result) for result in answers(jobs)} == {dict, BudgetExceeded}
    assert customer in (snapshot := Monitor(fleet.settings).snapshot()).bounded_customers
    assert "max_output_tokens" in " ".join(figures.notices(snapshot))
    used = fleet.limiter.value(customer) / 100_000 if gate == "limit" else fleet.limiter.spend(customer).used_usd / 0.2
    assert 0.9 < used <= 1.1
    assert max(call.output_tokens for call in sent(fleet)) == 4000


def test_several_files_that_cannot_be_counted_stay_within_the_bound(fleet, customer):
    fleet.limiter.ensure_customer(customer, plan="million")
    files = [{"file_data": {"file_uri": f"gs://a/{n}.pdf", "mime_type": "application/pdf"}} for n in range(6)]
    options = {"customer": customer, "model": "filed", "config": {"max_output_tokens": 10}}
    results = answers([fleet.infer.delay([*files, "[[input=900000 latency=0.3]]"], **options) for _ in range(6)])
    # A second may start below the limit, if its hold is small, and one call may always pass it.
    assert len(sent(fleet)) == 6 - sum(isinstance(result, BudgetExceeded) for result in results) <= 2


VIDEO = {"file_data": {"file_uri": "gs://a/b.mp4", "mime_type": "video/mp4"}}


@pytest.mark.parametrize(
    ("contents", "config"),
    [
        ([VIDEO | {"media_processing": "AGENTIC"}], {}),
        ([VIDEO | {"mediaProcessing": "auto"}], {}),
        ("Read it", {"tools": [{"url_context": {}}]}),
    ],
)
def test_a_call_that_nothing_bounds_gets_an_allowance_and_a_strict_limit_refuses_it(fleet, customer, contents, config):
    options = {"config": config | {"max_output_tokens": 10}, "input_tokens": 10, "hold": 10}
    fleet.limiter.ensure_customer(customer, plan="strict")
    with pytest.raises(InvalidRequest, match="strict"):
        fleet.infer.delay(contents, customer=customer, **options).get(timeout=60)
    fleet.limiter.set_plan(customer, "small")
    fleet.standin.configure(latency_s=0.1)
    assert {
        type(result)
        for result in answers([fleet.infer.delay(contents, customer=customer, **options) for _ in range(3)])
    } == {dict}
    assert fleet.standin.stats().peak_in_flight == 1
