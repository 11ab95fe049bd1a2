"""Turning what `generate_content` takes into JSON data, as the SDK would convert it.

The SDK is slow to load, so that happens only for a schema class, a function or an image.
"""

import base64
import dataclasses
import datetime
import decimal
import enum
import fractions
import json
import math
import pathlib
import typing
import uuid
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from typing import Any, TypeGuard

from pydantic import BaseModel, PydanticUserError, TypeAdapter
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from tokenpace.limiter.errors import InvalidRequest

MAX_DEPTH = 64
# In and below these the SDK sends bytes as base64. Anywhere else it reads them as text.
_BINARY_FIELDS = {
    spelling
    for name in (
        "data", "thought_signature", "continuation_token", "voice_sample_audio", "consent_audio",
        "args", "response", "part_metadata", "extra_body", "default", "example",
    )
    for spelling in (name, to_camel(name))
}  # fmt: skip
_WRITTEN_AS_TEXT = (datetime.timedelta, decimal.Decimal, uuid.UUID, pathlib.PurePath)
# Python refuses to write a whole number of over 4,300 digits.
_MOST_BITS = 14_000


class Flattener:
    """Walks one request, and stops as soon as it is too large or too deep."""

    def __init__(self, max_bytes: int, backend: str = "developer") -> None:
        self._max_bytes, self._backend = max_bytes, backend
        self._bytes = 0

    def contents(self, contents: object) -> Any:
        if _is_series(contents):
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
                fields |= self._schema(name, fields.pop(name))
        if _is_series(fields.get("tools")) or isinstance(fields.get("tools"), set | frozenset):
            fields["tools"] = map(_declared, fields["tools"])
        flat: dict[str, Any] = self.flatten(fields)
        return flat

    def flatten(self, value: object, depth: int = 0, is_binary: bool = False) -> Any:
        if depth > MAX_DEPTH:
            raise InvalidRequest(f"the request is nested more than {MAX_DEPTH} levels deep")
        self._count(4)
        if isinstance(value, enum.Enum):
            return self.flatten(value.value, depth)
        if isinstance(value, str):
            self._count(len(value))
            self._count(0 if value.isascii() else _utf8_length(value) - len(value))
            return value
        if isinstance(value, int) and value.bit_length() > _MOST_BITS:
            raise InvalidRequest("a whole number has too many digits for JSON; send it as text")
        if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, bytes | bytearray):
            if not is_binary:
                return self.flatten(_bytes_as_text(value), depth)
            self._count(len(value) * 4 // 3)
            return base64.urlsafe_b64encode(value).decode("ascii")
        if isinstance(value, Mapping):
            if value.keys() == {"__type__", "__value__"}:
                raise InvalidRequest("Celery reserves an object with the keys __type__ and __value__; send it as text")
            return {
                self.flatten(_key(key)): self.flatten(item, depth + 1, is_binary or key in _BINARY_FIELDS)
                for key, item in value.items()
            }
        # The contents have an order, which a set has not. A field's list may be given as any collection.
        if _is_series(value) or (depth and isinstance(value, set | frozenset)):
            return [self.flatten(item, depth + 1, is_binary) for item in value]
        return self.flatten(_object_as_data(value, is_binary), depth, is_binary)

    def _schema(self, name: str, kind: Any) -> dict[str, Any]:
        """A schema as JSON data.

        A type that the SDK cannot convert, such as one with a tuple, still has a JSON Schema.
        """
        if "json" not in name.lower():
            from tokenpace.gemini.sdk.convert import schema_of_type

            if (schema := schema_of_type(kind, self._backend)) is not None:
                return {"response_schema": schema}
        try:
            return {"response_json_schema": TypeAdapter(kind).json_schema()}
        except PydanticUserError:
            raise InvalidRequest(f"response_schema: {kind!r} has no JSON schema") from None

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._max_bytes:
            raise InvalidRequest(
                f"the request is over max_request_mb ({self._max_bytes / 1e6:g} MB); "
                "upload large media with the Files API or to Cloud Storage and pass its URI, or split the text",
                kind="too_large",
            )


def _is_series(value: object) -> TypeGuard[Iterable[Any]]:
    """Whether the SDK would take it for a list, and it has an order."""
    is_text = isinstance(value, str | bytes | bytearray | memoryview)
    return not is_text and isinstance(value, Sequence | KeysView | ValuesView | Iterator)


def _utf8_length(text: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"a text has half of a surrogate pair at character {error.start}") from None


def _answer_text(value: object) -> object:
    """The text of an earlier result. In a chain or chord, an earlier `infer`'s result stands for its text."""
    return value["text"] if isinstance(value, dict) and {"text", "usage", "finish_reason"} <= value.keys() else value


def _key(key: object) -> str:
    key = key.value if isinstance(key, enum.Enum) else key
    return json.dumps(key) if key is None or isinstance(key, bool) else str(key)


def _bytes_as_text(data: bytes | bytearray) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        fix = "pass types.Part.from_bytes(data=..., mime_type=...), or text"
        raise InvalidRequest(f"bytes need their type: {fix}") from None


def _object_as_data(value: Any, is_free_form: bool) -> object:
    kind = type(value)
    if isinstance(value, BaseModel):
        return _model_as_data(value, is_free_form)
    if isinstance(value, type) and issubclass(value, BaseModel) and _is_of_sdk(value):
        # The SDK takes a class for an empty one of it, as in {"url_context": types.UrlContext}.
        return {}
    if isinstance(value, fractions.Fraction):
        return str(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, _WRITTEN_AS_TEXT) or kind.__module__.startswith(("pydantic.networks", "pydantic_core")):
        return to_jsonable_python(value)
    if kind.__module__ == "numpy" and hasattr(value, "tolist") and type(plain := value.tolist()) is not kind:
        return plain
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    if any(base.__module__ == "PIL.Image" for base in kind.__mro__):
        from tokenpace.gemini.sdk.convert import image_as_part

        try:
            return image_as_part(value)
        except (OSError, ValueError) as error:
            raise InvalidRequest(f"an image cannot be sent: {error}") from None
    what = "a number that is not finite" if isinstance(value, float) else f"a value of type {kind.__name__}"
    raise InvalidRequest(f"{what} cannot be sent; use text, bytes, dicts, lists or the SDK's types")


def _is_of_sdk(kind: type) -> bool:
    return any(base.__module__.startswith("google.genai") for base in kind.__mro__)


def _model_as_data(value: BaseModel, is_free_form: bool) -> object:
    kind = type(value)
    if not _is_of_sdk(kind):
        try:
            return value.model_dump(exclude_none=True)
        except PydanticSerializationError:
            raise InvalidRequest(f"a value of type {kind.__name__} cannot be serialised") from None
    fields = {name: item for name, item in value if item is not None}
    if kind.__name__ != "File" or is_free_form:
        return fields
    if not (fields.get("uri") and fields.get("mime_type")):
        raise InvalidRequest("an uploaded file needs its uri and mime_type")
    return {"file_data": {"file_uri": fields["uri"], "mime_type": fields["mime_type"]}}


def _declared(tool: Any) -> Any:
    """A tool as its declaration.

    A Python function is only declared: the model's calls come back in the result, for the caller to run.
    """
    if not (callable(tool) or type(tool).__module__.startswith("mcp")):
        return tool
    from tokenpace.gemini.sdk.convert import as_tool

    try:
        return as_tool(tool)
    except (ValueError, TypeError, AttributeError, NameError, PydanticUserError) as error:
        raise InvalidRequest(f"tools: cannot declare {tool!r}: {error}") from None
