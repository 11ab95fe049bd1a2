"""The verdict on an answer's schema."""

import pytest

from tests.gemini.conftest import answer
from tokenpace.gemini.protocols.requests import schemas

PERSON = {
    "type": "OBJECT",
    "required": ["name"],
    "properties": {
        "name": {"type": "STRING", "nullable": True, "enum": ["Ada"]},
        "stars": {"type": "INTEGER", "enum": ["1", "2"]},
        "tags": {"type": "ARRAY", "max_items": 2, "items": {"any_of": [{"type": "STRING"}, {"type": "BOOLEAN"}]}},
    },
}


@pytest.mark.parametrize(
    ("config", "text", "path"),
    [
        ({"response_schema": PERSON}, '{"name": null, "stars": 2, "tags": ["a", true]}', None),
        ({"response_schema": PERSON}, "{}", "$"),
        ({"response_schema": PERSON}, '{"name": "Bob"}', "$.name"),
        ({"response_schema": PERSON}, '{"name": "Ada", "stars": 3}', "$.stars"),
        ({"response_schema": PERSON}, '{"name": "Ada", "tags": ["a", 1]}', "$.tags[1]"),
        ({"response_schema": PERSON}, '{"name": "Ada", "tags": ["a", "b", "c"]}', "$.tags"),
        ({"response_schema": PERSON["properties"]["name"], "response_mime_type": "text/x.enum"}, "Ada", None),
        ({"response_json_schema": {"type": ["null", "number"]}}, "null", None),
        ({"response_json_schema": {"type": ["null", "number"]}}, "Sorry.", "$"),
        ({"response_json_schema": {"type": ["null", "number"]}}, "1e999", "$"),
        ({"response_json_schema": {"uniqueItems": True}}, "[1, true, [1]]", None),
        ({"response_json_schema": {"uniqueItems": True}}, '[{"a": 1}, {"a": 1.0}]', "$"),
        ({"response_json_schema": {"patternProperties": {"^a": {}}, "additionalProperties": False}}, '{"ab": 1}', None),
        ({"response_json_schema": {"patternProperties": {"^a": {}}, "additionalProperties": False}}, '{"b": 1}', "$"),
    ],
)
def test_where_an_answer_breaks_its_schema(local, provider, config, text, path):
    provider.replies = [(200, answer({"text": text}))]
    error = local().infer("hi", config=config)["schema_error"]
    assert (error and error["path"]) == path
    assert "cannot be checked" not in str(error)


def doubling(levels):
    rules = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {"$ref": "#/$defs/d0", "$defs": {name: rule | dialect for name, rule in rules.items()} | {f"d{levels}": {}}}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "text"},
        {"pattern": "("},
        {"$ref": "#/$defs/missing"},
        {"$ref": "other.json"},
        {"$ref": "#"},
        {"$schema": [], "minLength": "x"},
        7,
        {"pattern": "^(a|aa)+$"},
        doubling(60),
    ],
    ids=lambda schema: str(schema)[:25],
)
def test_a_schema_that_cannot_be_applied_neither_raises_nor_passes(schema, monkeypatch):
    monkeypatch.setattr(schemas, "_LONGEST_CHECK_S", 0.05)
    assert "cannot be checked" in schemas.first_violation("a" * 80 + "!", schema)["message"]
