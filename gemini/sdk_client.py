"""Where the gates go into the SDK's own client. Like `sdk.py`, it relies on the internals of google-genai."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, closing
from typing import Any, NoReturn

from google import genai
from google.genai import _api_client, chats, client, models, types

from tokenpace.gemini.gated import GatedRequest
from tokenpace.gemini.passage import Gated, check_async_request, check_free, check_request, gated_as, unmetered
from tokenpace.gemini.reply import Received
from tokenpace.gemini.request import Json
from tokenpace.gemini.streams import StreamScope, closed_with_stream, scoped, started

Gate = Callable[[Gated, Json, types.HttpOptions, bool], GatedRequest]


class GatedApi(_api_client.BaseApiClient):
    """Every module of the SDK sends through these four methods, after it has converted the request."""

    gate: Gate
    close_idle: Callable[[], Awaitable[None]]
    # The caller's own, without what the SDK adds for the endpoint.
    own_options: types.HttpOptions

    def request(self, http_method: str, path: str, request_dict: Json, http_options: Any = None) -> Any:
        if (gated := self._gated(http_method, path, request_dict, http_options, False)) is None:
            return super().request(http_method, path, request_dict, http_options)
        [whole] = gated.replies()
        return _response(whole)

    def request_streamed(self, http_method: str, path: str, request_dict: Json, http_options: Any = None) -> Any:
        if (gated := self._gated(http_method, path, request_dict, http_options, True)) is None:
            yield from super().request_streamed(http_method, path, request_dict, http_options)
            return
        with closing(closed_with_stream(gated.replies())) as chunks:
            yield from map(_response, chunks)

    async def async_request(self, http_method: str, path: str, request_dict: Json, http_options: Any = None) -> Any:
        if (gated := self._gated(http_method, path, request_dict, http_options, False)) is None:
            return await super().async_request(http_method, path, request_dict, http_options)
        [whole] = [reply async for reply in gated.async_replies()]
        return _response(whole)

    async def async_request_streamed(
        self, http_method: str, path: str, request_dict: Json, http_options: Any = None
    ) -> Any:
        if (gated := self._gated(http_method, path, request_dict, http_options, True)) is None:
            return await super().async_request_streamed(http_method, path, request_dict, http_options)

        async def responses() -> AsyncGenerator[types.HttpResponse, None]:
            async with aclosing(gated.async_replies()) as chunks:
                async for chunk in chunks:
                    yield _response(chunk)

        return closed_with_stream(responses())

    async def aclose(self) -> None:
        await self.close_idle()
        await super().aclose()

    def _websocket_base_url(self, http_options: Any = None) -> NoReturn:
        raise unmetered("A Live session")

    @property
    def _websocket_ssl_ctx(self) -> Any:
        """Live interactions make their own URL and ask only for this, as the constructor does before the gate."""
        if hasattr(self, "gate"):
            raise unmetered("A Live session")
        return {}

    @_websocket_ssl_ctx.setter
    def _websocket_ssl_ctx(self, _: object) -> None:
        pass

    def _gated(self, method: str, path: str, body: Json, options: Any, is_streamed: bool) -> GatedRequest | None:
        if (gated := gated_as(method, path)) is None:
            check_free(method, path)
            return None
        merged = self.own_options
        if options:
            merged = _api_client.patch_http_options(merged, types.HttpOptions.model_validate(options))
        return self.gate(gated, body, merged, is_streamed)


def _response(received: Received) -> types.HttpResponse:
    return types.HttpResponse(headers=received.headers, body=received.text)


class GatedSdkClient(genai.Client):
    def __init__(
        self, gate: Gate, close_idle: Callable[[], Awaitable[None]], own: types.HttpOptions, **options: Any
    ) -> None:
        sent: types.HttpOptions = options["http_options"]
        # The HTTP clients check too, since Interactions and uploads go round the four methods.
        sent.client_args = {"event_hooks": {"request": [check_request]}}
        sent.async_client_args = {"event_hooks": {"request": [check_async_request]}}
        super().__init__(**options)
        api = self._api_client
        assert isinstance(api, GatedApi)
        api.gate, api.close_idle, api.own_options = gate, close_idle, own
        self._models, self._aio = _Models(api), _AsyncClient(api)

    @staticmethod
    def _get_api_client(debug_config: Any = None, **options: Any) -> GatedApi:  # type: ignore[override]
        api = GatedApi(**options)
        # Otherwise the SDK prefers aiohttp where it is installed, which has no such check.
        api._http_options.httpx_async_client = api._async_httpx_client
        return api

    @property
    def chats(self) -> chats.Chats:
        return _Chats(modules=self.models)


class _Models(models.Models):
    def generate_content_stream(self, **arguments: Any) -> Iterator[types.GenerateContentResponse]:
        return scoped(super().generate_content_stream(**arguments), StreamScope())


class _AsyncModels(models.AsyncModels):
    async def generate_content_stream(self, **arguments: Any) -> Any:
        return await started(await super().generate_content_stream(**arguments))


class _Chat(chats.Chat):
    def send_message_stream(self, *args: Any, **more: Any) -> Iterator[types.GenerateContentResponse]:
        return scoped(super().send_message_stream(*args, **more), StreamScope())


class _AsyncChat(chats.AsyncChat):
    async def send_message_stream(self, *args: Any, **more: Any) -> Any:
        return await started(await super().send_message_stream(*args, **more))


class _Chats(chats.Chats):
    def create(self, **arguments: Any) -> chats.Chat:
        chat = super().create(**arguments)
        chat.__class__ = _Chat
        return chat


class _AsyncChats(chats.AsyncChats):
    def create(self, **arguments: Any) -> chats.AsyncChat:
        chat = super().create(**arguments)
        chat.__class__ = _AsyncChat
        return chat


class _AsyncClient(client.AsyncClient):
    def __init__(self, api: GatedApi) -> None:
        super().__init__(api)
        self._models = _AsyncModels(api)

    @property
    def chats(self) -> chats.AsyncChats:
        return _AsyncChats(modules=self.models)
