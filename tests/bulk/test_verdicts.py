import json

import pytest

from tokenpace.gemini.protocols.replies.answer import answer_of
from tokenpace.gemini.protocols.replies.reply import Reply
from tokenpace.gemini.protocols.requests.request import AnswerFormat
from tokenpace.tasks import bulk
from tokenpace.tasks.bulk.fields import json_line
from tokenpace.tasks.bulk.verdicts import answer_fields

SCHEMA = {
    "type": "object",
    "required": ["score"],
    "additionalProperties": False,
    "properties": {"score": {"type": "number", "maximum": 1}, "tags": {"items": {"enum": ["a"]}}},
}
PAID = {"usage": {"input": 1}, "cost_usd": 0.5, "model": "m"}


def result(parts, schema=None):
    reply = Reply(parts={0: parts}, finish_reason="STOP")
    return answer_of(reply, AnswerFormat(is_json=bool(schema), schema=schema)) | PAID


@pytest.mark.parametrize("by_old_worker", [False, True])
@pytest.mark.parametrize(
    ("text", "kind", "path"),
    [
        ('{"score": 0.5}', None, None),
        ('{"score": 2}', "schema", "$.score"),
        ('{"score": 0, "tags": ["a", "NaN"]}', "schema", "$.tags[1]"),
        ('{"score": 0, "more": 1}', "schema", "$"),
        ("{}", "schema", "$"),
        ("null", "schema", "$"),
        ('{"score": NaN}', "schema", "$.score"),
        ('{"score": -1e999}', "schema", "$.score"),
        ("It is high.", "not_json", None),
        (" \n", "empty", None),
    ],
)
def test_an_answer_that_breaks_its_schema_fails_with_the_path(text, kind, path, by_old_worker):
    stored = result([{"text": text}], SCHEMA)
    if by_old_worker:
        del stored["schema_error"]
        stored["parsed"] = json.loads(text) if text.startswith("{") else None
    line = json.loads(json_line(answer_fields(stored, SCHEMA)), parse_constant=pytest.fail)
    error = line.get("error", {})
    assert (error.get("kind"), error.get("path"), line["cost_usd"], line["text"]) == (kind, path, 0.5, text)


def test_thoughts_alone_are_empty_but_a_function_call_is_an_answer():
    thought = {"text": "Hmm.", "thought": True}
    for parts in ([thought], [thought, {"text": "", "thoughtSignature": "AAAA"}], [{"thoughtSignature": "AAAA"}]):
        assert answer_fields(result(parts))["error"]["kind"] == "empty"
    for answer in ({"text": "Yes."}, {"functionCall": {"name": "f", "args": {}}}):
        assert "error" not in answer_fields(result([thought, answer]))


def test_a_row_that_broke_the_schema_is_redone_on_request(fleet, files):
    files.write(files.prompts(2))
    # The stand-in follows no pattern.
    config = {"response_json_schema": {"properties": {"code": {"type": "string", "pattern": "^X"}}}}
    for retry_failed, calls in ((False, 2), (False, 2), (True, 4)):
        summary = bulk.run(files.job(config=config, retry_failed=retry_failed), app=fleet.app)
        assert (summary.failed, len(files.calls())) == (2, calls)
    assert {(line["error"]["kind"], line["error"]["path"]) for line in files.lines().values()} == {("schema", "$.code")}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "objekt"}, r"at \$.type"),
        ({"properties": {"a": {"pattern": "("}}}, "pattern"),
        ({"items": {"$ref": "#/$defs/gone"}}, "leads to nothing"),
        ({"$ref": "other.json"}, "leads to nothing"),
    ],
)
def test_an_invalid_schema_stops_the_run_before_it_starts(fleet, files, schema, message):
    files.write(files.prompts(1))
    with pytest.raises(bulk.BulkError, match=f"not a valid JSON Schema.*{message}"):
        bulk.run(files.job(config={"response_json_schema": schema}), app=fleet.app)
    assert files.calls() == [] and not files.output.exists()
