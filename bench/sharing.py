"""How a full quota of 1M TPM is shared: chat beside a backfill, and backlogged customers among themselves.

A wait is from `.delay()` to the stand-in's receipt. Chat is a call of 200 tokens twice a second for three minutes, and
the newcomer a call of another customer in the backfill's own lane every five seconds. Shares are measured over a
minute, after the first five seconds; half of the customers send calls of 2,000 tokens and half of 400.
"""

import random
import statistics
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from bench import workload
from bench.fleet import LATENCY, MODEL, Fleet, fresh_fleet
from bench.report import data_parser, publish, table, trace_name
from bench.servers import wait_for
from tokenpace.standin import summarize

TPM, SECONDS = 1_000_000, 180
STANDIN, MODELS = {"quota": {"tpm": TPM}, **LATENCY}, {MODEL: {"tpm": TPM}}


def prompt(label: str, tokens: int) -> str:
    return f"{label} [[input={tokens}]] " + "abc " * (tokens - 8)


def send(fleet: Fleet, prompts: Iterable[str], **options: str) -> None:
    for text in prompts:
        fleet.infer.apply_async([text], options, ignore_result=True)


def beside_a_backfill(name: str, calls: list[workload.Call] | list[int], workers: int) -> list[object]:
    with fresh_fleet(STANDIN, models=MODELS) as (fleet, _):
        workload.register(fleet.standin, [call for call in calls if not isinstance(call, int)])
        fleet.add_workers(workers)
        fleet.control.pause(MODEL)
        prompts = (prompt("backfill", call) if isinstance(call, int) else call.prompt for call in calls)
        send(fleet, prompts, customer="archive", lane="bulk")
        fleet.control.resume(MODEL)
        began, asked = time.time(), {}
        for number in range(2 * SECONDS + 2):
            kinds = {"chat": "interactive"} | ({"newcomer": "bulk"} if number % 10 == 9 else {})
            for kind, lane in kinds.items():
                asked[f"{kind}-{number}"] = time.time()
                send(fleet, [prompt(f"{kind}-{number}", 200)], customer=kind, lane=lane)
            time.sleep(max(began + (number + 1) / 2 - time.time(), 0))
        log, ended = fleet.standin.log(), time.time()
    arrived = {call.prompt_start.partition(" ")[0]: call.arrived_at for call in log if call.verb != "count"}
    chat, newcomer = (
        [arrived.get(label, ended) - at for label, at in asked.items() if label.startswith(kind)]
        for kind in ("chat", "newcomer")
    )
    summary, chat_p90 = summarize(log, TPM, SECONDS), statistics.quantiles(chat, n=10)[-1]
    waits = [f"{1000 * statistics.median(chat):.0f} / {1000 * chat_p90:.0f} / {1000 * max(chat):.0f} ms"]
    waits += [f"{statistics.median(newcomer):.2f} / {max(newcomer):.2f} s"]
    return [name, workers, f"{summary.used:.1%}", summary.refused, *waits]


def among_customers(customers: int, workers: int, share: int) -> list[object]:
    plans = {
        "one": {"default": True, "entitlements": {"chat": {}}},
        "more": {"share": share, "entitlements": {"chat": {}}},
    }
    with fresh_fleet(STANDIN, models=MODELS, plans=plans) as (fleet, _):
        fleet.add_workers(workers)
        fleet.control.pause(MODEL)
        for number in range(customers // 2):
            fleet.limiter.set_plan(f"small{number}", "more")
            for size, tokens in (("small", 400), ("large", 2000)):
                send(fleet, [prompt(size, tokens)] * (2 * TPM // customers // tokens + 1), customer=f"{size}{number}")
        fleet.control.resume(MODEL)
        since = wait_for(fleet.standin.log)[0].arrived_at + 5
        time.sleep(65)
        calls = [call for call in fleet.standin.log() if call.status == 200 and 0 <= call.arrived_at - since < 60]
    small, large = (
        tokens * sum(call.verb != "count" and call.prompt_start.startswith(size) for call in calls) / TPM
        for size, tokens in (("small", 400), ("large", 2000))
    )
    return [customers, workers, share, f"{small:.1%} / {large:.1%}", f"{small / large:.2f}"]


def main() -> None:
    args, dice = data_parser(__doc__).parse_args(), random.Random(0)
    trace = workload.take_tokens(workload.calls(args.traces[0], args.text), 3.3 * TPM)
    huge = [dice.randint(100_000, 400_000) for _ in range(24)]
    backfills = [(trace_name(args.traces[0]), trace, 1), (trace_name(args.traces[0]), trace, 4)]
    with ThreadPoolExecutor(3) as pool:
        rows = pool.map(lambda case: beside_a_backfill(*case), [*backfills, ("100,000 to 400,000 tokens", huge, 1)])
        waits = ["Chat's wait: median / p90 / worst", "Newcomer's wait: median / worst"]
        publish("chat", table(["Backfill", "Workers", "Quota used", "429s", *waits], list(rows)))
    with ThreadPoolExecutor(2) as pool:
        rows = pool.map(lambda case: among_customers(*case), [(2, 1, 1), (2, 4, 3), (300, 1, 3), (300, 4, 1)])
        header = ["Customers", "Workers", "`share` of those with small calls", "Quota to small / large calls", "Ratio"]
        publish("shares", table(header, list(rows)))


if __name__ == "__main__":
    main()
