"""What sets a call apart from ordinary ones, in ways that the provider can refuse while it serves the rest."""

import hashlib
from typing import NamedTuple

from tokenpace.gemini.request import WireRequest, listed, snake

_OWN_ACCOUNT_HEADERS = {"x-goog-api-key", "authorization", "x-goog-user-project"}
KIND_HEADERS = {*_OWN_ACCOUNT_HEADERS, "x-vertex-ai-llm-request-type", "x-vertex-ai-llm-shared-request-type"}


class CallKind(NamedTuple):
    # Such as "google_search, flex". None for an ordinary call.
    name: str | None = None
    has_tools: bool = False
    has_own_key: bool = False


def kind_of(request: WireRequest) -> CallKind:
    tools = {snake(name) for tool in listed(request.body.get("tools")) for name in tool} - {"function_declarations"}
    headers = {name.lower(): value for name, value in request.headers.items()}
    words = sorted(tools)
    if (tier := request.terms.service_tier) != "standard":
        words.append(tier)
    if headers.get("x-vertex-ai-llm-request-type", "").lower() == "dedicated":
        words.append("provisioned throughput")
    if account := sorted(item for item in headers.items() if item[0] in _OWN_ACCOUNT_HEADERS):
        words.append(f"own key {hashlib.sha256(ascii(account).encode()).hexdigest()[:8]}")
    return CallKind(", ".join(words) or None, bool(tools), bool(account))
