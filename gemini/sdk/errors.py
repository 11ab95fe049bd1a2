"""The gated client's errors, in the classes that code written for the SDK already catches.

A spent budget keeps tokenpace's own class alone, so that no retry or fallback takes it for an outage.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import httpx2
from google.genai import errors

from tokenpace.calls.call import Failed
from tokenpace.calls.failure import ErrorReply
from tokenpace.gemini.protocols.replies.redact import redact_error
from tokenpace.limiter.errors import Overloaded, ProviderError

_KEPT_HEADERS = ("retry-after", "date")


class _NotStarted(Overloaded, httpx2.PoolTimeout):
    """A call that could not start in time. It is a timeout, and also the error that the provider would have given."""

    http_code: int
    http_status: str
    status: str | None
    message: str | None
    response: Any

    def __init__(self, message: str, fields: dict[str, Any], /) -> None:
        super().__init__(message, fields)
        # As in the library's own errors, unset. The request holds the prompt and the key.
        self.request = None  # type: ignore[assignment]
        self.code, self.status, self.message = self.http_code, self.http_status, message
        self.details = {"error": {"code": self.code, "status": self.status, "message": message}}
        self.response = httpx2.Response(self.code, headers={"retry-after": str(self.retry_after)}, json=self.details)


class QuotaFull(_NotStarted, errors.ClientError):
    http_code, http_status = 429, "RESOURCE_EXHAUSTED"


class Unavailable(_NotStarted, errors.ServerError):
    http_code, http_status = 503, "UNAVAILABLE"


class _Unanswered(ProviderError, httpx2.TransportError):
    """A request that got no whole reply."""

    def __init__(self, message: str, fields: dict[str, Any], /) -> None:
        super().__init__(message, fields)
        self.request = None  # type: ignore[assignment]


class ReplyTimeout(_Unanswered, httpx2.ReadTimeout):
    pass


class ReplyCut(_Unanswered, httpx2.RemoteProtocolError):
    pass


class Unreachable(_Unanswered, httpx2.ConnectError):
    pass


_UNANSWERED: dict[str, type[_Unanswered]] = {
    "timeout": ReplyTimeout,
    "no_answer": ReplyCut,
    "stream_broken": ReplyCut,
    "unreachable": Unreachable,
}


def sdk_error(failed: Failed, request: Callable[[], Any], secrets: Sequence[str]) -> Exception:
    """The error to raise for a call. `request` gives all that the provider's message may not be seen to quote."""
    error, failure = failed
    if isinstance(error, Overloaded):
        if error.reason == "budget":
            return error
        status = failure.status if failure else 429 if error.reason == "quota" else None
        return (QuotaFull if status == 429 else Unavailable)(str(error), error.fields)
    # The failure may be of an earlier try, and then the call ended for a reason of tokenpace's own.
    if failure is not None and failure.reply is not None and failure.kind == error.fields.get("kind"):
        return _api_error(failure.reply, request(), secrets)
    cause = "timeout" if failure and failure.broken_by == "timeout" else str(error.fields.get("kind"))
    kind = _UNANSWERED.get(cause) if isinstance(error, ProviderError) else None
    return kind(str(error), error.fields) if kind else error


def _api_error(reply: ErrorReply, request: Any, secrets: Sequence[str]) -> errors.APIError:
    body = redact_error(reply.body, request, secrets)
    headers = {
        name: reply.headers[name] for name in _KEPT_HEADERS if name in reply.headers and reply.headers[name].isascii()
    }
    kind = {4: errors.ClientError, 5: errors.ServerError}.get(reply.status // 100, errors.APIError)
    response = httpx2.Response(reply.status, headers=headers, text=json.dumps(body))
    return kind(reply.status, body, response)
