"""A request in the SDK's own types, checked and with every hidden extra request switched off."""

from dataclasses import dataclass
from typing import Any

from google.genai import types
from google.genai._transformers import t_content, t_contents
from pydantic import ValidationError

from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.pricing import SERVICE_TIERS, STANDARD, Terms

_ONE_REQUEST = {"automatic_continuation": False, "automatic_function_calling": {"disable": True}}
_ONE_REQUEST_CONFIG = types.GenerateContentConfig.model_validate(_ONE_REQUEST)
# The pacer and call_timeout take the place of these two.
_REPLACED_HTTP_OPTIONS = {"retry_options", "timeout"}
_VERTEX_TIER_HEADER = "x-vertex-ai-llm-shared-request-type"
_SEARCH_TOOLS = {"google_search", "google_search_retrieval", "enterprise_web_search", "google_maps"}


@dataclass(frozen=True, repr=False)
class Prompt:
    contents: list[types.Content]
    config: types.GenerateContentConfig
    # As asked for; the reply says how the call was served.
    terms: Terms

    @classmethod
    def parse(cls, contents: Any, config: dict[str, Any] | None) -> "Prompt":
        try:
            turns = t_contents(contents)
        except (ValueError, AttributeError) as error:
            raise _invalid("contents", error) from None
        if not config:
            return cls(turns, _ONE_REQUEST_CONFIG, STANDARD)
        try:
            parsed = _parse_config(config)
        except InvalidRequest:
            raise
        except (ValueError, AttributeError) as error:
            raise _invalid("config", error) from None
        return cls(turns, parsed, _terms(parsed))

    def as_data(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        config = {} if self.config is _ONE_REQUEST_CONFIG else self.config.model_dump(mode="json", exclude_none=True)
        return [turn.model_dump(mode="json", exclude_none=True) for turn in self.contents], config

    @property
    def output_max(self) -> int | None:
        limit = self.config.max_output_tokens
        return limit and limit * (self.config.candidate_count or 1)

    @property
    def wants_json(self) -> bool:
        return self.config.response_mime_type == "application/json"

    @property
    def has_server_tools(self) -> bool:
        """Search, URL context and the like add input that nobody can count beforehand."""
        return bool(_tool_kinds(self.config) - {"function_declarations"})


def _terms(config: types.GenerateContentConfig) -> Terms:
    """One search if the model may search. Of two tiers named, the dearer counts."""
    headers = (config.http_options and config.http_options.headers) or {}
    named = [value for name, value in headers.items() if name.lower() == _VERTEX_TIER_HEADER]
    named += [config.service_tier.value] if config.service_tier else []
    tiers = {name.strip().lower().removeprefix("service_tier_") for name in named} & SERVICE_TIERS.keys()
    may_search = bool(_tool_kinds(config) & _SEARCH_TOOLS)
    return Terms(max(tiers, key=SERVICE_TIERS.__getitem__, default="standard"), int(may_search))


def _tool_kinds(config: types.GenerateContentConfig) -> set[str]:
    tools = (tool for tool in config.tools or () if isinstance(tool, types.Tool))
    return {kind for tool in tools for kind, value in tool if value is not None}


def _parse_config(data: dict[str, Any]) -> types.GenerateContentConfig:
    data = dict(data)
    # The field's own union would take a dict for the wrong one of its types.
    instruction = data.pop("system_instruction", None) or data.pop("systemInstruction", None)
    config = types.GenerateContentConfig.model_validate(data)
    if instruction:
        config.system_instruction = t_content(instruction)
    for name in _ONE_REQUEST:
        setattr(config, name, getattr(_ONE_REQUEST_CONFIG, name))
    config.should_return_http_response = None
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
        config.http_options = types.HttpOptions(headers=options.get("headers"))
    return config


def _invalid(where: str, error: ValueError | AttributeError) -> InvalidRequest:
    if isinstance(error, AttributeError):
        # The SDK's enums call str methods on whatever they are given.
        return InvalidRequest(f"{where}: a field that names a choice, such as service_tier, must be text")
    if not isinstance(error, ValidationError):
        return InvalidRequest(f"{where}: {error}")
    # Pydantic's own message quotes the input.
    problems = [f"{'.'.join(map(str, (where, *e['loc'])))[:120]}: {e['msg']}" for e in error.errors()[:3]]
    return InvalidRequest("; ".join(problems))
