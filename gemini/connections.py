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
from functools import partial
from typing import Any

import httpx2

from tokenpace.gemini.blobs import Blobs, BodyWithBlobs
from tokenpace.limiter.forks import reset_after_fork

_CONNECT_S = 10.0
_WATCH_S = 0.1


def _read_a_little(read: Callable[..., bytes], max_bytes: int, timeout: float | None = None) -> bytes:
    """The library waits for a reply with a 64 KB buffer, which is a third of what a call in flight costs."""
    return read(min(max_bytes, 4096), timeout)


class _Connection:
    def __init__(self, tls: Any) -> None:
        self.client = httpx2.Client(verify=tls, limits=httpx2.Limits(max_connections=1), follow_redirects=True)
        self.socket: socket.socket | None = None


class Exchange:
    """One request and its reply."""

    def __init__(self, connection: _Connection, timeout_s: float) -> None:
        self.connection = connection
        self.deadline = time.monotonic() + timeout_s
        # When the last byte of the request left. Without it the provider cannot have acted.
        self.sent_at: float | None = None
        self.was_cut = False
        self.response: httpx2.Response | None = None
        # What the markers in the request's body stand for.
        self.blobs: Blobs = {}
        self._is_tunnel = False

    @property
    def left_s(self) -> float:
        return max(self.deadline - time.monotonic(), 0.001)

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
        elif event == "http11.send_request_headers.started":
            self._is_tunnel = info["request"].method == b"CONNECT"
        elif event == "http11.send_request_body.complete" and not self._is_tunnel:
            self.sent_at = time.monotonic()
        elif event == "http11.receive_response_headers.complete" and 300 <= info["return_value"][1] < 400:
            # Whoever redirects a request has not acted on it.
            self.sent_at = None


class Connections(httpx2.Client):
    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        self._tls = tls or httpx2.create_ssl_context()
        super().__init__(verify=self._tls)
        self._reset()
        reset_after_fork(self._reset)

    def _reset(self) -> None:
        self._idle: deque[_Connection] = deque()
        self._exchanges: dict[int, Exchange] = {}
        self._watch_lock = threading.Lock()
        self._is_watching = False

    @contextmanager
    def exchange(self, timeout_s: float) -> Iterator[Exchange]:
        """Requests that this thread makes in the block end within `timeout_s`."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = _Connection(self._tls)
        with self._watch_lock:
            if not self._is_watching:
                threading.Thread(target=self._watch, name="tokenpace-deadlines", daemon=True).start()
                self._is_watching = True
            exchange = self._exchanges[threading.get_ident()] = Exchange(connection, timeout_s)
        try:
            yield exchange
        finally:
            with self._watch_lock:
                del self._exchanges[threading.get_ident()]
            if exchange.response is not None:
                exchange.response.close()
                # The response and its stream refer to each other, which would keep the request in memory.
                exchange.response.stream = httpx2.ByteStream(b"")
                exchange.response = None
            if exchange.was_cut:
                connection.client.close()
            else:
                self._idle.append(connection)

    @property
    def current(self) -> Exchange:
        """This thread's exchange."""
        return self._exchanges[threading.get_ident()]

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        exchange = self.current
        if exchange.blobs:
            request.stream = body = BodyWithBlobs(request.content, exchange.blobs)
            request.headers["content-length"] = str(body.length)
        left_s = exchange.left_s
        request.extensions["timeout"] = httpx2.Timeout(left_s, connect=min(left_s, _CONNECT_S)).as_dict()
        request.extensions["trace"] = exchange.trace
        exchange.response = exchange.connection.client.send(request, **options)
        return exchange.response

    def _watch(self) -> None:
        while not self.is_closed:
            time.sleep(_WATCH_S)
            now = time.monotonic()
            with self._watch_lock:
                for exchange in list(self._exchanges.values()):
                    if exchange.deadline < now:
                        exchange.cut()
