"""Waiting in a thread or in a coroutine, for the same code.

Work that may have to wait is a generator which yields a `Pause` where it would sleep. Closing it abandons the work.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from typing import NamedTuple, TypeVar

from tokenpace.limiter.threads import RedisThreads

T = TypeVar("T")


class Pause(NamedTuple):
    seconds: float
    ends_on_wake: bool = False
    # What follows may wait for more than Redis, so it must not take one of the threads that are kept for that.
    then_slow: bool = False


Wake = Callable[[], None]
Waiting = Generator[Pause, None, T]


def wait_in_thread(begin: Callable[[Wake], Waiting[T]]) -> T:
    woken = threading.Event()
    with contextlib.closing(begin(woken.set)) as work:
        while isinstance(reached := _advance(work), Pause):
            if reached.ends_on_wake:
                woken.wait(reached.seconds)
                woken.clear()
            elif reached.seconds:
                time.sleep(reached.seconds)
        return reached


async def wait_in_coroutine(
    begin: Callable[[Wake], Waiting[T]],
    threads: RedisThreads,
    undo: Callable[[T], object],
    *,
    starts_slow: bool = False,
) -> T:
    """A thread is taken only between pauses. If the work ends after a cancellation, `undo` gets its result."""
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        # The loop may have closed.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(woken.set)

    def abandon(last: Future[Pause | T]) -> None:
        wait([last])
        if last.exception() is None and not isinstance(reached := last.result(), Pause):
            undo(reached)
        work.close()

    work, pool = begin(wake), threads.pool(starts_slow)
    while True:
        advancing = pool.submit(_advance, work)
        try:
            if not isinstance(reached := await asyncio.shield(asyncio.wrap_future(advancing)), Pause):
                return reached
            pool = threads.pool(reached.then_slow)
            if reached.ends_on_wake:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(woken.wait(), reached.seconds)
                woken.clear()
            elif reached.seconds:
                await asyncio.sleep(reached.seconds)
        except asyncio.CancelledError:
            pool.submit(abandon, advancing)
            raise


def _advance(work: Waiting[T]) -> Pause | T:
    try:
        return next(work)
    except StopIteration as end:
        result: T = end.value
        return result
