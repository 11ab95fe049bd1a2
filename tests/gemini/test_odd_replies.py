"""Replies in unusual frames: other candidates, errors with HTTP 200, and streams that break at a checkpoint."""

import json

import pytest

from tests.gemini.conftest import answer, events, refusal
from tokenpace.calls.call import Failed
from tokenpace.calls.journal import Journal
from tokenpace.gemini.protocols.replies.reply import Reply
from tokenpace.tasks import InvalidRequest, ProviderError


def said(text, reason="STOP", **fields):
    reply = answer({"text": text}, reason=reason)
    reply["candidates"][0] |= fields
    return reply


@pytest.mark.parametrize("stream", [False, True])
def test_the_first_candidate_may_have_any_index(local, provider, stream):
    provider.replies = [(200, said("a", index=3, finishMessage="done"))]
    result = local().infer("hi", stream=stream)
    assert (result["text"], result["finish_reason"], result["finish_message"]) == ("a", "STOP", "done")
    assert result["content"]["parts"] == [{"text": "a"}]


def test_each_candidate_keeps_its_own_ending(local, provider):
    provider.replies = [(200, events(said("b", "SAFETY", index=1, finishMessage="no"), said("a")))]
    result = local().infer("hi", stream=True)
    assert (result["text"], result["blocked"], "finish_message" in result) == ("a", None, False)
    assert result["candidate_details"] == [
        {"finish_reason": "STOP"},
        {"finish_reason": "SAFETY", "finish_message": "no"},
    ]


def test_the_result_is_json_and_has_the_responses_notes(local, provider):
    provider.replies = [(200, said("a", avgLogprobs="-Infinity") | {"modelStatus": {"modelStage": "LEGACY"}})]
    result = json.loads(json.dumps(local().infer("hi"), allow_nan=False))
    assert (result["avg_logprobs"], result["model_status"]) == ("-Infinity", {"modelStage": "LEGACY"})


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({}, ""),
        ({"candidates": [], "responseId": "r"}, ""),
        ([said("a")], "a"),
        ("\ufeff" + json.dumps(said("a")), "a"),
    ],
)
def test_a_whole_response_is_bought_once(local, provider, body, text):
    provider.replies, app = [(200, body)], local()
    result = app.infer("hi", customer="c")
    assert (result["text"], len(provider.seen), app.limiter.value("c")) == (text, 1, result["usage"]["total"])


def test_other_json_is_no_answer(local, provider):
    provider.replies = [(200, {"message": "Sign in"}), (200, refusal(400, "Bad.")[1])]
    with pytest.raises(InvalidRequest, match="Bad"):
        local().infer("hi")
    assert len(provider.seen) == 2


def test_lines_without_data_do_not_break_a_stream(local, provider):
    text = f": ping\n\nevent: message\n{events(said('a', None), None)}data:{json.dumps(said('b'))}\n\n"
    provider.replies = [(200, text)]
    assert (local().infer("hi", stream=True)["text"], len(provider.seen)) == ("ab", 1)


@pytest.mark.parametrize(
    "text",
    [
        events(answer(), {"error": "boom"}),
        events(answer(), {"error": {"code": "UNAVAILABLE"}}),
        events(answer(), {"error": {"code": 429, "details": 5}}),
        events(answer(), {"error": {"code": 429, "details": [{"@type": "ErrorInfo", "violations": 1, "metadata": 1}]}}),
        events(answer(), [refusal(503)[1]]),
        events(answer() | refusal(503)[1]),
        events(answer()) + '{"error": {"code": 5',
    ],
    ids=range(7),
)
def test_any_error_after_the_finish_reason_breaks_the_stream(local, provider, text):
    provider.replies, app = [(200, text)], local()
    with pytest.raises(ProviderError) as caught:
        app.infer("hi", customer="c", stream=True)
    assert (caught.value.kind, len(provider.seen), app.limiter.value("c")) == ("stream_broken", 1, 905)


def test_a_reader_gets_a_split_pair_whole():
    reply = Reply()
    chunks = [said("a\ud83d", None), said("\ude00b\ud83d")]
    assert [reply.add(chunk, {}) for chunk in chunks] == ["a", "\U0001f600b\ud83d"]


@pytest.mark.parametrize("ending", ["", events(refusal(503)[1])], ids=["cut", "error"])
def test_a_stream_goes_on_from_its_checkpoint(local, provider, ending):
    first, second = said("a", None, continuationToken="b25l"), said("b", None, continuationToken="dHdv")
    provider.replies, app = [(200, events(first) + ending), (200, events(second, said("c")))], local()
    result = app.infer("hi", customer="c", stream=True)
    assert [body.get("continuationToken") for _, body in provider.seen] == [None, "b25l"]
    assert (result["text"], result["truncated"], "continuation_token" in result) == ("abc", False, False)
    assert app.limiter.value("c") == result["usage"]["total"] == 2 * 905


def test_text_after_the_checkpoint_is_not_bought_again(local, provider):
    provider.replies = [(200, events(said("a", None, continuationToken="b25l"), said("b", None)))]
    with pytest.raises(ProviderError) as caught:
        local().infer("hi", stream=True)
    assert (caught.value.kind, len(provider.seen)) == ("stream_broken", 1)


def test_a_hop_with_no_candidate_does_not_end_the_answer(local, provider):
    provider.replies = [(200, said("a", "CONTINUATION", continuationToken="b25l")), (200, {})]
    result = local(max_attempts=1).infer("hi")
    assert (result["text"], result["truncated"], result["continuation_token"]) == ("a", True, "b25l")


def test_a_hop_that_is_given_up_at_the_gates_loses_no_earlier_one(local, provider, monkeypatch):
    def give_up_after_one(*_):
        return (
            Failed(ProviderError("refused for long", kind="refused", status=429, attempts=0)) if provider.seen else None
        )

    monkeypatch.setattr(Journal, "interruption", give_up_after_one)
    provider.replies = [(200, said("a", "CONTINUATION", continuationToken="b25l"))]
    result = local().infer("hi")
    assert (result["text"], result["cut_short"]) == ("a", "refused for long")
