"""What the gates cost a worker and Redis.

- Calls a second with the quota out of the way: one worker drains a backlog of prompts of varied sizes, for twenty
  customers under a hard limit, against a stand-in that answers in 50 ms. The baseline (bench/bare.py) is a stock Celery
  task that makes the same SDK call and stores a result, on the threads pool with late acks and events on, at the best
  of four thread counts. They run in turn, and the median of each is taken.
- The same with a chat's history and a config that differs for each call, and then with an agent's turn: a function's
  call and result in the history, and a tool that differs for each call. The last is the worst case, since a worker can
  skip none of the SDK's conversion.
- Redis's and the worker's time for a call are their processes' CPU time over the same runs: the gates, the broker,
  events and the result, but not queueing the task, reading its result or waiting at the pacer. Redis's time in
  commands is from its own statistics, and includes those that scripts run.
- A default worker meets 4M TPM of 2,000-token calls that take 10 s, measured for 75 s from the first call.
"""

import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from bench import bare
from bench.fleet import MODEL, Fleet, fresh_fleet
from bench.report import publish, table
from bench.servers import RedisServer
from tokenpace.standin import summarize

PROMPT = "The tide ran out far off the old bay, and the boats lay on the sand. " * 30
UNLIMITED = {MODEL: {"tpm": 10**12}}
CALLS, WARM_UP, ROUNDS = 4000, 800, 3
BARE_THREADS = (25, 50, 100, 200)
STANDIN = {"latency_s": 0.05}
CONFIG = {"system_instruction": "Answer in one sentence.", "temperature": 0.2, "max_output_tokens": 1000}
PLANS = {"paid": {"default": True, "entitlements": {"chat": {"limit": {"value": 10**10, "reset": "monthly:1"}}}}}
# From a prompt to the contents and the config of its call.
Shape = Callable[[str], tuple[Any, dict[str, Any] | None]]
HISTORY = [{"role": role, "parts": [{"text": "The ferry left late."}]} for role in ("user", "model") * 2]
FUNCTION = {"name": "tide", "parameters": {"type": "OBJECT", "properties": {"port": {"type": "STRING"}}}}
FUNCTION_CALL = [
    {"role": "model", "parts": [{"function_call": {"name": "tide", "args": {"port": "Dover"}}}]},
    {"role": "user", "parts": [{"function_response": {"name": "tide", "response": {"high": "14:05"}}}]},
]
SHAPES: dict[str, Shape] = {
    "Text alone": lambda prompt: (prompt, None),
    "History and its own config": lambda prompt: (
        [*HISTORY, {"role": "user", "parts": [{"text": prompt}]}],
        CONFIG | {"system_instruction": f"You are talking to user {prompt.split()[0]}."},
    ),
    "Function calls and its own tool": lambda prompt: (
        [HISTORY[0], *FUNCTION_CALL, {"role": "user", "parts": [{"text": prompt}]}],
        CONFIG | {"tools": [{"function_declarations": [FUNCTION | {"description": f"For {prompt.split()[0]}."}]}]},
    ),
}
MEASURES = (
    "Calls a second",
    "That ratio in each round",
    "Redis's CPU for a call, µs",
    "Of that, in the kernel",
    "Of that, in commands",
    "Redis commands for a call",
    "The worker's CPU for a call, µs",
    "Calls of `infer` a second that fill one Redis core",
)


class Pace(NamedTuple):
    calls_a_second: float
    # The rest are for one call.
    redis_us: float
    kernel_us: float
    commands_us: float
    commands: float
    worker_us: float


def prompts() -> list[str]:
    """About 500 tokens on average."""
    dice = random.Random(0)
    return [f"{n} {(PROMPT * 10)[: round(dice.lognormvariate(7.3, 0.8))]}" for n in range(CALLS)]


def drain(fleet: Fleet, redis: RedisServer) -> Pace:
    """From the end of the warm-up until shortly before the backlog's."""

    def reach(calls: int) -> tuple[float, ...]:
        while (count := fleet.standin.stats().arrivals) < calls:
            time.sleep(0.2)
        cpu, commands = redis.client.info("cpu"), redis.client.info("commandstats")
        # The time of these includes that of the commands which they run.
        plain = [each for name, each in commands.items() if name not in ("cmdstat_evalsha", "cmdstat_exec")]
        ticks = Path(f"/proc/{fleet.workers[0].pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        worker_us = 1e6 * sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        kernel_us, user_us = 1e6 * cpu["used_cpu_sys"], 1e6 * cpu["used_cpu_user"]
        in_commands = (sum(each[field] for each in plain) for field in ("usec", "calls"))
        return time.monotonic(), count, kernel_us + user_us, kernel_us, *in_commands, worker_us

    seconds, calls, *costs = (end - start for start, end in zip(reach(WARM_UP), reach(CALLS - 400), strict=True))
    return Pace(calls / seconds, *(each / calls for each in costs))


def infer_pace(shape: Shape) -> Pace:
    with fresh_fleet(STANDIN, models=UNLIMITED, plans=PLANS) as (fleet, redis):
        for number, prompt in enumerate(prompts()):
            contents, config = shape(prompt)
            fleet.infer.delay(contents, config=config, customer=f"customer{number % 20}")
        fleet.add_workers()
        return drain(fleet, redis)


def bare_pace(threads: int, shape: Shape) -> Pace:
    with fresh_fleet(STANDIN) as (fleet, redis), bare.make_app(redis.url) as app:
        for prompt in prompts():
            app.send_task("bare.generate", [MODEL, *shape(prompt)])
        command = [sys.executable, "-m", "bench.bare", redis.url, fleet.standin.url, str(threads)]
        options = {"cwd": Path(__file__).parent.parent, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        fleet.workers.append(subprocess.Popen(command, **options))
        return drain(fleet, redis)


def default_worker_fill() -> tuple[float, int]:
    tpm, seconds = 4_000_000, 75
    with fresh_fleet({"quota": {"tpm": tpm}, "latency_s": 10}, models={MODEL: {"tpm": tpm}}) as (fleet, _):
        for _ in range(3000):
            fleet.infer.apply_async([f"{PROMPT * 4}[[input=2000]]"], ignore_result=True)
        fleet.add_workers()
        time.sleep(seconds + 3)
        summary = summarize(fleet.standin.log(), tpm, seconds)
    return summary.used, summary.refused


def compared(threads: int, shape: Shape) -> list[str]:
    runs = [(infer_pace(shape), bare_pace(threads, shape)) for _ in range(ROUNDS)]
    ours, theirs = (Pace(*map(statistics.median, zip(*side, strict=True))) for side in zip(*runs, strict=True))
    pace, *costs = (f"{a:,.0f} / {b:,.0f} = {a / b:.2f}" for a, b in zip(ours, theirs, strict=True))
    ratios = ", ".join(f"{own.calls_a_second / other.calls_a_second:.2f}" for own, other in runs)
    return [pace, ratios, *costs, f"{1e6 / ours.redis_us:,.0f}"]


def main() -> None:
    # Each is tried twice, so that a slow spell of the machine does not rule out the best.
    threads = max(BARE_THREADS * 2, key=lambda threads: bare_pace(threads, SHAPES["Text alone"]).calls_a_second)
    speed = table(
        [f"`infer` / bare task on {threads} threads", *SHAPES],
        [list(row) for row in zip(MEASURES, *(compared(threads, shape) for shape in SHAPES.values()), strict=True)],
    )
    used, refused = default_worker_fill()
    rows = [["One default worker on 4M TPM of 10 s calls", f"{used:.1%} of the quota, {refused} 429s"]]
    publish("throughput", f"{speed}\n\n" + table(["Measure", "Result"], rows))


if __name__ == "__main__":
    main()
