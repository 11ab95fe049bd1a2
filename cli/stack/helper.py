"""Keeps the embedded Redis, and perhaps a worker, for a bulk run. `tasks/bulk/sending/own_stack.py` is the other end.

It reads an order as one line of JSON. After that, "stop" ends the worker, and "leave" or a closed input ends it all.
"""

import json
import os
import secrets
import signal
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tokenpace.cli.stack.embedded_redis import redis_for
from tokenpace.cli.stack.processes import ask_to_stop, check_running, child_process
from tokenpace.config import Settings, TokenpaceError


def serve(order: dict[str, Any]) -> None:
    settings = Settings.model_validate(order["settings"])
    settings.set_origin(None, order["written_at"])
    stop, leave = threading.Event(), threading.Event()
    threading.Thread(target=_listen, args=[stop, leave], daemon=True).start()
    with redis_for(settings), ExitStack() as stack:
        if order["queue"] is None:
            _reply(None)
        else:
            log = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tokenpace-")), "worker.log")
            options = ["--queues", order["queue"], "-n", f"{order['name']}{os.getpid()}-{secrets.token_hex(2)}@%h"]
            worker = stack.enter_context(child_process(settings, "worker", *options, log=log))
            _reply(None)
            try:
                while not stop.wait(0.2):
                    check_running(worker, "the worker", log)
            except TokenpaceError as error:
                # Redis stays, so that the run can take its rows back.
                _reply(str(error))
            ask_to_stop(worker)
        leave.wait()


def _listen(stop: threading.Event, leave: threading.Event) -> None:
    while _read_line() == b"stop\n":
        stop.set()
    stop.set()
    leave.set()


def _read_line() -> bytes:
    # Unbuffered, since a thread that waits in a buffered read would crash the interpreter's exit.
    with open(0, "rb", buffering=0, closefd=False) as orders:
        return orders.readline()


def _reply(problem: str | None) -> None:
    with suppress(BrokenPipeError):
        os.write(1, f"{json.dumps(problem and problem[-4000:])}\n".encode())


if __name__ == "__main__":
    # Leaving by an exception still tidies up, and one that cuts a warm shutdown short kills the worker.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        if line := _read_line():
            serve(json.loads(line))
    except TokenpaceError as error:
        _reply(str(error))
