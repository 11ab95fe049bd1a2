"""The threads in which async callers talk to Redis."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tokenpace.limiter.forks import reset_after_fork

T = TypeVar("T")


class RedisThreads:
    def __init__(self) -> None:
        self._reset()
        reset_after_fork(self._reset)

    def _reset(self) -> None:
        # Not the loop's own pool, which an outage of Redis would fill.
        self.pool = ThreadPoolExecutor(32, "tokenpace-aio")

    async def run(self, function: Callable[[], T], undo: Callable[[T], object] = lambda _: None) -> T:
        """Cancelling the caller does not stop the function; `undo` then gets its result."""
        future: Future[T] = self.pool.submit(function)
        try:
            return await asyncio.shield(asyncio.wrap_future(future))
        except asyncio.CancelledError:
            self.pool.submit(lambda: undo(future.result()))
            raise
