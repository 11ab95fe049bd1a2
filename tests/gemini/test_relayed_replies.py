"""Replies of Interactions, OpenAI and Anthropic as they really come: recordings, and the forms that those lack."""

import gzip
import json
import re
import uuid
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from genai_prices import calc_price, extract_usage

from tests.fleets import POLICY, limited
from tests.gemini.conftest import Script, events
from tokenpace.calls import http_client, scope
from tokenpace.calls.providers import sizing
from tokenpace.calls.try_charge import TryCharge
from tokenpace.gemini import BudgetExceeded, Client, InvalidRequest, Overloaded, ProviderError
from tokenpace.limiter import Limiter
from tokenpace.limiter.pacer import PacerControl
from tokenpace.limiter.pricing import Container

RECORDED = Path(__file__).parents[3] / "shared" / "data" / "recorded"
needs_recordings = pytest.mark.skipif(not RECORDED.exists(), reason="needs the recordings")
FLAVORS = {"/v1/messages": "default", "/v1/responses": "responses", "/v1/chat/completions": "chat"}
SONNET, FIVE_MINUTES_USD = "claude-sonnet-4-6", 0.05 / 12


def recordings(name):
    with gzip.open(RECORDED / f"{name}.jsonl.gz") as lines:
        return list(map(json.loads, lines))


def last_with_usage(reply):
    """The reply, or of a stream the object that has its final counts."""
    if isinstance(reply, dict):
        return reply
    sent = [json.loads(line[5:]) for line in reply.splitlines() if line.startswith("data: {")]
    holders = [event.get("response") or event.get("interaction") or event.get("message") or event for event in sent]
    counted = [holder for holder in holders if holder.get("usage")]
    return counted[0] | counted[-1] | {"usage": counted[0]["usage"] | counted[-1]["usage"]}


@pytest.fixture
def charged(make_settings, provider):
    """`charged(*models)` gives settings, and a function that makes a call and gives its result and its usage row."""

    def make(*models, gemini=None, **table):
        place = {"base_url": provider.url, **(gemini or {})}
        settings = make_settings(models={name: {"tpm": 10**9, **table} for name in models}, gemini=place, **POLICY)
        limiter = Limiter(settings)

        def run(call):
            with scope(customer=(customer := uuid.uuid4().hex), max_wait="2s"):
                result = call()
            [row] = limiter.export(by="total", customer=customer)
            return result, row

        return settings, run

    return make


@needs_recordings
def test_other_providers_recordings_arrive_unchanged_and_are_charged_their_own_totals(charged, provider):
    exchanges = recordings("other_providers")
    settings, run = charged(*{exchange["request"]["model"] for exchange in exchanges})
    client = http_client(settings)
    for exchange in exchanges:
        provider.replies = [(200, reply := exchange["reply"])]
        url, request = provider.url + exchange["path"], exchange["request"]
        response, row = run(lambda: client.post(url, json=request))  # noqa: B023
        assert (provider.seen[-1][1], response.text if isinstance(reply, str) else response.json()) == (request, reply)
        usage = (last := last_with_usage(reply))["usage"]
        further = [each for each in usage.get("iterations") or () if each["type"] in ("compaction", "advisor_message")]
        own = [usage, *(each for each in further if each["type"] == "compaction")]
        total = usage.get("total_tokens") or sum(
            n for each in own for name, n in each.items() if name.endswith("put_tokens")
        )
        assert (row.used, row.estimated_calls) == (total, 0), exchange["source"]
        listed = extract_usage(last, provider_id=exchange["provider"], api_flavor=FLAVORS[exchange["path"]])
        price = listed.calc_price(price_context={"service_tier": last.get("service_tier") or "default"}).total_price
        tokens_usd, has_more = float(price), further or re.search("_search_call|web_search_options", str(exchange))
        tokens_usd += FIVE_MINUTES_USD * bool(last.get("container")) + 0.03 * ("code_interpreter_call" in str(reply))
        assert (
            float(row.cost_usd) >= tokens_usd - 1e-9
            if has_more
            else float(row.cost_usd) == pytest.approx(tokens_usd, abs=1e-9)
        )


@needs_recordings
@pytest.mark.parametrize("backend", ["developer", "vertex"])
def test_recorded_interactions_arrive_unchanged_and_are_charged_their_own_totals(charged, provider, backend):
    settings, run = charged("gemini-2.5-flash", gemini={"backend": backend})
    create = Client(settings).interactions.with_raw_response.create
    for exchange in recordings("interactions"):
        provider.replies, is_search = [(200, reply := exchange["reply"])], exchange["source"] == "google-search"
        request = {"model": "gemini-2.5-flash", "input": "hi", "stream": isinstance(reply, str)}
        body, row = run(lambda: create(**request).http_response.read().decode())  # noqa: B023
        assert (body if isinstance(reply, str) else json.loads(body)) == reply
        usage = last_with_usage(reply)["usage"]
        assert (row.used, row.estimated_calls) == (
            usage["total_tokens"] - usage["total_tool_use_tokens"] * is_search,
            0,
        )
        output = usage["total_output_tokens"] + usage["total_thought_tokens"]
        assert float(row.cost_usd) == pytest.approx(
            (usage["total_input_tokens"] * 0.3 + output * 2.5) / 1e6 + 0.035 * is_search
        )


def message(**usage):
    return {
        "type": "message",
        "model": SONNET,
        "content": [],
        "usage": {"input_tokens": 10, "output_tokens": 20} | usage,
    }


def post(settings, provider, path="/v1/messages", **body):
    return http_client(settings).post(
        provider.url + path, json={"model": SONNET, "messages": [], "max_tokens": 50} | body
    )


@pytest.mark.parametrize(
    ("prices", "micro_usd"),
    [
        (None, 10 * 3 + 1000 * 6 + 100 * 0.3 + 20 * 15),
        ({"input": 1, "output": 2, "cached": 0.1, "cache_write": 5}, 10 + 1000 * 5 + 100 * 0.1 + 20 * 2),
    ],
)
def test_a_cache_write_has_its_own_price(charged, provider, prices, micro_usd):
    settings, run = charged(SONNET, prices=prices)
    written = {"cache_creation_input_tokens": 1000, "cache_creation": {"ephemeral_1h_input_tokens": 1000}}
    provider.replies = [(200, message(cache_read_input_tokens=100, **written))]
    _, row = run(lambda: post(settings, provider))
    assert (row.used, row.cached_tokens, float(row.cost_usd)) == (1130, 100, pytest.approx(micro_usd / 1e6))


def test_an_advisor_adds_its_cost_and_a_compaction_its_tokens_too(charged, provider):
    settings, run = charged(SONNET)
    counts = {"input_tokens": 1000, "output_tokens": 100}
    runs = [{"type": "compaction", **counts}, {"type": "advisor_message", "model": "claude-opus-4-8", **counts}]
    provider.replies = [(200, message(iterations=[*runs, {"type": "message", **message()["usage"]}]))]
    _, row = run(lambda: post(settings, provider))
    assert (row.used, float(row.cost_usd)) == (1130, pytest.approx((1010 * 3 + 120 * 15 + 1000 * 5 + 100 * 25) / 1e6))


def test_the_tier_that_served_and_each_search_are_charged(charged, provider):
    settings, run = charged("gpt-5")
    searches = [{"type": "web_search_call", "action": {"type": action}} for action in ("search", "open_page", "search")]
    usage = {"input_tokens": 1000, "output_tokens": 100}
    provider.replies = [(200, {"model": "gpt-5", "service_tier": "priority", "output": searches, "usage": usage})]
    _, row = run(lambda: post(settings, provider, "/v1/responses", model="gpt-5"))
    tokens = calc_price(usage, "gpt-5", price_context={"service_tier": "priority"}).total_price
    assert (
        float(row.cost_usd) == pytest.approx(float(tokens) + 0.02) and tokens > calc_price(usage, "gpt-5").total_price
    )


@pytest.mark.parametrize("prices", [None, {"input": 1.25, "output": 10}])
@pytest.mark.parametrize(
    ("tool", "items", "usd"),
    [
        ({"type": "code_interpreter", "container": {"type": "auto"}}, ["code_interpreter_call"] * 2, 0.03),
        ({"type": "code_interpreter", "container": {"memory_limit": "16g"}}, ["code_interpreter_call"], 0.48),
        ({"type": "code_interpreter", "container": "cntr_1"}, ["code_interpreter_call"], 0.03),
        ({"type": "code_interpreter", "container": {"type": "auto"}}, ["message"], 0),
        ({"type": "shell", "environment": {"type": "container_auto", "memory_limit": "4g"}}, ["shell_call"], 0.12),
        ({"type": "shell", "environment": {"type": "local"}}, ["shell_call"], 0),
        ({"type": "function"}, ["code_interpreter_call", "file_search_call"], 0.0325),
        ({"type": "file_search"}, ["file_search_call"] * 2, 0.005),
    ],
)
def test_openais_containers_and_file_searches_are_charged(charged, provider, prices, tool, items, usd):
    settings, run = charged("gpt-5", prices=prices)
    usage = {"input_tokens": 1000, "output_tokens": 100}
    provider.replies = [(200, {"output": [{"type": kind} for kind in items], "usage": usage})]
    _, row = run(lambda: post(settings, provider, "/v1/responses", model="gpt-5", tools=[tool]))
    assert float(row.cost_usd) == pytest.approx(0.00225 + usd)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("beside", "container", "usd"),
    [
        ("web_search_20250305", {"id": "c"}, FIVE_MINUTES_USD),
        ("web_search_20260209", {"id": "c"}, 0),
        ("custom", None, 0),
    ],
)
def test_anthropics_container_is_charged_unless_it_is_included(charged, provider, stream, beside, container, usd):
    settings, run = charged(SONNET)
    streamed = events({"message": message()}, {"delta": {"stop_reason": "end_turn", "container": container}})
    provider.replies = [(200, streamed if stream else message() | {"container": container})]
    tools = [{"type": "code_execution_20260120"}, {"type": beside}]
    _, row = run(lambda: post(settings, provider, tools=tools, stream=stream))
    assert float(row.cost_usd) == pytest.approx((10 * 3 + 20 * 15) / 1e6 + usd)


def test_a_container_is_held_for_and_charged_for_as_long_as_its_call_lasts(charged, provider, monkeypatch):
    settings, run = charged(SONNET)
    provider.replies, tools = [(200, message() | {"container": {"id": "c"}})], [{"type": "code_execution_20260120"}]
    with scope(customer="acme", max_cost=0.004), pytest.raises(BudgetExceeded):
        post(settings, provider, tools=tools)
    assert provider.seen == []
    monkeypatch.setattr(sizing, "_ANTHROPIC_CONTAINER", Container(1e9, 300))
    monkeypatch.setattr(TryCharge, "_ran_s", 450)
    _, row = run(lambda: post(settings, provider, tools=tools))
    assert float(row.cost_usd) == pytest.approx(450 + (10 * 3 + 20 * 15) / 1e6)


@pytest.mark.parametrize("usage", [None, 7, {"input_tokens": "many"}, {"input_tokens": -1, "output_tokens": 1e400}])
def test_an_answer_whose_usage_cannot_be_read_is_delivered_and_estimated(charged, provider, usage):
    settings, run = charged(SONNET)
    provider.replies = [(200, {"content": [{"type": "text", "text": "x" * 400}], "usage": usage})]
    response, row = run(lambda: post(settings, provider))
    assert (response.json()["content"][0]["text"], row.estimated_calls, row.output_tokens) == ("x" * 400, 1, 100)


def test_a_stream_that_is_cut_while_it_thinks_is_charged_the_usual_output(charged, provider):
    settings, run = charged(SONNET)
    provider.replies = [(200, message(output_tokens=40))]
    run(lambda: post(settings, provider))
    start = {"type": "content_block_start", "content_block": {"type": "thinking"}}
    provider.replies = [(200, events({"type": "message_start", "message": message(output_tokens=1)}, start))]

    def read():
        with pytest.raises(ProviderError, match="ended before its answer"):
            post(settings, provider, stream=True)

    _, row = run(read)
    assert (row.estimated_calls, row.input_tokens, row.output_tokens + row.thinking_tokens) == (1, 10, 40)


@pytest.mark.parametrize(
    ("status", "error", "paused_for"),
    [
        (429, {"code": "insufficient_quota", "message": "You exceeded your current quota."}, "balance"),
        (400, {"message": "Your credit balance is too low to access the Anthropic API."}, "balance"),
        (400, {"message": "You have reached your specified API usage limits."}, "spend_cap"),
        (429, {"message": "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 40000."}, None),
    ],
)
def test_an_empty_account_pauses_the_model_and_an_oversized_request_fails_alone(
    charged, provider, status, error, paused_for
):
    settings, _ = charged(SONNET)
    provider.replies = [(status, {"error": error})]
    with scope(customer="acme", max_wait="0.5s"):
        if paused_for:
            with pytest.raises(Overloaded):
                post(settings, provider)
        else:
            assert (post(settings, provider).status_code, len(provider.seen)) == (429, 1)
    assert PacerControl(Limiter(settings).store, settings).view(SONNET).paused_for == paused_for


@pytest.mark.parametrize(
    "more",
    [
        {"conversation": "conv_1"},
        {"input": [{"id": "msg_1"}]},
        {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]},
        {"input": [{"role": "assistant", "audio": {"id": "audio_1"}}]},
        {"extra_body": {"google": {"cached_content": "cachedContents/1"}}},
    ],
)
def test_a_strict_limit_refuses_input_that_only_the_provider_has(make_settings, provider, more):
    plans = {"strict": {"default": True, **limited(1000, strict=True)}}
    settings = make_settings(models={SONNET: {"tpm": 10**9}}, **POLICY | {"plans": plans})
    provider.replies = [(200, {"output": [], "usage": message()["usage"]})]
    with scope(customer=None):
        post(settings, provider, "/v1/responses", max_output_tokens=20, **more)
    with scope(customer="acme"), pytest.raises(InvalidRequest, match="size is not known"):
        post(settings, provider, "/v1/responses", max_output_tokens=20, **more)


def test_a_chat_that_searches_pays_for_it_at_any_address(charged, provider):
    settings, run = charged(model := "gpt-4o-search-preview")
    provider.replies = [(200, {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 10}})]
    path = "/openai/deployments/conversations/chat/completions"
    _, row = run(lambda: post(settings, provider, path, model=model, web_search_options={}))
    assert float(row.cost_usd) == pytest.approx(0.014 + (100 * 2.5 + 10 * 10) / 1e6)


def test_a_stream_that_is_cut_before_its_output_is_charged_the_providers_count(charged, provider):
    settings, run = charged(SONNET)
    start = {"type": "message_start", "message": message(input_tokens=100_000)}
    provider.replies = [(200, events(start)), (200, events(start, {"delta": {"stop_reason": "end_turn"}}))]
    _, row = run(lambda: post(settings, provider, stream=True))
    assert (row.calls, row.estimated_calls, row.input_tokens) == (2, 1, 200_000)


def test_an_errors_codes_and_model_stay_though_the_prompt_has_them(charged, provider):
    settings, _ = charged(SONNET)
    error = {"code": "context_length_exceeded", "param": "messages", "message": f"`{SONNET}` refuses 'my secret'"}
    provider.replies = [(400, {"error": error})]
    with scope(customer="acme"):
        shown = post(settings, provider, system="my secret context_length_exceeded messages").json()["error"]
    assert shown == error | {"message": f"`{SONNET}` refuses '[hidden]'"}


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_connection_that_stays_open_holds_up_no_stream(charged, provider, monkeypatch, is_finished):
    def overstating(handler, name, value):
        BaseHTTPRequestHandler.send_header(handler, name, 10**6 if name == "content-length" else value)

    monkeypatch.setattr(Script, "send_header", overstating)
    settings, run = charged(SONNET)
    ending = [{"delta": {"stop_reason": "end_turn"}}, {"type": "message_stop"}] * is_finished
    provider.replies = [(200, text := events({"message": message()}, {"content_block": {}}, *ending))]

    def read():
        body, timeout = {"model": SONNET, "stream": True}, None if is_finished else 1
        with nullcontext() if is_finished else pytest.raises(ProviderError, match="timeout"):
            response = http_client(settings).post(f"{provider.url}/v1/messages", json=body, timeout=timeout)
            assert response.text == text.replace("\r", "")

    assert run(read)[1].estimated_calls == (not is_finished)
