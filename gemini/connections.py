"""The HTTP client under the SDK: no queue behind the pacer, a true deadline, and proof of whether a request left.

Each call borrows a client with one connection. One shared pool would be scanned whole for every request, and would
not say which socket a call is on. The library's own timeouts restart with every byte, so a watchdog shuts the socket.
"""

import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import httpx2

from tokenpace.gemini.blobs import Blobs, BodyWithBlobs
from tokenpace.limiter.forks import reset_after_fork

_CONNECT_S = 10.0
_WATCH_S = 0.1
ONE_CONNECTION: dict[str, Any] = {"limits": httpx2.Limits(max_connections=1), "follow_redirects": True}
# The exchange that this thread or task began last, which is the one that it is about to send.
CURRENT: ContextVar["Exchange"] = ContextVar("tokenpace_exchange")


def _read_a_little(read: Callable[..., bytes], max_bytes: int, timeout: float | None = None) -> bytes:
    """The library waits for a reply with a 64 KB buffer, which is a third of what a call in flight costs."""
    return read(min(max_bytes, 4096), timeout)


class _Connection:
    def __init__(self, tls: Any) -> None:
        self.client = httpx2.Client(verify=tls, **ONE_CONNECTION)
        self.socket: socket.socket | None = None


class Exchange:
    """One request and its reply."""

    def __init__(self, timeout_s: float) -> None:
        self.began_at = time.monotonic()
        # The deadline may be brought forward, and put back as far as `ends_at`.
        self.deadline = self.ends_at = self.began_at + timeout_s
        # When the last byte of the request left. Without it the provider cannot have acted.
        self.sent_at: float | None = None
        self.response: httpx2.Response | None = None
        # What the markers in the request's body stand for.
        self.blobs: Blobs = {}
        self._is_tunnel = False

    @property
    def left_s(self) -> float:
        return max(self.deadline - time.monotonic(), 0.001)

    @property
    def timeouts(self) -> dict[str, float | None]:
        longest_s = max(self.ends_at - time.monotonic(), self.left_s)
        return httpx2.Timeout(longest_s, connect=min(self.left_s, _CONNECT_S)).as_dict()

    def note(self, event: str, info: dict[str, Any]) -> None:
        if event == "http11.send_request_headers.started":
            self._is_tunnel = info["request"].method == b"CONNECT"
        elif event == "http11.send_request_body.complete" and not self._is_tunnel:
            self.sent_at = time.monotonic()
        elif event == "http11.receive_response_headers.complete" and 300 <= info["return_value"][1] < 400:
            # Whoever redirects a request has not acted on it.
            self.sent_at = None

    def forget(self) -> None:
        if self.response is not None:
            # The response and its stream refer to each other, which would keep the request in memory.
            self.response.stream = httpx2.ByteStream(b"")
        self.response, self.blobs = None, {}


class ThreadExchange(Exchange):
    def __init__(self, connection: _Connection, timeout_s: float) -> None:
        super().__init__(timeout_s)
        self.connection, self.was_cut = connection, False

    def cut(self) -> None:
        """End the exchange from any thread."""
        self.was_cut = True
        if self.connection.socket is not None:
            with suppress(OSError):
                # The base class's method: a TLS socket's own is not safe while another thread reads.
                socket.socket.shutdown(self.connection.socket, socket.SHUT_RDWR)

    def trace(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            stream = info["return_value"]
            self.connection.socket = stream.get_extra_info("socket")
            stream.read = partial(_read_a_little, stream.read)
        self.note(event, info)


class Connections(httpx2.Client):
    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        self.tls = tls or httpx2.create_ssl_context()
        super().__init__(verify=self.tls)
        self._reset()
        reset_after_fork(self._reset)

    def _reset(self) -> None:
        self._idle: deque[_Connection] = deque()
        self._exchanges: set[ThreadExchange] = set()
        # The garbage collector may close a stream in a thread that has the lock.
        self._watch_lock = threading.RLock()
        self._is_watching = False

    @contextmanager
    def exchange(self, timeout_s: float) -> Iterator[ThreadExchange]:
        """The request that this thread makes next ends within `timeout_s`."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = _Connection(self.tls)
        with self._watch_lock:
            if not self._is_watching:
                threading.Thread(target=self._watch, name="tokenpace-deadlines", daemon=True).start()
                self._is_watching = True
            self._exchanges.add(exchange := ThreadExchange(connection, timeout_s))
        CURRENT.set(exchange)
        try:
            yield exchange
        finally:
            with self._watch_lock:
                self._exchanges.discard(exchange)
            if exchange.response is not None:
                exchange.response.close()
            exchange.forget()
            if exchange.was_cut:
                connection.client.close()
            else:
                self._idle.append(connection)

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        exchange = CURRENT.get()
        assert isinstance(exchange, ThreadExchange)
        if exchange.blobs:
            request.stream = body = BodyWithBlobs(request.content, exchange.blobs)
            request.headers["content-length"] = str(body.length)
        request.extensions |= {"timeout": exchange.timeouts, "trace": exchange.trace}
        exchange.response = exchange.connection.client.send(request, **options)
        return exchange.response

    def _watch(self) -> None:
        while not self.is_closed:
            time.sleep(_WATCH_S)
            now = time.monotonic()
            with self._watch_lock:
                for exchange in list(self._exchanges):
                    if exchange.deadline < now:
                        exchange.cut()
