"""Results: Celery's own, under its own keys, so that any Celery app can read them."""

import json
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

import redis
from celery import states
from celery.app.task import Context
from celery.backends.redis import RedisBackend

from tokenpace.limiter.forks import reset_after_fork
from tokenpace.limiter.redis_connections import blocking_pool
from tokenpace.limiter.scripts import Script, Step, ignore
from tokenpace.limiter.store import retry_while_away
from tokenpace.tasks.broker import headers
from tokenpace.tasks.broker.flows import stock_lists
from tokenpace.tasks.broker.memory import as_stored, result_dropped
from tokenpace.tasks.broker.receipts import Receipts
from tokenpace.tasks.broker.record import has_left, result_key, stream_keys
from tokenpace.tasks.broker.results import Meta, ResultListener, is_whole, note_earlier_read
from tokenpace.tasks.broker.transport import TIMEOUTS

_STORE, _FORGET, _FIND_DROPPED = (Script(__file__, name) for name in ("store_result", "forget", "find_dropped"))
_BATCH = 500


class Backend(RedisBackend):  # type: ignore[misc]
    ResultConsumer = ResultListener
    _pending_results: Any
    _pending_messages: Any

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        reset_after_fork(self._listen_afresh)

    @cached_property
    def receipts(self) -> Receipts:
        return Receipts(self.app.limiter.store, self.app.settings)

    def note_read(self, task_id: str, meta: Meta | None) -> None:
        """The caller has been given this result, so Redis may drop it when it needs the room."""
        if self.app.inbox is None and meta and is_whole(meta):
            self.receipts.add(task_id)

    def iter_native(self, result: Any, *args: Any, **options: Any) -> Iterator[tuple[str, Any]]:
        """How a group's results are read."""
        failed = set()
        for task_id, meta in super().iter_native(result, *args, **options):
            if isinstance(meta, dict):
                self.note_read(task_id, meta)
                if meta["status"] != states.SUCCESS:
                    failed.add(task_id)
            yield task_id, meta
        # What led up to a failure may still be wanted.
        succeeded = [member for member in result.results if member.id not in failed]
        note_earlier_read(self, succeeded if failed else [result, *succeeded])

    def long_dropped(self, task_ids: list[str]) -> dict[str, Meta]:
        """An error for each of the tasks whose result was dropped, and of which Redis has nothing left."""
        stock = stock_lists(self.app.settings.prefix)
        args = {"tasks": task_ids, "result_prefix": result_key(""), "ttl_s": self.expires, "stock": stock}
        found = self.app.limiter.store.run(Step(_FIND_DROPPED, args, dict))["tasks"]
        failure = {"status": states.FAILURE, "result": as_stored(result_dropped()), "traceback": None}
        return {task_id: failure | {"task_id": task_id} for task_id in found}

    def on_task_call(self, producer: Any, task_id: str) -> None:
        """Celery would subscribe here, and Redis would keep a copy of each answer until the sender next waited."""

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
        store, every = self.app.limiter.store, list(task_ids)
        self.receipts.withdraw(every)
        for first in range(0, len(every), _BATCH):
            tasks = every[first : first + _BATCH]
            keys = [key for task in tasks for key in (result_key(task), *stream_keys(store, task))]
            keys += [store.key("task-request", task) for task in tasks]
            store.run(Step(_FORGET, {"tasks": tasks, "result_prefix": result_key(""), "keys": keys}, ignore))

    def free_ids(self, task_ids: Collection[str]) -> None:
        """Let ids that have no result be used for other requests."""
        if keys := [self.app.limiter.store.key("task-request", task) for task in task_ids]:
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
        if state == states.FAILURE and stored_error(meta)[2].get("kind") == "reader_left":
            args["is_unwanted"] = True
        self.app.limiter.store.chain(Step(_STORE, args, ignore), can_wait=True)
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
        self.result_consumer.catch_up()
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
        return blocking_pool(self.app.settings, max_connections=100, timeout=None, **TIMEOUTS)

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
