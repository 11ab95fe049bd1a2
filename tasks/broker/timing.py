"""A task's countdown and expiry, judged by the fleet's clock and not by its sender's or its worker's."""

from collections.abc import Mapping
from datetime import UTC, datetime
from numbers import Real
from typing import Any

from tokenpace.limiter.store import Store
from tokenpace.limiter.store.clock import FleetClock
from tokenpace.tasks.broker import headers


def stamp_times(store: Store, options: dict[str, Any]) -> None:
    """Add a task's `eta` and `expires` by the fleet's steady clock. Celery's own dates go by the sender's clock."""
    spans = {"eta": options.get("countdown") or None, "expires": options.get("expires")}
    sent = options["headers"] = dict(options.get("headers") or {})
    sent.pop(headers.TIMES, None)
    if seconds := {name: float(span) for name, span in spans.items() if isinstance(span, Real)}:
        now = store.steady_now()
        sent[headers.TIMES] = {name: now + span for name, span in seconds.items()}


def seconds_until(name: str, sent: Mapping[str, Any], clock: FleetClock) -> float | None:
    """The seconds until a message's "eta" or "expires", or None if it has no such time."""
    if not sent.get(name):
        return None
    if name in (steady := sent.get(headers.TIMES) or {}):
        return float(steady[name] - clock.steady())
    return epoch_seconds(sent[name]) - clock.date()


def epoch_seconds(moment: str | datetime) -> float:
    """A time in epoch seconds. Celery reads one with no zone as UTC."""
    moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
