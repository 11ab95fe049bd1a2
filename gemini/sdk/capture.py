"""Finding out what the SDK would send, by giving it an HTTP client that keeps each request and sends nothing.

This is how requests are converted and addressed exactly as the installed SDK does it, with no use of its internals.
"""

import functools
import json
import ssl
from collections.abc import Callable
from typing import Any, NamedTuple

import httpx2
from google import genai
from google.genai import types
from google.oauth2.credentials import Credentials

from tokenpace.config.endpoint import Endpoint

_PLACEHOLDER = "placeholder"


class Captured(NamedTuple):
    url: str
    headers: dict[str, str]
    content: str

    @property
    def body(self) -> dict[str, Any]:
        return dict(json.loads(self.content))


class _Stopped(Exception):
    """Carries a request out of the SDK, which would otherwise go on to read a reply."""


class _Recorder(httpx2.Client):
    def build_request(self, method: str, url: Any, **options: Any) -> httpx2.Request:
        raise _Stopped(Captured(str(url), dict(options["headers"]), options.get("content") or "{}"))


def captured(endpoint: Endpoint, call: Callable[[genai.Client], object], *, uses_key: bool | None = None) -> Captured:
    """The first request that `call` makes. It needs no credentials, and raises whatever the SDK does."""
    try:
        call(_client(endpoint, not endpoint.project if uses_key is None else uses_key))
    except _Stopped as stopped:
        request: Captured = stopped.args[0]
        return request
    raise AssertionError("the SDK made no request")


@functools.lru_cache(maxsize=64)
def _client(endpoint: Endpoint, uses_key: bool) -> genai.Client:
    # With a transport and a TLS context given, neither library spends time on loading certificates.
    unused = httpx2.MockTransport(lambda _: httpx2.Response(500))
    return genai.Client(
        enterprise=endpoint.backend == "vertex",
        api_key=_PLACEHOLDER if uses_key else None,
        credentials=None if uses_key else Credentials(_PLACEHOLDER),  # type: ignore[no-untyped-call]
        project=endpoint.project,
        location=endpoint.location,
        http_options=types.HttpOptions(
            base_url=endpoint.base_url,
            api_version=endpoint.api_version,
            httpx_client=_Recorder(transport=unused),
            httpx_async_client=httpx2.AsyncClient(transport=unused),
            async_client_args={"ssl": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)},
        ),
    )
