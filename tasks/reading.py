"""The caller's side of a task: telling workers that a reader is here, and watching Redis for waiting coroutines.

Each takes one thread, however many readers the process has. streaming.py describes the keys.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.forks import reset_after_fork
from tokenpace.limiter.store import Store
from tokenpace.tasks.streaming import RENEW_S

logger = logging.getLogger(__name__)

_ALIVE_S = 10
_TICK_S = 0.01
_LONGEST_GAP_S = 0.25
_DROPPED_EVERY_S = 1.0

Entries = list[tuple[str, dict[str, str]]]
_Finder = Callable[[list[str]], Collection[str]]


class Presence:
    """Renewed from a thread, since a reader may be slow between pieces."""

    def __init__(self, store: Store, ttl_s: int) -> None:
        self._store, self._ttl_s = store, ttl_s
        self._reset()
        reset_after_fork(self._reset)

    def _reset(self) -> None:
        # The garbage collector may close a stream in a thread that has the lock.
        self._lock = threading.RLock()
        self._tasks: set[str] = set()
        self._is_renewing = False

    def arrive(self, task: str) -> None:
        with self._lock:
            self._tasks.add(task)
            if not self._is_renewing:
                self._is_renewing = True
                threading.Thread(target=self._renew, name="tokenpace-reader", daemon=True).start()
        self._mark([task], is_new=True)

    def leave(self, task: str, *, is_read: bool) -> None:
        with self._lock:
            self._tasks.discard(task)
        store = self._store
        with suppress(RedisUnavailable), store.reachable():
            if is_read:
                store.redis.delete(*(store.key(kind, task) for kind in ("stream-alive", "stream-reader", "stream")))
            else:
                store.redis.set(store.key("stream-reader", task), "left", ex=self._ttl_s)

    def _renew(self) -> None:
        while True:
            time.sleep(RENEW_S)
            with self._lock:
                if not (tasks := list(self._tasks)):
                    self._is_renewing = False
                    return
            self._mark(tasks, is_new=False)

    def _mark(self, tasks: list[str], *, is_new: bool) -> None:
        """A renewal must not undo the word of a reader who has just left."""
        store, commands = self._store, self._store.redis.pipeline()
        for task in tasks:
            commands.set(store.key("stream-alive", task), 1, ex=_ALIVE_S)
            commands.set(store.key("stream-reader", task), "here", ex=self._ttl_s, nx=not is_new)
        with suppress(RedisUnavailable), store.reachable():
            commands.execute()


class News(NamedTuple):
    entries: Entries
    has_result: bool


@dataclass(eq=False)
class _Waiter:
    task: str
    # In the task's stream of text. None if only the result is wanted.
    position: str | None
    news: asyncio.Future[News]
    since: float = field(default_factory=time.monotonic)
    look_at: float = 0.0


class Lookout:
    def __init__(self, store: Store, final_results: _Finder, long_dropped: _Finder) -> None:
        self._store, self._final_results, self._long_dropped = store, final_results, long_dropped
        self._dropped_at = 0.0
        self._reset()
        reset_after_fork(self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._waiters: set[_Waiter] = set()
        self._is_looking = False

    async def news(self, task: str, position: str | None, timeout_s: float | None) -> News:
        """Text after `position`, or word of the result; or neither, after `timeout_s`."""
        waiter = _Waiter(task, position, asyncio.get_running_loop().create_future())
        with self._lock:
            self._waiters.add(waiter)
            if not self._is_looking:
                self._is_looking = True
                threading.Thread(target=self._run, name="tokenpace-lookout", daemon=True).start()
        try:
            await asyncio.wait([waiter.news], timeout=timeout_s)
            return waiter.news.result() if waiter.news.done() else News([], False)
        finally:
            with self._lock:
                self._waiters.discard(waiter)

    def _run(self) -> None:
        busy_at = time.monotonic()
        while True:
            began = time.monotonic()
            with self._lock:
                if waiters := list(self._waiters):
                    busy_at = began
                elif began - busy_at > 1:
                    self._is_looking = False
                    return
            try:
                self._look(waiters, began)
            except Exception as error:
                if not isinstance(error, RedisUnavailable):
                    logger.exception("Could not look for results")
                time.sleep(_LONGEST_GAP_S)
            # However many wait, this thread leaves most of the time to the event loop.
            time.sleep(min(max(_TICK_S, time.monotonic() - began), _LONGEST_GAP_S))

    def _look(self, waiters: list[_Waiter], now: float) -> None:
        """Results are read first: text that is missing after that will never come."""
        store, due = self._store, [waiter for waiter in waiters if waiter.look_at <= now]
        ended = set(self._final_results([waiter.task for waiter in due]) if due else ())
        if waiters and now >= self._dropped_at:
            self._dropped_at = now + _DROPPED_EVERY_S
            ended.update(self._long_dropped([waiter.task for waiter in waiters]))
        for waiter in due:
            waiter.look_at = now + min((now - waiter.since) / 10, _LONGEST_GAP_S)
        positions = {store.key("stream", each.task): each.position for each in waiters if each.position is not None}
        with store.reachable():
            texts: dict[str, Any] = dict(store.redis.xread(positions)) if positions else {}
        for waiter in waiters:
            key = store.key("stream", waiter.task)
            entries = texts.get(key, []) if waiter.position and positions[key] == waiter.position else []
            if entries or waiter.task in ended:
                with self._lock:
                    self._waiters.discard(waiter)
                # The loop may have closed.
                with suppress(RuntimeError):
                    news = News(entries, waiter.task in ended)
                    waiter.news.get_loop().call_soon_threadsafe(waiter.news.set_result, news)
