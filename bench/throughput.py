"""What the gates cost a worker and Redis.

- Calls a second with the quota out of the way: one worker drains a queued backlog against a stand-in that answers at
  once. The baseline (bench/bare.py) is a stock Celery task that makes the same SDK call and stores a result, on the
  threads pool with late acks and events on. They run in turn, and the median of each is taken.
- Redis's time for a call is its process's CPU time over the same runs: the gates, the broker, events and the result,
  but not queueing the task, reading its result or waiting at the pacer.
- Memory is the worker's peak with 1,000 calls in flight, with scikit-learn loaded for the refit.
- A default worker meets 4M TPM of 2,000-token calls that take 10 s, measured for 75 s from the first call.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from bench import bare
from bench.fleet import MODEL, fresh_fleet, memory_mb
from bench.report import publish, table
from bench.servers import RedisServer, wait_for
from tokenpace.standin import summarize

PROMPT = "The tide ran out far off the old bay, and the boats lay on the sand. " * 30
UNLIMITED = {MODEL: {"tpm": 10**12}}
CALLS, WARM_UP, ROUNDS = 5000, 1000, 3


def drain(redis: RedisServer, start_worker: Callable[[], object]) -> tuple[float, float]:
    """Results stored a second after the warm-up, and microseconds of Redis's CPU for each."""

    def reach(results: int) -> tuple[float, float, int]:
        while (count := redis.client.info("commandstats").get("cmdstat_setex", {"calls": 0})["calls"]) < results:
            time.sleep(0.1)
        cpu = redis.client.info("cpu")
        return time.monotonic(), cpu["used_cpu_sys"] + cpu["used_cpu_user"], count

    start_worker()
    seconds, cpu_s, calls = (end - start for start, end in zip(reach(WARM_UP), reach(CALLS - 600), strict=True))
    return calls / seconds, cpu_s / calls * 1e6


def infer_rate() -> tuple[float, float]:
    with fresh_fleet({}, models=UNLIMITED) as (fleet, redis):
        for _ in range(CALLS):
            fleet.infer.delay(PROMPT, customer="ada")
        return drain(redis, fleet.add_workers)


def bare_rate() -> tuple[float, float]:
    with fresh_fleet({}) as (fleet, redis), bare.make_app(redis.url) as app:
        for _ in range(CALLS):
            app.send_task("bare.generate", [MODEL, PROMPT])
        command = [sys.executable, "-m", "bench.bare", redis.url, fleet.standin.url]
        options = {"cwd": Path(__file__).parent.parent, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return drain(redis, lambda: fleet.workers.append(subprocess.Popen(command, **options)))


def thousand_in_flight() -> tuple[int, float]:
    with fresh_fleet({}, models=UNLIMITED) as (fleet, _):
        [worker] = fleet.add_workers(1, "--concurrency", "1000")
        for size in range(1, 200):
            fleet.infer.delay(PROMPT[: 10 * size])
        wait_for(lambda: "sklearn" in Path(f"/proc/{worker.pid}/maps").read_text(), what="the refit")
        fleet.standin.configure(latency_s=15)
        for _ in range(2000):
            fleet.infer.delay(PROMPT * 4)
        wait_for(fleet.settled, 120)
        return fleet.standin.stats().peak_in_flight, memory_mb(worker.pid, "VmHWM")


def default_worker_fill() -> tuple[float, int]:
    tpm, seconds = 4_000_000, 75
    with fresh_fleet({"quota": {"tpm": tpm}, "latency_s": 10}, models={MODEL: {"tpm": tpm}}) as (fleet, _):
        for _ in range(3000):
            fleet.infer.apply_async([f"{PROMPT * 4}[[input=2000]]"], ignore_result=True)
        fleet.add_workers()
        time.sleep(seconds + 3)
        summary = summarize(fleet.standin.log(), tpm, seconds)
    return summary.used, summary.refused


def main() -> None:
    runs = [(*infer_rate(), *bare_rate()) for _ in range(ROUNDS)]
    ours, our_redis_us, theirs, their_redis_us = map(statistics.median, zip(*runs, strict=True))
    ratios = ", ".join(f"{run[0] / run[2]:.2f}" for run in runs)
    in_flight, peak_mb = thousand_in_flight()
    used, refused = default_worker_fill()
    rows = [
        ["Calls a second, `infer` / bare task", f"{ours:.0f} / {theirs:.0f} = {ours / theirs:.2f} (rounds: {ratios})"],
        ["Redis CPU for a call, `infer` / bare task", f"{our_redis_us:.0f} µs / {their_redis_us:.0f} µs"],
        ["Calls a second that fill one Redis core", f"{1e6 / our_redis_us:,.0f}"],
        [f"Worker's peak memory, {in_flight:,} calls in flight", f"{peak_mb:.0f} MB"],
        ["One default worker on 4M TPM of 10 s calls", f"{used:.1%} of the quota, {refused} 429s"],
    ]
    publish("throughput", table(["Measure", "Result"], rows))


if __name__ == "__main__":
    main()
