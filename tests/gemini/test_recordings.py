"""Exchanges with the live service, replayed through `infer`."""

import base64
import json
from pathlib import Path

import pytest

from bench import recorded
from tests.gemini.conftest import answer
from tokenpace.gemini.batch import from_rest
from tokenpace.gemini.protocols.requests.request import EMPTY_TURN
from tokenpace.standin.fields import check_fields
from tokenpace.tasks import InvalidRequest

RECORDINGS = Path(__file__).parents[3] / "shared" / "data" / "recorded" / "gemini.jsonl.gz"
pytestmark = pytest.mark.skipif(not RECORDINGS.exists(), reason="needs gemini.jsonl.gz")


@pytest.fixture(scope="module")
def exchanges():
    return recorded.generations(RECORDINGS)


def signatures(parts):
    found = (part.get("thoughtSignature") or part.get("thought_signature") for part in parts)
    return [base64.urlsafe_b64decode(signature) for signature in found if signature]


def check_reply(result, exchange):
    candidates = [chunk["candidates"][0] for chunk in exchange["chunks"]]
    parts = [part for candidate in candidates for part in candidate["content"].get("parts", ())]
    counts = exchange["chunks"][-1]["usageMetadata"]
    has_search = any("googleSearch" in tool for tool in exchange["request"].get("tools", ()))
    free = counts.get("toolUsePromptTokenCount", 0) if has_search else 0
    assert (result["usage"]["total"], result["unbilled_input"]) == (counts["totalTokenCount"] - free, free)
    assert (result["usage_estimated"], result["finish_reason"]) == (False, candidates[-1]["finishReason"])
    assert result["usage"]["cached"] == counts.get("cachedContentTokenCount", 0)
    assert result["text"] == "".join(part.get("text", "") for part in parts if not part.get("thought"))
    kept = result["content"]["parts"] if parts else []
    assert signatures(kept) == signatures(parts)
    assert sum("text" not in part for part in kept) == sum("text" not in part for part in parts)
    assert result.get("function_calls", []) == [part["functionCall"] for part in parts if "functionCall" in part]
    for name in {name for candidate in candidates for name in candidate} - {"index", "content"}:
        assert name.lower() in {key.replace("_", "") for key in result}
    assert "unreadable_parts" not in result
    # A reply that only calls a function is no answer to a schema.
    assert (result.get("schema_error") is None) or not result["text"]
    assert json.loads(json.dumps(result, allow_nan=False)) == result


@pytest.mark.parametrize("backend", ["developer", "vertex"])
def test_each_is_charged_and_delivered_whole_and_can_go_back(local, provider, exchanges, backend):
    exchanges = [exchange for exchange in exchanges if exchange["backend"] == backend]
    app, charged = local(*{exchange["model"] for exchange in exchanges}, gemini={"backend": backend}), 0
    assert len(exchanges) > 50
    for exchange in exchanges:
        check_fields(exchange["request"], "Request", backend)
        contents, config = from_rest(exchange["request"], exchange["model"])
        options = {"model": exchange["model"], "config": config, "stream": exchange["method"].startswith("stream")}
        provider.seen, provider.replies = [], [(exchange["status"], exchange["reply"]), (200, answer())]
        if exchange["status"] != 200:
            with pytest.raises(InvalidRequest, match=f"HTTP {exchange['status']}"):
                app.infer(contents, customer="c", **options)
            continue
        result = app.infer(contents, customer="c", **options)
        check_reply(result, exchange)
        charged += result["usage"]["total"]
        assert len(provider.seen) == 1
        if result["content"] != EMPTY_TURN:
            app.infer(["Go", result["content"], "Go on"], model=exchange["model"])
            assert signatures(provider.seen[1][1]["contents"][1]["parts"]) == signatures(result["content"]["parts"])
    assert (app.limiter.value("c"), app.limiter.held("c")) == (charged, 0)


def test_the_input_of_tool_loops_is_estimated(redis_server, exchanges):
    rows = recorded.replay(redis_server.url, exchanges)
    for group in ("`gemini-3-flash-preview` with functions, Developer API", "Signatures, and no media", "Text alone"):
        assert recorded.error(recorded.of_group(rows, group)) <= 0.2, group
