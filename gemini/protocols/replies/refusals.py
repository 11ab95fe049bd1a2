"""What each of the provider's errors means, for the call and for the fleet."""

import re
from typing import Any

from tokenpace.calls.failure import Failure, pause, unknown
from tokenpace.gemini.protocols.requests.request import listed, read
from tokenpace.limiter.pacer import Pushback

# A per-minute quota cannot need longer, whatever the reply says.
_LONGEST_MINUTE_DELAY_S = 120.0


def classify(status: int, body: Any, message: str, shown: str) -> Failure:
    """Turn the provider's error into a failure.

    `message` is the provider's own, and `shown` is what may be repeated of it.
    """
    details = _details(body)
    words = message.lower()
    if status == 402 or (status == 429 and "prepayment credits" in words):
        return pause("balance", shown, status)
    if status == 429:
        return _quota(details, words, shown)
    # Only the start of a message is the provider's own; the rest can quote the request.
    if status == 401 or str(_info(details).get("reason")).startswith("API_KEY") or re.match(r"(your )?api key", words):
        return pause("credentials", shown, status)
    if status == 403 or _error(body).get("status") == "FAILED_PRECONDITION":
        if re.search(r"\bfiles?\b|cached ?content|gs://|storage\.objects", words):
            return Failure("rejected", shown, "invalid", "free", status)
        # This may concern the project or only this call, which `decide` finds out.
        return pause("access", shown, status, gap_s=0.5)
    if status == 400 and re.search(r"url_rejected-\w*(throttled|rate_limited)", words):
        # The provider was turned away while fetching a file by its URL, which concerns this call alone.
        return Failure("url_throttled", shown, "retry", "free", status)
    if status in (503, 529):
        return Failure("overload", shown, "wait", "unsent", status, Pushback("overload", "overload", shown, status))
    if status in (408, 499, 504):
        return unknown("timeout", shown, status)
    if status >= 500:
        return unknown("server", shown, status)._replace(cost="free")
    return Failure("rejected", shown, "invalid", "free", status)


def _quota(details: list[dict[str, Any]], words: str, shown: str) -> Failure:
    if "monthly spending cap" in words:
        return pause("spend_cap", shown, 429)
    if "spend-based" in words or "spending rate" in words:
        return pause("spend_rate", shown, 429, gap_s=15.0)
    violations = [item for entry in details for item in listed(entry.get("violations")) if isinstance(item, dict)]
    daily = [item for item in violations if "PerDay" in str(item.get("quotaId"))]
    if (
        re.search(r"limit: 0\b", words)
        or read(_info(details).get("metadata"), "quota_limit_value") == "0"
        or any(str(item.get("quotaValue")) == "0" for item in violations)
        or (0 < len(daily) < len(violations) and not any("quotaValue" in item for item in violations))
    ):
        return Failure("zero_quota", f"this project has no quota for the model: {shown}", "fail", "unsent", 429)
    if daily:
        return Failure("daily", shown, "wait", "unsent", 429, Pushback("daily", "daily", shown, 429))
    kind = "minute_quota" if violations else "busy"
    pushback = Pushback("window", kind, shown, 429, _retry_delay_s(details))
    for item in violations:
        quota, value = str(item.get("quotaId")), str(item.get("quotaValue"))
        if "PerMinute" in quota and value.isdecimal() and len(value) < 16:
            pushback = pushback._replace(meter="tpm" if "Token" in quota else "rpm", limit=int(value))
    return Failure(kind, shown, "wait", "unsent", 429, pushback)


def _error(body: Any) -> dict[str, Any]:
    error = body.get("error") if isinstance(body, dict) else None
    return error if isinstance(error, dict) else {}


def _details(body: Any) -> list[dict[str, Any]]:
    return [entry for entry in listed(_error(body).get("details")) if isinstance(entry, dict)]


def _info(details: list[dict[str, Any]]) -> dict[str, Any]:
    return next((entry for entry in details if str(entry.get("@type")).endswith("ErrorInfo")), {})


def _retry_delay_s(details: list[dict[str, Any]]) -> float | None:
    for entry in details:
        if match := re.fullmatch(r"(\d+(?:\.\d+)?)s", str(entry.get("retryDelay"))):
            return min(float(match[1]), _LONGEST_MINUTE_DELAY_S)
    return None
