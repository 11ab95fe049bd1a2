"""How smooth each way of pacing is, in one run of a fleet that is switched while it works.

Two workers pace by requests (an `rpm` of the quota over the mean call size), then by the estimator, then one each way,
then by countTokens. The stand-in refuses nothing, so that excursions show. A band is the span from the 5th to the 95th
percentile, as a share of the 1M TPM quota, leaving out each phase's first ten seconds.
"""

import statistics
import time
from bisect import bisect_left
from collections import deque
from itertools import accumulate

import tomli_w
from matplotlib.figure import Figure

from bench import workload
from bench.fleet import LATENCY, MODEL, Fleet, fresh_fleet
from bench.report import DOCS, data_parser, publish, table
from tokenpace.standin import Arrival

TPM = 1_000_000
PHASES = ["By requests", "By the estimator", "Mixed", "By countTokens"]
SETTLE_S, BACKLOG = 10, 300


class Rates:
    def __init__(self, log: list[Arrival]) -> None:
        calls = [call for call in log if call.verb != "count"]
        self.times = [call.arrived_at for call in calls]
        self._count_times = [call.arrived_at for call in log if call.verb == "count"]
        self._sums = [0, *accumulate(call.input_tokens for call in calls)]

    def share(self, end: float, span_s: float) -> float:
        """The rate over the span before `end`, as a share of the quota."""
        tokens = self._sums[bisect_left(self.times, end)] - self._sums[bisect_left(self.times, end - span_s)]
        return tokens * 60 / span_s / TPM

    def counted(self, start: float, end: float) -> str:
        counts, calls = (sum(start <= at < end for at in times) for times in (self._count_times, self.times))
        return f"{counts / calls:.0%}"

    def series(self, start: float, end: float, span_s: float) -> tuple[list[float], list[float]]:
        ends = [start + span_s + second for second in range(int(end - start - span_s))]
        return ends, [self.share(at, span_s) for at in ends]


def switch_one_worker(fleet: Fleet, index: int) -> None:
    config = fleet.folder / "api.toml"
    config.write_text(tomli_w.dumps(fleet.data | {"models": {MODEL: {"tpm": TPM, "count": "api"}}}))
    fleet.add_workers(1, TOKENPACE_CONFIG=str(config))
    fleet.workers[index].terminate()


def record(calls: list[workload.Call], phase_s: float) -> tuple[Rates, list[float]]:
    with fresh_fleet(LATENCY, models={MODEL: {"tpm": TPM, "count": "estimate"}}) as (fleet, _):
        workload.register(fleet.standin, calls)
        first_phase = workload.take_tokens(calls, TPM * phase_s / 60)
        rpm = round(TPM / statistics.mean(call.input_tokens for call in first_phase))
        fleet.control.set_quota(MODEL, tpm=1000 * TPM, rpm=rpm)
        unsent = deque(calls)

        def top_up() -> None:
            # From a long backlog the large requests would go first, since they have a queue of their own.
            for _ in range(min(BACKLOG - fleet.app.flows.census().queued.get(MODEL, 0), len(unsent))):
                fleet.infer.apply_async([unsent.popleft().prompt], ignore_result=True)

        top_up()
        edges = []
        for begin_phase in (
            lambda: fleet.add_workers(2),
            lambda: fleet.control.reset_quota(MODEL),
            lambda: switch_one_worker(fleet, 0),
            lambda: switch_one_worker(fleet, 1),
        ):
            begin_phase()
            edges.append(time.time())
            while time.time() < edges[-1] + phase_s:
                top_up()
                time.sleep(1)
        return Rates(fleet.standin.log()), [*edges, time.time()]


def draw(rates: Rates, edges: list[float]) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    for span_s, style in [(5, {"color": "#8fb8de", "linewidth": 1}), (60, {"color": "#14446e", "linewidth": 2})]:
        ends, shares = rates.series(edges[0], edges[-1], span_s)
        minutes = [(at - edges[0]) / 60 for at in ends]
        axes.plot(minutes, [share * TPM / 1e6 for share in shares], label=f"over the last {span_s} s", **style)
    axes.axhline(TPM / 1e6, color="#c0392b", linewidth=1, linestyle="--", label="quota")
    for name, start in zip(PHASES, edges, strict=False):
        axes.axvline((start - edges[0]) / 60, color="#cccccc", linewidth=1)
        axes.text((start - edges[0]) / 60 + 0.04, 1.03, name, transform=axes.get_xaxis_transform())
    axes.set(xlabel="minutes", ylabel="million tokens per minute", xlim=(0, (edges[-1] - edges[0]) / 60))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False, ncols=3)
    figure.savefig(DOCS / "img" / "bands.png", dpi=120)


def band(shares: list[float]) -> str:
    low, *_, high = statistics.quantiles(shares, n=20, method="inclusive")
    return f"{high - low:.1%} ({low:.1%} to {high:.1%})"


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--phase-seconds", type=float, default=100)
    args = parser.parse_args()
    calls = workload.take_tokens(workload.calls(args.traces[0], args.text), TPM * (4 * args.phase_seconds / 60 + 1.5))
    rates, edges = record(calls, args.phase_seconds)
    draw(rates, edges)
    rows = [
        [
            name,
            *(band(rates.series(start + SETTLE_S, end, span_s)[1]) for span_s in (5, 60)),
            rates.counted(start + SETTLE_S, end),
        ]
        for name, start, end in zip(PHASES, edges, edges[1:], strict=False)
    ]
    publish(
        "bands", table(["Pacing", "Band of the rate over 5 s", "Band of the rate over 60 s", "Calls counted"], rows)
    )


if __name__ == "__main__":
    main()
