"""An answer that arrived is delivered and charged, once, whatever it holds and whatever else fails."""

import json
import uuid

import pytest

from tests.fleets import learned_key
from tests.gemini.conftest import answer, events, refusal
from tokenpace.tasks import ProviderError
from tokenpace.tasks.bulk.verdicts import answer_fields

RESERVED = {"__type__": "datetime", "__value__": "never"}


@pytest.fixture(scope="module")
def fleet(open_fleet, scripted_server):
    with open_fleet(gemini={"base_url": scripted_server.url}) as fleet:
        yield fleet


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def paid_once(fleet, provider, **options):
    customer = uuid.uuid4().hex
    result = fleet.infer.delay("hi", customer=customer, **options).get(timeout=60)
    assert (len(provider.seen), fleet.limiter.held(customer)) == (1, 0)
    assert fleet.limiter.value(customer) == result["usage"]["total"] > 0
    return result


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "reply",
    [
        answer({"text": "done \ud83d"}, candidatesTokenCount=None),
        answer({"text": "[" * 3000}, reason="MAX_TOKENS"),
        answer({"text": "[" * 900 + "]" * 900}),
        answer({"text": '{"score": NaN}'}),
        answer({"text": "9" * 5000}),
        answer({"text": "x"}, promptTokenCount=-4, candidatesTokenCount=10**30, totalTokenCount="many"),
        answer({"text": "x"}, {"functionCall": {"name": "f", "args": {"when": RESERVED, "deep": nested(400)}}}),
        answer({"text": "x"}, {"functionCall": "f"}, {"text": 7}, {"newKindOfPart": {}}, None),
        answer({"text": "x"}, reason="A_NEW_REASON", promptTokensDetails="none") | {"modelVersion": 3},
    ],
)
def test_whatever_the_reply_holds(fleet, provider, reply, stream):
    provider.replies = [(200, reply)]
    result = paid_once(fleet, provider, stream=stream, config={"response_mime_type": "application/json"})
    assert (result["text"], result["parsed"]) == (reply["candidates"][0]["content"]["parts"][0]["text"], None)
    # Whatever it held, it can go back as history.
    provider.replies = [(200, answer())]
    assert fleet.infer.delay(["hi", result["content"], "and?"]).get(timeout=60)["text"] == "ok"
    assert provider.seen[-1][1]["contents"][1]["role"] == "model"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("value", ["[" * 3000 + "]" * 3000, "9" * 5000], ids=["deep", "long"])
def test_a_value_that_python_cannot_read(fleet, provider, value, stream):
    text = json.dumps(answer({"functionCall": {"name": "f", "args": {"x": "VALUE"}}})).replace('"VALUE"', value)
    provider.replies = [(200, f"data: {text}\r\n\r\n" if stream else text)]
    result = paid_once(fleet, provider, stream=stream)
    assert (result["function_calls"][0]["name"], result["usage"]["total"]) == ("f", 905)


def test_a_stream_keeps_its_signature_and_every_source(fleet, provider):
    chunks = [answer({"text": text}, reason=None) for text in ("a\ud83d", "\ude00b")]
    chunks.append(answer({"text": "", "thoughtSignature": "c2ln"}))
    for chunk, uri in zip(chunks, "xyz", strict=True):
        chunk["candidates"][0]["citationMetadata"] = {"citationSources": [{"uri": uri}]}
    provider.replies = [(200, events(*chunks))]
    result = paid_once(fleet, provider, stream=True)
    assert result["content"]["parts"] == [{"text": "a\U0001f600b"}, {"text": "", "thought_signature": "c2ln"}]
    assert [source["uri"] for source in result["citation_metadata"]["citations"]] == ["x", "y", "z"]


def test_each_candidate_keeps_its_signature_and_a_new_kind_of_part_is_passed_on(fleet, provider):
    reply = answer({"hologram": {"size": 1}, "thoughtSignature": "c2ln"})
    reply["candidates"] += answer({"text": "b", "thoughtSignature": "b3Ro"})["candidates"]
    provider.replies = [(200, reply)]
    result = paid_once(fleet, provider)
    assert [each["parts"][0]["thought_signature"] for each in result["candidate_contents"]] == ["c2ln", "b3Ro"]
    assert result["unreadable_parts"] == reply["candidates"][0]["content"]["parts"]


@pytest.mark.parametrize("as_event", [False, True])
def test_an_error_after_the_finish_reason_is_no_success(fleet, provider, customer, as_event):
    _, error = refusal(503)
    provider.replies = [(200, events(answer()) + (events(error) if as_event else json.dumps(error, indent=2) + "\n"))]
    with pytest.raises(ProviderError) as caught:
        fleet.infer.delay("hi", customer=customer, stream=True).get(timeout=60)
    assert (caught.value.fields["kind"], len(provider.seen), fleet.limiter.value(customer)) == ("stream_broken", 1, 905)


def test_a_whole_reply_with_only_counts(fleet, provider):
    provider.replies = [(200, {"usageMetadata": {"promptTokenCount": 900, "totalTokenCount": 900}})]
    result = paid_once(fleet, provider)
    assert (result["text"], result["usage_estimated"]) == ("", False)
    # Its empty turn can go back as history.
    fleet.infer.delay(["hi", result["content"], "and?"]).get(timeout=60)
    assert [turn["parts"] for turn in provider.seen[-1][1]["contents"]] == [[{"text": "hi"}], [{"text": "and?"}]]


@pytest.mark.parametrize(
    ("part", "has_content", "error"),
    [
        ({"text": "a"}, False, None),
        ({"text": "a", "thoughtSignature": "c2ln"}, True, None),
        ({"text": "", "thoughtSignature": "c2ln"}, True, "empty"),
        ({"text": ""}, False, "empty"),
        ({"functionCall": {"name": "f"}}, True, None),
    ],
)
def test_a_bulk_line_has_content_where_it_adds_to_the_text(local, provider, part, has_content, error):
    provider.replies = [(200, answer(part))]
    line = answer_fields(local().infer("hi"))
    assert ("content" in line, line.get("error", {}).get("kind")) == (has_content, error)


def test_a_whole_reply_with_no_finish_reason(fleet, provider):
    provider.replies = [(200, answer(reason=None))]
    assert paid_once(fleet, provider)["text"] == "ok"


@pytest.mark.parametrize("key", ["hold-estimate:calls:chat\tinput\tm", "input:live:m"])
def test_a_damaged_estimator(fleet, provider, key):
    store = fleet.limiter.store
    store.redis.delete(learned_key(fleet.limiter, key))
    store.redis.sadd(learned_key(fleet.limiter, key), "damaged")
    assert paid_once(fleet, provider)["text"] == "ok"
    assert "Went on without the step" in fleet.logs()
    store.redis.delete(learned_key(fleet.limiter, key))


def test_a_damaged_stream(fleet, provider):
    store, task_id = fleet.limiter.store, uuid.uuid4().hex
    fleet.control.pause("m")
    job = fleet.infer.apply_async(["hi"], {"stream": True, "customer": task_id}, task_id=task_id)
    store.redis.sadd(store.key("stream", task_id), "damaged")
    fleet.control.resume("m")
    assert (job.get(timeout=60)["text"], fleet.limiter.value(task_id), len(provider.seen)) == ("ok", 905, 1)
