"""A run's tasks in Redis. Every method raises `RedisUnavailable` in an outage, and is safe to repeat but `send`."""

import json
from collections.abc import Collection, Iterable
from typing import Any

from tokenpace.tasks.application import App
from tokenpace.tasks.bulk.source import Row
from tokenpace.tasks.request import SHARE_HEADER, Request
from tokenpace.tasks.task import TASK_NAME

_FINAL = {"SUCCESS", "FAILURE", "REVOKED"}


class Remote:
    def __init__(self, app: App, request: Request, run_id: str, queue: str) -> None:
        self._app, self._store, self._run_id, self._queue = app, app.limiter.store, run_id, queue
        self._keywords = {name: getattr(request, name) for name in ("model", "customer", "entitlement", "lane")}
        self.broker = app.flows
        self.flow = request.flow(queue, run_id).name

    def send(self, task_id: str, row: Row) -> None:
        with self._store.reachable():
            self._app.send_task(
                TASK_NAME,
                [row.contents],
                self._keywords | {"config": row.config or None},
                task_id=task_id,
                queue=self._queue,
                # The option keeps this process from subscribing to the result; the header has it stored anyway.
                ignore_result=True,
                headers={SHARE_HEADER: self._run_id, "ignore_result": False},
                retry=False,
            )

    def results(self, task_ids: Collection[str]) -> dict[str, dict[str, Any]]:
        """Celery's own records, for the tasks that have ended."""
        with self._store.reachable():
            stored = self._store.redis.mget(self._result_keys(task_ids))
        found = {task_id: json.loads(text) for task_id, text in zip(task_ids, stored, strict=True) if text}
        return {task_id: meta for task_id, meta in found.items() if meta["status"] in _FINAL}

    def forget(self, task_ids: Collection[str]) -> None:
        if task_ids:
            with self._store.reachable():
                self._store.redis.unlink(*self._result_keys(task_ids))

    def _result_keys(self, task_ids: Iterable[str]) -> list[bytes]:
        return [self._app.backend.get_key_for_task(task_id) for task_id in task_ids]
