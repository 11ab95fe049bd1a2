"""Everything that relies on the internals of google-genai. `pyproject.toml` bounds it to one minor version.

The SDK's public methods convert, send and parse in one go. Here they are three steps, so that a request can be measured
and counted as it will be sent, and so that a reply which the SDK cannot parse is still paid for and delivered.
"""

import json
import math
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import google.auth.credentials
import httpx2
from google import genai
from google.genai import _common, _transformers, models, types
from pydantic import ValidationError

from tokenpace.config.endpoint import Endpoint
from tokenpace.gemini.redact import redact
from tokenpace.gemini.request import Json, WireRequest
from tokenpace.limiter.errors import InvalidRequest

# The pacer and call_timeout take the place of these two.
_REPLACED_HTTP_OPTIONS = {"retry_options", "timeout"}
# They make the SDK send more requests than one, or none, and put nothing on the wire.
_SDK_BEHAVIOUR = ("automatic_continuation", "automatic_function_calling", "should_return_http_response")


def to_wire(endpoint: Endpoint, model: str, contents: Any, config: Json | None) -> WireRequest:
    """What `generate_content` would send to this endpoint. Raises `InvalidRequest` where it would refuse."""
    if isinstance(contents, str) and not config:
        return WireRequest(model, {"contents": [{"parts": [{"text": contents}], "role": "user"}]})
    where = "contents"
    try:
        turns = _transformers.t_contents(contents)
        where = "config"
        parsed = _parse_config(config) if config else None
        parameters = types._GenerateContentParameters(model=model, contents=turns, config=parsed)
        is_vertex = endpoint.backend == "vertex"
        convert = (
            models._GenerateContentParameters_to_vertex if is_vertex else models._GenerateContentParameters_to_mldev
        )
        where = "the SDK refused the request"
        body = convert(_place(endpoint), parameters, None, parameters)
    except InvalidRequest:
        raise
    except (ValueError, AttributeError, TypeError, KeyError, RecursionError) as error:
        raise _invalid(where, error, [contents, config]) from None
    body = {name: value for name, value in body.items() if name[0] != "_" and name != "config"}
    headers = (parsed and parsed.http_options and parsed.http_options.headers) or {}
    return WireRequest(model, _common.encode_unserializable_types(_common.convert_to_dict(body)), headers)


def candidate_as_sdk_data(backend: str, candidate: Json) -> Json:
    """A reply's candidate with the names that the SDK's types have."""
    is_vertex = backend == "vertex"
    convert = models._GenerateContentResponse_from_vertex if is_vertex else models._GenerateContentResponse_from_mldev
    response = types.GenerateContentResponse._from_response(response=convert({"candidates": [candidate]}), kwargs={})
    assert response.candidates
    return response.candidates[0].model_dump(mode="json", exclude_none=True)


class SdkSender:
    """Posts a body once, to the address and with the credentials that the SDK chooses. Errors are the SDK's own."""

    def __init__(
        self,
        endpoint: Endpoint,
        api_key: str | None,
        credentials: google.auth.credentials.Credentials | None,
        http: httpx2.Client,
        timeout_s: float,
    ) -> None:
        self._client = genai.Client(
            enterprise=endpoint.backend == "vertex",
            api_key=api_key,
            project=endpoint.project,
            location=endpoint.location,
            credentials=credentials,
            http_options=types.HttpOptions(
                base_url=endpoint.base_url,
                api_version=endpoint.api_version,
                timeout=math.ceil(timeout_s * 1000),
                retry_options=types.HttpRetryOptions(attempts=1),
                httpx_client=http,
            ),
        )

    def resource(self, model: str) -> str:
        """Such as "models/NAME"."""
        return _transformers.t_model(self._client._api_client, model)

    def post(self, request: WireRequest, verb: str) -> tuple[Any, Mapping[str, str]]:
        """The reply's JSON and headers."""
        response = self._client._api_client.request("post", *self._arguments(request, verb))
        return json.loads(response.body or "{}"), response.headers or {}

    def stream(self, request: WireRequest, verb: str) -> Iterator[tuple[Any, Mapping[str, str]]]:
        for chunk in self._client._api_client.request_streamed("post", *self._arguments(request, f"{verb}?alt=sse")):
            yield json.loads(chunk.body or "{}"), chunk.headers or {}

    def _arguments(self, request: WireRequest, verb: str) -> tuple[str, Json, types.HttpOptions | None]:
        options = types.HttpOptions(headers=dict(request.headers)) if request.headers else None
        return f"{self.resource(request.model)}:{verb}", request.body, options


def _place(endpoint: Endpoint) -> Any:
    """All that the converters ask of a client. A real one would need credentials, which a dry run has not."""
    return SimpleNamespace(vertexai=endpoint.backend == "vertex", project=endpoint.project, location=endpoint.location)


def _parse_config(data: Json) -> types.GenerateContentConfig:
    data = dict(data)
    # The field's own union would take a dict for the wrong one of its types.
    instruction = data.pop("system_instruction", None) or data.pop("systemInstruction", None)
    config = types.GenerateContentConfig.model_validate(data)
    if instruction:
        config.system_instruction = _transformers.t_content(instruction)
    for name in _SDK_BEHAVIOUR:
        setattr(config, name, None)
    if (config.response_schema or config.response_json_schema) and not config.response_mime_type:
        config.response_mime_type = "application/json"
    if any(
        limit is not None and not 0 < limit <= 10**6 for limit in (config.max_output_tokens, config.candidate_count)
    ):
        raise InvalidRequest("config: max_output_tokens and candidate_count must be from 1 to 1,000,000")
    if config.http_options is not None:
        options = config.http_options.model_dump(exclude_none=True)
        if refused := sorted(options.keys() - _REPLACED_HTTP_OPTIONS - {"headers"}):
            raise InvalidRequest(f"config.http_options may set only headers, not {', '.join(refused)}")
    return config


def _invalid(where: str, error: Exception, arguments: object) -> InvalidRequest:
    if isinstance(error, AttributeError):
        # The SDK's enums call str methods on whatever they are given.
        return InvalidRequest(f"{where}: a field that names a choice, such as service_tier, must be text")
    if not isinstance(error, ValidationError):
        return InvalidRequest(f"{where}: {redact(str(error), arguments, ())}")
    # Pydantic's own message quotes the input.
    problems = [f"{'.'.join(map(str, (where, *e['loc'])))[:120]}: {e['msg']}" for e in error.errors()[:3]]
    return InvalidRequest("; ".join(problems))
