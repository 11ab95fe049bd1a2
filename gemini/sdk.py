"""The SDK's conversions. The files named `sdk*` hold all that relies on the internals of google-genai.

`pyproject.toml` bounds the SDK to one minor version.

The SDK's public methods convert, send and parse in one go. Here they are three steps, so that a request can be measured
and counted as it will be sent, and so that a reply which the SDK cannot parse is still paid for and delivered.
"""

import difflib
import functools
import json
import os
import ssl
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from google import genai
from google.genai import _api_client, _common, _transformers, models, types
from pydantic import BaseModel, ValidationError
from pydantic.alias_generators import to_camel

from tokenpace.config.endpoint import Endpoint
from tokenpace.gemini.blobs import Blobs, lift, restore
from tokenpace.gemini.decoding import decode_reply
from tokenpace.gemini.redact import HIDDEN, is_name, keys_in, redact
from tokenpace.gemini.request import EMPTY_TURN, GENERATE, VERTEX_TIER_HEADER, Json, WireRequest, listed, read, snake
from tokenpace.gemini.sizing import request_features
from tokenpace.limiter.errors import InvalidRequest

# The pacer and call_timeout take the place of the last two.
_HTTP_OPTIONS = {"headers", "extra_body", "api_version", "retry_options", "timeout"}
# The REST API's generation settings that the SDK's config has no field for. A Batch file may hold them.
_REST_ONLY = types.GenerationConfig.model_fields.keys() - types.GenerateContentConfig.model_fields.keys()
# They make the SDK send more requests than one, or none, and put nothing on the wire.
_SDK_BEHAVIOUR = ("automatic_continuation", "automatic_function_calling", "should_return_http_response")
# Most calls repeat a config, and converting it takes a fifth of a worker's time. So the latest are kept, converted.
_KEPT_CONFIGS, _LARGEST_KEPT_CONFIG = 128, 50_000


def to_wire(endpoint: Endpoint, model: str, contents: Any, config: Json | None) -> WireRequest:
    """What `generate_content` would send to this endpoint. Raises `InvalidRequest` where it would refuse."""
    if (text := _keepable(config)) is None:
        return _convert(endpoint, model, contents, config)
    said = _convert(endpoint, model, contents, None).body
    request, settings = _convert_config(endpoint, model, text)
    body = said | json.loads(settings)
    return replace(request, body=body, api_version=_needed_version(endpoint, model, body))


def _keepable(config: Json | None) -> str | None:
    """As JSON, if its conversion may be kept. HTTP options rule that out: they can hold a key or alter contents."""
    try:
        if not config or read(config, "httpOptions") or _characters(config) > _LARGEST_KEPT_CONFIG:
            return None
        return json.dumps(config, ensure_ascii=False)
    except (TypeError, RecursionError):
        # A stock Celery app can send bytes and dates.
        return None


def _characters(value: object) -> int:
    """About the length of its JSON, without the copy that writing it would make."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return len(value) if isinstance(value, str) else 1 + sum(map(_characters, value)) if isinstance(value, list) else 1


@functools.lru_cache(_KEPT_CONFIGS)
def _convert_config(endpoint: Endpoint, model: str, config: str) -> tuple[WireRequest, str]:
    """A request with no body, and the config's part of the body. That is text, so that no two calls share it."""
    request = _convert(endpoint, model, {"role": "user"}, json.loads(config))
    settings = {name: value for name, value in request.body.items() if name != "contents"}
    return replace(request, body={}), json.dumps(settings)


def _convert(endpoint: Endpoint, model: str, contents: Any, config: Json | None) -> WireRequest:
    if isinstance(contents, str) and not config:
        body: Json = {"contents": [{"parts": [{"text": contents}], "role": "user"}]}
        return WireRequest(model, body, api_version=_needed_version(endpoint, model, body))
    where, blobs = "contents", Blobs()
    rest_only = {to_camel(snake(name)): value for name, value in (config or {}).items() if snake(name) in _REST_ONLY}
    try:
        turns = _transformers.t_contents(_typed(lift(contents, blobs)))
        where = "config"
        parsed = _parse_config(lift(config, blobs)) if config else types.GenerateContentConfig()
        may_continue, options = parsed.automatic_continuation is not False, parsed.http_options or types.HttpOptions()
        for name in _SDK_BEHAVIOUR:
            setattr(parsed, name, None)
        # Both are checked by now. The SDK's type for them would check them again, which doubles the time taken.
        parameters = {"model": model, "contents": turns, "config": parsed if config else None}
        is_vertex = endpoint.backend == "vertex"
        convert = (
            models._GenerateContentParameters_to_vertex if is_vertex else models._GenerateContentParameters_to_mldev
        )
        where = "the SDK refused the request"
        converted = convert(_place(endpoint), parameters, None, parameters)
        body = {name: value for name, value in converted.items() if name != "config"}
        body = dict(_common.encode_unserializable_types(_common.convert_to_dict(body)))
        # Vertex refuses empty text, and the turn tells the model nothing.
        if said := [turn for turn in body.get("contents", ()) if turn != EMPTY_TURN]:
            body["contents"] = said
        if rest_only:
            body["generationConfig"] = (read(body, "generationConfig") or {}) | rest_only
        where = "config.http_options.extra_body"
        request = _on_wire(endpoint, model, GENERATE, body, options, blobs)
    except InvalidRequest:
        raise
    except (ValueError, AttributeError, TypeError, KeyError, RecursionError) as error:
        raise _invalid(where, error, contents, config) from None
    return replace(request, may_continue=may_continue)


def embedding_to_wire(endpoint: Endpoint, model: str, inputs: list[Any], config: Json | None) -> WireRequest:
    """What `embed_content` would send for one vector an input. Given bare texts, it may join them into one."""
    posted, place = [], _place(endpoint)

    def keep(_method: str, path: str, body: Json, options: types.HttpOptions | None) -> types.HttpResponse:
        posted.append(_on_wire(endpoint, model, path.rpartition(":")[2], body, checked_http_options(options), {}))
        return types.HttpResponse()

    place.request, place._verify_response, where = keep, lambda _: None, "config"
    try:
        parsed = types.EmbedContentConfig.model_validate(config or {})
        if place.vertexai and parsed.auto_truncate is None:
            # Vertex would embed only the start of a long text.
            parsed.auto_truncate = False
        where = "texts"
        contents: Any = [_transformers.t_content(_typed(item)) for item in inputs]
        models.Models(place).embed_content(model=model, contents=contents, config=parsed)
    except InvalidRequest:
        raise
    except (ValueError, AttributeError, TypeError, KeyError) as error:
        raise _invalid(where, error, inputs, config) from None
    if len(posted[0].inputs) != len(inputs):
        raise InvalidRequest(f"each input of model {model!r} must be one text")
    return posted[0]


def converted_to_wire(endpoint: Endpoint, model: str, verb: str, body: Json, options: types.HttpOptions) -> WireRequest:
    """From what the SDK's own client is about to post."""
    request = _on_wire(endpoint, model, verb, body, checked_http_options(options), {})
    return replace(request, timeout_s=options.timeout / 1000 if options.timeout else None)


def schema_of_type(kind: Any, backend: str) -> types.Schema | None:
    """A class or a type hint as the SDK sends it. None if the SDK cannot, on this backend."""
    place: Any = SimpleNamespace(vertexai=backend == "vertex")
    try:
        # The config has conversions of its own, as for a Literal.
        return _transformers.t_schema(place, types.GenerateContentConfig(response_schema=kind).response_schema)
    except (ValueError, TypeError, KeyError):
        return None


def image_as_blob(image: Any) -> types.Blob:
    return _transformers.pil_to_blob(image)


def as_tool(tool: Any) -> Any:
    """A Python function or an MCP tool, declared as the SDK declares it."""
    if not callable(tool):
        return _transformers.t_tool(_place(Endpoint()), tool)
    declared = types.FunctionDeclaration.from_callable_with_api_option(callable=tool, use_json_schema=True)
    return types.Tool(function_declarations=[declared])


def client_certificate(endpoint: Endpoint) -> ssl.SSLContext | None:
    """TLS with the machine's client certificate, where the SDK would present one."""
    return _api_client._get_client_cert_ssl_ctx() if endpoint.backend == "vertex" else None


def candidate_as_sdk_data(backend: str, candidate: Json) -> Json:
    """A reply's candidate with the names that the SDK's types have."""
    is_vertex = backend == "vertex"
    convert = models._GenerateContentResponse_from_vertex if is_vertex else models._GenerateContentResponse_from_mldev
    response = types.GenerateContentResponse._from_response(response=convert({"candidates": [candidate]}), kwargs={})
    assert response.candidates
    return response.candidates[0].model_dump(mode="json", exclude_none=True)


def get_json(client: genai.Client, resource: str) -> Any:
    """A resource as the provider sends it. The SDK's own type for a batch job leaves out its counts."""
    return decode_reply(client._api_client.request("get", resource, {}).body or "{}")


def _place(endpoint: Endpoint) -> Any:
    """All that the converters ask of a client. A real one would need credentials, which a dry run has not."""
    return SimpleNamespace(vertexai=endpoint.backend == "vertex", project=endpoint.project, location=endpoint.location)


def _typed(contents: Any) -> Any:
    """Turns and uploaded files as the SDK's types. Left as a dict, a turn would be put before the parts ahead of it."""
    if isinstance(contents, list):
        return [_typed(item) for item in contents]
    if isinstance(contents, dict) and contents.keys() & {"parts", "role"}:
        return types.Content.model_validate(contents)
    return types.File.model_validate(contents) if isinstance(contents, dict) and "uri" in contents else contents


def _parse_config(data: Json) -> types.GenerateContentConfig:
    data = {name: value for name, value in data.items() if snake(name) not in _REST_ONLY}
    # The field's own union would take a dict for the wrong one of its types.
    instructions = [data.pop(name, None) for name in ("system_instruction", "systemInstruction")]
    config = types.GenerateContentConfig.model_validate(data)
    for instruction in instructions:
        if instruction or instruction == "":
            config.system_instruction = _transformers.t_content(_typed(instruction))
    if (config.response_schema or config.response_json_schema) and not config.response_mime_type:
        config.response_mime_type = "application/json"
    checked_http_options(config.http_options)
    return config


def checked_http_options(options: types.HttpOptions | None) -> types.HttpOptions:
    if options and (refused := {name for name, value in options if value is not None} - _HTTP_OPTIONS):
        names = ", ".join(sorted(refused))
        raise InvalidRequest(f"config.http_options may set only headers, extra_body and api_version, not {names}")
    return options or types.HttpOptions()


def _on_wire(
    endpoint: Endpoint, model: str, verb: str, body: Json, options: types.HttpOptions, blobs: Blobs
) -> WireRequest:
    """From a body as the SDK has converted it."""
    body = {name: value for name, value in body.items() if name[0] != "_"}
    # Merged here and not on sending, so that what it adds is measured and held for.
    _common.recursive_dict_update(body, options.extra_body or {})
    headers = options.headers or {}
    if endpoint.backend == "vertex":
        headers = _with_vertex_tier(body, headers)
    version = options.api_version or _needed_version(endpoint, model, body)
    request = WireRequest(
        model, restore(body, blobs) if blobs else body, headers, version, may_continue=False, verb=verb
    )
    _check(request, is_unchecked=bool(options.extra_body))
    return request


def _with_vertex_tier(body: Json, headers: dict[str, str]) -> dict[str, str]:
    """Vertex refuses a tier in the body, where the SDK puts it, so it is taken out. The caller's own header wins."""
    named = body.pop("serviceTier", None) or "standard"
    tier = getattr(named, "value", named).lower().removeprefix("service_tier_")
    if tier not in ("flex", "priority", "standard", "unspecified"):
        raise InvalidRequest("config: service_tier must be flex, standard or priority")
    if tier in ("standard", "unspecified") or VERTEX_TIER_HEADER in map(str.lower, headers):
        return headers
    return headers | {VERTEX_TIER_HEADER: tier}


def _needed_version(endpoint: Endpoint, model: str, body: Json) -> str | None:
    """The Developer API's default, v1, has no aliases, explicit caches or speech. A version that was chosen stands."""
    settings = body.get("generationConfig")
    has_speech = read(settings, "speechConfig") or "AUDIO" in str(listed(read(settings, "responseModalities"))).upper()
    if endpoint.backend == "developer" and (model.endswith("-latest") or read(body, "cachedContent") or has_speech):
        return None if endpoint.api_version or os.environ.get("GOOGLE_GENAI_API_VERSION") else "v1beta"
    return None


def _check(request: WireRequest, *, is_unchecked: bool) -> None:
    """`is_unchecked` says that the body has fields which the SDK's types have not seen."""
    for name, most in (("maxOutputTokens", 2**31 - 1), ("candidateCount", 1000)):
        if (limit := request.setting(name)) is not None and not (type(limit) is int and 0 < limit <= most):
            raise InvalidRequest(f"config: {snake(name)} must be a whole number from 1 to {most:,}")
    if is_unchecked:
        try:
            _ = request_features(request, None), request.terms
        except (AttributeError, TypeError, KeyError):
            raise InvalidRequest("config.http_options.extra_body gives a field a value of the wrong type") from None


def _invalid(where: str, error: Exception, contents: object, config: Json | None) -> InvalidRequest:
    if isinstance(error, AttributeError):
        # The SDK's enums call str methods on whatever they are given.
        return InvalidRequest(f"{where}: a field that names a choice, such as service_tier, must be text")
    # A key can be the user's text, as in {"a question": "its answer"}. A misspelt setting is not, and must be named.
    private = set(keys_in([contents, read(config, "systemInstruction")])) - _field_names()
    private |= {key for key in keys_in(config) if not is_name(key)}
    if not isinstance(error, ValidationError):
        return InvalidRequest(f"{where}: {redact(str(error), [contents, config, *private], ())}")

    def shown(part: object) -> str:
        if part not in private:
            return str(part)
        close = difflib.get_close_matches(str(part)[:40], _field_names(), 1, cutoff=0.8)
        return f"[a key like {close[0]}]" if close else HIDDEN

    # Pydantic's own message quotes the input.
    problems = [f"{'.'.join(map(shown, (where, *e['loc'])))[:120]}: {e['msg']}" for e in error.errors()[:3]]
    return InvalidRequest("; ".join(problems))


@functools.cache
def _field_names() -> frozenset[str]:
    kinds = [kind for kind in vars(types).values() if isinstance(kind, type) and issubclass(kind, BaseModel)]
    return frozenset(spelling for kind in kinds for name in kind.model_fields for spelling in (name, to_camel(name)))
