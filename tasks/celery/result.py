"""What `.delay()` gives: Celery's result, which can also be streamed and awaited."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Generator
from contextlib import suppress
from functools import partial
from typing import Any

import celery.exceptions
from celery import states
from celery.app.task import Context

from tokenpace.calls.streams import Stream, WatchedStream
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.store.blocking import in_redis_thread
from tokenpace.tasks.broker import headers
from tokenpace.tasks.broker.record import id_taken
from tokenpace.tasks.broker.results import Meta
from tokenpace.tasks.broker.watcher import Ended, Watch
from tokenpace.tasks.celery.backend import is_whole
from tokenpace.tasks.celery.private import HookedResult, kept_record
from tokenpace.tasks.vectors import fetch_vectors

_OVERDUE_EVERY_S, _DROPPED_EVERY_S = 0.25, 2.0


class InferResult(HookedResult):
    """The result of a task. It never gives the answer to another request than the one that was sent."""

    # The request's fingerprint, and when its `max_wait` ends by `time.monotonic`. Only the sender's object has them.
    fingerprint: str | None = None
    overdue_at = math.inf
    _is_noted = False
    _look_at: float | None = None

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
            finally:
                self.note_read()
        return self._whole(result)

    wait = get

    @property
    def result(self) -> Any:
        return self._whole(super().result)

    info = result

    def _whole(self, result: Any) -> Any:
        fetch_vectors(self.app.limiter.store, self.id, result)
        self.note_read()
        return result

    async def aget(self, timeout: float | None = None, *, propagate: bool = True) -> Any:
        """As `get`, without taking a thread while it waits. Cancelling it leaves the task to run."""
        if kept_record(self) is None:
            with self.backend.watcher.watching([self.id]) as watch:
                if not isinstance(ended := await self._await_news(watch, timeout), Ended):
                    raise celery.exceptions.TimeoutError("The operation timed out.")
            await in_redis_thread(partial(self.backend.give, self, ended.stored))
        return await in_redis_thread(partial(self.get, timeout, propagate=propagate))

    def stream(self, timeout: float | None = None) -> "TextStream":
        """The answer's text, piece by piece as it comes when the task has `stream=True`.

        Ends by raising what `get()` would. Leaving the loop stops the call. `timeout` bounds the wait for each piece.
        """
        return TextStream(self._pieces(timeout), self._async_pieces(timeout))

    def astream(self, timeout: float | None = None) -> AsyncGenerator[str, None]:
        """As `stream`, for `async for`. Closing it, or cancelling the task that reads it, stops the call."""
        return WatchedStream(self._async_pieces(timeout))

    def revoke(self, *args: Any, **options: Any) -> None:
        """Revoke the task. Celery only tells the workers that are running now, so the revocation is stored too."""
        super().revoke(*args, **options)
        if not self.ready():
            request = Context(id=self.id, headers={headers.REQUEST: self.fingerprint})
            self.backend.mark_as_revoked(self.id, "revoked", request=request)

    def note_read(self) -> None:
        """Record that the result has been read.

        Asking only for the state is not reading. The earlier tasks of a chain or chord are read with its last.
        """
        if self._is_noted or not ((meta := kept_record(self)) and is_whole(meta)):
            return
        self._is_noted = True
        self.backend.note_read(self.id, meta)
        if meta["status"] == states.SUCCESS:
            self.backend.note_earlier_read([self])

    def checked(self, meta: Meta) -> Meta:
        if self.fingerprint is None or meta.get(headers.REQUEST, self.fingerprint) == self.fingerprint:
            return meta
        failure = {"status": states.FAILURE, "result": id_taken(self.id), "traceback": None}
        return failure | {"task_id": self.id, "is_foreign": True}

    def instead_of_pending(self) -> Meta | None:
        """The error for a result that was dropped. To Celery, such a task is pending for ever."""
        now = time.monotonic()
        # A task that was just sent is spared the round trip.
        self._look_at = self._look_at or now + (_DROPPED_EVERY_S if self.fingerprint else 0)
        if now >= self._look_at:
            self._look_at = now + _DROPPED_EVERY_S
            with suppress(RedisUnavailable):
                for stored in self.app.limiter.store.run(self.backend.dropped_step([self.id])).values():
                    return dict(self.backend.decode(stored))
        return None

    def _pieces(self, timeout: float | None) -> Generator[str, None, None]:
        cursor = _Cursor(timeout)
        try:
            self.app.reader_heartbeat.arrive(self.id)
            with self.backend.watcher.watching([self.id], wants_text=True) as watch:
                while text := cursor.take(self._wait_for_news(watch, timeout)):
                    yield text
        finally:
            self.app.reader_heartbeat.leave(self.id, is_read=cursor.has_ended)
        yield from cursor.rest(self.get(timeout=timeout))

    async def _async_pieces(self, timeout: float | None) -> AsyncGenerator[str, None]:
        cursor, heartbeat = _Cursor(timeout), self.app.reader_heartbeat

        def leave(_: object = None) -> None:
            heartbeat.leave(self.id, is_read=cursor.has_ended)

        await in_redis_thread(partial(heartbeat.arrive, self.id), leave)
        try:
            with self.backend.watcher.watching([self.id], wants_text=True) as watch:
                while text := cursor.take(await self._await_news(watch, timeout)):
                    yield text
        finally:
            await in_redis_thread(leave)
        for text in cursor.rest(await self.aget(timeout)):
            yield text

    def _wait_for_news(self, watch: Watch, timeout: float | None) -> Ended | str | None:
        """The next piece of text or the task's end, or None after `timeout`."""
        ends_at = time.monotonic() + (timeout or math.inf)
        while not watch.items and time.monotonic() < ends_at:
            self._end_if_overdue()
            watch.wait(self._next_wait_s(ends_at) or math.inf)
        return watch.items.popleft() if watch.items else None

    async def _await_news(self, watch: Watch, timeout: float | None) -> Ended | str | None:
        ends_at = time.monotonic() + (timeout or math.inf)
        while not watch.items and time.monotonic() < ends_at:
            if time.monotonic() >= self.overdue_at:
                await in_redis_thread(self._end_if_overdue)
            await watch.await_more(self._next_wait_s(ends_at) or math.inf)
        return watch.items.popleft() if watch.items else None

    def _next_wait_s(self, ends_at: float) -> float | None:
        wait_s = min(ends_at, self.overdue_at) - time.monotonic()
        return None if wait_s == math.inf else max(wait_s, 0.001)

    def _end_if_overdue(self) -> None:
        """End the task if it is past its `max_wait`. Workers do this too, but there may be none."""
        if time.monotonic() >= self.overdue_at:
            with suppress(RedisUnavailable):
                self.app.waits.end_overdue(self.id)
            self.overdue_at = time.monotonic() + _OVERDUE_EVERY_S


class TextStream(Stream[str]):
    """A generator that can also be read with `async for`.

    A web server prefers that form. It would read the other in a thread, which nothing can stop when the client leaves.
    """

    def __init__(self, pieces: Generator[str, None, None], async_pieces: AsyncGenerator[str, None]) -> None:
        super().__init__(pieces)
        self._async_pieces = async_pieces

    def __aiter__(self) -> AsyncGenerator[str, None]:
        return WatchedStream(self._rest() if self.has_begun else self._async_pieces, ends_with_task=True)

    async def _rest(self) -> AsyncGenerator[str, None]:
        """The rest of a stream whose first pieces were taken with `start` or `next`."""
        try:
            while (text := await asyncio.to_thread(next, self, None)) is not None:
                yield text
        finally:
            # One that is still running in its thread closes once that lets go of it.
            self._source = (text for text in list[str]())


class _Cursor:
    """How much of an answer a stream's reader has been given."""

    def __init__(self, timeout: float | None) -> None:
        self.has_ended, self._length, self._timeout = False, 0, timeout

    def take(self, news: Ended | str | None) -> str:
        """The piece of text, which is empty at the stream's end."""
        if news is None:
            raise TimeoutError(f"no text for {self._timeout} s")
        text = news if isinstance(news, str) else ""
        self.has_ended, self._length = not text, self._length + len(text)
        return text

    def rest(self, result: dict[str, Any]) -> list[str]:
        """The text that did not come as a stream."""
        return [text] if (text := result["text"][self._length :]) else []
