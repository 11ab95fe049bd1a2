"""Embeddings: how many inputs one request may carry, and one try at such a request."""

from collections.abc import Sequence
from typing import Any

from tokenpace.gemini.attempt import Attempt, Conclusion
from tokenpace.gemini.reply import Reply
from tokenpace.gemini.request import Json
from tokenpace.limiter.admission import Outcome
from tokenpace.limiter.estimators import measure
from tokenpace.limiter.pacer import PacerView

# The Developer API's limit on a request's inputs, and Vertex's on its tokens.
_MOST_INPUTS, _MOST_TOKENS = 100, 20_000
# The most that an input with media can count.
_MEDIA_TOKENS = 8192
# A request takes no more than this share of a window, so that the pace stays even and a wrong estimate does no harm.
_SHARE = 0.05


def request_end(inputs: Sequence[Any], first: int, quota: PacerView) -> int:
    """Where the request that starts at `first` ends. It has at least one input."""
    most = min(_MOST_INPUTS, *(max(int(limit * _SHARE), 1) for limit in (quota.rpm, quota.rpd) if limit), len(inputs))
    room = min(_MOST_TOKENS, quota.tpm * _SHARE)
    for count, item in enumerate(inputs[first : first + most]):
        room -= _high_guess(item)
        if room < 0 and count:
            return first + count
    return min(first + most, len(inputs))


def _high_guess(item: Any) -> float:
    if not isinstance(item, str):
        return _MEDIA_TOKENS
    features = measure([item])
    return features.marks + (features.bytes - features.marks) / 3


class EmbedAttempt(Attempt):
    def _bought(self, outcome: Outcome, reply: Reply, charges: Json) -> Conclusion:
        return Conclusion(outcome, charges | {"embeddings": reply.vectors, "truncated": reply.truncated})
