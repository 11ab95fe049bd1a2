import io
import json
import socket
import wave
from contextlib import ExitStack
from typing import Literal

import pytest
from google.genai import errors, types
from pydantic import BaseModel, Field

from bench.servers import wait_for
from tokenpace.standin import answer_for, count_text, prompt_hash, serve


class Line(BaseModel):
    unit_price: float = Field(ge=3)
    kind: Literal["part", "work"]


class Invoice(BaseModel):
    lines: list[Line] = Field(min_length=2)
    note: str | None
    paid: bool


def test_a_call_is_answered_counted_and_logged(standin, models, backend):
    standin.configure(keep_bodies=True)
    prompt = "Привет, мир. " * 20
    response = models.generate_content(model="m", contents=prompt)
    assert response.text == answer_for(prompt) != answer_for(prompt + ".")
    assert models.count_tokens(model="m", contents=prompt).total_tokens == count_text(prompt)
    call, count = standin.log()
    assert (call.verb, call.backend, call.prompt_hash) == ("generate", backend, prompt_hash(prompt))
    assert call.billed_tokens == response.usage_metadata.total_token_count
    assert call.body["contents"][0]["parts"] == [{"text": prompt}]
    assert (count.verb, count.billed, count.quota_tokens) == ("count", False, 0)


def test_replayed_counts_are_reported(standin, models):
    standin.replay([("a", 812, 30, 7)])
    usage = models.generate_content(model="m", contents="a").usage_metadata
    assert (usage.prompt_token_count, usage.candidates_token_count, usage.thoughts_token_count) == (812, 30, 7)
    assert models.count_tokens(model="m", contents="a").total_tokens == 812


@pytest.mark.parametrize(
    ("limit", "output", "reason"), [(250, 200, "STOP"), (80, 30, "MAX_TOKENS"), (40, 0, "MAX_TOKENS")]
)
def test_the_output_limit_covers_thinking(models, limit, output, reason):
    prompt = "[[output=200 thinking=50 input=800]]"
    response = models.generate_content(model="m", contents=prompt, config={"max_output_tokens": limit})
    assert (response.text or "", response.candidates[0].finish_reason) == (answer_for(prompt, output), reason)
    assert response.usage_metadata.total_token_count == 800 + limit


def test_streams_report_usage_as_each_backend_does(models, backend):
    chunks = list(models.generate_content_stream(model="m", contents="[[output=30]]"))
    assert "".join(chunk.text for chunk in chunks) == answer_for("[[output=30]]")
    counts = [chunk.usage_metadata.candidates_token_count for chunk in chunks]
    assert counts == ([10, 20, 30] if backend == "developer" else [None, None, 30])


def test_answers_fit_a_schema_or_call_a_function(models):
    config = {"response_mime_type": "application/json"}
    for schema in ({"response_schema": Invoice}, {"response_json_schema": Invoice.model_json_schema()}):
        text = models.generate_content(model="m", contents="a", config=config | schema).text
        assert len(Invoice.model_validate_json(text).lines) == 2
    function = {"name": "f", "parameters": {"type": "OBJECT", "properties": {"day_count": {"type": "INTEGER"}}}}
    config = {
        "tools": [{"function_declarations": [function]}],
        "tool_config": {"function_calling_config": {"mode": "ANY"}},
    }
    (call,) = models.generate_content(model="m", contents="a", config=config).function_calls
    assert (call.name, call.args) == ("f", {"day_count": 1})


def test_the_whole_request_is_counted(standin, models, backend):
    standin.configure(stored_tokens={"gs://b/v": 900})
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 1, 8000, 0, "NONE", ""))
        file.writeframes(b"\xff" * 16_000)
    contents = [
        "[[input=100]]",
        types.Part.from_bytes(data=b"x", mime_type="image/png"),
        types.Part.from_bytes(data=sound.getvalue(), mime_type="audio/wav"),
        types.Part.from_bytes(data=b"/Type /Pages /Type /Page /Type/Page", mime_type="application/pdf"),
        types.Part.from_uri(file_uri="gs://b/v", mime_type="video/mp4"),
    ]
    config = {"system_instruction": "Be brief.", "cached_content": "cachedContents/c"}
    config["http_options"] = {"api_version": "v1beta" if backend == "developer" else None}
    usage = models.generate_content(model="m", contents=contents, config=config).usage_metadata
    expected = {"TEXT": 5100 + count_text("Be brief."), "IMAGE": 1120, "AUDIO": 50, "DOCUMENT": 1120, "VIDEO": 900}
    assert {detail.modality.value: detail.token_count for detail in usage.prompt_tokens_details} == expected
    assert (usage.prompt_token_count, usage.cached_content_token_count) == (sum(expected.values()), 5000)


def test_the_developer_api_counts_instructions_only_inside_a_whole_request(developer):
    def count(extra):
        return developer.count_tokens(model="m", contents="a", config={"http_options": {"extra_body": extra}})

    system = {"systemInstruction": {"parts": [{"text": "Be brief."}]}}
    whole = {"contents": [{"parts": [{"text": "[[input=9]]"}]}], **system}
    assert count({"generateContentRequest": whole | {"model": "models/m"}}).total_tokens == 9 + count_text("Be brief.")
    for refused in (system, {"generateContentRequest": whole}, {"contents": None}):
        with pytest.raises(errors.ClientError, match="400"):
            count(refused)


def test_counts_differ_by_kind_of_text():
    texts = ["the ferry left late today ", json.dumps({"id": 17, "ok": [1, 2]}), "早班渡轮因为大雾"]
    prose, data, chinese = (len(text * 50) / count_text(text * 50) for text in texts)
    assert 3.5 < prose < 5
    assert max(data, chinese) < 2.5


def test_a_thousand_calls_wait_together_and_their_hang_ups_are_seen(standin):
    body = json.dumps({"contents": [{"parts": [{"text": "[[latency=600]]"}]}]})
    head = f"POST /v1/models/m:generateContent HTTP/1.1\r\nHost: x\r\nx-goog-api-key: k\r\nContent-Length: {len(body)}"
    with ExitStack() as stack:
        for _ in range(1000):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", int(standin.url.split(":")[2]))))
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_for(lambda: standin.stats().in_flight == 1000)
    wait_for(lambda: standin.stats().in_flight == 0)
    assert standin.stats().peak_in_flight == sum(call.hung_up for call in standin.log()) == 1000


def test_the_log_forgets_its_oldest_entries(standin, developer):
    standin.configure(log_size=3)
    for _ in range(5):
        developer.generate_content(model="m", contents="a")
    assert [call.index for call in standin.log()] == [2, 3, 4]
    assert [call.index for call in standin.log(4)] == [4]


def test_bad_settings_are_refused(standin):
    with pytest.raises(ValueError, match="tmp"):
        standin.configure(quota={"tmp": 5})
    with pytest.raises(ValueError, match="greater than or equal to 0"):
        standin.replay([("a", -1, 0)])
    with pytest.raises(ValueError, match="not a loopback address"):
        serve(host="0.0.0.0", port=0)
