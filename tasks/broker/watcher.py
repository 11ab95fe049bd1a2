"""Waiting for results and streamed text. One coroutine watches Redis for all the waiters in a process."""

import asyncio
import logging
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.store import Store
from tokenpace.limiter.store.background import call_soon, spawn
from tokenpace.limiter.store.forks import reset_after_fork
from tokenpace.limiter.store.mailbox import Mailbox
from tokenpace.limiter.store.scripts import Step
from tokenpace.tasks.broker.results import is_final, result_key

logger = logging.getLogger(__name__)

_TICK_S, _AFTER_ERROR_S, _IDLE_S = 0.01, 0.25, 1.0
# A notice can be lost in a failover, and none comes for a result that was dropped, so every task is looked at too.
_LOOK_EVERY_S = 1.0
_BATCH = 500


class Ended(NamedTuple):
    """A task's final record, as it is stored."""

    task: str
    stored: str


class Watch(Mailbox[Ended | str]):
    """One waiter's news: each of its tasks' ends, and before that any pieces of text that it asked for."""

    def __init__(self, tasks: Collection[str], *, wants_text: bool) -> None:
        super().__init__()
        self.tasks, self.wants_text = tasks, wants_text
        # The id of the last entry that it was given of its one task's stream. An empty piece marks the stream's end.
        self.position: tuple[int, ...] = (0, 0)


class Watcher:
    def __init__(self, store: Store, dropped_step: Callable[[list[str]], Step[dict[str, str]]]) -> None:
        """`dropped_step` gives a record for each of the tasks whose result was dropped without a trace."""
        self._store, self._dropped_step = store, dropped_step
        self._reset()
        reset_after_fork(self._reset)

    def _reset(self) -> None:
        self._watches: dict[str, set[Watch]] = {}
        self._readers: dict[Watch, str] = {}
        # The tasks to look at in the next round, and those whose channel is subscribed to but no longer wanted.
        self._due: set[str] = set()
        self._unwanted: set[str] = set()
        self._subscribed: set[str] = set()
        self._is_running = False
        # Since when Redis has been away, and its last error.
        self.outage: tuple[float, RedisUnavailable] | None = None

    @contextmanager
    def watching(self, tasks: Collection[str], *, wants_text: bool = False) -> Iterator[Watch]:
        """Any thread or event loop may do this."""
        call_soon(self._add, watch := Watch(tasks, wants_text=wants_text))
        try:
            yield watch
        finally:
            call_soon(self._remove, watch)

    def _add(self, watch: Watch) -> None:
        for task in watch.tasks:
            self._watches.setdefault(task, set()).add(watch)
            if watch.wants_text:
                self._readers[watch] = task
        self._due.update(watch.tasks)
        if not self._is_running:
            self._is_running = True
            spawn(self._run())

    def _remove(self, watch: Watch) -> None:
        self._readers.pop(watch, None)
        for task in watch.tasks:
            if (watches := self._watches.get(task)) is not None:
                watches.discard(watch)
                if not watches:
                    del self._watches[task]
                    self._unwanted.add(task)

    async def _run(self) -> None:
        now, notices = self._store.monotonic, self._store.aredis.pubsub()
        busy_at = look_at = now()
        while self._watches or now() - busy_at < _IDLE_S:
            busy_at = now() if self._watches else busy_at
            if looks_at_all := now() >= look_at:
                look_at = now() + _LOOK_EVERY_S * (1 + len(self._watches) / 5000)
            try:
                with self._store.reachable():
                    await self._look(notices, at_all=looks_at_all)
                    await self._listen(notices)
                self.outage = None
            except Exception as error:
                if isinstance(error, RedisUnavailable):
                    self.outage = (self.outage[0] if self.outage else now(), error)
                else:
                    logger.exception("Could not look for results")
                await notices.aclose()
                self._subscribed, look_at = set(), -math.inf
                await asyncio.sleep(_AFTER_ERROR_S)
        self._is_running, self._subscribed, self.outage = False, set(), None
        await notices.aclose()

    async def _look(self, notices: Any, *, at_all: bool) -> None:
        """Results are read before text, so that text which is missing after that will never come."""
        due, self._due = list(self._watches.keys() if at_all else self._due & self._watches.keys()), set()
        ended: dict[str, str] = {}
        for first in range(0, len(due), _BATCH):
            batch = due[first : first + _BATCH]
            if at_all:
                ended |= await self._store.arun(self._dropped_step(batch))
            stored = await self._store.aredis.mget([result_key(task) for task in batch])
            ended |= {task: text for task, text in zip(batch, stored, strict=True) if is_final(text)}
        await self._read_text()
        for task, text in ended.items():
            for watch in self._watches.pop(task, ()):
                self._readers.pop(watch, None)
                watch.put(Ended(task, text))
        if new := [task for task in due if task in self._watches and task not in self._subscribed]:
            await notices.subscribe(*map(result_key, new))
            self._subscribed.update(new)
        unwanted = {
            task for task in (*self._unwanted, *ended) if task in self._subscribed and task not in self._watches
        }
        self._unwanted = set()
        if unwanted:
            await notices.unsubscribe(*map(result_key, unwanted))
            self._subscribed -= unwanted

    async def _read_text(self) -> None:
        """A stream has one reader as a rule. If it has more, all go on from the one that is furthest behind."""
        readers = [(self._store.key("stream", task), watch) for watch, task in self._readers.items()]
        starts = dict(sorted(((key, watch.position) for key, watch in readers), key=lambda each: each[1], reverse=True))
        if starts:
            streams = dict(await self._store.aredis.xread({key: "-".join(map(str, at)) for key, at in starts.items()}))
            for key, watch in readers:
                for entry_id, fields in streams.get(key, ()):
                    if (position := tuple(map(int, entry_id.split("-")))) > watch.position:
                        watch.position = position
                        watch.put(fields["text"])

    async def _listen(self, notices: Any) -> None:
        """Wait for a tick. A notice, and the start of a subscription, each mean that its task is worth a look."""
        if not notices.subscribed:
            await asyncio.sleep(_TICK_S)
            return
        timeout_s = _TICK_S
        while len(self._due) < _BATCH and (notice := await notices.get_message(timeout=timeout_s)):
            self._due.add(notice["channel"].removeprefix(result_key("")))
            timeout_s = 0
