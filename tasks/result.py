"""What `.delay()` gives: Celery's result, which can also be streamed and awaited."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Generator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import celery.exceptions
import redis

from tokenpace.gemini.streams import WatchedStream
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.store import Store
from tokenpace.tasks.broker.results import CheckedResult
from tokenpace.tasks.reading import Entries, News
from tokenpace.tasks.vectors import read_vectors

_LOOK_AGAIN_S = 0.25


class InferResult(CheckedResult):
    # When the task's `max_wait` ends, by `time.monotonic`. Known only to the object that sending the task gave.
    overdue_at = math.inf

    def ready(self) -> bool:
        self._end_if_overdue()
        return bool(super().ready())

    def get(self, timeout: float | None = None, *args: Any, **options: Any) -> Any:
        ends_at = time.monotonic() + (timeout or math.inf)
        while True:
            try:
                result = super().get(self._next_wait_s(ends_at), *args, **options)
                break
            except celery.exceptions.TimeoutError:
                if time.monotonic() >= ends_at:
                    raise
                self._end_if_overdue()
        if isinstance(result, dict) and result.get("embeddings", ()) is None:
            result["embeddings"] = read_vectors(self.app.limiter.store, self.id, result["count"])
            self.note_read()
        return result

    async def aget(self, timeout: float | None = None, *, propagate: bool = True) -> Any:
        """As `get`, without taking a thread while it waits. Cancelling it leaves the task to run."""
        if not (await self._news(None, timeout)).has_result:
            raise celery.exceptions.TimeoutError("The operation timed out.")

        def fetch() -> Any:
            self.ready()
            return self.get(timeout, propagate=propagate)

        return await self.app.limiter.threads.run(fetch)

    def stream(self, timeout: float | None = None) -> "TextStream":
        """The answer's text, piece by piece as it comes when the task has `stream=True`.

        Ends by raising what `get()` would. Leaving the loop stops the call. `timeout` bounds the wait for each piece.
        """
        return TextStream(self._pieces(timeout), self._async_pieces(timeout))

    def astream(self, timeout: float | None = None) -> AsyncGenerator[str, None]:
        """As `stream`, for `async for`. Closing it, or cancelling the task that reads it, stops the call."""
        return WatchedStream(self._async_pieces(timeout))

    def _pieces(self, timeout: float | None) -> Generator[str, None, None]:
        cursor, heard_at = _Cursor(), time.monotonic()
        try:
            self.app.presence.arrive(self.id)
            # A blocking read keeps its connection, so it must not borrow one of the process's shared few.
            with closing(Store(self.app.settings)) as store:
                while not cursor.has_ended:
                    if entries := _read(store, self.id, cursor.position):
                        yield from cursor.take(entries)
                        heard_at = time.monotonic()
                        continue
                    with suppress(redis.ConnectionError):
                        cursor.has_ended = self.ready() and not _read(store, self.id, cursor.position, block_ms=None)
                    if not cursor.has_ended and timeout is not None and time.monotonic() - heard_at > timeout:
                        raise TimeoutError(f"no text for {timeout} s")
        finally:
            self.app.presence.leave(self.id, is_read=cursor.has_ended)
        yield from cursor.rest(self.get(timeout=timeout))

    async def _async_pieces(self, timeout: float | None) -> AsyncGenerator[str, None]:
        cursor, presence, threads = _Cursor(), self.app.presence, self.app.limiter.threads

        def leave(_: object = None) -> None:
            presence.leave(self.id, is_read=cursor.has_ended)

        await threads.run(partial(presence.arrive, self.id), leave)
        try:
            while not cursor.has_ended:
                entries, has_result = await self._news(cursor.position, timeout)
                if not (entries or has_result):
                    raise TimeoutError(f"no text for {timeout} s")
                for text in cursor.take(entries):
                    yield text
                cursor.has_ended |= has_result
        finally:
            await threads.run(leave)
        for text in cursor.rest(await self.aget(timeout)):
            yield text

    async def _news(self, position: str | None, timeout: float | None) -> News:
        ends_at = time.monotonic() + (timeout or math.inf)
        while True:
            news: News = await self.app.lookout.news(self.id, position, self._next_wait_s(ends_at))
            if any(news) or time.monotonic() >= ends_at:
                return news
            await self.app.limiter.threads.run(self._end_if_overdue)

    def _next_wait_s(self, ends_at: float) -> float | None:
        wait_s = min(ends_at, self.overdue_at) - time.monotonic()
        return None if wait_s == math.inf else max(wait_s, 0.001)

    def _end_if_overdue(self) -> None:
        """Workers do this too, but there may be none."""
        if time.monotonic() >= self.overdue_at:
            self.overdue_at = time.monotonic() + _LOOK_AGAIN_S
            with suppress(RedisUnavailable):
                self.app.waits.end_overdue(self.id)


class TextStream(Generator[str, None, None]):
    """A generator that can also be read with `async for`.

    A web server prefers that form. It would read the other in a thread, which nothing can stop when the client leaves.
    """

    def __init__(self, pieces: Generator[str, None, None], async_pieces: AsyncGenerator[str, None]) -> None:
        self._pieces, self._async_pieces, self._is_begun = pieces, async_pieces, False

    def send(self, value: None) -> str:
        self._is_begun = True
        return self._pieces.send(value)

    def throw(self, *error: Any) -> str:
        return self._pieces.throw(*error)

    def close(self) -> None:
        self._pieces.close()

    def __aiter__(self) -> AsyncGenerator[str, None]:
        return WatchedStream(self._rest() if self._is_begun else self._async_pieces, ends_with_task=True)

    async def _rest(self) -> AsyncGenerator[str, None]:
        """Of a stream whose first pieces were taken with `next`."""
        try:
            while (text := await asyncio.to_thread(next, self._pieces, None)) is not None:
                yield text
        finally:
            # One that is still running in its thread closes once that lets go of it.
            self._pieces = (text for text in list[str]())


class _Cursor:
    def __init__(self) -> None:
        self.position, self.has_ended, self._length = "0", False, 0

    def take(self, entries: Entries) -> Generator[str, None, None]:
        for entry_id, fields in entries:
            self._length += len(text := fields["text"])
            self.position, self.has_ended = entry_id, not text
            if text:
                yield text

    def rest(self, result: dict[str, Any]) -> list[str]:
        """What did not come as a stream."""
        return [text] if (text := result["text"][self._length :]) else []


def _read(store: Store, task: str, position: str, block_ms: int | None = 250) -> Entries:
    try:
        with store.reachable():
            streams = store.redis.xread({store.key("stream", task): position}, block=block_ms)
    except RedisUnavailable:
        time.sleep(_LOOK_AGAIN_S)
        return []
    return list(streams[0][1]) if streams else []
