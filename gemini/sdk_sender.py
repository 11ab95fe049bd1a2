"""Sending with the SDK's addresses and credentials. Like `sdk.py`, it relies on the internals of google-genai."""

import math
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

import google.auth.credentials
from google import genai
from google.genai import _transformers, types

from tokenpace.config.endpoint import Endpoint
from tokenpace.gemini.async_connections import AsyncConnections
from tokenpace.gemini.blobs import lift
from tokenpace.gemini.connections import CURRENT, Connections
from tokenpace.gemini.credentials import TokenSource
from tokenpace.gemini.reply import Received
from tokenpace.gemini.request import Json, WireRequest


class SdkSender:
    """Posts a body once, to the address and with the credentials that the SDK chooses. Errors are the SDK's own."""

    def __init__(
        self,
        endpoint: Endpoint,
        api_key: str | None,
        credentials: google.auth.credentials.Credentials | None,
        http: tuple[Connections, AsyncConnections],
        timeout_s: float,
        has_certificate: bool = False,
    ) -> None:
        self._client = genai.Client(
            enterprise=endpoint.backend == "vertex",
            api_key=api_key,
            project=endpoint.project,
            location=endpoint.location,
            credentials=credentials,
            http_options=types.HttpOptions(
                base_url=endpoint.base_url,
                api_version=endpoint.api_version,
                headers={"X-Vertex-AI-LLM-Request-Type": endpoint.request_type} if endpoint.request_type else None,
                timeout=math.ceil(timeout_s * 1000),
                retry_options=types.HttpRetryOptions(attempts=1),
                httpx_client=http[0],
                httpx_async_client=http[1],
            ),
        )
        api = self._api = self._client._api_client
        # The SDK assumes that an HTTP client which it did not make has no certificate.
        uses_certificate = api._use_mtls_endpoint(client_cert_loaded=has_certificate)
        api._httpx_use_mtls_endpoint = api._async_httpx_use_mtls_endpoint = uses_certificate
        tokens = TokenSource(self._current_token, api._access_token, lambda: CURRENT.get().left_s)
        api._access_token = tokens.token  # type: ignore[method-assign]

    def resource(self, model: str) -> str:
        """Such as "models/NAME"."""
        return _transformers.t_model(self._api, model)

    def send(self, request: WireRequest, *, is_streamed: bool = False) -> Iterator[Received]:
        """The one response, or a stream's chunks."""
        built = self._built(request, lift(request.body, CURRENT.get().blobs), is_streamed)
        response = self._api._request_once(built, is_streamed)
        for text in response._iter_response_stream() if is_streamed else response.response_stream:
            yield Received(text, response.headers)

    async def async_send(self, request: WireRequest, *, is_streamed: bool) -> AsyncGenerator[Received, None]:
        response = await self._api._async_request_once(self._built(request, request.body, is_streamed), is_streamed)
        if not is_streamed:
            yield Received(response.response_stream[0], response.headers)
            return
        events: Any = response._aiter_response_stream()
        async with aclosing(events):
            async for text in events:
                yield Received(text, response.headers)

    def _built(self, request: WireRequest, body: Json, is_streamed: bool) -> Any:
        options = None
        if request.headers or request.api_version:
            options = types.HttpOptions(headers=dict(request.headers) or None, api_version=request.api_version)
        verb = "streamGenerateContent?alt=sse" if is_streamed else request.verb
        return self._api._build_request("post", f"{self.resource(request.model)}:{verb}", body, options)

    def _current_token(self) -> str | None:
        credentials = self._api._credentials
        return credentials.token if credentials and not credentials.expired else None
