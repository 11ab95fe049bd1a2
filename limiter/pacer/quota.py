"""A model's configured quota, in the form that the scripts take."""

import functools
from datetime import UTC, datetime, time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from tokenpace.config import Settings
from tokenpace.config.fields import suggest
from tokenpace.limiter.errors import InvalidRequest


def check_model(settings: Settings, model: object) -> str:
    if not isinstance(model, str):
        raise InvalidRequest("model must be the name of a model, as text")
    if model not in settings.models:
        name = model[:100]
        raise InvalidRequest(
            f"model {name!r} has no quota in the configuration; {suggest(name, list(settings.models))}"
        )
    return model


def file_quota(settings: Settings, model: str) -> dict[str, Any]:
    table = settings.models[check_model(settings, model)]
    quota = {
        "tpm": table.tpm,
        "rpm": table.rpm,
        "rpd": table.rpd,
        "spend": table.spend_per_10m and round(table.spend_per_10m * 1e9),
        "window_us": round(table.window * 1e6),
    }
    return quota | {"id": " ".join(map(str, quota.values())), "written_us": round(settings.written_at * 1e6)}


@functools.lru_cache(maxsize=2)
def pacific_midnights_us(epoch_day: int) -> tuple[int, ...]:
    """When daily quotas reset, around a day. The script picks the next one by Redis's clock."""
    day = datetime.fromtimestamp(epoch_day * 86400, UTC).date()
    zone = ZoneInfo("America/Los_Angeles")
    return tuple(int(datetime.combine(day + timedelta(n), time(), zone).timestamp()) * 10**6 for n in range(-1, 3))
