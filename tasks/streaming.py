"""The worker's side of a stream: writing its text, and noticing that its reader has left.

Keys: `stream:<task>` holds the text. `stream-reader:<task>` is "here" or "left" once a reader has come, and
`stream-alive:<task>` lasts while the reader renews it.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import redis

from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.scripts import Script, Step, ignore
from tokenpace.limiter.store import Store

_PUSH = Script(__file__, "push_chunks")
# A reader who comes later gets the whole text from the result.
_KEEP_S = 3600
RENEW_S = 1.0
_WATCH_S = 0.1


class Readers:
    """Watches, from one thread, the readers of all the streams in this process."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._stops: dict[str, Callable[[], None]] = {}
        self._lock = threading.Lock()
        self._is_watching = False

    def states(self, tasks: list[str]) -> list[str | None]:
        """For each reader: None before it comes, then "here", "silent" or "left"."""
        keys = [self.store.key(kind, task) for task in tasks for kind in ("stream-reader", "stream-alive")]
        with self.store.reachable():
            values = self.store.redis.mget(keys)
        pairs = zip(values[::2], values[1::2], strict=True)
        return ["silent" if state == "here" and not alive else state for state, alive in pairs]

    @contextmanager
    def watching(self, task: str, stop: Callable[[], None]) -> Iterator[None]:
        with self._lock:
            self._stops[task] = stop
            if not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._watch, name="tokenpace-readers", daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._stops.pop(task, None)

    def _watch(self) -> None:
        silent_since: dict[str, float] = {}
        while True:
            time.sleep(_WATCH_S)
            with self._lock:
                if not (tasks := list(self._stops)):
                    self._is_watching = False
                    return
            states, now = {}, time.monotonic()
            with suppress(RedisUnavailable, redis.RedisError):
                states = dict(zip(tasks, self.states(tasks), strict=True))
            # A reader falls silent in an outage too, and then needs a moment to renew.
            silent_since = {task: silent_since.get(task, now) for task, state in states.items() if state == "silent"}
            with self._lock:
                for task, state in states.items():
                    if state == "left" or now - silent_since.get(task, now) > 3 * RENEW_S:
                        self._stops.pop(task, lambda: None)()


class StreamWriter:
    def __init__(self, readers: Readers, task: str, customer_mark: str | None = None) -> None:
        self.reader_left = False
        self._readers = readers
        self._store = readers.store
        self._task, self._mark = task, customer_mark
        self._written = self._earlier = 0
        self._pending: list[str] = []

    @property
    def pieces(self) -> int:
        return self._written + len(self._pending)

    def start_after(self, pieces: int) -> None:
        """The earlier hops of the answer gave the reader this many."""
        self._written = self._earlier = pieces

    def push(self, text: str) -> None:
        """While Redis is away the text waits here, and the call goes on."""
        if text:
            self._pending.append(text.encode(errors="replace").decode())
            with suppress(RedisUnavailable, redis.RedisError):
                self._store.run(self._push_step(self._pending))
                self._written += len(self._pending)
                self._pending.clear()

    def flush_step(self) -> Step[None]:
        return self._push_step(self._pending)

    def end_step(self) -> Step[None]:
        return self._push_step([*self._pending, ""])

    def has_text(self) -> bool:
        """Whether this or an earlier try has given the reader anything of this hop."""
        with self._store.reachable():
            return bool(self._pending) or self._store.redis.xlen(self._store.key("stream", self._task)) > self._earlier

    def check_reader(self) -> bool:
        """Whether anyone still wants the answer."""
        self.reader_left = self._readers.states([self._task]) == ["left"]
        return not self.reader_left

    @contextmanager
    def watching(self, stop: Callable[[], None]) -> Iterator[None]:
        def on_left() -> None:
            self.reader_left = True
            stop()

        with self._readers.watching(self._task, on_left):
            yield

    def _push_step(self, texts: list[str]) -> Step[None]:
        args = {"task": self._task, "first": self._written, "texts": texts, "ttl_s": _KEEP_S, "mark": self._mark}
        return Step(_PUSH, args, ignore)


class DiscardingSink:
    """For a streamed call in the sender's own thread, which has no reader."""

    reader_left = False

    def push(self, text: str) -> None:
        pass

    def watching(self, stop: Callable[[], None]) -> AbstractContextManager[None]:
        return nullcontext()
