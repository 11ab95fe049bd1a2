"""Reads a request body, refusing what Gemini refuses."""

import base64
import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass

from pydantic.alias_generators import to_camel

from tokenpace.standin.errors import Json, invalid
from tokenpace.standin.fields import check_fields, check_stable_version
from tokenpace.standin.log import Arrival
from tokenpace.standin.options import Options
from tokenpace.standin.tokens import count_image, count_media, count_text

_DIRECTIVE = re.compile(
    r"\[\[((?: ?(?:input|output|thinking|latency|searches|tool_use)=\d{1,7}(?:\.\d{1,9})?){1,6})\]\]"
)
_DEFAULT_STORED_TOKENS = 5000


@dataclass(frozen=True)
class ReceivedRequest:
    prompt: str  # the text parts of `contents`, joined by line breaks
    other_tokens: Counter[str]  # everything but the prompt, by modality
    cached_tokens: int
    max_output_tokens: int | None
    schema: Json | None
    function: Json | None  # the declaration that the answer must call
    service_tier: str | None
    tools: set[str]  # those that the provider runs
    generated: int  # by the earlier requests of a continued answer


def prompt_hash(prompt: str) -> str:
    return hashlib.sha256(prompt.encode(errors="replace")).hexdigest()[:16]


def directives(prompt: str) -> dict[str, float]:
    """The values in a prompt's `[[output=200 thinking=50 input=800 latency=1.5 searches=2 tool_use=900]]`."""
    match = _DIRECTIVE.search(prompt)
    return {name: float(value) for name, value in re.findall(r"(\w+?)=([\d.]+)", match[1])} if match else {}


def camel(fields: Json) -> Json:
    """Gemini takes either spelling of a key, and the SDK mixes them."""
    return {to_camel(key) if "_" in key else key: value for key, value in fields.items() if value is not None}


def continuation_token(generated: int) -> str:
    return base64.b64encode(b"after %d" % generated).decode()


def read_request(body: Json, arrival: Arrival, options: Options) -> ReceivedRequest:
    check_fields(body, "CountRequest" if arrival.verb == "count" else "Request", arrival.backend)
    body = _count_body(camel(body)) if arrival.verb == "count" else camel(body)
    config = camel(body.get("generationConfig", {}))
    if (arrival.backend, arrival.version) == ("developer", "v1"):
        check_stable_version(arrival.model, body, config)
    parts = _content_parts(body)
    tokens: Counter[str] = Counter()
    system_parts = [camel(part) for part in body.get("systemInstruction", {}).get("parts", [])]
    for part in [part for part in parts if "text" not in part] + system_parts:
        modality, count = count_part(part, config, options)
        tokens[modality] += count
    schema = config.get("responseJsonSchema") or config.get("responseSchema")
    cached = options.stored_tokens.get(body["cachedContent"], _DEFAULT_STORED_TOKENS) if "cachedContent" in body else 0
    tokens["TEXT"] += cached + sum(_count_json(value) for value in (schema, body.get("tools")) if value)
    if schema is None and config.get("responseMimeType") == "application/json":
        schema = {"type": "object", "properties": {"answer": {"type": "string"}}}
    limit = config.get("maxOutputTokens")
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise invalid("* GenerateContentRequest.generation_config.max_output_tokens: must be positive.")
    prompt = "\n".join(part["text"] for part in parts if "text" in part)
    tools = {kind for tool in body.get("tools", []) for kind in camel(tool)} - {"functionDeclarations"}
    after = re.fullmatch(rb"after (\d{1,7})", base64.urlsafe_b64decode(body.get("continuationToken", "")))
    generated = int(after[1]) if after else 0
    tokens["TEXT"] += generated
    function, tier = _forced_function(body), body.get("serviceTier")
    return ReceivedRequest(prompt, tokens, cached, limit, schema, function, tier, tools, generated)


def _count_body(body: Json) -> Json:
    if "generateContentRequest" not in body:
        return body
    inner = camel(body["generateContentRequest"])
    if not inner.get("model", "").startswith("models/"):
        raise invalid("* CountTokensRequest.generate_content_request.model: expected models/{model}.")
    return inner


def _content_parts(body: Json) -> list[Json]:
    contents = body.get("contents")
    if not contents:
        raise invalid("* GenerateContentRequest.contents: contents is not specified")
    if not all(content.get("parts") for content in contents):
        raise invalid("* GenerateContentRequest.contents.parts: contents.parts must not be empty.")
    return [camel(part) for content in contents for part in content["parts"]]


def count_part(part: Json, config: Json, options: Options) -> tuple[str, int]:
    level = part.get("mediaResolution", {}).get("level") or config.get("mediaResolution", "")
    resolution = level.removeprefix("MEDIA_RESOLUTION_")
    if "text" in part:
        return "TEXT", count_text(part["text"])
    if "inlineData" in part:
        return count_media(camel(part["inlineData"]), resolution)
    if "fileData" in part:
        file = camel(part["fileData"])
        family = file.get("mimeType", "").partition("/")[0].upper()
        default = count_image(resolution) if family == "IMAGE" else _DEFAULT_STORED_TOKENS
        modality = family if family in {"IMAGE", "AUDIO", "VIDEO", "TEXT"} else "DOCUMENT"
        return modality, options.stored_tokens.get(file["fileUri"], default)
    return "TEXT", _count_json(part)


def _count_json(value: object) -> int:
    return count_text(json.dumps(value, ensure_ascii=False))


def _forced_function(body: Json) -> Json | None:
    calling = camel(camel(body.get("toolConfig", {})).get("functionCallingConfig", {}))
    if calling.get("mode", "").upper() != "ANY":
        return None
    allowed = calling.get("allowedFunctionNames")
    for tool in body.get("tools", []):
        for function in camel(tool).get("functionDeclarations", []):
            if not allowed or function["name"] in allowed:
                return camel(function)
    raise invalid("Function calling config is set without a matching function declaration.")
