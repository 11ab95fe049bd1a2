"""Turning what `generate_content` takes into JSON data, without loading the SDK."""

import base64
import enum
import io
import math
import typing
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from tokenpace.limiter.errors import InvalidRequest

MAX_DEPTH = 64
# The SDK reads base64 text in these as bytes. Anywhere else it would be sent as text.
_BINARY_FIELDS = {"data", "thought_signature", "thoughtSignature", "continuation_token", "continuationToken"}


class Flattener:
    """Walks one request, and stops as soon as it is too large or too deep."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0

    def contents(self, contents: object) -> Any:
        if isinstance(contents, list | tuple):
            return [self.flatten(_answer_text(item), 1) for item in contents]
        return self.flatten(_answer_text(contents))

    def config(self, config: object) -> dict[str, Any]:
        if isinstance(config, BaseModel):
            config = {name: value for name, value in config if value is not None}
        if not isinstance(config, Mapping):
            raise InvalidRequest("config must be a dict or a GenerateContentConfig")
        fields = dict(config)
        for name in ("response_schema", "responseSchema", "response_json_schema", "responseJsonSchema"):
            if isinstance(fields.get(name), type) or typing.get_origin(fields.get(name)):
                fields["response_json_schema"] = _json_schema(fields.pop(name))
        if isinstance(fields.get("tools"), list | tuple):
            fields["tools"] = [_declaration(tool) if callable(tool) else tool for tool in fields["tools"]]
        flat: dict[str, Any] = self.flatten(fields)
        return flat

    def flatten(self, value: object, depth: int = 0, field: object = None) -> Any:
        if depth > MAX_DEPTH:
            raise InvalidRequest(f"the request is nested more than {MAX_DEPTH} levels deep")
        self._count(4)
        if isinstance(value, enum.Enum):
            return self.flatten(value.value, depth)
        if isinstance(value, str):
            self._count(len(value))
            self._count(0 if value.isascii() else _utf8_length(value) - len(value))
            return value
        if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, bytes | bytearray):
            if field not in _BINARY_FIELDS:
                raise InvalidRequest(
                    "bytes need their type: pass types.Part.from_bytes(data=..., mime_type=...), or text"
                )
            self._count(len(value) * 4 // 3)
            return base64.urlsafe_b64encode(value).decode("ascii")
        if isinstance(value, Mapping):
            if value.keys() == {"__type__", "__value__"}:
                raise InvalidRequest("Celery reserves an object with the keys __type__ and __value__; send it as text")
            return {self.flatten(str(key)): self.flatten(item, depth + 1, key) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.flatten(item, depth + 1) for item in value]
        return self.flatten(_object_as_data(value), depth + 1)

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._max_bytes:
            raise InvalidRequest(
                f"the request is over max_request_mb ({self._max_bytes / 1e6:g} MB); "
                "upload large media with the Files API or to Cloud Storage and pass its URI, or split the text",
                kind="too_large",
            )


def _utf8_length(text: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"a text has half of a surrogate pair at character {error.start}") from None


def _answer_text(value: object) -> object:
    """In a chain or chord, an earlier `infer`'s result stands for its text."""
    return value["text"] if isinstance(value, dict) and {"text", "usage", "finish_reason"} <= value.keys() else value


def _object_as_data(value: Any) -> object:
    kind = type(value)
    if isinstance(value, BaseModel):
        if kind.__name__ == "File" and kind.__module__.startswith("google.genai"):
            fields = dict(value)
            return {"file_data": {"file_uri": fields["uri"], "mime_type": fields["mime_type"]}}
        return value.model_dump(mode="json", exclude_none=True)
    if any(base.__module__ == "PIL.Image" for base in kind.__mro__):
        image_format = "JPEG" if value.format == "JPEG" else "PNG"
        value.save(buffer := io.BytesIO(), image_format)
        return {"inline_data": {"data": buffer.getvalue(), "mime_type": f"image/{image_format.lower()}"}}
    what = "a number that is not finite" if isinstance(value, float) else f"a value of type {kind.__name__}"
    raise InvalidRequest(f"{what} cannot be sent; use text, bytes, dicts, lists or the SDK's types")


def _json_schema(schema: Any) -> dict[str, Any]:
    try:
        return TypeAdapter(schema).json_schema()
    except PydanticUserError:
        raise InvalidRequest(f"response_schema: {schema!r} has no JSON schema") from None


def _declaration(function: Any) -> dict[str, Any]:
    """A Python function is only declared: the model's calls come back in the result, for the caller to run."""
    from google.genai import types

    try:
        declared = types.FunctionDeclaration.from_callable_with_api_option(callable=function)
    except (ValueError, TypeError, AttributeError) as error:
        raise InvalidRequest(f"tools: cannot declare {function!r}: {error}") from None
    return {"function_declarations": [declared]}
