"""The google-genai SDK, made to send exactly one request for each call."""

import math
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import google.auth.credentials
import google.auth.exceptions
import httpx2
from google import genai
from google.genai import errors, types

from tokenpace.config import ConfigError, Settings
from tokenpace.tasks.gemini.prompt import Prompt
from tokenpace.tasks.gemini.redact import redact
from tokenpace.tasks.gemini.refusals import Failure, classify, pause, unknown
from tokenpace.tasks.gemini.reply import Reply
from tokenpace.tasks.gemini.wire import Exchange, Wire

_COUNT_TIMEOUT_S = 15.0


class Sink(Protocol):
    """Where a stream's text goes."""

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
        self._wire = Wire()
        self._client = genai.Client(
            enterprise=self._is_vertex,
            api_key=None if place.project else keys[0],
            project=place.project,
            location=place.location,
            credentials=credentials,
            http_options=types.HttpOptions(
                base_url=place.base_url,
                api_version=place.api_version,
                timeout=math.ceil(settings.call_timeout * 1000),
                retry_options=types.HttpRetryOptions(attempts=1),
                httpx_client=self._wire,
            ),
        )

    def generate(self, model: str, prompt: Prompt, sink: Sink | None = None) -> Reply:
        """Never raises: whatever went wrong is in the reply, with whatever had arrived by then."""
        reply, began = Reply(), time.monotonic()
        arguments: dict[str, Any] = {"model": model, "contents": prompt.contents, "config": prompt.config}
        with self._wire.exchange(self._timeout_s) as exchange, sink.watching(exchange.cut) if sink else nullcontext():
            try:
                if sink is None:
                    reply.add(self._client.models.generate_content(**arguments))
                else:
                    for chunk in self._client.models.generate_content_stream(**arguments):
                        sink.push(reply.add(chunk))
            except Exception as error:  # noqa: BLE001 - a call that may have been paid for must reach the ledger
                reply.failure = self._failure(error, exchange, prompt)
        if reply.is_complete:
            reply.failure = None
        elif reply.failure is None:
            reply.failure = self._unanswered(exchange, "the reply ended with no finish reason")
        reply.late_s = (exchange.sent_at or began) - began
        return reply

    def count(self, model: str, prompt: Prompt) -> int:
        contents, config = self._count_arguments(model, prompt)
        with self._wire.exchange(min(self._timeout_s, _COUNT_TIMEOUT_S)) as exchange:
            try:
                total = self._client.models.count_tokens(model=model, contents=contents, config=config).total_tokens
            except Exception as error:  # noqa: BLE001 - the estimate serves, whatever the cause
                raise CountFailed(self._failure(error, exchange, prompt)) from None
        if total is None:
            raise CountFailed(unknown("no_answer", "the reply had no count"))
        return total

    def close(self) -> None:
        self._wire.close()

    def _count_arguments(self, model: str, prompt: Prompt) -> tuple[Any, types.CountTokensConfig | None]:
        def wire_form(*names: str) -> dict[str, Any]:
            return prompt.config.model_dump(mode="json", by_alias=True, exclude_none=True, include=set(names))

        extra = wire_form("system_instruction", "tools", "cached_content")
        if schema := wire_form("response_schema", "response_json_schema"):
            extra["generationConfig"] = schema | wire_form("response_mime_type")
        if resolution := wire_form("media_resolution"):
            extra["generationConfig"] = extra.get("generationConfig", {}) | resolution
        if not extra:
            return prompt.contents, None
        if self._is_vertex:
            return prompt.contents, types.CountTokensConfig(http_options=types.HttpOptions(extra_body=extra))
        # The Developer API counts more than the contents only inside a whole request, and then ignores `contents`.
        turns = [turn.model_dump(mode="json", by_alias=True, exclude_none=True) for turn in prompt.contents]
        whole = {"generateContentRequest": {"model": f"models/{model}", "contents": turns, **extra}}
        return ".", types.CountTokensConfig(http_options=types.HttpOptions(extra_body=whole))

    def _failure(self, error: Exception, exchange: Exchange, prompt: Prompt) -> Failure:
        def shown(message: str) -> str:
            return redact(message, prompt.as_data(), self._secrets)

        if isinstance(error, errors.APIError):
            message = str(error.message or "")
            status = error.code if isinstance(error.code, int) else 500
            return classify(status, error.details, message, shown(f"HTTP {status} {error.status or ''}: {message}"))
        if exchange.sent_at is not None:
            return self._unanswered(exchange, f"the reply was cut or unreadable ({type(error).__name__})")
        if isinstance(error, google.auth.exceptions.GoogleAuthError):
            return pause("credentials", shown(str(error)))
        if isinstance(error, httpx2.LocalProtocolError):
            # Its message quotes the header, which may be a secret.
            return Failure("rejected", "a header has characters that HTTP does not allow", "invalid", "unsent")
        if isinstance(error, httpx2.TransportError | OSError):
            return pause("unreachable", shown(f"cannot reach the provider: {type(error).__name__} {error}"), gap_s=0.5)
        return Failure("rejected", shown(f"the SDK refused the request: {error}"), "invalid", "unsent")

    def _unanswered(self, exchange: Exchange, message: str) -> Failure:
        if time.monotonic() >= exchange.deadline:
            return unknown("timeout", f"no complete answer within call_timeout ({self._timeout_s:g} s)")
        return unknown("no_answer", message)
