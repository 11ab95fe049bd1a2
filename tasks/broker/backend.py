"""Results: Celery's own, under its own keys, so that any Celery app can read them."""

import json
from collections.abc import Callable, Collection
from typing import Any

import redis
from celery import states
from celery.app.task import Context
from celery.backends.redis import RedisBackend, ResultConsumer
from celery.result import AsyncResult

from tokenpace.limiter.forks import reset_after_fork
from tokenpace.limiter.scripts import Script, Step, ignore
from tokenpace.limiter.store import retry_while_away
from tokenpace.tasks.broker import headers
from tokenpace.tasks.broker.record import has_left, id_taken, result_key, stream_keys
from tokenpace.tasks.broker.transport import TIMEOUTS

Meta = dict[str, Any]

_STORE = Script(__file__, "store_result")


class CheckedResult(AsyncResult):  # type: ignore[misc]
    """Never gives the answer to another request than the one that was sent."""

    # Known only to the object that sending the task gave.
    fingerprint: str | None = None

    def revoke(self, *args: Any, **options: Any) -> None:
        """Celery only tells the workers that are running now."""
        super().revoke(*args, **options)
        if not self.ready():
            request = Context(id=self.id, headers={headers.REQUEST: self.fingerprint})
            self.backend.mark_as_revoked(self.id, "revoked", request=request)

    def is_foreign(self, meta: Meta) -> bool:
        return self.fingerprint is not None and meta.get(headers.REQUEST, self.fingerprint) != self.fingerprint

    def _set_cache(self, meta: Meta) -> Meta:
        if self.is_foreign(meta):
            meta = {"status": states.FAILURE, "result": id_taken(self.id), "traceback": None, "task_id": self.id}
        return dict(super()._set_cache(meta))


class _ResultListener(ResultConsumer):  # type: ignore[misc]
    def on_state_change(self, meta: Meta, message: Any) -> None:
        """A notice that was published for an earlier use of the id may still be unread. What is stored now counts."""
        waiting = [
            result for by_id in self._pending_results for result in list(by_id.get(meta.get("task_id"), {}).values())
        ]
        if any(isinstance(result, CheckedResult) and result.is_foreign(meta) for result in waiting):
            meta = self.backend.get_task_meta(meta["task_id"]) | {"task_id": meta["task_id"]}
        super().on_state_change(meta, message)


class Backend(RedisBackend):  # type: ignore[misc]
    ResultConsumer = _ResultListener
    _pending_results: Any
    _pending_messages: Any

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        reset_after_fork(self._listen_afresh)

    def on_task_call(self, producer: Any, task_id: str) -> None:
        """Subscribe to the result. With Redis away, the stock method would retry for 20 s and then advise a restart."""
        if self.app.inbox is None:
            with self.app.limiter.store.reachable():
                self.client.ping()
            super().on_task_call(producer, task_id)

    def store_result(self, *args: Any, **options: Any) -> Any:
        return self._insist(super().store_result, *args, **options)

    def on_chord_part_return(self, *args: Any, **options: Any) -> Any:
        return self._insist(super().on_chord_part_return, *args, **options)

    def mark_as_revoked(self, task_id: str, *args: Any, **options: Any) -> None:
        """Every idle worker does this for a revoked id, but a call that has left will have its answer."""
        if not has_left(self.app.limiter.store, task_id):
            super().mark_as_revoked(task_id, *args, **options)

    def fail_queued(self, task_id: str, fingerprint: str, mark: str | None, error: Exception) -> None:
        """For those who wait. Links and chords hear of it when a worker takes the task's message."""
        request = Context(id=task_id, headers={headers.REQUEST: fingerprint, headers.CUSTOMER: mark})
        self.store_result(task_id, error, states.FAILURE, request=request)

    def final_results(self, task_ids: Collection[str]) -> dict[str, Meta]:
        """Celery's records as they are stored, for those of the tasks that have ended."""
        with self.app.limiter.store.reachable():
            stored = self.app.limiter.store.redis.mget([result_key(task_id) for task_id in task_ids])
        found = {task_id: json.loads(text) for task_id, text in zip(task_ids, stored, strict=True) if text}
        return {task_id: meta for task_id, meta in found.items() if meta["status"] in states.READY_STATES}

    def forget_all(self, task_ids: Collection[str]) -> None:
        """Drop the tasks' results and streamed text, and free their ids."""
        store = self.app.limiter.store
        keys = [key for task in task_ids for key in (result_key(task), *stream_keys(store, task))]
        self._unlink([*keys, *(store.key("task-request", task) for task in task_ids)])

    def free_ids(self, task_ids: Collection[str]) -> None:
        """Let ids that have no result be used for other requests."""
        self._unlink([self.app.limiter.store.key("task-request", task) for task in task_ids])

    def _unlink(self, keys: list[str]) -> None:
        if keys:
            with self.app.limiter.store.reachable():
                self.app.limiter.store.redis.unlink(*keys)

    def _forget(self, task_id: str) -> None:
        self.forget_all([task_id])

    def _store_result(
        self, task_id: str, result: Any, state: str, traceback: Any = None, request: Any = None, **_options: Any
    ) -> Any:
        """In one script, so that an erasure cannot come between the look at what is stored and the write."""
        meta = self._get_result_meta(result, state, traceback, request) | {"task_id": task_id}
        args = {"task": task_id, "key": result_key(task_id), "result": self.encode(meta), "ttl_s": self.expires}
        self.app.limiter.store.run(Step(_STORE, args, ignore))
        return result

    def _get_result_meta(self, result: Any, state: str, traceback: Any, request: Any, **options: Any) -> Meta:
        """The customer's mark and the fingerprint go last, where `lua/lib/celery.lua` looks for them."""
        meta: Meta = super()._get_result_meta(result, state, traceback, request, **options)
        sent = getattr(request, "headers", None) or {}
        if marks := {name: sent[name] for name in (headers.CUSTOMER, headers.REQUEST) if sent.get(name)}:
            meta |= {"task_id": request.id, **marks}
        return meta

    def _maybe_resolve_from_buffer(self, result: Any) -> None:
        """What is buffered may be from an earlier use of the id. A wait begins with a look at what is stored anyway."""
        self._pending_messages.take(result.id, None)
        raise self._pending_messages.Empty

    def _insist(self, write: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """A worker waits for Redis to take a paid answer. Celery would fail the task on a full memory or disk."""

        def attempt() -> Any:
            with self.app.limiter.store.reachable():
                return write(*args, **options)

        return attempt() if self.app.inbox is None else retry_while_away(attempt)

    def _get_pool(self, **_params: Any) -> redis.ConnectionPool:
        # The stock pool raises when it is full.
        return redis.BlockingConnectionPool.from_url(
            self.app.settings.redis_address, max_connections=100, timeout=None, **TIMEOUTS
        )

    def _listen_afresh(self) -> None:
        """Celery does this only for children of multiprocessing. Others would read from the parent's socket."""
        self._pending_results = type(self._pending_results)({}, {})
        self._pending_messages = type(self._pending_messages)(self._pending_messages.maxsize)
        self.result_consumer = self.ResultConsumer(
            self, self.app, self.accept, self._pending_results, self._pending_messages
        )


def stored_error(meta: Meta) -> tuple[str, str, dict[str, Any]]:
    """The class name of a failed task's error and, for one of tokenpace's, its message and fields."""
    name, arguments = meta["result"]["exc_type"], meta["result"]["exc_message"]
    is_ours = meta["result"].get("exc_module", "").startswith("tokenpace.") and len(arguments) == 2
    return (name, arguments[0], arguments[1]) if is_ours else (name, "", {})
