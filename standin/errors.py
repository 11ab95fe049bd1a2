"""Error bodies in the shapes that Gemini sends."""

import random
from typing import Any

from tokenpace.standin.options import Backend, ErrorKind

Json = dict[str, Any]

_RPC = "type.googleapis.com/google.rpc."
_METRIC = "generativelanguage.googleapis.com/generate_content_"
_TOKENS_A_MINUTE = ("paid_tier_input_token_count", "GenerateContentPaidTierInputTokensPerModelPerMinute")
_REQUESTS_A_MINUTE = ("paid_tier_requests", "GenerateRequestsPerMinutePerProjectPerModel")
_REQUESTS_A_DAY = ("paid_tier_requests", "GenerateRequestsPerDayPerProjectPerModel")
_VIOLATIONS = {
    "per_minute": [_TOKENS_A_MINUTE],
    "per_minute_requests": [_REQUESTS_A_MINUTE],
    "daily": [_REQUESTS_A_DAY],
    "zero_quota": [_REQUESTS_A_MINUTE, _REQUESTS_A_DAY, _TOKENS_A_MINUTE],
}
_EXHAUSTED = "RESOURCE_EXHAUSTED"
_PLAIN = {
    "zero_quota_old": (429, _EXHAUSTED, "Quota exceeded for quota metric 'Generate Content API requests per minute'."),
    "spend_rate": (429, _EXHAUSTED, "Your project has exceeded its spend-based rate limit. Try again later."),
    "monthly_cap": (429, _EXHAUSTED, "Your project has exceeded its monthly spending cap."),
    "prepay_empty": (402, _EXHAUSTED, "Your prepayment credits are depleted. Check your billing."),
    "bare": (429, _EXHAUSTED, "Resource has been exhausted (e.g. check quota)."),
    "search_quota": (429, _EXHAUSTED, "You exceeded your current quota, please check your plan and billing details."),
    "flex_full": (503, "UNAVAILABLE", "The flex tier has no capacity at the moment. Please try again later."),
    "provisioned": (429, _EXHAUSTED, "Too many requests. Exceeded the Provisioned Throughput."),
    "vertex_quota": (
        429,
        _EXHAUSTED,
        "Quota exceeded for aiplatform.googleapis.com/generate_content_requests_per_minute_per_project_per_base_model.",
    ),
    "bad_key": (400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key."),
    "bad_request": (400, "INVALID_ARGUMENT", "Request contains an invalid argument."),
    "url_throttled": (
        400,
        "INVALID_ARGUMENT",
        "Cannot fetch content from the provided URL. Status: URL_REJECTED-REJECTED_CLIENT_THROTTLED",
    ),
    "service_agents": (400, "FAILED_PRECONDITION", "Service agents are being provisioned. Try again in a few minutes."),
    "precondition": (400, "FAILED_PRECONDITION", "User location is not supported for the API use."),
    "unauthenticated": (401, "UNAUTHENTICATED", "Request is missing required authentication credential."),
    "forbidden": (403, "PERMISSION_DENIED", "The caller does not have permission."),
    "cancelled": (499, "CANCELLED", "The operation was cancelled."),
    "internal": (500, "INTERNAL", "An internal error has occurred."),
    "unavailable": (503, "UNAVAILABLE", "The model is overloaded. Please try again later."),
    "deadline": (504, "DEADLINE_EXCEEDED", "Deadline expired before operation could complete."),
}
_ERROR_INFO: dict[str, Json] = {
    "zero_quota_old": {"reason": "RATE_LIMIT_EXCEEDED", "metadata": {"quota_limit_value": "0"}},
    "bad_key": {"reason": "API_KEY_INVALID", "metadata": {"service": "generativelanguage.googleapis.com"}},
}
_order = random.Random(0)


class Refusal(Exception):
    """An answer other than 200."""

    def __init__(self, code: int, status: str, message: str, **extra: Any) -> None:
        super().__init__(message)
        self.code = code
        self.body: Json = {"error": {"code": code, "message": message, "status": status, **extra}}


def invalid(message: str) -> Refusal:
    return Refusal(400, "INVALID_ARGUMENT", message)


def refusal(
    kind: ErrorKind, backend: Backend, model: str, *, limit: int = 0, delay_s: float = 0, prompt: str = ""
) -> Refusal:
    if kind in _VIOLATIONS:
        return _detailed(kind, model, 0 if kind == "zero_quota" else limit, delay_s)
    if kind == "bare" and backend == "vertex":
        message = "Resource exhausted. Please try again later."
        return Refusal(429, _EXHAUSTED, message, errors=[{"message": message, "reason": "rateLimitExceeded"}])
    if kind == "bad_request_quoting":
        return invalid(f"Invalid value at 'contents[0].parts[0]' (TYPE_STRING), \"{prompt[:2000]}\"")
    if kind == "not_found":
        return Refusal(404, "NOT_FOUND", f"models/{model} is not found, or is not supported for generateContent.")
    if kind in _ERROR_INFO:
        info = {"@type": f"{_RPC}ErrorInfo", "domain": "googleapis.com", **_ERROR_INFO[kind]}
        return Refusal(*_PLAIN[kind], details=[info])
    return Refusal(*_PLAIN[kind])


def _detailed(kind: str, model: str, limit: int, delay_s: float) -> Refusal:
    value = {"quotaValue": str(limit)} if limit else {}
    dimensions = {"location": "global", "model": model}
    violations = [
        {"quotaMetric": _METRIC + metric, "quotaId": quota_id, "quotaDimensions": dimensions, **value}
        for metric, quota_id in _VIOLATIONS[kind]
    ]
    delay = f"{delay_s:.3f}".rstrip("0").rstrip(".") + "s"
    link = {"description": "Learn more about Gemini API quotas", "url": "https://ai.google.dev/gemini-api/docs"}
    details = [
        {"@type": f"{_RPC}QuotaFailure", "violations": violations},
        {"@type": f"{_RPC}RetryInfo", "retryDelay": delay},
        {"@type": f"{_RPC}Help", "links": [link]},
    ]
    _order.shuffle(details)
    lines = [
        "You exceeded your current quota, please check your plan and billing details.",
        *(f"* Quota exceeded for metric: {v['quotaMetric']}, limit: {limit}, model: {model}" for v in violations),
        f"Please retry in {delay}.",
    ]
    return Refusal(429, _EXHAUSTED, "\n".join(lines), details=details)
