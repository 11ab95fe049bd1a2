"""Carrying a streamed answer from the worker to the caller, and telling the worker when the caller has left.

Keys: `stream:<task>` holds the text. `stream-reader:<task>` is "here" or "left" once a reader has come, and
`stream-alive:<task>` lasts while the reader renews it.
"""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from typing import Any

import redis

from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.scripts import Script, Step, ignore
from tokenpace.limiter.store import Store
from tokenpace.tasks.broker.results import CheckedResult
from tokenpace.tasks.vectors import read_vectors

_PUSH = Script(__file__, "push_chunks")
# A reader who comes later gets the whole text from the result.
_KEEP_S = 3600
_ALIVE_S = 10
_RENEW_S = 1.0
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
                    if state == "left" or now - silent_since.get(task, now) > 3 * _RENEW_S:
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


class InferResult(CheckedResult):
    def get(self, *args: Any, **options: Any) -> Any:
        result = super().get(*args, **options)
        if isinstance(result, dict) and result.get("embeddings", ()) is None:
            result["embeddings"] = read_vectors(self.app.limiter.store, self.id, result["count"])
            self.note_read()
        return result

    def stream(self, timeout: float | None = None) -> Generator[str, None, None]:
        """The answer's text, piece by piece as it comes when the task has `stream=True`.

        Ends by raising what `get()` would. Leaving the loop stops the call. `timeout` bounds the wait for each piece.
        """
        settings = self.app.settings
        # A blocking read keeps its connection, so it must not borrow one of the process's shared few.
        with closing(Store(settings)) as store, _present(store, self.id, round(settings.result_ttl)):
            position, length, heard_at, ended = "0", 0, time.monotonic(), False
            while not ended:
                entries = _read(store, self.id, position)
                for entry_id, fields in entries:
                    position, length, ended = entry_id, length + len(fields["text"]), not fields["text"]
                    if not ended:
                        yield fields["text"]
                    heard_at = time.monotonic()
                if not entries:
                    with suppress(redis.ConnectionError):
                        ended = self.ready() and not _read(store, self.id, position, block_ms=None)
                    if not ended and timeout is not None and time.monotonic() - heard_at > timeout:
                        raise TimeoutError(f"no text for {timeout} s")
        if rest := self.get(timeout=timeout)["text"][length:]:
            yield rest


def _read(store: Store, task: str, position: str, block_ms: int | None = 250) -> list[tuple[str, dict[str, str]]]:
    try:
        with store.reachable():
            streams = store.redis.xread({store.key("stream", task): position}, block=block_ms)
    except RedisUnavailable:
        time.sleep(_WATCH_S)
        return []
    return list(streams[0][1]) if streams else []


@contextmanager
def _present(store: Store, task: str, ttl_s: int) -> Iterator[None]:
    """Tell the worker that a reader is here, from a thread, since the reader may be slow between pieces."""
    reader, alive, done = store.key("stream-reader", task), store.key("stream-alive", task), threading.Event()

    def renew() -> None:
        with suppress(RedisUnavailable), store.reachable():
            store.redis.pipeline().set(alive, 1, ex=_ALIVE_S).set(reader, "here", ex=ttl_s).execute()

    def keep_renewing() -> None:
        while not done.wait(_RENEW_S):
            renew()

    renew()
    thread = threading.Thread(target=keep_renewing, name="tokenpace-reader", daemon=True)
    thread.start()
    is_read = False
    try:
        yield
        is_read = True
    finally:
        done.set()
        thread.join()
        with suppress(RedisUnavailable), store.reachable():
            if is_read:
                store.redis.delete(alive, reader, store.key("stream", task))
            else:
                store.redis.set(reader, "left", ex=ttl_s)
