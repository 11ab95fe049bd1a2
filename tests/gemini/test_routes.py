"""Several endpoints for a model, fallback models, shared quotas and deadlines."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.servers import wait_for
from tests.fleets import ROOMY, answers, sent, wait_until_idle
from tests.gemini.conftest import answer, refusal
from tokenpace.config import ConfigError, parse_settings
from tokenpace.gemini import Client
from tokenpace.limiter.pacer import PacerControl
from tokenpace.standin import StandIn, answer_for
from tokenpace.tasks import App, InvalidRequest, Overloaded

FLASH, DEAR = "gemini-3.5-flash-lite", {"input": 10.0, "output": 20.0}
BOTH = ROOMY | {"endpoints": {"us": {"tpm": 10**9}}}
# Each fault has a model of its own, since a failing route is remembered.
FAULTS = ["unavailable", "internal", "bare", "bad_key", "daily", "not_found", "zero_quota", "drop"]
MODELS = {
    **dict.fromkeys(["m", "tool", *FAULTS], BOTH),
    FLASH: {"tpm": 10**9, "count": "estimate", "endpoints": {"us": {"tpm": 10**9}}},
    "full": ROOMY | {"tpm": 120_000, "endpoints": {"us": {"tpm": 240_000}}},
    **dict.fromkeys(["down", "busy", "late", "tool-down", "shut", "ours", "theirs"], ROOMY | {"fallback": ["spare"]}),
    "spare": ROOMY | {"prices": DEAR},
    "dear-there": ROOMY | {"endpoints": {"us": {"tpm": 10**9, "prices": {"input": 10**5, "output": 10**5}}}},
    "remote": {"count": "estimate", "endpoints": {"us": {"tpm": 10**9}}},
    **dict.fromkeys(["shed", "stalled", "no-flex"], ROOMY),
}


@pytest.fixture(scope="module")
def second():
    with StandIn.launch() as standin:
        yield standin


@pytest.fixture(scope="module")
def running(open_fleet, second):
    us = {"backend": "vertex", "base_url": second.url}
    with open_fleet(models=MODELS, default_model="m", endpoints={"us": us}) as fleet:
        yield fleet


@pytest.fixture(autouse=True)
def _fresh(second):
    second.reset()


def ask(fleet, count=1, text="hi", **options):
    return answers([fleet.infer.delay(text, **options) for _ in range(count)])


def test_a_call_takes_the_first_endpoint_with_room_and_only_a_listed_one(fleet, second):
    assert {result["endpoint"] for result in ask(fleet, 20)} == {"gemini"}
    assert {result["endpoint"] for result in ask(fleet, 2, model="remote")} == {"us"}
    fleet.control.pause("full")
    jobs = [fleet.infer.delay("[[input=100]]", model="full", input_tokens=100) for _ in range(120)]
    fleet.control.resume("full")
    assert 20 <= sum(result["endpoint"] == "gemini" for result in answers(jobs)) == len(sent(fleet, model="full")) <= 90
    assert {call.backend for call in second.log()} == {"vertex"}


def test_a_sender_who_does_not_name_an_endpoint_is_not_answered_by_it(fleet, second):
    data = {name: value for name, value in fleet.data.items() if name != "endpoints"} | {"models": {"m": ROOMY}}
    with App(parse_settings(data)) as sender:
        sender_control = PacerControl(sender.limiter.store, sender.settings)
        sender_control.pause("m")
        job = sender.infer.delay("mine")
        assert ask(fleet)[0]["endpoint"] == "us"
        sender_control.resume("m")
        assert job.get(timeout=60)["endpoint"] == "gemini"


@pytest.mark.parametrize("fault", FAULTS)
def test_when_an_endpoint_fails_its_calls_move_and_none_fails(fleet, fault):
    fleet.standin.fault(fault, model=fault, times=None)
    results = ask(fleet, 15, model=fault, lane="interactive")
    assert {(result["endpoint"], result["text"]) for result in results} == {("us", answer_for("hi"))}
    wait_until_idle(fleet)
    assert fleet.limiter.ledger.totals().holds == 0


def test_an_endpoint_that_comes_back_is_preferred_again(fleet):
    fleet.standin.fault("unavailable", times=None)
    ask(fleet, 5)
    fleet.standin.clear_faults()
    wait_for(lambda: ask(fleet)[0]["endpoint"] == "gemini")


def test_a_request_stays_where_its_file_cache_or_signature_is_valid(fleet, provider, local):
    signed = {"role": "model", "parts": [{"text": "ok", "thoughtSignature": "c2ln+/8="}]}
    provider.replies = [(200, {"candidates": [{"content": signed, "finishReason": "STOP"}]})]
    settings = {"endpoints": {"us": {"base_url": provider.url}}, "models": {"tied": BOTH}}
    app = local(gemini={"base_url": fleet.standin.url}, **settings)
    first = PacerControl(app.limiter.store, app.settings.at("gemini"))
    first.pause("tied")
    history = ["hi", app.infer("hi")["content"], "go on"]
    uploaded = {
        "file_data": {"file_uri": "https://generativelanguage.googleapis.com/v1beta/files/a", "mime_type": "a/b"}
    }
    unknown = ["hi", {"role": "model", "parts": [{"text": "ok", "thought_signature": b"other"}]}, "go on"]
    for contents, config in [([uploaded], None), ("hi", {"cached_content": "cachedContents/a"}), (unknown, None)]:
        with pytest.raises(Overloaded):
            app.infer(contents, config=config, max_wait="50ms")
    first.resume("tied")
    wait_for(lambda: app.infer("hi")["endpoint"] == "gemini")
    assert (app.infer(history)["endpoint"], len(provider.seen) >= 2) == ("us", True)


def test_a_fallback_serves_only_while_the_model_is_down_and_is_the_one_charged(fleet, customer):
    fleet.standin.fault("unavailable", model="down", times=None)
    kept = fleet.infer.delay("hi", model="down", fallback=False)
    [result] = ask(fleet, 1, "[[input=100 output=10]]", model="down", customer=customer)
    assert (result["model"], result["cost_usd"]) == ("spare", pytest.approx(0.0012))
    assert [row.model for row in fleet.limiter.export(customer)] == ["spare"]
    fleet.standin.clear_faults()
    assert kept.get(timeout=60)["model"] == "down"
    wait_for(lambda: ask(fleet, model="down")[0]["model"] == "down")


def test_a_full_quota_changes_the_model_only_if_max_wait_would_pass(fleet):
    fleet.standin.fault("per_minute", model="busy", times=3, quota_value=10**9)
    assert {result["model"] for result in ask(fleet, 5, model="busy")} == {"busy"}
    fleet.control.set_quota("late", tpm=60_000)
    fleet.limiter.pace("late", 59_000)
    patient = fleet.infer.delay("hi", model="late")
    assert ask(fleet, model="late", max_wait="20s", customer="hurried")[0]["model"] == "spare"
    fleet.control.reset_quota("late")
    assert patient.get(timeout=60)["model"] == "late"


def test_the_client_moves_between_endpoints_of_its_own_backend(fleet, second, make_settings):
    settings = make_settings(
        gemini={"base_url": fleet.standin.url}, endpoints={"us": {"base_url": second.url}}, models={"m": BOTH}
    )
    fleet.standin.fault("unavailable", times=None)
    assert Client(settings).models.generate_content(model="m", contents="hi").text == answer_for("hi")
    assert len(second.log()) == 1


def test_each_endpoint_has_its_own_key_header_and_price(provider, local, monkeypatch):
    monkeypatch.setenv("SECOND_KEY", "other-key")
    reserved = {"backend": "vertex", "base_url": provider.url, "api_key_env": "SECOND_KEY", "request_type": "dedicated"}
    models = {"m": {"count": "estimate", "endpoints": {"pt": {"tpm": 10**6, "prices": DEAR}}}}
    assert local(endpoints={"pt": reserved}, models=models).infer("hi")["cost_usd"] == pytest.approx(0.0091)
    [headers] = provider.headers
    assert (headers["x-goog-api-key"], headers["x-vertex-ai-llm-request-type"]) == ("other-key", "dedicated")


def test_models_share_a_quota_and_an_endpoints_spend_rate(local):
    base = ROOMY | {"tpm": 60_000}
    limiter = local(models={"base": base, "tuned": {"quota_of": "base"}, "other": base}).limiter
    limiter.pace("tuned", 59_000)
    limiter.pace("other", 100, timeout=0)
    with pytest.raises(TimeoutError):
        limiter.pace("base", 100, timeout=0)
    limiter = local(models={"a": ROOMY | {"spend_per_10m": 1.0}, "b": ROOMY}).limiter
    limiter.pace("a", 900_000)
    with pytest.raises(TimeoutError):
        limiter.pace("b", 900_000, timeout=0)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"models": {"m": ROOMY | {"endpoints": {"eu": {"tpm": 1}}}}}, "unknown endpoint 'eu'"),
        ({"endpoints": {"twin": {}}}, "same place"),
        ({"models": {"m": ROOMY | {"fallback": ["n"]}}}, "cannot fall back"),
        ({"models": {"m": ROOMY, "t": {"quota_of": "m", "tpm": 5}}}, "tpm comes from 'm'"),
        ({"models": {"t": {"quota_of": "t"}}}, "a quota of its own"),
        ({"endpoints": {"us": {"api_key_env": "AIza-not-a-name"}}}, "api_key_env"),
    ],
)
def test_a_route_that_cannot_be_is_refused_at_start_up(more, words):
    with pytest.raises(ConfigError, match=words):
        parse_settings(more)


def test_with_time_to_spare_a_call_goes_on_flex_at_half_the_price(fleet):
    [standard], [flex] = ask(fleet, model=FLASH), ask(fleet, model=FLASH, deadline="6h")
    assert (standard["tier"], flex["tier"], 2 * flex["cost_usd"]) == ("standard", "flex", standard["cost_usd"])
    with pytest.raises(InvalidRequest, match="leave out service_tier"):
        fleet.infer.delay("hi", deadline="6h", config={"service_tier": "flex"})


def test_calls_that_flex_sheds_move_to_standard_before_their_deadline_and_a_later_one_waits(fleet):
    fleet.standin.configure(models={"shed": {"flex_tpm": 0}})
    later = fleet.infer.delay("later", model="shed", deadline="6h")
    assert {result["tier"] for result in ask(fleet, 20, model="shed", deadline="3s")} == {"standard"}
    assert sent(fleet, service_tier="flex") and not later.ready()
    later.revoke()


@pytest.mark.parametrize(
    ("model", "fault", "deadline"), [("stalled", "silent", "4s"), ("no-flex", "bad_request", "6h")]
)
def test_a_flex_call_that_stalls_or_is_not_offered_is_sent_as_standard(fleet, model, fault, deadline):
    fleet.standin.fault(fault, model=model)
    assert ask(fleet, model=model, deadline=deadline)[0]["tier"] == "standard"
    assert len(sent(fleet, model=model)) == 2


def test_a_call_in_the_callers_process_does_not_bring_an_erased_customer_back(provider, local):
    app, provider.replies = local(), [refusal(503)]
    with ThreadPoolExecutor() as pool:
        call = pool.submit(app.infer, "hi", customer="gone", max_wait="30s")
        wait_for(lambda: provider.seen)
        app.limiter.erase("gone")
        assert (call.exception().kind, app.limiter.ledger.exists("gone")) == ("erased", False)
    provider.replies = [(200, answer())]
    assert app.infer("anew", customer="gone")["text"] == "ok"


def test_calls_with_a_tool_move_to_another_endpoint_or_a_fallback(fleet):
    search = {"tools": [{"google_search": {}}]}
    for model in ("tool", "tool-down"):
        fleet.standin.fault("unavailable", model=model, times=None)
    assert {result["endpoint"] for result in ask(fleet, 20, model="tool", config=search)} == {"us"}
    assert {result["model"] for result in ask(fleet, 20, model="tool-down", config=search)} == {"spare"}


def test_nothing_but_bare_429s_becomes_an_outage(fleet):
    fleet.standin.fault("bare", model="shut", times=None)
    assert {result["model"] for result in ask(fleet, 20, model="shut")} == {"spare"}


@pytest.mark.parametrize(("spent", "answered_by"), [("ours", ["spare", "ours"]), ("theirs", ["theirs", "spare"])])
def test_each_key_is_routed_by_its_own_state(fleet, spent, answered_by):
    keys = {"ours": {}, "theirs": {"config": {"http_options": {"headers": {"x-goog-api-key": "a-tenants-key"}}}}}
    fleet.standin.fault("daily", model=spent, times=1, retry_delay_s=3600)
    ask(fleet, model=spent, **keys[spent])
    assert [fleet.infer("hi", model=spent, **key)["model"] for key in keys.values()] == answered_by


def test_a_task_that_cannot_afford_the_second_endpoint_goes_back_to_the_first(fleet, customer):
    fleet.limiter.set_cap(customer, 0.05)
    fleet.standin.fault("unavailable", model="dear-there")
    assert ask(fleet, model="dear-there", customer=customer)[0]["endpoint"] == "gemini"
