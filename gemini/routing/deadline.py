"""A call with a deadline goes on the flex tier, at half the price, for as long as that is safe."""

import time
from dataclasses import replace
from typing import NamedTuple

from tokenpace.config.endpoint import Endpoint
from tokenpace.gemini.request import VERTEX_TIER_HEADER, WireRequest

# Kept for the standard call itself, and its retries.
_MARGIN_SHARE, _LONGEST_MARGIN_S = 0.25, 1200.0
_BACKLOG_MARGIN = 1.5


class Deadline(NamedTuple):
    # By `time.monotonic`.
    at: float
    whole_s: float
    # How many calls the quota must serve before the last of those that are queued with this one has gone.
    backlog: int = 1

    def slack_s(self, call_s: float) -> float:
        """How much longer flex may be tried. `call_s` is the time that one such call takes of the quota."""
        margin_s = min(_MARGIN_SHARE * self.whole_s, _LONGEST_MARGIN_S)
        return self.at - time.monotonic() - margin_s - _BACKLOG_MARGIN * self.backlog * call_s


def from_now(whole_s: float | None) -> Deadline | None:
    return None if whole_s is None else Deadline(time.monotonic() + whole_s, whole_s)


def may_go_on_flex(request: WireRequest, endpoint: Endpoint) -> bool:
    """Embeddings have no flex tier, and Provisioned Throughput is paid for already."""
    return not request.is_embedding and endpoint.request_type != "dedicated"


def on_flex(request: WireRequest, endpoint: Endpoint) -> WireRequest:
    if endpoint.backend == "vertex":
        return replace(request, headers={**request.headers, VERTEX_TIER_HEADER: "flex"})
    return replace(request, body=request.body | {"serviceTier": "flex"})
