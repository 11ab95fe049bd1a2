"""The background event loop: one thread in each process, on which every call waits for Redis and the provider.

Threads and other event loops hand it a coroutine and wait for the result. The code of a call is therefore written once,
needs no locks, and goes on to record its charge after its caller has given up.
"""

import asyncio
import atexit
import contextlib
import ctypes
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from tokenpace.config import TokenpaceError
from tokenpace.limiter.store.forks import reset_all
from tokenpace.limiter.store.threads import await_future, gevent_monkey, start_thread, unpatched, wait_for_future

logger = logging.getLogger(__name__)

T = TypeVar("T")

# How long a caller that gives up waits for its call to be charged and its hold to be freed.
_CLEAN_UP_S = 2.0
# How long a process that is ending waits for Redis to take the charges that it still owes.
_EXIT_WAIT_S = 600.0
_WAITING_TO_EXIT = "Waiting for Redis to record the last charges before exiting"


class _Background:
    """The loop, and everything that holds a socket on it."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop
        self._make_loop = _loop_factory()
        self.callers_hub = sys.modules["gevent"].get_hub() if gevent_monkey() else None
        self.thread_id: int | None = None
        # A loop keeps only weak references to its tasks. Each maps to whether the process's exit waits for it.
        self.tasks: dict[asyncio.Task[Any], bool] = {}
        self.awaited_at_exit: set[asyncio.Task[Any]] = set()
        self.jobs: set[Job[Any]] = set()
        self.shared: dict[Hashable, Any] = {}
        self.stopped: Future[None] = Future()
        has_loop = unpatched("allocate_lock")()
        has_loop.acquire()
        start_thread(lambda: self._run(has_loop.release))
        has_loop.acquire()

    def _run(self, on_ready: Callable[[], object]) -> None:
        """The loop is made here, since under gevent it belongs to the thread that makes it."""
        try:
            self.thread_id, self.loop = threading.get_native_id(), self._make_loop()
        finally:
            on_ready()
        self.loop.run_forever()
        self.stopped.set_result(None)


_lock = threading.RLock()
_background: _Background | None = None
_is_exiting = False


def _current() -> _Background:
    global _background
    if _background is None:
        with _lock:
            _background = _background or _Background()
    return _background


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop]:
    """uvloop is faster, and needs far less memory for a TLS connection.

    It cannot run gevent's patched sockets, and it crashes if it is still running when the interpreter ends.
    """
    if gevent_monkey() or _is_exiting:
        return asyncio.new_event_loop
    import uvloop

    return uvloop.new_event_loop


class Job(Generic[T]):
    """A coroutine that another thread has started on the background loop.

    `future` is done only once the coroutine has ended, so it also shows when a cancelled one has cleaned up.
    """

    def __init__(
        self,
        coroutine: Coroutine[Any, Any, T],
        undo: Callable[[T], Awaitable[object]] | None = None,
        *,
        is_owed: bool = False,
    ) -> None:
        """`undo` gets the result if the job is cancelled too late to stop it. One that `is_owed` cannot be stopped."""
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()
        self._background, self._undo = _current(), undo
        self._task: asyncio.Task[T] | None = None
        self._can_cancel = not is_owed
        self._background.loop.call_soon_threadsafe(self._start, coroutine)

    def result(self) -> T:
        """Block until the job ends. An interruption, such as Ctrl-C or a time limit, cancels it and is raised."""
        try:
            wait_for_future(self.future)
        except BaseException:
            self.stop()
            raise
        return self.future.result()

    async def aresult(self) -> T:
        """As `result`, for a coroutine on another loop."""
        try:
            await await_future(self.future)
        except asyncio.CancelledError:
            await self.astop()
            raise
        return self.future.result()

    def stop(self) -> None:
        """Cancel the job, and wait briefly for it to clean up. The garbage collector may call this in any thread."""
        if self.cancel() and threading.get_native_id() != self._background.thread_id:
            wait_for_future(self.future, _CLEAN_UP_S)

    async def astop(self) -> None:
        if self.cancel():
            await await_future(self.future, _CLEAN_UP_S)

    def cancel(self) -> bool:
        """Ask the job to stop. In a forked child this gives False, and leaves the parent's job alone."""
        if self._background is not _background:
            return False
        self._background.loop.call_soon_threadsafe(self._cancel)
        return True

    def check_process(self) -> None:
        if self._background is not _background:
            raise TokenpaceError("this stream was opened before a fork, and only the parent process can read it")

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._background.jobs.add(self)
        self._task = self._background.loop.create_task(coroutine)
        self._task.add_done_callback(self._end)

    def _cancel(self) -> None:
        if self._task is None or not self._can_cancel:
            return
        self._can_cancel = False
        if not self._task.cancel() and self._undo and not self._task.cancelled() and not self._task.exception():
            spawn(self._undone(self._undo, self._task.result()), is_owed=True)

    async def _undone(self, undo: Callable[[T], Awaitable[object]], result: T) -> None:
        await undo(result)

    def _end(self, task: asyncio.Task[T]) -> None:
        self._background.jobs.discard(self)
        if task.cancelled():
            self.future.set_exception(TokenpaceError("the call was stopped"))
        elif (error := task.exception()) is not None:
            self.future.set_exception(error)
        else:
            self.future.set_result(task.result())


def run(coroutine: Coroutine[Any, Any, T], undo: Callable[[T], Awaitable[object]] | None = None) -> T:
    """Run a coroutine on the background loop, and block until it ends."""
    return Job(coroutine, undo).result()


async def arun(coroutine: Coroutine[Any, Any, T], undo: Callable[[T], Awaitable[object]] | None = None) -> T:
    """As `run`, for a coroutine on another loop. It takes no thread while it waits."""
    return await Job(coroutine, undo).aresult()


def spawn(coroutine: Coroutine[Any, Any, T], *, is_owed: bool = False) -> asyncio.Task[T]:
    """Start a task from the background loop itself. The process's exit waits for one that `is_owed`."""
    background = _current()
    task = background.loop.create_task(coroutine)
    background.tasks[task] = is_owed
    task.add_done_callback(background.tasks.pop)
    return task


def spawn_before_exit(coroutine: Coroutine[Any, Any, object]) -> None:
    """Start a task that may take long, and that the process must not end without.

    A child of `multiprocessing` runs no exit handlers, but it does wait for threads that are not daemons.
    """
    background = _current()
    if not background.awaited_at_exit:
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=_delay_exit, args=[background], name="tokenpace-exit", daemon=False).start()
    background.awaited_at_exit.add(task := spawn(coroutine, is_owed=True))
    task.add_done_callback(background.awaited_at_exit.discard)


def _delay_exit(background: _Background) -> None:
    """Run until those tasks have ended, or until the main thread has been over for the longest wait."""
    gives_up_at = math.inf
    while time.monotonic() < gives_up_at:
        time.sleep(0.1)
        if not background.awaited_at_exit:
            return
        if gives_up_at == math.inf and not threading.main_thread().is_alive():
            logger.warning(_WAITING_TO_EXIT)
            gives_up_at = time.monotonic() + _EXIT_WAIT_S
    for task in list(background.awaited_at_exit):
        background.loop.call_soon_threadsafe(task.cancel)


async def see_through(coroutine: Coroutine[Any, Any, T]) -> T:
    """Await work that must not be left half done. A cancellation takes effect once the work has ended."""
    task = spawn(coroutine, is_owed=True)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise


def call_soon(function: Callable[..., object], *args: object) -> None:
    """Have the background loop call a function. Any thread may do this."""
    if not sys.is_finalizing():
        _current().loop.call_soon_threadsafe(function, *args)


def shared(key: Hashable, make: Callable[[], T]) -> T:
    """The process's one object under this key, such as a pool of connections. A forked child makes its own."""
    objects = _current().shared
    if key not in objects:
        objects.setdefault(key, make())
    found: T = objects[key]
    return found


def callers_hub() -> Any:
    """Under gevent, the hub of the thread that the callers run in. Otherwise None."""
    return _current().callers_hub


async def _wind_up(background: _Background) -> None:
    """Stop the calls whose callers are gone, wait until all that they cost is recorded, and stop the loop."""
    for job in list(background.jobs):
        job.cancel()
    began_at, has_warned = time.monotonic(), False
    try:
        while (background.jobs or any(background.tasks.values())) and time.monotonic() < began_at + _EXIT_WAIT_S:
            if not has_warned and (has_warned := time.monotonic() - began_at > _CLEAN_UP_S):
                logger.warning(_WAITING_TO_EXIT)
            await asyncio.sleep(0.01)
        for resource in list(background.shared.values()):
            if close := getattr(resource, "aclose", None):
                await close()
    finally:
        background.loop.stop()


@atexit.register
def _at_exit() -> None:
    """An exit handler of the program's own may still make calls afterwards, and gets a new loop."""
    global _is_exiting
    _is_exiting = True
    if (background := _background) is not None:
        call_soon(lambda: spawn(_wind_up(background)))
        wait_for_future(background.stopped)
        _start_afresh()
        reset_all()


def _start_afresh() -> None:
    """Leave the loop behind, and keep it from ever being finalised.

    In a forked child, that would close connections and settle calls that the parent is still using.
    """
    global _background, _lock
    if _background is not None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_background))
    _background, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_start_afresh)
