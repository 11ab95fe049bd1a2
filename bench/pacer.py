"""Whether the pacer's cost for a call grows with the callers waiting or with the calls in the window.

The cost is the scripts' time in Redis for each call granted, once a 5 s window is full and sliding. In every case more
callers wait than can book ahead, so there is a line. They wait in one process, where only the first in line asks; each
further process adds one that asks.
"""

import threading
import time

from bench.fleet import MODEL, fresh_fleet
from bench.report import publish, table

CASES = [(100, 250), (2000, 250), (2000, 1500)]


def pacer_cost(waiting: int, in_window: int) -> tuple[float, float]:
    """Microseconds of scripts, and round trips, for each call granted."""
    with fresh_fleet({}, models={MODEL: {"tpm": 100 * in_window, "window": "5s"}}) as (fleet, redis):
        granted, stop = [], threading.Event()

        def caller() -> None:
            while not stop.is_set():
                granted.append(fleet.limiter.pace(MODEL, 100))

        def sample() -> tuple[int, int, int]:
            scripts = redis.client.info("commandstats")["cmdstat_evalsha"]
            return scripts["usec"], scripts["calls"], len(granted)

        threads = [threading.Thread(target=caller) for _ in range(waiting)]
        for thread in threads:
            thread.start()
        time.sleep(6)
        before = sample()
        time.sleep(6)
        micros, trips, calls = (end - start for start, end in zip(before, sample(), strict=True))
        stop.set()
        fleet.control.set_quota(MODEL, tpm=10**12)
        for thread in threads:
            thread.join()
    return micros / calls, trips / calls


def main() -> None:
    rows = []
    for waiting, in_window in CASES:
        micros, trips = pacer_cost(waiting, in_window)
        rows.append([f"{waiting:,}", f"{in_window:,}", f"{micros:.0f}", f"{trips:.1f}"])
    publish("pacer", table(["Callers waiting", "Calls in the window", "Redis µs a call", "Round trips a call"], rows))


if __name__ == "__main__":
    main()
