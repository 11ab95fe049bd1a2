"""An answer that takes several requests. Each is a hop: a try of its own, admitted and charged like any other."""

from dataclasses import replace
from typing import Any, NamedTuple

from tokenpace.gemini.counting import InputSize
from tokenpace.gemini.decision import lost_cost, lost_in
from tokenpace.gemini.decoding import carriable
from tokenpace.gemini.reply import Reply, merged
from tokenpace.gemini.request import MOST_HOPS, Json, WireRequest, listed, read
from tokenpace.gemini.sizing import request_features
from tokenpace.limiter.usage import Usage


class Hops(NamedTuple):
    """What the hops so far have given and cost. It is JSON data, so that another worker can go on from it."""

    # Pairs of a candidate's index and its parts.
    parts: list[Any]
    extras: Json
    model_version: str | None
    # The result's fields on usage and cost.
    charges: Json
    # The provider counts the prompt and all earlier output as the next hop's input.
    next_input: int
    # How many pieces of text a stream's reader has been given.
    pieces: int = 0
    # Only where the answer began can it go on.
    route: str | None = None

    @property
    def generated(self) -> int:
        return int(self.charges["usage"]["output"] + self.charges["usage"]["thinking"])

    def next_request(self, request: WireRequest) -> WireRequest:
        body = {name: value for name, value in request.body.items() if name != "continuation_token"}
        token = self.extras["continuationToken"]
        return replace(request, body=body | {"continuationToken": token}, generated=self.generated)

    def next_size(self, request: WireRequest) -> InputSize:
        tokens, is_exact = self.next_input, not self.charges["usage_estimated"]
        largest = tokens if is_exact else 4 * tokens
        return InputSize(request_features(request, None), tokens, tokens, largest, tokens, True, is_exact)

    def as_reply(self) -> Reply:
        parts = {index: list(parts) for index, parts in self.parts}
        return Reply(parts, "CONTINUATION", model_version=self.model_version, extras=dict(self.extras))


def whole_reply(earlier: Hops | None, last: Reply) -> Reply:
    """The answer from its start. Only what `answer_of` reads is meaningful."""
    if earlier is None:
        return last
    whole = earlier.as_reply()
    for index, parts in last.parts.items():
        whole.parts.setdefault(index, []).extend(parts)
    del whole.extras["continuationToken"]
    sources = len(listed(read(whole.extras.get("groundingMetadata"), "groundingChunks")))
    extras = merged(whole.extras, _shifted(carriable(last.extras), sources), is_stream=False)
    return replace(last, parts=whole.parts, extras=extras)


def whole_charges(earlier: Hops | None, last: Json) -> Json:
    if earlier is None:
        return last
    before = earlier.charges
    costs = (before["cost_usd"], last["cost_usd"])
    return last | {
        "usage": {name: count + before["usage"][name] for name, count in last["usage"].items()},
        "usage_estimated": before["usage_estimated"] or last["usage_estimated"],
        "cost_usd": None if None in costs else round(sum(costs), 9),
        **{name: before[name] + last[name] for name in ("unbilled_input", "estimated_input", "hops")},
        **lost_cost(lost_in(before, last)),
    }


def hops_to_continue(request: WireRequest, whole: Reply, charges: Json, prompt: int, last: Usage) -> Hops | None:
    """None if the answer is at its end, or at the request's limit. `prompt` and `last` are of the last hop."""
    token = whole.extras.get("continuationToken")
    if not (request.may_continue and isinstance(token, str) and whole.finish_reason in ("CONTINUATION", None)):
        return None
    generated = last.output + last.thinking
    if request.generated + generated >= request.answer_largest or charges["hops"] >= MOST_HOPS:
        return None
    parts = [[index, carriable(parts)] for index, parts in whole.parts.items()]
    return Hops(parts, carriable(whole.extras), whole.model_version, charges, prompt + generated)


def _shifted(extras: Json, sources: int) -> Json:
    """A hop numbers its sources from zero, and they are listed after those of earlier hops."""
    for support in listed(read(extras.get("groundingMetadata"), "groundingSupports")):
        if isinstance(indices := read(support, "groundingChunkIndices"), list):
            indices[:] = [index + sources if isinstance(index, int) else index for index in indices]
    return extras
