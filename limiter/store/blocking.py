"""Blocking work, which a coroutine hands to a thread so that it holds up no other call."""

import asyncio
import contextvars
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tokenpace.limiter.store.background import callers_hub, shared
from tokenpace.limiter.store.threads import start_thread

T = TypeVar("T")

_MOST_OFFLOADED = 4


async def offload(function: Callable[[], T], *, when: bool = True) -> T:
    """Run CPU-heavy work in a thread, a few at a time, so that it holds up no other call. Light work runs in place."""
    if not when:
        return function()
    async with shared("offload", lambda: asyncio.Semaphore(_MOST_OFFLOADED)):
        return await in_thread(function)


def in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Run blocking work in a thread of its own, which cannot delay the process's exit if it hangs."""
    future: Future[T] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:  # noqa: BLE001 - whoever awaits the future gets it
                future.set_exception(error)

    start_blocking(work)
    return asyncio.wrap_future(future)


def start_blocking(work: Callable[[], object]) -> None:
    """Start blocking work in a new thread.

    Under gevent it is a greenlet beside the callers, since only their thread may use the sockets in Redis's pool.
    """
    if (hub := callers_hub()) is None:
        start_thread(work)
    else:
        hub.loop.run_callback_threadsafe(sys.modules["gevent"].spawn, work)


async def in_redis_thread(function: Callable[[], T], undo: Callable[[T], object] = lambda _: None) -> T:
    """Run a blocking Redis operation for a coroutine on any loop. If that is cancelled, `undo` gets the result."""
    # The loop's own pool is the program's, and an outage of Redis would fill it.
    pool = shared("redis threads", lambda: ThreadPoolExecutor(6, "tokenpace-aio"))
    future = pool.submit(contextvars.copy_context().run, function)
    try:
        return await asyncio.shield(asyncio.wrap_future(future))
    except asyncio.CancelledError:
        pool.submit(lambda: undo(future.result()))
        raise
