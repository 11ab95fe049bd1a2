"""Streams that stop when their reader does, and that keep the scope in which they were asked for.

The SDK's streams are generators within generators. They start only when read, and closing one closes no other.
"""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from tokenpace.gemini.scopes import OPEN_SCOPES

T = TypeVar("T")

# The requests that the stream now being read has made.
_REQUESTS: ContextVar[list[Any]] = ContextVar("tokenpace_requests")
# The loop keeps only weak references to its tasks.
_closing: set[asyncio.Task[None]] = set()


def closed_with_stream(request: T) -> T:
    _REQUESTS.get([]).append(request)
    return request


class StreamScope:
    def __init__(self) -> None:
        self._scopes = OPEN_SCOPES.get()
        self.requests: list[Any] = []

    @contextmanager
    def reading(self) -> Iterator[None]:
        """For one step. Between steps the context is the reader's own."""
        self._scopes = self._scopes or OPEN_SCOPES.get()
        scopes, requests = OPEN_SCOPES.set(self._scopes), _REQUESTS.set(self.requests)
        try:
            yield
        finally:
            OPEN_SCOPES.reset(scopes)
            _REQUESTS.reset(requests)


def scoped(stream: Any, bound: StreamScope) -> Generator[Any, None, None]:
    try:
        while True:
            with bound.reading():
                chunk = next(stream, None)
            if chunk is None:
                return
            yield chunk
    finally:
        for opened in (*bound.requests, stream):
            opened.close()


async def started(stream: Any) -> "WatchedStream[Any]":
    """The stream, once its first chunk has come. A denial is raised here, while a server can still choose a status."""
    bound = StreamScope()

    async def chunks() -> AsyncGenerator[Any, None]:
        try:
            with bound.reading():
                chunk = await anext(stream, None)
            yield None
            while chunk is not None:
                yield chunk
                with bound.reading():
                    chunk = await anext(stream, None)
        finally:
            for opened in (*bound.requests, stream):
                await opened.aclose()

    watched = WatchedStream(chunks())
    await anext(watched)
    return watched


class WatchedStream(AsyncGenerator[T, None]):
    """Closes when the task that last read it is cancelled, or with `ends_with_task` ends in any way.

    A task that is cancelled between two reads would otherwise leave it open until the garbage collector came.
    """

    def __init__(self, source: AsyncGenerator[T, None], *, ends_with_task: bool = False) -> None:
        self._source = source
        self._reader: asyncio.Task[Any] | None = None
        # A stream that is dropped must close at once, so its reader's task may not keep it alive.
        reference = weakref.ref(self)

        def reader_ended(task: asyncio.Task[Any]) -> None:
            if (stream := reference()) is not None and stream._reader is task and (ends_with_task or task.cancelled()):
                _closing.add(closing := task.get_loop().create_task(stream.aclose()))
                closing.add_done_callback(_closing.discard)

        self._reader_ended = reader_ended

    def __aiter__(self) -> Self:
        return self

    async def asend(self, value: None) -> T:
        self._watch(asyncio.current_task())
        return await self._source.asend(value)

    async def athrow(self, *error: Any) -> T:
        self._watch(None)
        return await self._source.athrow(*error)

    async def aclose(self) -> None:
        self._watch(None)
        # While it runs, it is being closed already, or read by a task whose cancellation will close it.
        if not self._source.ag_running:  # type: ignore[attr-defined]
            await self._source.aclose()

    def __del__(self) -> None:
        self._watch(None)

    def _watch(self, task: asyncio.Task[Any] | None) -> None:
        if task is not self._reader:
            if self._reader is not None:
                self._reader.remove_done_callback(self._reader_ended)
            if task is not None:
                task.add_done_callback(self._reader_ended)
            self._reader = task
