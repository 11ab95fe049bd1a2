"""As `connections.py`, for coroutines. A connection belongs to the event loop that opened it."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2

from tokenpace.gemini.connections import CURRENT, ONE_CONNECTION, Exchange


class AsyncExchange(Exchange):
    def __init__(self, client: httpx2.AsyncClient, timeout_s: float) -> None:
        super().__init__(timeout_s)
        self.client = client

    async def trace(self, event: str, info: dict[str, Any]) -> None:
        self.note(event, info)


class AsyncConnections(httpx2.AsyncClient):
    def __init__(self, tls: ssl.SSLContext) -> None:
        super().__init__(verify=tls)
        self._tls = tls
        self._idle: dict[asyncio.AbstractEventLoop, list[httpx2.AsyncClient]] = {}

    @asynccontextmanager
    async def exchange(self, timeout_s: float) -> AsyncIterator[AsyncExchange]:
        """The caller keeps to the deadline, since a timeout cannot span the yields of a stream."""
        idle = self._idle_in_loop()
        client = idle.pop() if idle else httpx2.AsyncClient(verify=self._tls, **ONE_CONNECTION)
        CURRENT.set(exchange := AsyncExchange(client, timeout_s))
        try:
            yield exchange
        finally:
            if exchange.response is not None:
                await exchange.response.aclose()
            exchange.forget()
            idle.append(client)

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        exchange = CURRENT.get()
        assert isinstance(exchange, AsyncExchange)
        request.extensions |= {"timeout": exchange.timeouts, "trace": exchange.trace}
        exchange.response = await exchange.client.send(request, **options)
        return exchange.response

    async def close_idle(self) -> None:
        idle = self._idle_in_loop()
        while idle:
            await idle.pop().aclose()

    def _idle_in_loop(self) -> list[httpx2.AsyncClient]:
        if (loop := asyncio.get_running_loop()) not in self._idle:
            for ended in [other for other in list(self._idle) if other.is_closed()]:
                self._idle.pop(ended, None)
        return self._idle.setdefault(loop, [])
