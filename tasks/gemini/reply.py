"""What the provider said, gathered from one response or from a stream's chunks."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from google.genai import types

from tokenpace.limiter.pricing import SERVICE_TIERS, Terms
from tokenpace.limiter.usage import Usage
from tokenpace.tasks.gemini.refusals import Failure

_TRUNCATED = {"MAX_TOKENS", "CONTINUATION"}
_BLOCKED = {"SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"}
_VERTEX_TIERS = {
    "ON_DEMAND": "standard",
    "PROVISIONED_THROUGHPUT": "standard",
    "ON_DEMAND_PRIORITY": "priority",
    "ON_DEMAND_FLEX": "flex",
}


@dataclass(repr=False)
class Reply:
    # The parts of each candidate, by its index.
    parts: dict[int, list[types.Part]] = field(default_factory=dict)
    finish_reason: str | None = None
    block_reason: str | None = None
    model_version: str | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    counts: types.GenerateContentResponseUsageMetadata | None = None
    # The tier that served the call, if the provider said.
    service_tier: str | None = None
    queries: set[str] = field(default_factory=set)
    failure: Failure | None = None
    # How long after the call began its request had left.
    late_s: float = 0.0

    def add(self, response: types.GenerateContentResponse) -> str:
        """Take in a response or a chunk, and return the text that it adds to the answer."""
        counts = response.usage_metadata
        # A stream's counts are running totals, and Vertex's early chunks have none.
        if counts and (counts.prompt_token_count or counts.total_token_count or counts.candidates_token_count):
            self.counts = counts
        self.model_version = response.model_version or self.model_version
        self.service_tier = _served_tier(response) or self.service_tier
        if response.prompt_feedback and response.prompt_feedback.block_reason:
            self.block_reason = response.prompt_feedback.block_reason.value
        added = ""
        for position, candidate in enumerate(response.candidates or ()):
            index = position if candidate.index is None else candidate.index
            parts = (candidate.content and candidate.content.parts) or []
            self.parts.setdefault(index, []).extend(parts)
            if grounding := candidate.grounding_metadata:
                # The provider bills each distinct query that is not empty.
                for queries in (grounding.web_search_queries, grounding.image_search_queries):
                    self.queries.update(filter(None, queries or ()))
            if index == 0:
                added = _text(parts)
                self.finish_reason = candidate.finish_reason.value if candidate.finish_reason else self.finish_reason
                for name in ("grounding_metadata", "citation_metadata", "url_context_metadata", "logprobs_result"):
                    if value := getattr(candidate, name):
                        self.extras[name] = value.model_dump(mode="json", exclude_none=True)
        return added

    @property
    def is_complete(self) -> bool:
        return bool(self.finish_reason or self.block_reason)

    @property
    def has_output(self) -> bool:
        counts = self.counts
        return any(self.parts.values()) or bool(
            counts and (counts.candidates_token_count or counts.thoughts_token_count)
        )

    @property
    def prompt_tokens(self) -> int | None:
        """The provider's count of the request alone."""
        return self.counts.prompt_token_count if self.counts else None

    def usage(self, estimated_input: int) -> tuple[Usage, bool]:
        """The counts, with gaps filled from the total or else estimated, and whether any was estimated."""
        counts = self.counts or types.GenerateContentResponseUsageMetadata()
        prompt, output, total = counts.prompt_token_count, counts.candidates_token_count, counts.total_token_count
        thinking, tools = counts.thoughts_token_count or 0, counts.tool_use_prompt_token_count or 0
        if output is None and not any(self.parts.values()):
            output = 0
        estimated = (prompt is None) + (output is None) > (total is not None)
        if prompt is None:
            prompt = estimated_input if total is None or output is None else max(total - output - thinking - tools, 0)
        if output is None and total is not None:
            output = max(total - prompt - thinking - tools, 0)
        if not output:
            text_bytes = sum(len((part.text or "").encode()) for parts in self.parts.values() for part in parts)
            # A stream that is cut short may have given text that its counts do not show yet.
            if output is None or text_bytes:
                output, estimated = text_bytes // 4 + 1, True
        return Usage(prompt + tools, min(counts.cached_content_token_count or 0, prompt), output, thinking), estimated

    @property
    def media(self) -> Counter[str]:
        """Tokens of each modality, such as "output_image", leaving out those read from a cache."""
        tokens: Counter[str] = Counter()
        if counts := self.counts:
            for side, sign, details in (
                ("input", 1, counts.prompt_tokens_details),
                ("input", -1, counts.cache_tokens_details),
                ("output", 1, counts.candidates_tokens_details),
            ):
                for detail in details or ():
                    if detail.modality:
                        tokens[f"{side}_{detail.modality.value.lower()}"] += sign * (detail.token_count or 0)
        return +tokens

    def terms(self, asked: Terms) -> Terms:
        """The queries come with the end of an answer, so one that was cut short may have searched unseen."""
        return Terms(
            self.service_tier or asked.service_tier, len(self.queries) or (0 if self.is_complete else asked.searches)
        )

    def answer(self, *, parse_json: bool) -> dict[str, Any]:
        parts = self.parts.get(0, [])
        reason = self.finish_reason or ""
        answer: dict[str, Any] = {
            "text": _text(parts),
            "finish_reason": self.finish_reason or "PROMPT_BLOCKED",
            "blocked": self.block_reason or (reason if reason.removeprefix("IMAGE_") in _BLOCKED else None),
            "truncated": reason in _TRUNCATED,
            "model_version": self.model_version,
            **self.extras,
        }
        if parse_json:
            answer["parsed"] = None
            with suppress(ValueError, RecursionError):
                answer["parsed"] = json.loads(answer["text"], object_hook=_not_reserved)
        if any(part.text is None or part.thought for part in parts):
            # Whole, so that it can go back as the next request's history with its thought signatures.
            dumped = [part.model_dump(mode="json", exclude_none=True) for part in parts]
            answer["content"] = {"role": "model", "parts": dumped}
            answer["function_calls"] = [part["function_call"] for part in dumped if "function_call" in part]
        if len(self.parts) > 1:
            answer["candidates"] = [_text(self.parts[index]) for index in sorted(self.parts)]
        return answer


def _served_tier(response: types.GenerateContentResponse) -> str | None:
    counts, http = response.usage_metadata, response.sdk_http_response
    # The Developer API documents a downgrade only in this header.
    named = [((http and http.headers) or {}).get("x-gemini-service-tier")]
    if counts:
        named.append(counts.traffic_type and _VERTEX_TIERS.get(counts.traffic_type.value))
        named.append(counts.service_tier and counts.service_tier.value)
    return next((tier for tier in named if tier in SERVICE_TIERS), None)


def _text(parts: list[types.Part]) -> str:
    return "".join(part.text for part in parts if part.text and not part.thought)


def _not_reserved(value: dict[str, Any]) -> dict[str, Any]:
    if value.keys() == {"__type__", "__value__"}:
        raise ValueError("Celery would read this object as one of its own")
    return value
