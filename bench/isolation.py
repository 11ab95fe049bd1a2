"""What one backlog, a dead worker and an overstated quota do to everyone else, with default settings.

One customer has 10,000 calls queued on a model whose quota is full, and one default worker has filled its window. Times
are from `.delay()`: to the stand-in's receipt for each of ten single calls, and to the last result for the 300.
For the overstated quota the file says 1M TPM and the stand-in allows 400,000; use is measured over the two minutes
after the first, and refusals over all three. Each kind of 429 has five runs, on different calls. They go side by side
on two workers, on a model each.
"""

import time
from collections.abc import Iterator
from pathlib import Path

from bench import workload
from bench.fleet import LATENCY, MODEL, Fleet, fresh_fleet, memory_mb
from bench.report import data_parser, publish, table
from bench.servers import wait_for
from tokenpace.standin import summarize

TPM, RUNS = 1_000_000, 5
MODELS = {MODEL: {"tpm": TPM}, "other": {"tpm": 100 * TPM}}
STANDIN = {"models": {MODEL: {"tpm": TPM}}, "latency_s": 1.0}
PROMPT = "The tide ran out far off the old bay. " * 10 + "[[input=1000]]"

Rows = Iterator[list[str]]


def queue_backlog(fleet: Fleet, calls: int) -> None:
    for _ in range(calls):
        fleet.infer.apply_async([PROMPT], {"model": MODEL, "customer": "hog"}, ignore_result=True)


def start_delay_s(fleet: Fleet, **options: str) -> float:
    offset, began = fleet.standin.stats().arrivals, time.time()
    fleet.infer.delay(f"passing {PROMPT}", model=MODEL, **options).get(timeout=60)
    return (
        next(c for c in fleet.standin.log(offset) if c.verb != "count" and "pass" in c.prompt_start).arrived_at - began
    )


def other_model_s(fleet: Fleet) -> float:
    began = time.monotonic()
    for job in [fleet.infer.delay(PROMPT, model="other") for _ in range(300)]:
        job.get(timeout=60)
    return time.monotonic() - began


def behind_a_backlog() -> Rows:
    with fresh_fleet(STANDIN, models=MODELS) as (fleet, _):
        queue_backlog(fleet, 10_000)
        fleet.add_workers()
        time.sleep(62)
        for name, options in [
            ("Another customer's call", {"customer": "other"}),
            ("An `interactive` call", {"customer": "hog", "lane": "interactive"}),
        ]:
            first_s, *later_s = (start_delay_s(fleet, **options) for _ in range(10))
            yield [f"{name} starts after", f"{first_s:.2f} s, and the next nine within {max(later_s):.2f} s"]
        yield ["300 calls of 1 s to another model, the first saturated", f"{other_model_s(fleet):.1f} s"]
        fleet.control.pause(MODEL)
        yield ["300 calls of 1 s to another model, the first parked", f"{other_model_s(fleet):.1f} s"]


def memory_by_backlog() -> Rows:
    for calls in (2_000, 200_000):
        with fresh_fleet(STANDIN, models=MODELS) as (fleet, redis):
            queue_backlog(fleet, calls)
            [worker] = fleet.add_workers()
            time.sleep(15)
            redis_mb = redis.client.info("memory")["used_memory"] / 1e6
            yield [f"Worker memory with {calls:,} queued", f"{memory_mb(worker.pid):.0f} MB (Redis: {redis_mb:.0f} MB)"]


def after_a_kill() -> Rows:
    with fresh_fleet({"latency_s": 5.0}, models=MODELS) as (fleet, _):
        [doomed] = fleet.add_workers()
        jobs = [fleet.infer.delay(PROMPT, model="other") for _ in range(50)]
        wait_for(lambda: fleet.standin.stats().in_flight == 50)
        doomed.kill()
        killed_at = time.time()
        fleet.add_workers()
        for job in jobs:
            job.get(timeout=180)
        yield [
            "After `kill -9`, the last task runs again at",
            f"{fleet.standin.log()[-1].arrived_at - killed_at:.0f} s",
        ]


def overstated_quota(trace: Path | None, text: Path | None) -> Rows:
    true_tpm, source = 400_000, workload.calls(trace, text)
    kinds = {f"{kind}-{run}": kind for kind in ("bare", "detailed") for run in range(RUNS)}
    standin = {"models": {model: {"tpm": true_tpm, "refusal": kind} for model, kind in kinds.items()}, **LATENCY}
    with fresh_fleet(standin, models={model: {"tpm": TPM} for model in kinds}) as (fleet, _):
        jobs = {}
        for model in kinds:
            calls = workload.take_tokens(source, 4 * true_tpm)
            workload.register(fleet.standin, calls)
            jobs[model] = [fleet.infer.delay(call.prompt, model=model) for call in calls]
        fleet.add_workers(2)
        time.sleep(190)
        log, failed = fleet.standin.log(), {model: sum(job.failed() for job in jobs[model]) for model in kinds}
    for kind in ("bare", "detailed"):
        models, used, refused = [model for model in kinds if kinds[model] == kind], [], []
        for model in models:
            first, whole = (summarize(log, true_tpm, seconds, model=model) for seconds in (60, 180))
            used.append((whole.tokens - first.tokens) / (2 * true_tpm))
            refused.append(whole.refused / (whole.refused + whole.calls))
        failures = sum(failed[model] for model in models)
        yield [
            f"True quota 40%, {kind} 429s",
            f"{spread(used)} of it used, {spread(refused)} refused, {failures} failed",
        ]


def spread(shares: list[float]) -> str:
    return f"{min(shares):.1%} to {max(shares):.1%}"


def main() -> None:
    args = data_parser(__doc__).parse_args()
    rows = []
    for part in (behind_a_backlog(), memory_by_backlog(), after_a_kill(), overstated_quota(args.traces[0], args.text)):
        for row in part:
            print(*row, flush=True)
            rows.append(row)
    publish("isolation", table(["Measure", "Result"], rows))


if __name__ == "__main__":
    main()
