"""What the provider said, gathered from one response or from a stream's chunks.

The reply has been paid for, so nothing in it may raise: a field of an unexpected type counts as absent.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenpace.gemini.refusals import Failure
from tokenpace.gemini.request import Json, listed, read
from tokenpace.limiter.pricing import SERVICE_TIERS, Terms
from tokenpace.limiter.usage import Usage

# What a candidate may carry beside its content.
EXTRAS = ("groundingMetadata", "citationMetadata", "urlContextMetadata", "logprobsResult")

_VERTEX_TIERS = {
    "ON_DEMAND": "standard",
    "PROVISIONED_THROUGHPUT": "standard",
    "ON_DEMAND_PRIORITY": "priority",
    "ON_DEMAND_FLEX": "flex",
}


@dataclass(repr=False)
class Reply:
    # The parts of each candidate, by its index.
    parts: dict[int, list[Json]] = field(default_factory=dict)
    finish_reason: str | None = None
    block_reason: str | None = None
    model_version: str | None = None
    extras: Json = field(default_factory=dict)
    # The last usageMetadata that had a count in it.
    counts: Json | None = None
    # The tier that served the call, if the provider said.
    service_tier: str | None = None
    queries: set[str] = field(default_factory=set)
    failure: Failure | None = None
    # How long after the call began its request had left.
    late_s: float = 0.0

    def add(self, response: Any, headers: Mapping[str, str]) -> str:
        """Take in a response or a chunk, and return the text that it adds to the answer."""
        counts = read(response, "usageMetadata")
        # A stream's counts are running totals, and Vertex's early chunks have none.
        if any(token_count(read(counts, f"{kind}TokenCount")) for kind in ("prompt", "total", "candidates")):
            self.counts = counts
        self.model_version = _word(response, "modelVersion") or self.model_version
        self.service_tier = _served_tier(counts, headers) or self.service_tier
        self.block_reason = _word(read(response, "promptFeedback"), "blockReason") or self.block_reason
        added = ""
        for position, candidate in enumerate(listed(read(response, "candidates"))):
            index = position if (stated := token_count(read(candidate, "index"))) is None else stated
            parts = [part for part in listed(read(read(candidate, "content"), "parts")) if isinstance(part, dict)]
            self.parts.setdefault(index, []).extend(parts)
            # The provider bills each distinct query that is not empty.
            for kind in ("webSearchQueries", "imageSearchQueries"):
                self.queries.update(map(str, filter(None, listed(read(read(candidate, "groundingMetadata"), kind)))))
            if index == 0:
                added = visible_text(parts)
                self.finish_reason = _word(candidate, "finishReason") or self.finish_reason
                self.extras |= {name: value for name in EXTRAS if (value := read(candidate, name))}
        return added

    @property
    def is_complete(self) -> bool:
        return bool(self.finish_reason or self.block_reason)

    @property
    def has_output(self) -> bool:
        return any(self.parts.values()) or bool(self._count("candidates") or self._count("thoughts"))

    @property
    def prompt_tokens(self) -> int | None:
        """The provider's count of the request alone."""
        return self._count("prompt")

    def usage(self, estimated_input: int) -> tuple[Usage, bool]:
        """The counts, with gaps filled from the total or else estimated, and whether any was estimated."""
        prompt, output, total = self._count("prompt"), self._count("candidates"), self._count("total")
        thinking, tools = self._count("thoughts") or 0, self._count("toolUsePrompt") or 0
        if output is None and not any(self.parts.values()):
            output = 0
        estimated = (prompt is None) + (output is None) > (total is not None)
        if prompt is None:
            prompt = estimated_input if total is None or output is None else max(total - output - thinking - tools, 0)
        if output is None and total is not None:
            output = max(total - prompt - thinking - tools, 0)
        if not output:
            texts = (_word(part, "text") or "" for parts in self.parts.values() for part in parts)
            text_bytes = sum(len(text.encode(errors="surrogatepass")) for text in texts)
            # A stream that is cut short may have given text that its counts do not show yet.
            if output is None or text_bytes:
                output, estimated = text_bytes // 4 + 1, True
        return Usage(prompt + tools, min(self._count("cachedContent") or 0, prompt), output, thinking), estimated

    @property
    def media(self) -> Counter[str]:
        """Tokens of each modality, such as "output_image", leaving out those read from a cache."""
        tokens: Counter[str] = Counter()
        for side, sign, kind in (("input", 1, "prompt"), ("input", -1, "cache"), ("output", 1, "candidates")):
            for detail in listed(read(self.counts, f"{kind}TokensDetails")):
                if modality := _word(detail, "modality"):
                    tokens[f"{side}_{modality.lower()}"] += sign * (token_count(read(detail, "tokenCount")) or 0)
        return +tokens

    def terms(self, asked: Terms) -> Terms:
        """The queries come with the end of an answer, so one that was cut short may have searched unseen."""
        return Terms(
            self.service_tier or asked.service_tier, len(self.queries) or (0 if self.is_complete else asked.searches)
        )

    def _count(self, kind: str) -> int | None:
        return token_count(read(self.counts, f"{kind}TokenCount"))


def token_count(value: object) -> int | None:
    """The API's counts are 32-bit, and its JSON may write one as text."""
    if isinstance(value, str) and value.isdecimal() and len(value) <= 10:
        value = int(value)
    return round(value) if isinstance(value, int | float) and 0 <= value < 2**31 else None


def visible_text(parts: list[Json]) -> str:
    return "".join(_word(part, "text") or "" for part in parts if not part.get("thought"))


def _word(fields: object, name: str) -> str | None:
    return value if isinstance(value := read(fields, name), str) else None


def _served_tier(counts: object, headers: Mapping[str, str]) -> str | None:
    named = (
        # The Developer API documents a downgrade only in this header.
        headers.get("x-gemini-service-tier"),
        _VERTEX_TIERS.get(_word(counts, "trafficType") or ""),
        (_word(counts, "serviceTier") or "").lower(),
    )
    return next((tier for tier in named if tier in SERVICE_TIERS), None)
