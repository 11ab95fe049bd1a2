import json
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.fleets import POLICY, ROOMY
from tokenpace.calls.http import Exchange, Timeouts
from tokenpace.calls.journal import Sink
from tokenpace.gemini.protocols.generate import Generate
from tokenpace.gemini.sdk.account import make_runtime
from tokenpace.limiter import Limiter
from tokenpace.limiter.store import background
from tokenpace.tasks import App


class Script(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if "countTokens" in self.path:
            self.server.counted.append(body)
            status, reply = 200, {"totalTokens": 10}
        else:
            self.server.seen.append((self.path, body))
            self.server.headers.append(self.headers)
            status, reply = self.server.replies.pop(0) if len(self.server.replies) > 1 else self.server.replies[0]
        text = reply if isinstance(reply, str) else json.dumps(reply)
        if "alt=sse" in self.path and not isinstance(reply, str) and status == 200:
            text = f"data: {text}\r\n\r\n"
        self.send_response(status)
        if status == 307:
            self.send_header("location", f"/moved{self.path}")
        self.send_header("content-length", len(text.encode()))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def answer(*parts, reason="STOP", **counts):
    usage = {"promptTokenCount": 900, "candidatesTokenCount": 5} | counts
    candidate = {"content": {"role": "model", "parts": list(parts) or [{"text": "ok"}]}, "finishReason": reason}
    return {"candidates": [candidate], "usageMetadata": usage}


def events(*chunks):
    return "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks)


def sender(settings, credentials=None):
    """Gives `send(request, count=False)`, which makes one exchange with no gate before it."""
    limiter = Limiter(settings)
    route = make_runtime(settings, limiter.gates_at, credentials).router(next(iter(settings.models))).own[0]

    def send(request, *, count=False):
        protocol = Generate(None, is_streamed=False, is_heavy=True)
        request = protocol.count_request(route, request) if count else request
        exchange = Exchange(protocol.reader(route, request), time.monotonic)
        timeouts = Timeouts(settings.call_timeout)
        background.run(exchange.run(route.client.account, protocol.encode(route, request), timeouts, Sink()))
        return exchange

    return send


def refusal(code, message="No."):
    return code, {"error": {"code": code, "message": message, "status": "REFUSED"}}


@pytest.fixture
def local(make_settings, provider):
    """`local(*models, **settings)`: an app whose `infer(...)` calls the scripted provider from this thread."""
    with ExitStack() as stack:

        def make(*models, gemini=None, **settings):
            listed = {name: {"tpm": 10**9, "count": "estimate"} for name in models} or {"m": ROOMY}
            place = {"base_url": provider.url, **(gemini or {})}
            app = App(make_settings(**{"models": listed, "gemini": place, **POLICY, **settings}))
            stack.callback(app.close)
            return app

        yield make


@pytest.fixture(scope="module")
def scripted_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Script) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def provider(scripted_server):
    """Gives its `replies` of (status, JSON or text), the last one again and again, and keeps what it was sent."""
    scripted_server.seen, scripted_server.headers, scripted_server.counted = [], [], []
    scripted_server.replies = [(200, answer())]
    return scripted_server
