"""Sending one request to an endpoint, and saying what went wrong if no answer came."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Protocol

import google.auth.credentials
import google.auth.exceptions
import httpx2
from google.genai import errors

from tokenpace.config import ConfigError, Settings
from tokenpace.gemini.connections import Connections, Exchange
from tokenpace.gemini.redact import redact
from tokenpace.gemini.refusals import Failure, classify, pause, unknown
from tokenpace.gemini.reply import ACCOUNT_DISABLED, Reply, is_response, token_count, visible_text
from tokenpace.gemini.request import VERTEX_TIER_HEADER, Json, WireRequest, read
from tokenpace.gemini.sdk import SdkSender, client_certificate

_COUNTED_FIELDS = ("systemInstruction", "tools", "cachedContent")
_COUNTED_SETTINGS = ("responseSchema", "responseJsonSchema", "responseMimeType", "mediaResolution")
_COUNT_TIMEOUT_S = 15.0


class Sink(Protocol):
    """Where a stream's text goes."""

    reader_left: bool

    def push(self, text: str) -> None: ...

    def watching(self, stop: Callable[[], None]) -> AbstractContextManager[None]:
        """Call `stop`, from any thread, if the reader leaves during the block."""


class CountFailed(Exception):
    """countTokens gave no count."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Gemini:
    def __init__(self, settings: Settings, credentials: google.auth.credentials.Credentials | None = None) -> None:
        place = settings.gemini
        self._is_vertex = place.backend == "vertex"
        self._timeout_s = settings.call_timeout
        keys = [key for name in ("GOOGLE_API_KEY", "GEMINI_API_KEY") if (key := os.environ.get(name, "").strip())]
        if not keys and not place.project:
            other = ", or set project and location under [gemini]" if self._is_vertex else ""
            raise ConfigError(f"no API key: set GEMINI_API_KEY{other}")
        if not place.project and not (keys[0].isascii() and keys[0].isprintable()):
            raise ConfigError("the API key has a character that no key has, such as a curly quote; copy it again")
        self._secrets = keys
        certificate = client_certificate(place)
        self._connections = Connections(certificate)
        api_key = None if place.project else keys[0]
        self._sender = SdkSender(
            place, api_key, credentials, self._connections, settings.call_timeout, certificate is not None
        )

    def generate(self, request: WireRequest, sink: Sink | None = None) -> Reply:
        """Whatever went wrong is in the reply, with whatever had arrived by then."""
        reply, began, was_refused = Reply(), time.monotonic(), False
        with (
            self._connections.exchange(self._timeout_s) as exchange,
            sink.watching(exchange.cut) if sink else nullcontext(),
        ):
            try:
                if sink is None:
                    body, headers = self._sender.post(request, request.verb)
                    reply.add(body, headers)
                    reply.is_whole = _is_whole(request, reply, body)
                else:
                    for chunk in self._sender.stream(request, "streamGenerateContent"):
                        sink.push(reply.add(*chunk))
            except Exception as error:  # noqa: BLE001 - a call that may have been paid for must reach the ledger
                reply.failure = self._failure(error, exchange, request)
                was_refused = isinstance(error, errors.APIError)
        if sink is not None and not sink.reader_left and _can_resume(request, reply):
            reply.finish_reason, was_refused = "CONTINUATION", False
        if reply.finish_reason == ACCOUNT_DISABLED and not any(map(visible_text, reply.parts.values())):
            reply.failure = pause("access", f"the provider has disabled the account ({ACCOUNT_DISABLED})", gap_s=0.5)
        # The provider can send a finish reason and then say that the answer failed. A mere cut takes nothing back.
        elif reply.is_whole or (reply.is_complete and not was_refused):
            reply.failure = None
        elif reply.failure is None:
            lack = "lacks a vector for each input" if request.is_embedding else "ended with no finish reason"
            reply.failure = self._unanswered(exchange, f"the reply {lack}")
        reply.late_s = (exchange.sent_at or began) - began
        return reply

    def count(self, request: WireRequest) -> int:
        headers = {name: value for name, value in request.headers.items() if name.lower() != VERTEX_TIER_HEADER}
        question = replace(request, body=self._count_body(request), headers=headers)
        with self._connections.exchange(min(self._timeout_s, _COUNT_TIMEOUT_S)) as exchange:
            try:
                counted, _ = self._sender.post(question, "countTokens")
            except Exception as error:  # noqa: BLE001 - the estimate serves, whatever the cause
                raise CountFailed(self._failure(error, exchange, request)) from None
        if (total := token_count(read(counted, "totalTokens"))) is None:
            raise CountFailed(unknown("no_answer", "the reply had no count"))
        return total

    def close(self) -> None:
        self._connections.close()

    def _count_body(self, request: WireRequest) -> Json:
        contents = {"contents": request.body.get("contents")}
        more = {name: value for name in _COUNTED_FIELDS if (value := read(request.body, name))}
        if settings := {name: value for name in _COUNTED_SETTINGS if (value := request.setting(name))}:
            more["generationConfig"] = settings
        if not self._is_vertex and (tool_config := read(request.body, "toolConfig")):
            more["toolConfig"] = tool_config
        if self._is_vertex or not more:
            return contents | more
        # The Developer API counts more than the contents only inside a whole request.
        return {"generateContentRequest": {"model": self._sender.resource(request.model), **contents, **more}}

    def _failure(self, error: Exception, exchange: Exchange, request: WireRequest) -> Failure:
        def shown(message: str) -> str:
            return redact(message, [request.body, dict(request.headers)], self._secrets)

        if isinstance(error, errors.APIError):
            message = str(error.message or "")
            status = error.code if isinstance(error.code, int) else 500
            failure = classify(status, error.details, message, shown(f"HTTP {status} {error.status or ''}: {message}"))
            # Vertex bills only HTTP 200. An error inside a stream has no response of its own.
            is_free = self._is_vertex and failure.cost == "unknown" and error.response is not None
            return failure._replace(cost="free") if is_free else failure
        if exchange.sent_at is not None:
            return self._unanswered(exchange, f"the reply was cut or unreadable ({type(error).__name__})")
        if isinstance(error, google.auth.exceptions.GoogleAuthError):
            return pause("credentials", shown(str(error)))
        if isinstance(error, httpx2.LocalProtocolError):
            # Its message quotes the header, which may be a secret.
            return Failure("rejected", "a header has characters that HTTP does not allow", "invalid", "unsent")
        if isinstance(error, httpx2.TransportError | httpx2.TooManyRedirects | OSError):
            return pause("unreachable", shown(f"cannot reach the provider: {type(error).__name__} {error}"), gap_s=0.5)
        return Failure("rejected", shown(f"the SDK refused the request: {error}"), "invalid", "unsent")

    def _unanswered(self, exchange: Exchange, message: str) -> Failure:
        if time.monotonic() >= exchange.deadline:
            return unknown("timeout", f"no complete answer within call_timeout ({self._timeout_s:g} s)")
        return unknown("no_answer", message)


def _is_whole(request: WireRequest, reply: Reply, body: object) -> bool:
    """A body that arrived whole is the provider's answer, with or without a finish reason."""
    if request.is_embedding:
        return len(reply.vectors) == len(request.inputs)
    # A hop with no candidate would end a long answer as if it were complete.
    return bool(reply.parts) if request.is_continuation else is_response(body)


def _can_resume(request: WireRequest, reply: Reply) -> bool:
    """Whether a stream broke off at a new checkpoint. After further text, going on would repeat that for the reader."""
    token = reply.extras.get("continuationToken")
    is_new = isinstance(token, str) and token != read(request.body, "continuationToken")
    return request.may_continue and not reply.is_complete and reply.is_at_checkpoint and is_new
