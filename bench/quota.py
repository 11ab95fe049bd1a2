"""How much of a quota the whole path uses: infer.delay, real workers and the SDK, from a cold start.

The stand-in has a sliding quota of 1M TPM and the product is configured with the same figure. It is told neither the
true counts nor the language. Everything is measured at the stand-in, over three minutes from its first call. The first
trace runs with 1, 2 and 4 workers; the others with 2, by estimate alone and with the default `count = "auto"`.
The first runs once more with a latency that scatters by up to four seconds, whatever the length of the answer.
The cases run side by side, each with a Redis, a stand-in and workers of its own.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

from bench import workload
from bench.fleet import LATENCY, MODEL, fresh_fleet
from bench.report import data_parser, publish, table, trace_name
from bench.servers import wait_for
from tokenpace.standin import summarize

TPM = 1_000_000


def run(
    trace: Path | None, text: Path | None, workers: int, count: str, scatter_s: float, seconds: float, ready: Barrier
) -> list[object]:
    calls = workload.take_tokens(workload.calls(trace, text), TPM * (seconds / 60 + 1.5))
    models = {MODEL: {"tpm": TPM, "count": count}}
    with fresh_fleet({"quota": {"tpm": TPM}, **LATENCY}, models=models) as (fleet, _):
        dice = random.Random(0)

        def sleep_until(end: float) -> None:
            while (left_s := end - time.time()) > 0:
                if scatter_s:
                    fleet.standin.configure(latency_s=LATENCY["latency_s"] + dice.uniform(0, scatter_s))
                time.sleep(min(left_s, 0.1))

        workload.register(fleet.standin, calls)
        fleet.add_workers(workers)
        ready.wait(timeout=300)
        for call in calls:
            fleet.infer.apply_async([call.prompt], ignore_result=True)
            # Twelve times the quota's pace, so as not to starve the workers.
            sleep_until(time.time() + 5 * call.input_tokens / TPM)
        first = wait_for(lambda: [call for call in fleet.standin.log() if call.verb != "count"])[0]
        sleep_until(first.arrived_at + seconds + 0.5)
        log = fleet.standin.log()
    summary = summarize(log, TPM, seconds)
    counted = sum(call.verb == "count" for call in log) / sum(call.verb != "count" for call in log)
    figures = [f"{summary.used:.1%}", summary.refused, f"{summary.variation:.3f}", f"{summary.fullest_window:.1%}"]
    name = trace_name(trace) + (", latency scattered" if scatter_s else "")
    return [name, workers, count, summary.calls, *figures, f"{counted:.1%}"]


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=180)
    args = parser.parse_args()
    first, *others = args.traces
    cases = [(first, workers, "auto", 0) for workers in (1, 2, 4)] + [(first, 2, "auto", 4)]
    cases += [(trace, 2, count, 0) for trace in others for count in ("estimate", "auto")]
    ready = Barrier(len(cases))
    with ThreadPoolExecutor(len(cases)) as pool:
        rows = list(pool.map(lambda case: run(case[0], args.text, *case[1:], args.seconds, ready), cases))
    header = ["Trace", "Workers", "`count`", "Calls", "Quota used", "429s", "Variation per 5 s", "Fullest minute"]
    publish("quota", table([*header, "Calls counted"], rows))


if __name__ == "__main__":
    main()
