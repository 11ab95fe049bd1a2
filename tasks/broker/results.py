"""The caller's side of a result: waiting for it, and noting that it has been read."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from celery import states
from celery.app.task import Context
from celery.backends.redis import ResultConsumer
from celery.result import AsyncResult

from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.tasks.broker import headers
from tokenpace.tasks.broker.memory import WORKERS_WAIT, redis_memory
from tokenpace.tasks.broker.record import id_taken

logger = logging.getLogger(__name__)

Meta = dict[str, Any]

# How often a caller that hears nothing looks for itself, and at how many tasks in one go.
_LOOK_EVERY_S, _LOOK_BATCH = 2.0, 500


def is_whole(meta: Meta) -> bool:
    """Whether this is the final result that is stored, with no vectors still to be fetched."""
    result = meta.get("result")
    lacks_vectors = isinstance(result, dict) and result.get("embeddings", ()) is None
    return meta["status"] in states.READY_STATES and not lacks_vectors and "is_foreign" not in meta


class CheckedResult(AsyncResult):  # type: ignore[misc]
    """Never gives the answer to another request than the one that was sent."""

    # Known only to the object that sending the task gave.
    fingerprint: str | None = None
    _is_noted = False
    _look_at: float | None = None

    def get(self, *args: Any, **options: Any) -> Any:
        try:
            return super().get(*args, **options)
        finally:
            self.note_read()

    def wait(self, *args: Any, **options: Any) -> Any:
        return self.get(*args, **options)

    @property
    def result(self) -> Any:
        value = super().result
        self.note_read()
        return value

    info = result

    def note_read(self) -> None:
        """Asking only for the state is not reading. The earlier tasks of a chain or chord are read with its last."""
        if self._is_noted or not (self._cache and is_whole(self._cache)):
            return
        self._is_noted = True
        self.backend.note_read(self.id, self._cache)
        if self._cache["status"] == states.SUCCESS:
            note_earlier_read(self.backend, [self])

    def revoke(self, *args: Any, **options: Any) -> None:
        """Celery only tells the workers that are running now."""
        super().revoke(*args, **options)
        if not self.ready():
            request = Context(id=self.id, headers={headers.REQUEST: self.fingerprint})
            self.backend.mark_as_revoked(self.id, "revoked", request=request)

    def is_foreign(self, meta: Meta) -> bool:
        return self.fingerprint is not None and meta.get(headers.REQUEST, self.fingerprint) != self.fingerprint

    def _get_task_meta(self) -> Meta:
        """To Celery, a task with no result is pending for ever."""
        meta: Meta = super()._get_task_meta()
        if meta["status"] == states.PENDING:
            now = time.monotonic()
            # A task that was just sent is spared the round trip.
            self._look_at = self._look_at or now + (_LOOK_EVERY_S if self.fingerprint else 0)
            if now >= self._look_at:
                self._look_at = now + _LOOK_EVERY_S
                with suppress(RedisUnavailable):
                    if dropped := self.backend.long_dropped([self.id]).get(self.id):
                        return dict(self._maybe_set_cache(self.backend.meta_from_decoded(dropped)))
        return meta

    def _set_cache(self, meta: Meta) -> Meta:
        if self.is_foreign(meta):
            error = id_taken(self.id)
            meta = {
                "status": states.FAILURE,
                "result": error,
                "traceback": None,
                "task_id": self.id,
                "is_foreign": True,
            }
        return dict(super()._set_cache(meta))


def note_earlier_read(backend: Any, results: Iterable[Any]) -> None:
    """For every task that had to end before these could start, however chains and groups are nested."""
    earlier = list(_earlier(results))
    with suppress(RedisUnavailable):
        for first in range(0, len(earlier), _LOOK_BATCH):
            for task_id, meta in backend.final_results(earlier[first : first + _LOOK_BATCH]).items():
                backend.note_read(task_id, meta)


def _earlier(results: Iterable[Any]) -> Iterator[str]:
    pending, seen = [getattr(result, "parent", None) for result in results], set()
    while pending:
        if (node := pending.pop()) is None or id(node) in seen:
            continue
        seen.add(id(node))
        pending += [getattr(node, "parent", None), *getattr(node, "results", ())]
        if not hasattr(node, "results"):
            yield node.id


class ResultListener(ResultConsumer):  # type: ignore[misc]
    _look_at = 0.0
    _is_held_up = False

    def on_wait_for_pending(self, *args: Any, **options: Any) -> None:
        self._look_at = self._look_at or time.monotonic() + _LOOK_EVERY_S
        super().on_wait_for_pending(*args, **options)

    def catch_up(self) -> None:
        """Read what has come. Celery reads only while it waits, and Redis keeps in memory whatever is left unread."""
        with self._locked():
            while self._pubsub and not self._socket_waiter and self._drain_one(self._pubsub, 0):
                pass

    def drain_events(self, timeout: float | None = None) -> None:
        """A notice can be lost in a failover, and none comes for a result that was dropped."""
        super().drain_events(timeout)
        if time.monotonic() < self._look_at:
            return
        waiting = [task_id for by_id in self._pending_results for task_id in list(by_id)]
        self._look_at = time.monotonic() + _LOOK_EVERY_S * (1 + len(waiting) / 10_000)
        with suppress(RedisUnavailable):
            for first in range(0, len(waiting), _LOOK_BATCH):
                batch = waiting[first : first + _LOOK_BATCH]
                for task_id, meta in (self.backend.long_dropped(batch) | self.backend.final_results(batch)).items():
                    with self._locked():
                        self.on_state_change(self.backend.meta_from_decoded(meta) | {"task_id": task_id}, None)
            self._warn_if_held_up()

    def _warn_if_held_up(self) -> None:
        """It is no error, since another process may be about to read the results that are in the way."""
        store, was_held_up = self.app.limiter.store, self._is_held_up
        # Sampling the keys is the slow part, so it is left for a Redis that is nearly full.
        is_full = redis_memory(store, sampled_keys=0).room_bytes(WORKERS_WAIT) < 0
        self._is_held_up = is_full and (was_held_up or redis_memory(store).is_holding_workers)
        if self._is_held_up and not was_held_up:
            logger.warning("Workers take no tasks while unread results fill Redis; get() or forget() earlier results")

    def on_state_change(self, meta: Meta, message: Any) -> None:
        """A notice that was published for an earlier use of the id may still be unread. What is stored now counts."""
        waiting = [
            result for by_id in self._pending_results for result in list(by_id.get(meta.get("task_id"), {}).values())
        ]
        if any(isinstance(result, CheckedResult) and result.is_foreign(meta) for result in waiting):
            meta = self.backend.get_task_meta(meta["task_id"]) | {"task_id": meta["task_id"]}
        super().on_state_change(meta, message)
