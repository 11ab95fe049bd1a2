"""A reply as the JSON that a caller gets. Whatever the reply held, it can be stored, sent and read back."""

import json
import logging
import math
from contextlib import suppress
from typing import Any

from tokenpace.gemini.reply import Reply, visible_text
from tokenpace.gemini.request import Json, snake
from tokenpace.gemini.schemas import first_violation
from tokenpace.gemini.sdk import candidate_as_sdk_data

logger = logging.getLogger(__name__)

_TRUNCATED = {"MAX_TOKENS", "CONTINUATION"}
_BLOCKED = {"SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"}
# Readers of JSON recurse, and Python's gives up at about a thousand levels less the depth of its caller.
_DEEPEST = 200
# Celery reads an object with just these keys as one of its own.
_RESERVED_KEYS = {"__type__", "__value__"}


def answer_of(reply: Reply, backend: str, *, parse_json: bool, schema: Json | None = None) -> Json:
    parts, reason = reply.parts.get(0, []), reply.finish_reason or ""
    answer: Json = {
        "text": visible_text(parts),
        "finish_reason": reason or ("PROMPT_BLOCKED" if reply.block_reason else "FINISH_REASON_UNSPECIFIED"),
        "blocked": reply.block_reason or (reason if reason.removeprefix("IMAGE_") in _BLOCKED else None),
        "truncated": reason in _TRUNCATED,
        "model_version": reply.model_version,
    }
    if parse_json:
        answer["parsed"] = _parsed(answer["text"])
    if parse_json and schema:
        answer["schema_error"] = first_violation(answer["parsed"], schema)
    # Whole, so that it can go back as the next request's history with its thought signatures.
    has_more = any("text" not in part or part.get("thought") for part in parts)
    if rest := reply.extras | ({"content": {"role": "model", "parts": parts}} if has_more else {}):
        answer |= _as_sdk_data(backend, _carriable(rest))
    if has_more:
        answer["function_calls"] = [
            part["function_call"] for part in answer["content"]["parts"] if "function_call" in part
        ]
    if len(reply.parts) > 1:
        answer["candidates"] = [visible_text(reply.parts[index]) for index in sorted(reply.parts)]
    return answer


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        if _carriable(value := json.loads(text)) == value:
            return value
    return None


def _carriable(value: Any, depth: int = 0) -> Any:
    """With whatever could not make the trip to the caller replaced by its JSON text."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if not isinstance(value, dict | list):
        return value
    if depth > _DEEPEST or (isinstance(value, dict) and value.keys() == _RESERVED_KEYS):
        return json.dumps(value)
    if isinstance(value, dict):
        return {name: _carriable(item, depth + 1) for name, item in value.items()}
    return [_carriable(item, depth + 1) for item in value]


def _as_sdk_data(backend: str, candidate: Json) -> Json:
    try:
        # The SDK edits what it is given.
        return candidate_as_sdk_data(backend, _carriable(candidate))
    except Exception as error:  # noqa: BLE001 - the answer is paid for, whatever the SDK makes of it
        logger.warning(
            "The SDK cannot read part of an answer (%s), so that is passed on as it came", type(error).__name__
        )
    fields = {snake(name): value for name, value in candidate.items()}
    if "content" in fields:
        parts = fields["content"]["parts"]
        fields["content"]["parts"] = [
            {snake(k): v for k, v in part.items()} for part in parts if isinstance(part, dict)
        ]
    return fields
