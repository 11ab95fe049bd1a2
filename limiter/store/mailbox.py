"""Handing items from the background loop to a caller that waits for them."""

import math
from collections import deque
from concurrent.futures import Future
from typing import Generic, TypeVar

from tokenpace.limiter.store.threads import await_future, wait_for_future

T = TypeVar("T")


class Mailbox(Generic[T]):
    """Items on their way from the background loop to one reader, which may be a thread or a coroutine on any loop."""

    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self.is_closed = False
        self._change: Future[None] | None = None

    def put(self, item: T) -> None:
        self.items.append(item)
        self._wake()

    def close(self) -> None:
        self.is_closed = True
        self._wake()

    def wait(self, timeout_s: float = math.inf) -> None:
        """Block until there is an item, the mailbox is closed, or the time is up."""
        while (change := self._next_change()) is not None:
            wait_for_future(change, timeout_s)
            if not change.done():
                return

    async def await_more(self, timeout_s: float = math.inf) -> None:
        while (change := self._next_change()) is not None:
            await await_future(change, timeout_s)
            if not change.done():
                return

    def _next_change(self) -> Future[None] | None:
        """The future is in place before the second look, so an item that comes in between cannot be missed."""
        if self.items or self.is_closed:
            return None
        self._change = change = Future[None]()
        return None if self.items or self.is_closed else change

    def _wake(self) -> None:
        if (change := self._change) is not None and not change.done():
            change.set_result(None)
