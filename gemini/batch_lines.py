"""One line of a batch job: its request, its hold on the ledger, and what its response comes to. It is not paced."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from tokenpace.gemini.answer import answer_of
from tokenpace.gemini.attempt import Attempt, Site
from tokenpace.gemini.batch import as_batch_line
from tokenpace.gemini.decoding import decode_reply
from tokenpace.gemini.options import CallOptions
from tokenpace.gemini.reply import Reply, is_response
from tokenpace.gemini.request import AnswerFormat, Json, WireRequest, read
from tokenpace.gemini.sizing import request_features
from tokenpace.limiter.admission import Admission, Caller, Demand, Gates, Outcome
from tokenpace.limiter.ledger import Hold
from tokenpace.limiter.pricing import BATCH, Terms
from tokenpace.limiter.usage import Usage


class LineForm(NamedTuple):
    """All that reading a response needs of its request. It is JSON data, since days may pass between the two."""

    model: str
    answer_format: list[Any]
    provider_tools: list[str]

    @classmethod
    def of(cls, request: WireRequest) -> "LineForm":
        return cls(request.model, list(request.answer_format), sorted(request.provider_tools))


def fits_a_job(request: WireRequest, api_version: str | None) -> bool:
    """A line has no headers, tier or API version of its own, and its answer cannot be continued."""
    is_own = request.headers or read(request.body, "serviceTier") or request.api_version not in (None, api_version)
    return not (is_own or request.expects_hops)


def request_line(key: str, request: WireRequest) -> bytes:
    return json.dumps({"key": key, "request": request.body}).encode() + b"\n"


class _UnpacedAttempt(Attempt):
    def _demand(self) -> Demand:
        return replace(super()._demand(), quota=None)


def hold_line(site: Site, hold_id: str, request: WireRequest, options: CallOptions) -> tuple[Hold, int]:
    """The hold, at the batch price, and the line's input tokens. Raises what `Attempt.admit` does."""
    # With no quota to protect, the estimate serves. A strict limit still has the input counted.
    estimate = site.gates.inputs.estimate(request.model, request_features(request, options.language))
    attempt = _UnpacedAttempt(site, as_batch_line(request), replace(options, input_tokens=estimate.tokens))
    attempt.id = hold_id
    hold = attempt.admit(Caller()).hold
    assert hold is not None
    return hold, attempt.size.tokens


def response_line(raw: bytes) -> tuple[str | None, Json | None]:
    """A line's key, and its response unless it failed. One that cannot be read has neither."""
    try:
        line = decode_reply(raw.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None, None
    key, response = read(line, "key"), read(line, "response")
    return key if isinstance(key, str) else None, response if response and is_response(response) else None


def settle_line(gates: Gates, hold: Hold, form: LineForm, tokens: int, response: Json) -> Json:
    """Charge for a response, and give the result that `infer` would. A repeat charges nothing."""
    reply = Reply(is_whole=True)
    reply.add(response, {})
    counted, is_estimate = reply.usage(tokens)
    unbilled = reply.unbilled_input(set(form.provider_tools), "developer")
    usage = counted._replace(input=counted.input - unbilled)
    terms = reply.terms(Terms())._replace(service_tier=BATCH)
    cost_nano = gates.pricer.cost_nano(form.model, usage, reply.media, terms)
    context = None if is_estimate else {"model": form.model, "input": tokens}
    gates.finish(Admission(hold.id, hold), Outcome(usage, cost_nano, is_estimate, hold.id, context=context))
    return answer_of(reply, "developer", AnswerFormat(*form.answer_format)) | {
        "model": form.model,
        "endpoint": gates.settings.label,
        "tier": BATCH,
        "usage": {**usage._asdict(), "total": usage.total},
        "unbilled_input": unbilled,
        "estimated_input": tokens,
        "usage_estimated": is_estimate,
        "cost_usd": None if cost_nano is None else cost_nano / 1e9,
        "held": hold.amount,
        "hops": 1,
    }


def settle_lost_line(gates: Gates, hold: Hold, form: LineForm, usage: Usage) -> float:
    """For a line that the provider may bill and has not returned. Gives the charge in USD."""
    cost_nano = gates.pricer.cost_nano(form.model, usage, terms=Terms(BATCH))
    gates.finish(Admission(hold.id, hold), Outcome(usage, cost_nano, is_estimate=True, task_id=hold.id))
    return (cost_nano or 0) / 1e9
