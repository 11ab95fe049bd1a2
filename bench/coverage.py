"""How often a hold covers its call through `infer`, where the input is itself an estimate.

One real worker takes a trace's first rows from a cold start, for one customer, with `count = "estimate"` and the quota
out of the way. Calls are queued 20 at a time, and all after the first 40 are scored.
"""

from itertools import islice
from pathlib import Path

from bench import workload
from bench.fleet import MODEL, fresh_fleet
from bench.report import data_parser, publish, table, trace_name

BATCH, COLD = 20, 40


def run(trace: Path | None, text: Path | None, rows: int) -> list[object]:
    rows = min(rows, len(workload.read_trace(trace))) if trace else rows
    calls, results = list(islice(workload.calls(trace, text), rows)), []
    with fresh_fleet({}, models={MODEL: {"tpm": 10**12, "count": "estimate"}}) as (fleet, _):
        workload.register(fleet.standin, calls)
        fleet.add_workers()
        for start in range(0, rows, BATCH):
            jobs = [fleet.infer.delay(call.prompt, customer="ada") for call in calls[start : start + BATCH]]
            results += [job.get(timeout=60) for job in jobs]
    pairs = [(result["held"], result["usage"]["total"]) for result in results[COLD:]]
    coverage = sum(used <= held for held, used in pairs) / len(pairs)
    ratio = sum(held for held, _ in pairs) / sum(used for _, used in pairs)
    pinball = sum(max(0.9 * (used - held), 0.1 * (held - used)) for held, used in pairs) / len(pairs)
    return [trace_name(trace), f"{len(pairs):,}", f"{coverage:.1%}", f"{ratio:.2f}", f"{pinball:.1f}"]


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--rows", type=int, default=3000)
    args = parser.parse_args()
    rows = [run(trace, args.text, args.rows) for trace in args.traces]
    publish("coverage", table(["Trace", "Calls scored", "Coverage", "Held / used", "Pinball loss"], rows))


if __name__ == "__main__":
    main()
