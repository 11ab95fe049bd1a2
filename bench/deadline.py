"""Runs with a deadline, in scaled-down time: a quota's window is one second, and a batch job takes three.

cost      The same rows as an all-standard run, as one plain batch job through the bare SDK, and with a deadline.
          Every cost is the stand-in's own count of what it billed, at half price for flex and batch.
faults    Seeded runs in which the cheap routes stall, shed, expire or lose lines. Time is the whole of `bulk.run`.
kills     The real command gets SIGKILL while the stand-in hangs in one step of a job's life, before or after the step
          has taken effect, and is then run again. Flex is off, so that the rows need the jobs.
"""

import argparse
import io
import itertools
import json
import os
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from google import genai

from bench.bulk import finish, read_lines, start, write_rows
from bench.fleet import Fleet, fresh_fleet
from bench.report import publish, table
from bench.servers import wait_for
from tokenpace.standin import Batching, Quota, answer_for, prompt_hash
from tokenpace.tasks import bulk

# A window lets about 50 rows through.
TPM, PRICES = 5000, {"input": 0.3, "output": 2.5}
JOB_TIME = {"pending_s": 1.0, "running_s": 2.0}
SHED = {"flex_tpm": 0}
# For each, the stand-in's batching, its quota and its other options.
FAULTS: dict[str, tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "jobs stall, flex works": ({"fates": ["stall"]}, {}, {}),
    "jobs stall, flex sheds all": ({"fates": ["stall"]}, SHED, {}),
    "jobs expire, flex sheds most": ({"fates": ["stall"], "expire_s": 4}, {"flex_tpm": TPM // 5}, {}),
    "jobs vary and lose lines, flex sheds all": (
        {"fates": ["finish", "finish", "stall", "fail"], "failed_rate": 0.05, "missing_rate": 0.05},
        SHED,
        {},
    ),
    "jobs stall half done and ignore a cancel, flex hangs": (
        {"fates": ["stall_halfway"], "cancel_s": 600},
        {},
        {"flex_queue_s": 60},
    ),
}
STEPS = ("start_upload", "upload", "create", "list", "get", "cancel", "download", "delete_file", "delete_job")


class Result(NamedTuple):
    seconds: float
    # Of what the same answers cost at the standard price.
    cost_share: float
    wrong: int
    paid_twice: int
    unlisted: int
    files_left: int


class Trial:
    """One run's rows, on a model of its own, so that it starts cold."""

    _numbers = itertools.count()

    def __init__(
        self, fleet: Fleet, rows: int, seed: int = 0, fault: tuple[dict[str, Any], ...] = ({}, {}, {})
    ) -> None:
        self.fleet, self.model, dice = fleet, f"m{next(self._numbers)}", random.Random(seed)
        self.folder = fleet.folder / self.model
        self.folder.mkdir()
        self.prompts = [f"Summarise {n}. " + "The ferry left late. " * dice.randint(5, 30) for n in range(rows)]
        write_rows(self.folder / "in.jsonl", enumerate(self.prompts))
        self.batching, quota, options = {**JOB_TIME, "seed": seed, **fault[0]}, fault[1], fault[2]
        fleet.standin.reset()
        fleet.standin.configure(quota=Quota(tpm=TPM, window_s=1, **quota), batching=self.batching, **options)
        self._began = time.monotonic()

    def run(self, deadline_s: float | None) -> Result:
        job = bulk.Job(self.folder / "in.jsonl", self.folder / "out.jsonl", model=self.model, deadline=deadline_s)
        bulk.run(job, app=self.fleet.app)
        return self.judge(list(read_lines(self.folder / "out.jsonl")))

    def run_as_one_job(self) -> Result:
        client = genai.Client(http_options={"base_url": self.fleet.standin.url})
        requests = [{"contents": [{"parts": [{"text": prompt}]}]} for prompt in self.prompts]
        text = "".join(json.dumps({"key": f"doc-{n}", "request": each}) + "\n" for n, each in enumerate(requests))
        file = client.files.upload(file=io.BytesIO(text.encode()), config={"mime_type": "jsonl"})
        name = client.batches.create(model=self.model, src=file.name).name
        wait_for(lambda: client.batches.get(name=name).done, what="the job")
        lines = map(json.loads, client.files.download(file=client.batches.get(name=name).dest.file_name).splitlines())
        return self.judge([line | line["response"]["candidates"][0]["content"]["parts"][0] for line in lines])

    def judge(self, lines: list[dict[str, Any]]) -> Result:
        seconds, standin = time.monotonic() - self._began, self.fleet.standin
        calls = [call for call in standin.log() if call.billed and call.model == self.model]
        full = {c.prompt_hash: c.input_tokens * PRICES["input"] + c.output_tokens * PRICES["output"] for c in calls}
        cost = sum(full[call.prompt_hash] * (1 if call.service_tier == "standard" else 0.5) for call in calls)
        expected = Counter((f"doc-{n}", answer_for(prompt)) for n, prompt in enumerate(self.prompts))
        found = Counter((line["key"], line.get("text")) for line in lines)
        paid = Counter(call.prompt_hash for call in calls)
        twice = {f"doc-{n}" for n, prompt in enumerate(self.prompts) if paid[prompt_hash(prompt)] > 1}
        listed = {line["key"] for line in lines if line.get("maybe_paid_twice")}
        return Result(
            seconds,
            cost / sum(full.values()),
            (expected - found).total() + (found - expected).total(),
            len(twice),
            len(twice - listed),
            len(standin.batches()["files"]),
        )


def cost(fleet: Fleet, args: argparse.Namespace) -> str:
    rows = 4 * args.rows
    results = {
        "All standard": Trial(fleet, rows).run(None),
        "One plain batch job": Trial(fleet, rows).run_as_one_job(),
        "Deadline 120 s": Trial(fleet, rows).run(120),
        "Deadline 120 s, no batch jobs offered": Trial(fleet, rows, 0, ({"offered": False}, {}, {})).run(120),
        "Deadline 15 s, which the quota alone cannot meet": Trial(fleet, rows).run(15),
    }
    lines = [[name, f"{each.seconds:.1f} s", f"{each.cost_share:.1%}", each.wrong] for name, each in results.items()]
    return table([f"{rows:,} rows", "Time", "Cost", "Wrong or missing answers"], lines)


def faults(fleet: Fleet, args: argparse.Namespace) -> str:
    lines = []
    for name, fault in FAULTS.items():
        runs = [Trial(fleet, args.rows, seed, fault).run(args.deadline) for seed in range(args.seeds)]
        met, costs = sum(run.seconds <= args.deadline for run in runs), sorted(run.cost_share for run in runs)
        sums = [sum(getattr(run, field) for run in runs) for field in ("wrong", "paid_twice", "unlisted")]
        slowest = f"{max(run.seconds for run in runs):.1f} s"
        lines.append([name, f"{met} of {len(runs)}", slowest, f"{costs[0]:.0%} to {costs[-1]:.0%}", *sums])
    header = ["In time", "Slowest", "Cost", "Wrong or missing", "Paid twice", "Of those, unlisted"]
    return table([f"{args.rows} rows, deadline {args.deadline:g} s", *header], lines)


def kills(fleet: Fleet, _args: argparse.Namespace) -> str:
    points = list(itertools.product(STEPS, ("before", "after")))
    runs = [_killed(fleet, step, when) for step, when in points]
    fields = ("wrong", "paid_twice", "unlisted", "files_left")
    header = ["Kill points", "Wrong, missing or doubled", "Paid twice", "Of those, unlisted", "Files left"]
    return table(header, [[len(points), *(sum(getattr(run, field) for run in runs) for field in fields)]])


def _killed(fleet: Fleet, step: str, when: str) -> Result:
    standin = fleet.standin
    batching = {"pending_s": 0.1, "running_s": 0.3, "fates": ["stall_halfway" if step == "cancel" else "finish"]}
    trial = Trial(fleet, 60, 0, (batching, {}, {"flex_offered": False}))
    # A job is looked for only after a kill in its creation, and cancelled only once time is short.
    earlier = {"list": [("create", "after")], "cancel": [("get", "after")]}.get(step, [])
    for hung, moment in [*earlier, (step, when)]:
        words = f"run in.jsonl -o out.jsonl --model {trial.model} --deadline {4 if hung == 'cancel' else 60}s"
        standin.configure(batching=Batching(**trial.batching, hangs={hung: moment}))
        process = start(trial.folder, fleet.env, words)
        wait_for(lambda hung=hung: standin.batches()["steps"].get(hung), what=f"the step {hung}")
        process.kill()
        process.wait()
    standin.configure(batching=trial.batching)
    finish(start(trial.folder, fleet.env, words))
    result = trial.judge(list(read_lines(Path(trial.folder, "out.jsonl"))))
    print(f"killed {when} {step}: {result}", flush=True)
    return result


def main() -> None:
    parts = {part.__name__: part for part in (cost, kills, faults)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--deadline", type=float, default=20, help="seconds, for the runs with faults")
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    table_of_model = {"tpm": TPM, "window": 1, "prices": PRICES}
    models = {f"m{n}": table_of_model for n in range(len(FAULTS) * args.seeds + 2 * len(STEPS) + 5)}
    with fresh_fleet({"latency_s": 0.1}, models=models) as (fleet, _):
        fleet.add_workers(1)
        for name in args.only:
            markdown = parts[name](fleet, args)
            publish(f"deadline-{name}", f"{markdown}\n\nThe machine's load average was {os.getloadavg()[1]:.0f}.")


if __name__ == "__main__":
    main()
