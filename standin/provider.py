"""The stand-in's state, and its decision on each call. It knows no sockets."""

import json
from collections import Counter, defaultdict
from typing import cast, get_args

from tokenpace.standin.answers import answer_part, default_output_tokens
from tokenpace.standin.errors import Refusal, invalid, refusal
from tokenpace.standin.faults import Faults
from tokenpace.standin.log import Arrival, Log
from tokenpace.standin.options import ErrorKind, Fault, Options, Quota
from tokenpace.standin.quota import Meter, weigh
from tokenpace.standin.reply import PlannedReply
from tokenpace.standin.request import ReceivedRequest, directives, prompt_hash, read_request
from tokenpace.standin.tokens import count_text

_ERROR_KINDS = frozenset(get_args(ErrorKind))
# The Developer API does not bill these failures, but counts them against the quota.
_USES_QUOTA = {"bad_request", "bad_request_quoting", "internal"}
_FINISH_REASONS = {"safety": "SAFETY", "continuation": "CONTINUATION"}
_MAX_SEARCHES = 100


class Provider:
    def __init__(self, options: Options) -> None:
        self._first_options = options
        self.reset()

    def reset(self) -> None:
        self.options = self._first_options
        self.log = Log()
        self.faults = Faults()
        self.replays: dict[str, tuple[int, int, int]] = {}
        self._meters: defaultdict[str, Meter] = defaultdict(Meter)

    def accept(self, arrival: Arrival, raw_body: bytes, vertex_tier: str | None) -> PlannedReply:
        """Fill in the arrival and plan its reply, or raise a Refusal."""
        try:
            body = json.loads(raw_body)
            arrival.body = body if self.options.keep_bodies and isinstance(body, dict) else None
            request = read_request(body, arrival.verb, arrival.backend, self.options)
            reply = self._plan(arrival, request, vertex_tier)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise invalid(f"Invalid JSON payload received. {type(error).__name__}: {error}") from error
        fault = reply.fault
        if fault and fault.kind in _ERROR_KINDS:
            arrival.output_tokens = arrival.thinking_tokens = 0
            if fault.kind in _USES_QUOTA and arrival.backend == "developer":
                self._charge(arrival)
            raise self.scripted_refusal(cast(ErrorKind, fault.kind), fault, arrival, request.prompt)
        self._charge(arrival)
        arrival.billed = arrival.verb != "count"
        return reply

    def scripted_refusal(self, kind: ErrorKind, fault: Fault, arrival: Arrival, prompt: str = "") -> Refusal:
        quota = self._quota(arrival.model)
        own = {"per_minute_requests": quota.rpm or 4000, "daily": quota.rpd or 10_000}.get(kind, quota.tpm)
        limit = fault.quota_value or own or 1_000_000_000
        return refusal(kind, arrival.backend, arrival.model, limit=limit, delay_s=fault.retry_delay_s, prompt=prompt)

    def _quota(self, model: str) -> Quota:
        return self.options.models.get(model, self.options.quota)

    def _plan(self, arrival: Arrival, request: ReceivedRequest, vertex_tier: str | None) -> PlannedReply:
        options = self.options
        arrival.prompt_hash, arrival.prompt_start = prompt_hash(request.prompt), request.prompt[:60]
        fault = self.faults.strike(arrival, request.prompt)
        arrival.fault = fault.kind if fault else None
        steer = directives(request.prompt)
        text_tokens, output, thinking = self._counts(arrival.prompt_hash, request.prompt, steer)
        inputs = request.other_tokens + Counter(TEXT=text_tokens)
        arrival.input_tokens = inputs.total()
        if arrival.verb == "count":
            return PlannedReply(arrival, fault, inputs, request.cached_tokens, {}, "", options.count_latency_s, 0)
        if arrival.fault in {"blocked", "safety"}:
            output = thinking = 0
        room = request.max_output_tokens or output + thinking
        truncated = output + thinking > room
        arrival.thinking_tokens = min(thinking, room)
        arrival.output_tokens = min(output, room - arrival.thinking_tokens)
        part = answer_part(request, arrival.prompt_hash, arrival.output_tokens, truncated) if output else {}
        finish_reason = _FINISH_REASONS.get(arrival.fault or "", "MAX_TOKENS" if truncated else "STOP")
        generating_s = options.latency_per_token_s * (arrival.thinking_tokens + arrival.output_tokens)
        times = (steer["latency"], 0.0) if "latency" in steer else (options.latency_s + generating_s, options.latency_s)
        asked = vertex_tier if arrival.backend == "vertex" else request.service_tier
        tier = asked if asked in {"flex", "priority"} and arrival.fault != "downgraded" else "standard"
        searches = min(int(steer.get("searches", 0)), _MAX_SEARCHES)
        return PlannedReply(arrival, fault, inputs, request.cached_tokens, part, finish_reason, *times, tier, searches)

    def _counts(self, digest: str, prompt: str, steer: dict[str, float]) -> tuple[int, int, int]:
        """Tokens of the prompt's text, the output and the thinking."""
        if digest in self.replays:
            return self.replays[digest]
        output = self.options.output_tokens
        return (
            int(steer["input"]) if "input" in steer else count_text(prompt),
            int(steer.get("output", default_output_tokens(digest) if output is None else output)),
            int(steer.get("thinking", self.options.thinking_tokens)),
        )

    def _charge(self, arrival: Arrival) -> None:
        if arrival.verb == "count":
            return
        quota = self._quota(arrival.model)
        tokens = weigh(quota, arrival.input_tokens, arrival.output_tokens, arrival.thinking_tokens)
        generated = arrival.output_tokens + arrival.thinking_tokens
        cost_usd = (arrival.input_tokens * quota.input_price + generated * quota.output_price) / 1e6
        if excess := self._meters[arrival.model].admit(quota, arrival.arrived_at, tokens, cost_usd):
            arrival.exceeded = excess.kind
            arrival.output_tokens = arrival.thinking_tokens = 0
            kind = "bare" if quota.refusal == "bare" or arrival.backend == "vertex" else excess.kind
            raise refusal(kind, arrival.backend, arrival.model, limit=excess.limit, delay_s=excess.delay_s)
        arrival.quota_tokens = tokens
