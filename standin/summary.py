"""How well a run used its quota, measured from the log."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from tokenpace.standin.log import Arrival


@dataclass(frozen=True)
class QuotaUse:
    span_s: float
    calls: int  # accepted
    tokens: float  # accepted, weighted as the quota counts them
    used: float  # share of the quota
    refused: int  # 429s
    variation: float  # standard deviation over mean, of the tokens in each whole bin
    fullest_window: float  # share of one window's quota
    bins: list[float]


def summarize(
    log: Iterable[Arrival],
    tpm: int,
    span_s: float | None = None,
    *,
    model: str | None = None,
    window_s: float = 60.0,
    bin_s: float = 5.0,
) -> QuotaUse:
    """Measure `span_s` seconds from the first generate arrival, or up to the last one. `tpm` is for one window."""
    calls = [call for call in log if call.verb != "count" and model in (None, call.model)]
    if not calls:
        return QuotaUse(span_s or 0, 0, 0, 0, 0, 0, 0, [])
    start = calls[0].arrived_at
    if span_s is None:
        span_s = calls[-1].arrived_at - start
    else:
        calls = [call for call in calls if call.arrived_at - start < span_s]
    accepted = [call for call in calls if call.status == 200]
    bins = [0.0] * int(span_s / bin_s)
    for call in accepted:
        if (index := int((call.arrived_at - start) / bin_s)) < len(bins):
            bins[index] += call.quota_tokens
    tokens = sum(call.quota_tokens for call in accepted)
    return QuotaUse(
        span_s=span_s,
        calls=len(accepted),
        tokens=tokens,
        used=tokens / (tpm * span_s / window_s) if span_s else 0,
        refused=sum(call.status == 429 for call in calls),
        variation=statistics.pstdev(bins) / statistics.fmean(bins) if any(bins) else 0,
        fullest_window=_fullest(calls, window_s) / tpm,
        bins=bins,
    )


def _fullest(calls: list[Arrival], window_s: float) -> float:
    fullest = total = 0.0
    oldest = 0
    for call in calls:
        total += call.quota_tokens
        while calls[oldest].arrived_at + window_s <= call.arrived_at:
            total -= calls[oldest].quota_tokens
            oldest += 1
        fullest = max(fullest, total)
    return fullest
