"""Measuring a request: what the input estimator needs to know, and the most input that it can come to."""

import base64
import binascii
import json
from dataclasses import dataclass, field

from tokenpace.gemini.media import media_size
from tokenpace.gemini.request import Json, WireRequest, listed, read
from tokenpace.limiter.estimators import Features, InputEstimate, measure
from tokenpace.limiter.pricing import Pricer, Tariff

# Allowed, in the overshoot bound, for input that nothing in the request bounds.
INPUT_ALLOWANCE = 200_000
# Held beside the input before any answer has been seen. Thinking models often use 10,000.
COLD_OUTPUT = 16_384

_STRUCTURED_PARTS = ("functionCall", "executableCode", "codeExecutionResult", "toolCall", "toolResponse")
_SCHEMAS = ("responseSchema", "responseJsonSchema")
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/x-javascript", "application/x-python")


def request_features(request: WireRequest, language: str | None) -> Features:
    found = _Contents(request.model, request.setting("mediaResolution"))
    for part in request.parts():
        found.add(part)
    for declaration in (*listed(request.body.get("tools")), *map(request.setting, _SCHEMAS)):
        found.add_json(declaration)
    features = measure(
        found.texts,
        language=language,
        media_tokens=found.media_tokens,
        # The provider may count the earlier thinking that a signature stands for, which the text does not show.
        hidden=bool(found.signature_bytes) or request.is_continuation,
        unsized=found.unsized,
        cache=read(request.body, "cachedContent"),
    )
    return features._replace(signature_bytes=found.signature_bytes)


def shown_input(features: Features, estimate: InputEstimate) -> int:
    """The most that the provider can count in what the request itself holds. No token is shorter than a byte."""
    return max(features.bytes + features.signature_bytes + 2 * features.media_tokens, 2 * estimate.cautious)


def largest_input(request: WireRequest, features: Features, estimate: InputEstimate) -> int:
    """The most that the provider can count in a request that it has not been asked to count."""
    is_unseen = features.unsized or request.is_continuation or (features.cache and not estimate.known)
    return shown_input(features, estimate) + (INPUT_ALLOWANCE if is_unseen else 0)


def largest_call(
    pricer: Pricer, request: WireRequest, input_tokens: int, features: Features
) -> tuple[int, Tariff | None]:
    """The most that a call with at most this input can use, and the highest price that it can be charged."""
    input_tokens += INPUT_ALLOWANCE if request.adds_own_input else 0
    media_tokens = input_tokens if features.media_tokens else 0
    tariff = pricer.tariff(request.model, input_tokens, request.terms.dearest, media_tokens=media_tokens)
    return input_tokens + request.output_largest, tariff


@dataclass
class _Contents:
    model: str
    resolution: str | None
    texts: list[str] = field(default_factory=list)
    media_tokens: int = 0
    signature_bytes: int = 0
    unsized: bool = False

    def add(self, part: Json) -> None:
        if text := part.get("text"):
            self.texts.append(text)
        for name in _STRUCTURED_PARTS:
            self.add_json(read(part, name))
        if response := read(part, "functionResponse"):
            self.add_json({name: value for name, value in response.items() if name != "parts"})
            for attachment in listed(response.get("parts")):
                self.add(attachment)
        if file := read(part, "inlineData") or read(part, "fileData"):
            self._add_file(file, part)
        self.signature_bytes += len(read(part, "thoughtSignature") or "")

    def add_json(self, value: object) -> None:
        if value:
            self.texts.append(json.dumps(value, ensure_ascii=False))

    def _add_file(self, file: Json, part: Json) -> None:
        mime_type = (read(file, "mimeType") or "").lower()
        data = _decoded(file["data"]) if "data" in file else None
        if data is not None and mime_type.startswith(_TEXT_TYPES):
            self.texts.append(data.decode(errors="replace"))
            return
        resolution = read(read(part, "mediaResolution"), "level") or self.resolution
        size = media_size(self.model, mime_type, data, resolution, read(part, "videoMetadata") or {})
        self.media_tokens += size.tokens
        # An offset only bounds the length of a remote video, but an image's size can follow from the rules alone.
        self.unsized |= not size.sized or (data is None and not mime_type.startswith("image/"))


def _decoded(data: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(data)
    except binascii.Error:
        # It is the provider's to judge.
        return b""
