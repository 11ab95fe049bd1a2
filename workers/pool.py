"""The worker's pool: a call is a coroutine on the background loop, so one that waits takes no thread.

Celery's own handling of a task's end is blocking code. It runs on a few threads, once the call has its outcome.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from billiard.einfo import ExceptionInfo
from celery.concurrency.base import BasePool

from tokenpace.limiter.store.background import spawn
from tokenpace.tasks.celery.task import InferTask

_ENDING_THREADS = 4
# For tasks that are not calls, such as Celery's own for chords.
_OTHER_THREADS = 64

Callback = Callable[..., object]


class AsyncioPool(BasePool):  # type: ignore[misc]
    """The inbox fetches no more than `limit` tasks, so the pool need not count them."""

    signal_safe = False

    def on_start(self) -> None:
        self._ending = ThreadPoolExecutor(_ENDING_THREADS, "tokenpace-ending")
        self._others = ThreadPoolExecutor(_OTHER_THREADS, "tokenpace-task")

    def on_apply(
        self,
        target: Callback,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        accept_callback: Callback,
        callback: Callback,
        error_callback: Callback,
        **_options: Any,
    ) -> None:
        """`target` is Celery's tracer, which runs the task, stores its result and sends what is linked to it."""

        def accept() -> None:
            accept_callback(os.getpid(), time.monotonic())

        def trace() -> None:
            try:
                callback(target(*args, **kwargs))
            except Exception:  # noqa: BLE001 - Celery logs it and fails the task
                error_callback(ExceptionInfo())

        async def call_and_trace() -> None:
            await task.call(sent, body[2])
            self._ending.submit(trace)

        name, _, sent, body, *_ = args
        if isinstance(task := self.app.tasks[name], InferTask):
            accept()
            spawn(call_and_trace())
        else:
            self._others.submit(lambda: (accept(), trace()))  # type: ignore[func-returns-value]

    def on_stop(self) -> None:
        """Waiting tasks go back to the broker, and calls in flight finish."""
        self.app.inbox.drain()
