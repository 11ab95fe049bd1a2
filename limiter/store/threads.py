"""Starting a thread and waiting for another, in ways that also work once gevent has patched the process."""

import _thread
import asyncio
import contextlib
import math
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


def gevent_monkey() -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey if monkey and monkey.is_module_patched("socket") else None


def start_thread(function: Callable[[], object]) -> None:
    """Start a real daemon thread. In a greenlet, the loop would seem to be running in all the other greenlets too."""
    unpatched("start_new_thread")(function, ())


def unpatched(name: str) -> Any:
    """A function of `_thread`, as it was before gevent replaced it."""
    monkey = gevent_monkey()
    return monkey.get_original("_thread", name) if monkey else getattr(_thread, name)


def wait_for_future(future: Future[Any], timeout_s: float = math.inf) -> None:
    """Block until the future is done or the time is up. Under gevent, the other greenlets go on running."""
    if gevent_monkey():
        gevent = sys.modules["gevent"]
        done, hub_loop = gevent.event.Event(), gevent.get_hub().loop
        future.add_done_callback(lambda _: hub_loop.run_callback_threadsafe(done.set))
        # Without a timer, gevent would take a wait that only another thread can end for a deadlock.
        done.wait(min(timeout_s, 10**9))
        return
    lock = threading.Lock()
    lock.acquire()
    future.add_done_callback(lambda _: lock.release())
    lock.acquire(timeout=-1 if timeout_s == math.inf else max(timeout_s, 0))


async def await_future(future: Future[Any], timeout_s: float = math.inf) -> None:
    """As `wait_for_future`, on any event loop. Cancelling the wait leaves the future alone."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        # The waiting loop may have closed meanwhile.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(wake)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None if timeout_s == math.inf else timeout_s):
            await done.wait()
