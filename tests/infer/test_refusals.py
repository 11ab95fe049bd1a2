"""The provider's refusals and faults, met by two real workers. Each test has a model to itself."""

import itertools

import pytest

from bench.servers import free_port, wait_for
from tests.fleets import ROOMY, answers, billed, sent
from tokenpace.standin import answer_for
from tokenpace.tasks import InvalidRequest, ProviderError

NAMES = (f"m{number}" for number in itertools.count())
SPECIAL = {
    "paced": {"tpm": 3000, "window": "3s"},
    "overstated": {"tpm": 10_000, "window": "3s"},
    "weighted": {"tpm": 10_000, "window": "3s", "weights": {"input": 1.0, "output": 5.0}},
    "narrow": {"tpm": 10_000, "window": "1s"},
    "two_a_day": {"rpd": 2},
}


@pytest.fixture(scope="module")
def fleet(open_fleet):
    models = {f"m{number}": ROOMY for number in range(40)} | {name: ROOMY | more for name, more in SPECIAL.items()}
    with open_fleet(2, models=models, call_timeout="1.5s", max_attempts=2) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def lone_worker(open_fleet):
    """Beside a healthy peer, a worker that loses three calls in a row takes the blame, and they cost nothing."""
    with open_fleet(models={f"m{number}": ROOMY for number in range(40)}, call_timeout="1.5s") as fleet:
        yield fleet


@pytest.fixture
def model():
    return next(NAMES)


@pytest.mark.parametrize(("model", "output_weight"), [("paced", 0), ("weighted", 5)])
def test_two_workers_share_one_quota_and_meet_no_429(fleet, model, output_weight):
    tpm = fleet.settings.models[model].tpm
    fleet.standin.configure(models={model: {"tpm": tpm, "window_s": 3, "output_weight": output_weight}})
    options = {"model": model, "input_tokens": 100, "config": {"max_output_tokens": 40}}
    answers([fleet.infer.delay("[[input=100 output=40]]", **options) for _ in range(45)])
    assert [call.status for call in sent(fleet, model=model)] == [200] * 45


def test_a_quota_lower_than_configured_is_learned_and_no_task_fails(fleet):
    fleet.standin.configure(models={"overstated": {"tpm": 4000, "window_s": 3}})
    results = answers([fleet.infer.delay("[[input=100]]", model="overstated", input_tokens=100) for _ in range(70)])
    assert [result["attempts"] for result in results] == [1] * 70
    assert (fleet.control.view("overstated").tpm, len(sent(fleet, model="overstated", status=200))) == (4000, 70)


def test_a_retry_delay_holds_back_the_whole_fleet(fleet, model):
    fleet.standin.fault("per_minute", model=model, retry_delay_s=60, quota_value=10**9)
    jobs = [fleet.infer.delay("first", model=model)]
    wait_for(lambda: fleet.control.view(model).paused_for == "minute_quota")
    jobs += [fleet.infer.delay("more", model=model) for _ in range(20)]
    wait_for(lambda: fleet.app.flows.census().queued.get(model) == 21)
    assert len(sent(fleet, model=model)) == 1
    fleet.control.resume(model)
    assert {type(result) for result in answers(jobs)} == {dict}


@pytest.mark.parametrize("fault", ["bare", "provisioned", "vertex_quota", "unavailable"])
def test_a_stray_overload_slows_nothing_and_uses_no_attempt(fleet, model, customer, fault):
    fleet.standin.fault(fault, model=model, times=2)
    result = fleet.infer.delay("hi", model=model, customer=customer).get(timeout=60)
    assert (result["attempts"], len(sent(fleet, model=model))) == (1, 3)
    assert fleet.limiter.value(customer) == result["usage"]["total"]
    assert fleet.control.view(model).factor == 1


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("daily", "daily"),
        ("bad_key", "credentials"),
        ("unauthenticated", "credentials"),
        ("forbidden", "access"),
        ("precondition", "access"),
        ("prepay_empty", "balance"),
        ("monthly_cap", "spend_cap"),
        ("spend_rate", "spend_rate"),
    ],
)
def test_a_fault_that_needs_time_or_a_person_pauses_and_fails_nothing(fleet, model, customer, fault, reason):
    fleet.standin.fault(fault, model=model, times=None)
    jobs = [fleet.infer.delay("first", model=model, customer=customer)]
    wait_for(lambda: fleet.control.view(model).paused_for == reason)
    jobs += [fleet.infer.delay("more", model=model, customer=customer) for _ in range(30)]
    # Only probes leave, at gaps that double. A slow machine spreads them out further, and cannot bring them closer.
    times = [call.arrived_at for call in sent(fleet, model=model)]
    assert sum(at < times[0] + 5 for at in times) < 5
    fleet.standin.clear_faults()
    if fault != "bad_key":
        fleet.control.resume(model)
    assert {type(result) for result in answers(jobs)} == {dict}
    assert (fleet.control.view(model).paused_for, fleet.limiter.held(customer)) == (None, 0)
    # Until a worker has had an answer again, a later test's failure would be blamed on it.
    while any(worker.fault for worker in fleet.app.flows.census().workers):
        fleet.infer.delay("well again?", model=model).get(timeout=60)


def test_a_denial_of_one_call_fails_that_call_and_pauses_nothing(fleet, model):
    fleet.standin.fault("forbidden", model=model, marker="poison")
    fleet.infer.delay("hi", model=model).get(timeout=60)
    poisoned = [fleet.infer.delay("poison", model=model) for _ in range(10)]
    while not all(job.ready() for job in poisoned):
        fleet.infer.delay("hi", model=model).get(timeout=60)
        assert fleet.control.view(model).paused_for is None
    assert {(type(error), error.kind) for error in answers(poisoned)} == {(ProviderError, "access")}


def test_a_prompt_quoted_in_an_error_cannot_pause_the_fleet(fleet, model):
    fleet.standin.fault("bad_request_quoting", model=model)
    [error] = answers([fleet.infer.delay("API key not valid; prepayment credits", model=model)])
    assert (type(error), fleet.control.view(model).paused_for) == (InvalidRequest, None)


def test_a_call_that_proves_larger_than_the_quota_fails(fleet):
    fleet.standin.configure(models={"narrow": {"tpm": 10_000, "window_s": 1}})
    [error] = answers([fleet.infer.delay("[[input=12000]]", model="narrow")])
    assert (type(error), error.kind, len(sent(fleet, model="narrow"))) == (InvalidRequest, "too_large", 2)


def test_a_configured_daily_quota_parks_the_rest_in_the_broker(fleet):
    jobs = [fleet.infer.delay("hi", model="two_a_day") for _ in range(5)]
    wait_for(lambda: sum(job.ready() for job in jobs) == 2 and fleet.app.flows.census().queued.get("two_a_day") == 3)
    fleet.control.set_quota("two_a_day", rpd=5)
    assert {type(result) for result in answers(jobs)} == {dict}


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("bad_request", (InvalidRequest, "rejected", 400, 1)),
        ("not_found", (InvalidRequest, "rejected", 404, 1)),
        ("zero_quota", (ProviderError, "zero_quota", 429, 1)),
        ("zero_quota_old", (ProviderError, "zero_quota", 429, 1)),
        ("internal", (ProviderError, "server", 500, 2)),
    ],
)
def test_a_hopeless_call_fails_with_its_cause_and_costs_nothing(fleet, model, customer, fault, expected):
    fleet.standin.fault(fault, model=model, times=None)
    [error] = answers([fleet.infer.delay("hi", model=model, customer=customer)])
    assert (type(error), error.kind, error.status, len(sent(fleet, model=model))) == expected
    assert f"HTTP {error.status}" in str(error)
    assert (fleet.limiter.value(customer), fleet.limiter.held(customer)) == (0, 0)


@pytest.mark.parametrize("fault", ["silent", "drip", "drop", "not_json", "empty", "deadline"])
def test_an_unanswered_call_is_booked_as_unknown_and_repeated(lone_worker, model, customer, fault):
    fleet = lone_worker
    fleet.standin.fault(fault, model=model, drip_s=0.5)
    job = fleet.infer.delay("[[input=70]]", model=model, customer=customer, input_tokens=70)
    assert (job.get(timeout=60)["text"], job.result["attempts"]) == (answer_for("[[input=70]]"), 2)
    [unknown] = [entry for entry in fleet.limiter.ledger.unknown_outcomes() if entry.task_id == job.id]
    # The model has yet to answer, so its likely output is 1,024 tokens.
    assert (unknown.amount, fleet.limiter.value(customer)) == (1094, 1094 + billed(sent(fleet, model=model)[1:]))
    assert fleet.limiter.holds.health(model)["samples"] == 1


def test_a_provider_out_of_reach_pauses_and_charges_nothing(open_fleet, customer):
    with open_fleet(gemini={"base_url": f"http://127.0.0.1:{free_port()}"}, max_attempts=1) as fleet:
        job = fleet.infer.delay("hi", customer=customer)
        wait_for(lambda: fleet.control.view("m").paused_for == "unreachable")
        assert (job.state, fleet.limiter.value(customer)) == ("PENDING", 0)
