"""The arguments of `infer`, checked."""

import difflib
import hashlib
import json
from dataclasses import dataclass, fields
from typing import Any

from tokenpace.config import Settings
from tokenpace.gemini.kinds import KIND_HEADERS
from tokenpace.gemini.request import listed, read
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.ledger import validate_customer
from tokenpace.limiter.pacer import LANES
from tokenpace.limiter.pacer.booking import lane_rank
from tokenpace.limiter.pricing import bare_name
from tokenpace.tasks.broker import Flow
from tokenpace.tasks.json_data import Flattener


@dataclass(frozen=True, repr=False)
class InferArguments:
    contents: Any
    model: str
    customer: str | None = None
    config: dict[str, Any] | None = None
    entitlement: str | None = None
    language: str | None = None
    input_tokens: int | None = None
    hold: int | None = None
    lane: str = "default"
    stream: bool = False

    @classmethod
    def build(cls, args: Any, kwargs: dict[str, Any], settings: Settings) -> "InferArguments":
        """Check a call's arguments, which must already be JSON data."""
        given = {name: value for name, value in kwargs.items() if value is not None}
        for name in given.keys() - _NAMES:
            close = difflib.get_close_matches(name, _NAMES, n=1)
            fix = f"did you mean {close[0]!r}?" if close else "generation settings go in config={...}"
            raise InvalidRequest(f"infer has no keyword {name!r}; {fix}")
        if len(args) + ("contents" in given) != 1:
            raise InvalidRequest("infer takes the contents as its one positional argument, and the rest as keywords")
        if args:
            given["contents"] = args[0]
        if "model" not in given:
            given["model"] = default_model(settings)
        given["model"] = _configured_name(given["model"], settings)
        arguments = cls(**given)
        arguments._check()
        return arguments

    def _check(self) -> None:
        if not self.contents or not isinstance(self.contents, str | list | dict):
            raise InvalidRequest("the contents must be a text that is not empty, or parts, or a list of turns")
        for name in ("model", "entitlement", "language"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, str) and 0 < len(value) <= 200 and value.isprintable()):
                raise InvalidRequest(f"{name} must be one line of text, of 1 to 200 characters")
        for name in ("input_tokens", "hold"):
            value = getattr(self, name)
            if value is not None and not (type(value) is int and 0 <= value <= 10**12):
                raise InvalidRequest(f"{name} must be a whole number from 0 to 10^12")
        if not isinstance(self.stream, bool):
            raise InvalidRequest("stream must be True or False")
        if self.config is not None and not isinstance(self.config, dict):
            raise InvalidRequest("config must be a dict or a GenerateContentConfig")
        if self.customer is not None:
            validate_customer(self.customer)
        lane_rank(self.lane)

    def flow(self, queue: str, endpoint: str, share: object = None) -> Flow:
        rest = "".join(filter(str.isprintable, str(share))) if share else self._kind_hint()
        return Flow(lane_rank(self.lane), queue, self.model, endpoint, f"{self.customer or ''}\n{rest}")

    def _kind_hint(self) -> str:
        """A kind of call has a flow of its own, so that it can back off without holding up the customer's others."""
        config = self.config or {}
        tools = sorted({name for tool in listed(config.get("tools")) if isinstance(tool, dict) for name in tool})
        apart = [tools, read(config, "serviceTier"), _kind_headers(read(read(config, "httpOptions"), "headers"))]
        return hashlib.sha256(json.dumps(apart).encode()).hexdigest()[:8] if any(apart) else ""

    def fingerprint(self, endpoint: str) -> str:
        """The same for two calls only if either's answer will do for the other."""
        identity = [endpoint, self.model, self.customer, self.entitlement, self.contents, self.config or None]
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]


_NAMES = [field.name for field in fields(InferArguments)]


def _kind_headers(headers: object) -> list[tuple[str, str]]:
    items = headers.items() if isinstance(headers, dict) else ()
    return sorted((name.lower(), str(value)) for name, value in items if name.lower() in KIND_HEADERS)


def _configured_name(model: Any, settings: Settings) -> Any:
    """The SDK takes "models/M" and "google/M" for M, and they share its quota."""
    if not isinstance(model, str) or model in settings.models:
        return model
    return next((name for name in settings.models if bare_name(name) == bare_name(model)), model)


def default_model(settings: Settings) -> str:
    if settings.default_model is not None:
        return settings.default_model
    if len(settings.models) == 1:
        return next(iter(settings.models))
    fix = "pass model=..., or set default_model" if settings.models else "add a [models] table with its tpm"
    raise InvalidRequest(f"no model was named; {fix}")


def as_json_data(args: Any, kwargs: Any, settings: Settings) -> tuple[list[Any], dict[str, Any]]:
    """A call's arguments as data that can cross the broker. Doing this twice changes nothing."""
    flattener = Flattener(round(settings.max_request_mb * 1e6), settings.gemini.backend)
    convert = {"contents": flattener.contents, "config": flattener.config}
    return [flattener.contents(arg) for arg in args or ()], {
        name: convert.get(name, flattener.flatten)(value) for name, value in (kwargs or {}).items() if value is not None
    }


def lane_for_priority(priority: int) -> str:
    """Celery's priorities on Redis run from 0, the most urgent, to 9."""
    if not isinstance(priority, int):
        raise InvalidRequest("priority must be a whole number from 0 to 9")
    return LANES[min(max(priority, 0) // 3, 2)]
