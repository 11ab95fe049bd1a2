"""Sending one request over HTTP, with a true deadline and proof of whether it left."""

import asyncio
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import aiohttp

from tokenpace.calls.failure import Failure, pause, refusal, unknown
from tokenpace.calls.journal import Sink
from tokenpace.calls.protocol import Reader
from tokenpace.calls.routing.account import Account, Address, CredentialsError, HttpRequest
from tokenpace.limiter.store.background import shared
from tokenpace.limiter.store.blocking import offload

_CONNECT_S = 10.0
# Servers close idle connections, and a request that crosses with such a close has to be charged as unknown.
_KEEP_ALIVE_S = 5.0
# How long a stream's body may take to end after its last event. Reading that end lets the connection be used again.
_LINGER_S = 0.25
_HEADER_NAME, _HEADER_VALUE = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII), re.compile(r"[\t -~]*")
# After a redirect, these show that the request reached nobody who would act on it.
_NEVER_ARRIVED = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.TooManyRedirects,
    aiohttp.RedirectClientError,
)


class _BadHeader(Exception):
    """One of the caller's own headers cannot be sent. It is not named, since it may be a secret."""


class Timeouts(NamedTuple):
    call_s: float
    # The caller's own limit.
    own_s: float = math.inf
    # A try is cut if it has no output by then. A stream that has begun to answer goes on.
    first_output_s: float = math.inf
    # The caller's own limit on a stream's silence after that.
    idle_s: float = math.inf


class _Session:
    """The process's connections. Their number has no limit, since a queue here would be a queue behind the pacer."""

    def __init__(self) -> None:
        self.client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def aclose(self) -> None:
        await self.client.close()


class _Body(aiohttp.Payload):
    """Writes a request's body a piece at a time, and tells its exchange when the last byte has left."""

    def __init__(self, request: HttpRequest, exchange: "Exchange") -> None:
        super().__init__(None, content_type="application/json")
        self._request, self._exchange = request, exchange

    @property
    def size(self) -> int:
        return self._request.length

    async def write(self, writer: Any) -> None:
        # A second write follows a redirect, and whoever redirects a request has not acted on it.
        self._exchange.sent_at, left = None, self._request.length
        for piece in self._request.body:
            if not (left := left - len(piece)):
                self._exchange.sent_at = self._exchange.now()
            await writer.write(piece)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(self._request.body).decode(encoding, errors)


async def _next_data(body: aiohttp.StreamReader) -> bytes:
    """The next bytes of a reply, or none at its end.

    Once a connection breaks, aiohttp raises the error ahead of the bytes that it has buffered. Those were paid for, so
    the error is set aside while they are read.
    """
    if (error := body.exception()) is None:
        return await body.readany()
    body.set_exception(None)  # type: ignore[arg-type]
    data = body.read_nowait()
    body.set_exception(error)
    if not data:
        raise error
    return data


class Exchange:
    """One request and its reply. What it knows stays readable if it is cancelled."""

    def __init__(self, reader: Reader, now: Callable[[], float], on_stream: Callable[[], None] | None = None) -> None:
        """`on_stream` is called once, when the first part of an answer has come and more is to follow."""
        self.reader, self.now, self.began_at, self._on_stream = reader, now, now(), on_stream
        # When the last byte of the request left. Without it the provider cannot have acted.
        self.sent_at: float | None = None
        # Why there is no answer, once `run` has returned.
        self.failure: Failure | None = None
        self._limit_s = math.inf

    async def run(self, account: Account, request: HttpRequest, timeouts: Timeouts, sink: Sink) -> None:
        """Send the request and read its reply. Whatever goes wrong is left in `failure`."""
        cut, address, self._limit_s = None, None, min(timeouts)
        timeout, began_at = asyncio.timeout(self._limit_s), asyncio.get_running_loop().time()
        try:
            async with timeout:
                with sink.watching(lambda: None if timeout.expired() else timeout.reschedule(0)):
                    address = await account.address(request)
                    await self._post(address, request, sink, lambda: self._extend(timeout, timeouts, began_at))
        except Exception as error:  # noqa: BLE001 - a call that may have been paid for must reach the ledger
            cut = self._cut_by(error, timeouts, has_expired=timeout.expired(), has_address=address is not None)
        self.failure = await offload(lambda: self.reader.end(cut), when=self.reader.is_heavy)

    async def _post(self, address: Address, request: HttpRequest, sink: Sink, on_output: Callable[[], None]) -> None:
        for name, value in request.headers.items():
            if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
                raise _BadHeader
        async with shared("http", _Session).client.request(
            request.verb,
            address.url,
            data=_Body(request, self),
            headers=address.headers,
            ssl=address.tls,
            proxy=address.proxy,
        ) as response:
            self.reader.start(response.status, response.headers)
            while not self.reader.has_failed:
                data = await _next_data(response.content)
                if chunks := self.reader.feed(data):
                    if self.reader.has_output or self.reader.is_over:
                        on_output()
                    if self._on_stream and self.reader.has_output and not self.reader.is_over:
                        self._on_stream()
                        self._on_stream = None
                    await sink.write(chunks, self.reader)
                if not data:
                    break

    def _extend(self, timeout: asyncio.Timeout, timeouts: Timeouts, began_at: float) -> None:
        """Lift the limit on the first output, now that there is some, and set that on the next."""
        whole_s, idle_s = min(timeouts.call_s, timeouts.own_s), _LINGER_S if self.reader.is_over else timeouts.idle_s
        ends_at, self._limit_s = min(
            (began_at + whole_s, whole_s), (asyncio.get_running_loop().time() + idle_s, idle_s)
        )
        # A time of zero means that the reader has left.
        if timeout.when() not in (0, ends_at) and not timeout.expired():
            timeout.reschedule(ends_at)

    def _cut_by(self, error: Exception, timeouts: Timeouts, *, has_expired: bool, has_address: bool) -> Failure:
        if isinstance(error, _NEVER_ARRIVED):
            self.sent_at = None
        if has_expired and self._limit_s < timeouts.call_s:
            # The caller's impatience says nothing of the provider, so it slows nobody else.
            message = f"no complete answer within the request's timeout ({self._limit_s:g} s)"
            return Failure("timeout", message, "fail", "unsent" if self.sent_at is None else "unknown")
        if self.sent_at is not None:
            if has_expired:
                return unknown("timeout", f"no complete answer within call_timeout ({timeouts.call_s:g} s)")
            return unknown("no_answer", f"the reply was cut or unreadable ({type(error).__name__})")
        if isinstance(error, CredentialsError):
            return pause("credentials", str(error))
        if has_expired and not has_address:
            return pause("credentials", "the credentials were not refreshed within call_timeout")
        if isinstance(error, aiohttp.ClientError | OSError):
            cause = getattr(error, "strerror", None) or ""
            return refusal("unreachable", "unreachable", f"cannot reach the provider: {type(error).__name__} {cause}")
        if isinstance(error, _BadHeader):
            return Failure("rejected", "a header has characters that HTTP does not allow", "invalid", "unsent")
        return Failure("rejected", f"the request cannot be sent ({type(error).__name__})", "invalid", "unsent")
