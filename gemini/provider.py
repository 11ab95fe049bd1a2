"""Sending one request to an endpoint, and saying what went wrong if no answer came."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import AbstractContextManager, aclosing, contextmanager, nullcontext
from dataclasses import replace
from typing import Protocol

import google.auth.credentials
import google.auth.exceptions
import httpx2
from google.genai import errors

from tokenpace.config import ConfigError, Settings
from tokenpace.config.endpoint import Endpoint
from tokenpace.gemini.async_connections import AsyncConnections
from tokenpace.gemini.connections import Connections, Exchange
from tokenpace.gemini.redact import redact
from tokenpace.gemini.refusals import Failure, classify, pause, unknown
from tokenpace.gemini.reply import ACCOUNT_DISABLED, Received, Reply, token_count, visible_text
from tokenpace.gemini.request import VERTEX_TIER_HEADER, Json, WireRequest, read
from tokenpace.gemini.responses import take_chunk, take_whole, whole_body
from tokenpace.gemini.sdk import client_certificate
from tokenpace.gemini.sdk_sender import SdkSender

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


def api_keys(place: Endpoint, own: str | None = None) -> list[str]:
    """The keys that this process knows, with the one to use first."""
    names = (place.api_key_env,) if place.api_key_env else ("GOOGLE_API_KEY", "GEMINI_API_KEY")
    given = (own or "", *(os.environ.get(name, "") for name in names))
    keys = [key for text in given if (key := text.strip())]
    if not keys and place.needs_key:
        other = (
            ", or give the endpoint a project and location" if place.backend == "vertex" and not place.project else ""
        )
        raise ConfigError(f"no API key: set {names[-1]}{other}")
    if place.needs_key and not (keys[0].isascii() and keys[0].isprintable()):
        raise ConfigError("the API key has a character that no key has, such as a curly quote; copy it again")
    return keys


class Gemini:
    def __init__(
        self,
        settings: Settings,
        credentials: google.auth.credentials.Credentials | None = None,
        api_key: str | None = None,
    ) -> None:
        place = settings.gemini
        self._is_vertex = place.backend == "vertex"
        self._timeout_s = settings.call_timeout
        self._secrets = api_keys(place, api_key)
        certificate = client_certificate(place)
        self._connections = Connections(certificate)
        self.async_connections = AsyncConnections(self._connections.tls)
        http = (self._connections, self.async_connections)
        if place.needs_key and credentials is None:
            api_key = self._secrets[0]
        self._sender = SdkSender(place, api_key, credentials, http, settings.call_timeout, certificate is not None)

    def generate(self, request: WireRequest, sink: Sink | None = None) -> Reply:
        """Whatever went wrong is in the reply, with whatever had arrived by then."""
        reply = Reply()
        with (
            self._connections.exchange(self._allowed_s(request)) as exchange,
            sink.watching(exchange.cut) if sink else nullcontext(),
            self._judging(request, reply, exchange, sink),
        ):
            for received in self._sender.send(request, is_streamed=sink is not None):
                if sink:
                    take_chunk(reply, received, sink.push)
                    _set_deadline(exchange, request, reply)
                else:
                    take_whole(request, reply, received)
        return reply

    def receive(self, request: WireRequest, reply: Reply, *, is_streamed: bool) -> Generator[Received, None, None]:
        """As `generate`, for a caller who wants what comes as it came. Closing it stops the call."""
        with (
            self._connections.exchange(self._allowed_s(request)) as exchange,
            self._judging(request, reply, exchange),
        ):
            for received in self._sender.send(request, is_streamed=is_streamed):
                if taken := take_chunk(reply, received) if is_streamed else take_whole(request, reply, received):
                    _set_deadline(exchange, request, reply)
                    yield taken

    async def async_receive(
        self, request: WireRequest, reply: Reply, *, is_streamed: bool
    ) -> AsyncGenerator[Received, None]:
        async with (
            self.async_connections.exchange(self._allowed_s(request)) as exchange,
            aclosing(self._sender.async_send(request, is_streamed=is_streamed)) as coming,
        ):
            with self._judging(request, reply, exchange):
                while True:
                    async with asyncio.timeout(exchange.left_s):
                        if (received := await anext(coming, None)) is None:
                            break
                    if taken := take_chunk(reply, received) if is_streamed else take_whole(request, reply, received):
                        _set_deadline(exchange, request, reply)
                        yield taken

    def _allowed_s(self, request: WireRequest) -> float:
        return min(self._timeout_s, request.timeout_s or self._timeout_s)

    @contextmanager
    def _judging(
        self, request: WireRequest, reply: Reply, exchange: Exchange, sink: Sink | None = None
    ) -> Iterator[None]:
        """Say in the reply how the block's exchange ended."""
        _set_deadline(exchange, request, reply)
        try:
            yield
        except Exception as error:  # noqa: BLE001 - a call that may have been paid for must reach the ledger
            reply.failure = self._failure(error, exchange, request)
            reply.error = error.with_traceback(None) if isinstance(error, errors.APIError) else None
        finally:
            reply.was_sent = exchange.sent_at is not None
            reply.late_s = (exchange.sent_at or exchange.began_at) - exchange.began_at
        if sink is not None and not sink.reader_left and _can_resume(request, reply):
            reply.finish_reason, reply.error = "CONTINUATION", None
        if reply.finish_reason == ACCOUNT_DISABLED and not any(map(visible_text, reply.parts.values())):
            reply.failure = pause("access", f"the provider has disabled the account ({ACCOUNT_DISABLED})", gap_s=0.5)
        # The provider can send a finish reason and then say that the answer failed. A mere cut takes nothing back.
        elif reply.is_whole or (reply.is_complete and reply.error is None):
            reply.failure = None
        elif reply.failure is None:
            lack = "lacks a vector for each input" if request.is_embedding else "ended with no finish reason"
            reply.failure = self._unanswered(exchange, f"the reply {lack}")
        is_out_of_time = reply.failure and reply.error is None and time.monotonic() >= exchange.deadline
        if is_out_of_time and exchange.deadline < exchange.began_at + self._timeout_s:
            # The caller's impatience says nothing of the provider, so it slows nobody else.
            message = f"no complete answer within the request's timeout ({exchange.deadline - exchange.began_at:g} s)"
            reply.failure = Failure("timeout", message, "fail", "unknown" if reply.was_sent else "unsent")

    def count(self, request: WireRequest) -> int:
        headers = {name: value for name, value in request.headers.items() if name.lower() != VERTEX_TIER_HEADER}
        question = replace(request, body=self._count_body(request), headers=headers, verb="countTokens")
        with self._connections.exchange(min(self._timeout_s, _COUNT_TIMEOUT_S)) as exchange:
            try:
                [received] = self._sender.send(question)
                counted, _ = whole_body(received.text)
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


def _set_deadline(exchange: Exchange, request: WireRequest, reply: Reply) -> None:
    if request.answer_within_s is not None:
        soonest = min(exchange.began_at + request.answer_within_s, exchange.ends_at)
        exchange.deadline = exchange.ends_at if reply.has_output else soonest


def _can_resume(request: WireRequest, reply: Reply) -> bool:
    """Whether a stream broke off at a new checkpoint. After further text, going on would repeat that for the reader."""
    token = reply.extras.get("continuationToken")
    is_new = isinstance(token, str) and token != read(request.body, "continuationToken")
    return request.may_continue and not reply.is_complete and reply.is_at_checkpoint and is_new
