"""How much of a shared pool the fleet uses, and how many calls it has refused, beside other controllers.

Every entry has a model of its own on one stand-in, and an endless backlog with the first trace's input sizes. They
run side by side from cold, for one round of the stand-in's `SHARED_POOL`. tokenpace runs through `infer.delay` and one
worker, and is told each call's size. Its refused calls are sent again, and those of the others are dropped.

The second table has one fault in each row. "Refused beyond the random share" is the refused calls, less those that
chance alone would refuse, as a share of all calls. The other controllers are installed under .venv-peers.
"""

import itertools
import json
import subprocess
import time
from typing import NamedTuple

from bench import workload
from bench.fleet import Fleet, fresh_fleet
from bench.peers.contestants import ROOT, Contestant, interpreter
from bench.report import data_parser, publish, table
from bench.servers import wait_for
from tokenpace.standin import SHARED_POOL, Arrival, Phase, Pool, Quota
from tokenpace.standin.pool import capacity, phase_at

_RIVALS = Contestant(
    "botocore and Inspect", "shared_pool", ("botocore>=1.44,<2", "inspect-ai>=0.3.299,<0.4", "aiohttp")
)
_SECONDS, _M = 390, 1_000_000
_AUTO = {"tpm": "auto"}


class Entry(NamedTuple):
    name: str
    quota: Quota
    # tokenpace's [models] table, or a rival's name and rate.
    contestant: dict[str, object] | tuple[str, int]
    # The seconds that count.
    spans: tuple[tuple[int, int], ...] = ((0, _SECONDS),)


def pool(window_s: float, *phases: Phase) -> Quota:
    return Quota(window_s=window_s, refusal="bare", pool=Pool(phases=phases, longest_call_s=4))


def steady(tpm: int, window_s: float, **more: object) -> Quota:
    return pool(window_s, Phase(seconds=_SECONDS + 60, tpm=tpm, **more))


def outage(error: str) -> Quota:
    return pool(60, Phase(seconds=70, tpm=_M), Phase(seconds=40, tpm=0, error=error), Phase(seconds=400, tpm=_M))


_MOVING = pool(10, *(Phase(seconds=130, tpm=tpm, refused_share=0.05) for tpm in (2 * _M, _M, 3 * _M)))
POOL = [
    Entry('tokenpace, `tpm = "auto"`', SHARED_POOL, _AUTO),
    Entry("tokenpace, told 3M", SHARED_POOL, {"tpm": 3 * _M}),
    Entry("Bare timestamp, told 3M", SHARED_POOL, ("timestamp", 3 * _M)),
    Entry("Bare timestamp, told 2M", SHARED_POOL, ("timestamp", 2 * _M)),
    Entry("botocore's adaptive mode", SHARED_POOL, ("botocore", 0)),
    Entry("Inspect's adaptive concurrency", SHARED_POOL, ("inspect", 0)),
    Entry('tokenpace, `"auto"`, if the pool counts over 60 s', SHARED_POOL.model_copy(update={"window_s": 60}), _AUTO),
]
FAULTS = [
    Entry("10% refused at random, 503", steady(_M, 60, refused_share=0.1, error="unavailable"), {"tpm": _M}),
    Entry("30% refused at random, 429", steady(_M, 60, refused_share=0.3), {"tpm": _M}),
    Entry("True quota 40%, over 60 s", steady(_M, 60), {"tpm": 2_500_000}, ((0, 360),)),
    Entry("True quota 40%, over 10 s", steady(_M, 10), {"tpm": 2_500_000 // 6, "window": 10}),
    Entry("The same, with `window` left at 60 s", steady(_M, 10), {"tpm": 2_500_000}),
    Entry("20 to 50 s after a 40 s outage, 503", outage("unavailable"), {"tpm": _M}, ((130, 160),)),
    Entry("20 to 50 s after a 40 s outage, 429", outage("bare"), {"tpm": _M}, ((130, 160),)),
    Entry('`"auto"`, from 50 s after the start', _MOVING, _AUTO, ((50, 130),)),
    Entry('`"auto"`, from 50 s after the capacity halves', _MOVING, _AUTO, ((180, 260),)),
    Entry('`"auto"`, from 50 s after it triples', _MOVING, _AUTO, ((310, 390),)),
]


def figures(entry: Entry, log: list[Arrival]) -> list[str]:
    pool, began_at = entry.quota.pool, log[0].arrived_at
    ages = [(call, call.arrived_at - began_at) for call in log]
    counted = [(call, phase_at(pool, age)) for call, age in ages if any(a <= age < b for a, b in entry.spans)]
    used = sum(call.quota_tokens for call, _ in counted) / sum(capacity(pool, *span) for span in entry.spans)
    up = [(call, phase) for call, phase in counted if phase.tpm]
    beyond = sum((call.exceeded is not None) - phase.refused_share for call, phase in up) / len(up)
    in_outage = sum(not phase_at(pool, age).tpm for _, age in ages if age < _SECONDS)
    return [entry.name, f"{used:.1%}", f"{beyond:.1%}", str(in_outage or "")]


def queue_backlog(fleet: Fleet, model: str, quota: Quota, sizes: list[int]) -> None:
    left = 1.2 * capacity(quota.pool, 0, _SECONDS)
    for tokens in itertools.cycle(sizes):
        fleet.infer.apply_async([f"[[input={tokens}]]"], {"model": model, "input_tokens": tokens}, ignore_result=True)
        if (left := left - tokens) < 0:
            return


def main() -> None:
    args = data_parser(__doc__).parse_args()
    sizes = [call.input_tokens for call in itertools.islice(workload.calls(args.traces[0], None), 5000)]
    python = interpreter(_RIVALS)
    # Entries that differ only in the seconds that count share a run.
    runs = {repr(entry[1:3]): entry for entry in [*POOL, *FAULTS]}
    models = {key: f"gemini-entry-{index}" for index, key in enumerate(runs)}
    ours = {models[key]: entry for key, entry in runs.items() if isinstance(entry.contestant, dict)}
    theirs = {models[key]: entry.contestant for key, entry in runs.items() if models[key] not in ours}
    standin = {"models": {models[key]: entry.quota for key, entry in runs.items()}, "log_size": 2_000_000}
    with fresh_fleet(standin, models={model: entry.contestant for model, entry in ours.items()}) as (fleet, _):
        for model, entry in ours.items():
            queue_backlog(fleet, model, entry.quota, sizes)
        command = [python, "-m", "bench.shared_pool.rivals"]
        with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, text=True) as rivals:
            try:
                print(json.dumps([fleet.standin.url, sizes, theirs]), file=rivals.stdin, flush=True)
                wait_for(lambda: fleet.standin.stats().arrivals, what="the other controllers")
                time.sleep(10)
                fleet.add_workers(1)
                time.sleep(_SECONDS + 5)
                if rivals.poll() is not None:
                    raise RuntimeError("the other controllers ended early")
            finally:
                rivals.kill()
        log, failed = fleet.standin.log(), sum(each.calls for each in fleet.app.runtime.failures.counts())
    header = ["Capacity used", "Refused beyond the random share", "Calls sent in the outage"]
    for name, first, entries in (("shared-pool", "Controller", POOL), ("refusals", "Provider", FAULTS)):
        rows = [figures(each, [call for call in log if call.model == models[repr(each[1:3])]]) for each in entries]
        publish(name, table([first, *header], rows) + f"\n\nTasks that failed: {failed}." * (entries is FAULTS))


if __name__ == "__main__":
    main()
