"""Reading the reply to one request, whole or as a stream, and saying what went wrong if it holds no answer."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from tokenpace.calls.failure import ErrorReply, Failure, pause, unknown
from tokenpace.calls.protocol import Chunk, ReportedUsage
from tokenpace.gemini.protocols.replies.decoding import decode_reply
from tokenpace.gemini.protocols.replies.events import EventDecoder
from tokenpace.gemini.protocols.replies.redact import redact
from tokenpace.gemini.protocols.replies.refusals import classify
from tokenpace.gemini.protocols.replies.reply import ACCOUNT_DISABLED, Reply, is_response, visible_text
from tokenpace.gemini.protocols.requests.blobs import HEAVY_CHARACTERS
from tokenpace.gemini.protocols.requests.request import CACHE, COUNT, WireRequest, read
from tokenpace.gemini.protocols.requests.ties import signature_digests

_ERROR_START = re.compile(r'[\s\[]*\{\s*"error"')


class ReplyReader:
    """See `calls.protocol.Reader`."""

    def __init__(
        self,
        request: WireRequest,
        backend: str,
        secrets: Sequence[str] = (),
        *,
        is_streamed: bool = False,
        is_request_heavy: bool = False,
    ) -> None:
        self._request, self._backend, self._secrets = request, backend, secrets
        self._is_streamed, self._is_request_heavy = is_streamed, is_request_heavy
        self.reply, self.has_failed = Reply(), False
        self.headers: Mapping[str, str] = {}
        # A whole reply, in the form that the SDK can read; and how many pieces of text a stream has given.
        self.text, self.pieces = "", 0
        self._status, self._bytes = 200, 0
        self._events: EventDecoder | None = None
        self._body: list[bytes] = []
        self._error: ErrorReply | None = None
        self._unreadable: Failure | None = None

    @property
    def has_output(self) -> bool:
        return self.reply.has_output

    @property
    def has_counts(self) -> bool:
        return self.reply.counts is not None

    @property
    def was_accepted(self) -> bool:
        return self._status == 200 and self._error is not None

    @property
    def is_heavy(self) -> bool:
        """An error's message is searched for quotes of the whole request, and a schema may have slow patterns."""
        is_refused = self._status != 200 or self.has_failed
        is_checked = self._request.may_continue and self._request.answer_format.schema is not None
        return self._bytes > HEAVY_CHARACTERS or (self._is_request_heavy if is_refused else is_checked)

    def start(self, status: int, headers: Mapping[str, str]) -> None:
        self._status, self.headers = status, headers
        self._events = EventDecoder() if self._is_streamed and status == 200 else None

    def feed(self, data: bytes) -> list[Chunk]:
        self._bytes += len(data)
        if self._events is None:
            self._body.append(data)
            return []
        chunks = []
        for event in self._events.feed(data):
            value, raw = self._decoded(event)
            text = self.reply.add(value, self.headers)
            self.pieces += bool(text)
            self._note_any_error(value)
            chunks.append(Chunk(text, None if self.has_failed else raw))
            if self.has_failed:
                break
        return chunks

    def end(self, cut: Failure | None) -> Failure | None:
        reply = self.reply
        if self._events is None and cut is None:
            self._take_whole(b"".join(self._body).decode(errors="replace"))
        self._body = []
        if self._is_streamed and self._can_resume():
            reply.finish_reason, self._error = "CONTINUATION", None
        if reply.finish_reason == ACCOUNT_DISABLED and not any(map(visible_text, reply.parts.values())):
            return pause("access", f"the provider has disabled the account ({ACCOUNT_DISABLED})", gap_s=0.5)
        # The provider can send a finish reason and then say that the answer failed. A mere cut takes nothing back.
        if reply.is_whole or (reply.is_complete and self._error is None):
            return None
        if self._error is not None:
            return self._classified(self._error)
        lack = "lacks a vector for each input" if self._request.is_embedding else "ended with no finish reason"
        return cut or self._unreadable or unknown("no_answer", f"the reply {lack}")

    def usage(self, estimated_input: int) -> ReportedUsage:
        request = self._request
        return self.reply.reported(estimated_input, request.provider_tools, self._backend, request.terms)

    def signatures(self) -> list[str]:
        return signature_digests([*(part for parts in self.reply.parts.values() for part in parts), self.reply.extras])

    def _take_whole(self, text: str) -> None:
        request, reply = self._request, self.reply
        if self._status != 200:
            self._error = ErrorReply(self._status, self.headers, _error_body(self._status, text))
            return
        body, self.text = self._decoded(text)
        if not read(body, "candidates"):
            self._note_any_error(body)
        if self.has_failed:
            return
        if request.verb in (COUNT, CACHE):
            holder, name = (
                (body, "totalTokens") if request.verb == COUNT else (read(body, "usageMetadata"), "totalTokenCount")
            )
            reply.counts, reply.is_whole = {"promptTokenCount": read(holder, name)}, True
            return
        reply.add(body, self.headers)
        if request.is_embedding:
            reply.is_whole = len(reply.vectors) == len(request.inputs)
        else:
            # It is the provider's answer with or without a finish reason. But a hop with no candidate would end a long
            # answer as if it were complete.
            reply.is_whole = bool(reply.parts) if request.is_continuation else is_response(body)

    def _decoded(self, text: str) -> tuple[Any, str]:
        """The value, which may come in a list of one, and its own text."""
        try:
            value = decode_reply(text)
        except (ValueError, RecursionError) as error:
            if _ERROR_START.match(text):
                return {"error": "the provider's error was cut short"}, text
            self._unreadable = unknown("no_answer", f"the reply was cut or unreadable ({type(error).__name__})")
            self.has_failed = True
            return None, text
        return (value[0], text.strip()[1:-1]) if isinstance(value, list) and len(value) == 1 else (value, text)

    def _note_any_error(self, body: Any) -> None:
        """Note an error that came with HTTP 200."""
        if (error := read(body, "error")) is not None:
            error = error if isinstance(error, dict) else {"message": str(error)}
            code = error["code"] if isinstance(error.get("code"), int) and error["code"] >= 400 else 500
            self._error, self.has_failed = ErrorReply(code, self.headers, {"error": error}), True

    def _classified(self, error: ErrorReply) -> Failure:
        fields = error.body["error"] if isinstance(read(error.body, "error"), dict) else error.body
        message, request = str(read(fields, "message") or ""), self._request
        whole = f"HTTP {error.status} {read(fields, 'status') or ''}: {message}"
        shown = redact(whole, [request.body, dict(request.headers)], self._secrets)
        failure = classify(error.status, error.body, message, shown)._replace(reply=error)
        # Vertex bills only HTTP 200.
        is_free = self._backend == "vertex" and failure.cost == "unknown" and self._status != 200
        return failure._replace(cost="free") if is_free else failure

    def _can_resume(self) -> bool:
        """Whether a stream broke off at a new checkpoint. After further text, going on would repeat that text."""
        reply, token = self.reply, self.reply.extras.get("continuationToken")
        is_new = isinstance(token, str) and token != read(self._request.body, "continuationToken")
        return self._request.may_continue and not reply.is_complete and reply.is_at_checkpoint and is_new


def _error_body(status: int, text: str) -> Any:
    """An error's JSON. One that is not JSON, such as a gateway's page, gets the form that the SDK gives it."""
    with suppress(ValueError, RecursionError):
        body = decode_reply(text)
        return body[0] if isinstance(body, list) and len(body) == 1 else body
    return {"message": text, "status": HTTPStatus(status).phrase if status in list(HTTPStatus) else ""}
