"""What the stand-in says: a function of the prompt alone, so tests can check that no answer went astray."""

import json
from typing import Any

from tokenpace.standin.errors import Json
from tokenpace.standin.request import ReceivedRequest, camel, directives, prompt_hash

_FILLER = " and so the tide ran out far off the old bay"
_CHARACTERS_PER_TOKEN = 4
_FORMATS = {"date": "2027-01-01", "date-time": "2027-01-01T00:00:00Z", "time": "00:00:00"}
# Below this depth only what a schema demands is filled in, so that a recursive one ends.
_FULL_DEPTH = 6


def default_output_tokens(digest: str) -> int:
    return 20 + int(digest, 16) % 40


def answer_for(prompt: str, output_tokens: int | None = None) -> str:
    """The prompt's hash and then filler, at four characters a token.

    Pass `output_tokens` when a replay, the server's options or `max_output_tokens` decided the length.
    """
    digest = prompt_hash(prompt)
    if output_tokens is None:
        output_tokens = int(directives(prompt).get("output", default_output_tokens(digest)))
    return _text(digest, output_tokens)


def answer_part(request: ReceivedRequest, digest: str, output_tokens: int, truncated: bool) -> Json:
    if request.function and not truncated:
        schema = request.function.get("parametersJsonSchema") or request.function.get("parameters")
        arguments = _example(schema, schema, digest) if schema else {}
        return {"functionCall": {"name": request.function["name"], "args": arguments}}
    if request.schema is None:
        return {"text": _text(digest, output_tokens)}
    text = json.dumps(_example(request.schema, request.schema, digest))
    return {"text": text[: min(len(text) - 1, output_tokens * _CHARACTERS_PER_TOKEN)] if truncated else text}


def _text(digest: str, tokens: int) -> str:
    length = tokens * _CHARACTERS_PER_TOKEN
    return (digest + _FILLER * (length // len(_FILLER) + 1))[:length]


def _example(schema: Json, root: Json, word: str, depth: int = 0) -> Any:
    """A value that fits a JSON Schema or Gemini's OpenAPI subset. A string's `pattern` is not followed."""
    schema = camel(schema)
    if "$ref" in schema:
        target = root
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        return _example(target, root, word, depth + 1)
    if "const" in schema or "enum" in schema:
        return schema["const"] if "const" in schema else schema["enum"][0]
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return _example(choices[0 if depth < _FULL_DEPTH else -1], root, word, depth + 1)
    kind = schema.get("type", "object" if "properties" in schema else "string")
    kind = (kind[0] if isinstance(kind, list) else kind).lower()
    if kind == "object":
        return {
            name: _example(field, root, word, depth + 1)
            for name, field in schema.get("properties", {}).items()
            if depth < _FULL_DEPTH or name in schema.get("required", [])
        }
    if kind == "array":
        length = min(int(schema.get("minItems", depth < _FULL_DEPTH)), int(schema.get("maxItems", 1000)))
        items = schema.get("prefixItems") or [schema.get("items", {})] * length
        return [_example(item, root, word, depth + 1) for item in items]
    return _scalar(kind, schema, word)


def _scalar(kind: str, schema: Json, word: str) -> Any:
    if kind in {"integer", "number"}:
        low = schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1)
        value = min(low, schema.get("maximum", schema.get("exclusiveMaximum", low + 1) - 1))
        return int(value) if kind == "integer" else value
    if kind == "string":
        text = word.ljust(int(schema.get("minLength", 0)), "x")[: int(schema.get("maxLength", 1000))]
        return _FORMATS.get(schema.get("format", ""), text)
    return True if kind == "boolean" else None
