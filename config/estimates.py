"""The `[estimates]` table."""

from typing import Annotated

from pydantic import Field

from tokenpace.config.fields import Count, Seconds, Section


class EstimateSettings(Section):
    # The share of calls that a predicted hold should cover.
    quantile: Annotated[float, Field(gt=0, lt=1, strict=True)] = 0.9
    # Settled calls kept for each segment. More gains little in steady traffic, and follows a change more slowly.
    window: Annotated[Count, Field(ge=32, le=2048)] = 512
    refit_every: Seconds = 3.0
    # What was learned of a customer, segment or language is dropped after this long without a call.
    forget_after: Annotated[Seconds, Field(ge=1)] = 30 * 86400.0
    # For each entitlement.
    max_segments: Annotated[Count, Field(le=10_000)] = 100
    # For each model.
    max_languages: Annotated[Count, Field(le=10_000)] = 200
