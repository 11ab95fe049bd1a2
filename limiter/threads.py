"""The few threads in which async callers do what would block their event loop. No wait for a gate takes one."""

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
        self._quick = ThreadPoolExecutor(6, "tokenpace-aio")
        self._slow = ThreadPoolExecutor(4, "tokenpace-slow")
        # For what nobody waits for, and must reach Redis however long that is away.
        self.backlog = ThreadPoolExecutor(1, "tokenpace-backlog")

    def pool(self, is_slow: bool = False) -> ThreadPoolExecutor:
        """Slow work may wait for the provider, and must not keep others from Redis meanwhile."""
        return self._slow if is_slow else self._quick

    async def run(
        self, function: Callable[[], T], undo: Callable[[T], object] = lambda _: None, *, is_slow: bool = False
    ) -> T:
        """Cancelling the caller does not stop the function; `undo` then gets its result."""
        future: Future[T] = self.pool(is_slow).submit(function)
        try:
            return await asyncio.shield(asyncio.wrap_future(future))
        except asyncio.CancelledError:
            self.pool(is_slow).submit(lambda: undo(future.result()))
            raise
