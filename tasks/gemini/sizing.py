"""Measuring a whole Gemini request, given as the plain data of the SDK's `model_dump(mode="json")`."""

import base64
import json
from dataclasses import dataclass, field
from typing import Any

from tokenpace.limiter.estimators import Features, measure
from tokenpace.tasks.gemini.media import media_size

_STRUCTURED_PARTS = ("function_call", "executable_code", "code_execution_result", "tool_call", "tool_response")
_SCHEMAS = ("response_schema", "response_json_schema")
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/x-javascript", "application/x-python")


def request_features(
    model: str, contents: list[dict[str, Any]], config: dict[str, Any], language: str | None
) -> Features:
    request = _Request(model, config.get("media_resolution"))
    system = config.get("system_instruction") or {}
    for content in ({"parts": [{"text": system}]} if isinstance(system, str) else system, *contents):
        for part in content.get("parts") or ():
            request.add(part)
    for declaration in (*(config.get("tools") or ()), *(config.get(name) for name in _SCHEMAS)):
        request.add_json(declaration)
    return measure(
        request.texts,
        language=language,
        media_tokens=request.media_tokens,
        hidden=request.hidden or "continuation_token" in config,
        unsized=request.unsized,
        cache=config.get("cached_content"),
    )


@dataclass
class _Request:
    model: str
    resolution: str | None
    texts: list[str] = field(default_factory=list)
    media_tokens: int = 0
    hidden: bool = False
    unsized: bool = False

    def add(self, part: dict[str, Any]) -> None:
        if text := part.get("text"):
            self.texts.append(text)
        for name in _STRUCTURED_PARTS:
            self.add_json(part.get(name))
        if response := part.get("function_response"):
            self.add_json({name: value for name, value in response.items() if name != "parts"})
            for attachment in response.get("parts") or ():
                self.add(attachment)
        if file := part.get("inline_data") or part.get("file_data"):
            self._add_file(file, part)
        # The provider may count the earlier thinking that a signature stands for, which the text does not show.
        if part.get("thought_signature"):
            self.hidden = True

    def add_json(self, value: object) -> None:
        if value:
            self.texts.append(json.dumps(value, ensure_ascii=False))

    def _add_file(self, file: dict[str, Any], part: dict[str, Any]) -> None:
        mime_type = (file.get("mime_type") or "").lower()
        data = base64.urlsafe_b64decode(file["data"]) if "data" in file else None
        if data is not None and mime_type.startswith(_TEXT_TYPES):
            self.texts.append(data.decode(errors="replace"))
            return
        resolution = (part.get("media_resolution") or {}).get("level") or self.resolution
        size = media_size(self.model, mime_type, data, resolution, part.get("video_metadata") or {})
        self.media_tokens += size.tokens
        # An offset only bounds the length of a remote video, but an image's size can follow from the rules alone.
        self.unsized |= not size.sized or (data is None and not mime_type.startswith("image/"))
