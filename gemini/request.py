"""A request as it goes on the wire, which is the one form that is measured, counted and sent."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic.alias_generators import to_snake

from tokenpace.limiter.pricing import SERVICE_TIERS, Terms

Json = dict[str, Any]

# No single request yields more for one candidate.
LONGEST_OUTPUT = 65_536

_VERTEX_TIER_HEADER = "x-vertex-ai-llm-shared-request-type"
_SEARCH_TOOLS = {"google_search", "google_search_retrieval", "enterprise_web_search", "google_maps"}

snake = functools.lru_cache(maxsize=1024)(to_snake)


def read(fields: object, name: str) -> Any:
    """A field by its camelCase name. The API takes either spelling, and the SDK mixes them."""
    if not isinstance(fields, dict):
        return None
    return fields[name] if name in fields else fields.get(snake(name))


def listed(value: Any) -> list[Any]:
    """The API takes one object where it documents a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


@dataclass(frozen=True, repr=False)
class WireRequest:
    model: str
    body: Json
    # The caller's own, beside those of the endpoint.
    headers: Mapping[str, str] = field(default_factory=dict)

    def setting(self, name: str) -> Any:
        """A field of the generation config."""
        return read(read(self.body, "generationConfig"), name)

    def parts(self) -> Iterator[Json]:
        for turn in (*listed(read(self.body, "systemInstruction")), *listed(self.body.get("contents"))):
            yield from listed(read(turn, "parts"))

    def with_output_limit(self, tokens: int | None) -> "WireRequest":
        """With this limit, unless it has its own."""
        if tokens is None or self.output_max is not None:
            return self
        config = (read(self.body, "generationConfig") or {}) | {"maxOutputTokens": tokens}
        return replace(self, body=self.body | {"generationConfig": config})

    @property
    def output_max(self) -> int | None:
        """What the request allows for all its candidates, thinking included."""
        limit: int | None = self.setting("maxOutputTokens")
        return limit and limit * self._candidates

    @property
    def output_largest(self) -> int:
        return min(self.setting("maxOutputTokens") or LONGEST_OUTPUT, LONGEST_OUTPUT) * self._candidates

    @property
    def wants_json(self) -> bool:
        return bool(self.setting("responseMimeType") == "application/json")

    @property
    def is_continuation(self) -> bool:
        return bool(read(self.body, "continuationToken"))

    @property
    def adds_own_input(self) -> bool:
        """Search, URL context, agentic video and the like add input that nobody can count beforehand."""
        strategies = {(read(part, "mediaProcessing") or "").upper() for part in self.parts()}
        # With AUTO the provider chooses, and takes a long video agentically.
        return bool(self._tool_kinds - {"function_declarations"} or strategies & {"AGENTIC", "AUTO"})

    @property
    def terms(self) -> Terms:
        """As asked for: one search if the model may search, and the dearer of two tiers named."""
        named = [value for name, value in self.headers.items() if name.lower() == _VERTEX_TIER_HEADER]
        named += listed(read(self.body, "serviceTier"))
        tiers = {name.strip().lower().removeprefix("service_tier_") for name in named} & SERVICE_TIERS.keys()
        may_search = bool(self._tool_kinds & _SEARCH_TOOLS)
        return Terms(max(tiers, key=SERVICE_TIERS.__getitem__, default="standard"), int(may_search))

    @property
    def _candidates(self) -> int:
        return self.setting("candidateCount") or 1

    @property
    def _tool_kinds(self) -> set[str]:
        tools = listed(self.body.get("tools"))
        return {snake(kind) for tool in tools for kind, value in tool.items() if value is not None}
