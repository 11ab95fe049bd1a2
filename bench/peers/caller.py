"""One process of callers, in its limiter's environment.

It reads a job and its calls from one line, prints `ready`, reads the start and the length of the run from a second
line, and prints its figures at the end.
"""

import importlib
import itertools
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from bench.peers.adapters import Call, Job, Sender

CALLERS = 25
_TICK_S = 0.1


def loopback_only(event: str, args: tuple[Any, ...]) -> None:
    """An audit hook that keeps a peer off the network."""
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event == "socket.connect":
        host = args[1][0]
    else:
        return
    if host != "127.0.0.1":
        raise PermissionError(f"the benchmark stays on loopback, and {host!r} is not")


class Callers:
    def __init__(self, send: Sender, calls: Iterator[Call]) -> None:
        self._send, self._calls = send, calls
        self._asked: dict[int, float] = {}
        self._waits_s: list[float] = []
        self._errors: list[str] = []

    def run(self, seconds: float) -> dict[str, Any]:
        end, cpu_s, late_s = time.monotonic() + seconds, time.process_time(), 0.0
        for number in range(CALLERS):
            threading.Thread(target=self._call_until, args=(number, end), daemon=True).start()
        while (before := time.monotonic()) < end:
            time.sleep(_TICK_S)
            late_s = max(late_s, time.monotonic() - before - _TICK_S)
        # A call still held counts with its wait so far, or a starved call would never show.
        unfinished = [end - asked for asked in list(self._asked.values())]
        waits_s = [round(wait_s, 3) for wait_s in self._waits_s + unfinished]
        return {"waits_s": waits_s, "errors": self._errors[:], "cpu_s": time.process_time() - cpu_s, "late_s": late_s}

    def _call_until(self, number: int, end: float) -> None:
        while (asked := time.monotonic()) < end:
            call = next(self._calls)
            self._asked[number] = asked
            try:
                started = self._send(call)
                self._waits_s.append(started - asked)
            except Exception as error:  # noqa: BLE001 - a limiter's failure is a result, and is reported
                traceback.print_exc()
                self._errors.append(type(error).__name__)
                started = time.monotonic()
            del self._asked[number]
            # A refused call keeps its caller as long as an answer would, so a 429 does not change what is sent next.
            time.sleep(max(started + call.answer_s - time.monotonic(), 0))


def main() -> None:
    sys.addaudithook(loopback_only)
    replies, sys.stdout = sys.stdout, sys.stderr
    fields, calls = json.loads(input())
    job = Job(**fields)
    send = importlib.import_module(f"bench.peers.adapters.{job.adapter}").connect(job)
    callers = Callers(send, itertools.cycle([Call(*call) for call in calls]))
    print("ready", file=replies, flush=True)
    start, seconds = json.loads(input())
    time.sleep(max(start - time.time(), 0))
    print(json.dumps(callers.run(seconds)), file=replies, flush=True)
    # An orderly exit would wait for the callers that are still held.
    os._exit(0)


if __name__ == "__main__":
    main()
