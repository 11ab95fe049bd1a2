"""Plays one round: every entry at once, each with its own Redis and its own model on one stand-in."""

import itertools
import json
import math
import os
import statistics
import subprocess
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench import workload
from bench.fleet import LATENCY
from bench.peers.adapters import PROCESSES, Call, Job
from bench.peers.contestants import BY_NAME, ROOT
from bench.peers.results import TPM, Entry, Round, Run
from bench.servers import RedisServer
from tokenpace.standin import StandIn
from tokenpace.standin.log import Arrival
from tokenpace.standin.options import Quota

SAMPLE_S = 5
_OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "HF_HUB_OFFLINE": "1",
}


class Team:
    """One entry's Redis and caller processes. `stack` ends them."""

    def __init__(self, stack: ExitStack, entry: Entry, model: str, python: str, folder: Path) -> None:
        self.entry, self.model, self._log = entry, model, folder / f"{model}.log"
        self._redis = stack.enter_context(RedisServer(folder, persist=False))
        log = stack.enter_context(self._log.open("w"))
        self._processes = []
        for _ in range(PROCESSES):
            process = subprocess.Popen(
                [python, "-m", "bench.peers.caller"], cwd=ROOT, env=os.environ | _OFFLINE,
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True,
            )  # fmt: skip
            self._processes.append(stack.enter_context(process))
            stack.callback(process.kill)

    def brief(self, standin: StandIn, source: list[workload.Call]) -> None:
        contestant, sizes = BY_NAME[self.entry.contestant], [call.input_tokens for call in source]
        job = Job(
            contestant.adapter, self.model, self.entry.limit, statistics.fmean(sizes), max(sizes), standin.url,
            self._redis.url,
        )  # fmt: skip
        calls = [_call(call, contestant.reads_text) for call in source]
        for index, process in enumerate(self._processes):
            print(json.dumps([asdict(job), calls[index::PROCESSES]]), file=process.stdin, flush=True)

    def replies(self) -> list[str]:
        lines = [process.stdout.readline() for process in self._processes]
        if not all(lines):
            raise RuntimeError(f"{self.entry.contestant} ended early:\n{self._log.read_text()[-2000:]}")
        return lines

    def start(self, at: float, seconds: float) -> None:
        self._redis.client.config_resetstat()
        for process in self._processes:
            print(json.dumps([at, seconds]), file=process.stdin, flush=True)

    def figures(self) -> dict[str, Any]:
        reports = [json.loads(line) for line in self.replies()]
        stats = self._redis.client.info("stats")
        return {
            "waits_s": [wait_s for report in reports for wait_s in report["waits_s"]],
            "errors": [error for report in reports for error in report["errors"]],
            "cpu_s": sum(report["cpu_s"] for report in reports),
            "late_s": max(report["late_s"] for report in reports),
            # Redis writes once for each round trip, pipelined or not. One of each is the reset's own.
            "round_trips": stats["total_writes_processed"] - 1,
            "commands": stats["total_commands_processed"] - 1,
        }

    def arrivals(self, log: list[Arrival], end: float) -> list[tuple[float, int, int]]:
        own = [call for call in log if call.model == self.model and call.arrived_at < end]
        if not own:
            raise RuntimeError(f"{self.entry.contestant} sent nothing:\n{self._log.read_text()[-2000:]}")
        return [(call.arrived_at, call.input_tokens, call.status) for call in own]


def play(
    entries: list[Entry], calls: dict[str, list[workload.Call]], pythons: dict[str, str], seconds: float, folder: Path
) -> Round:
    """A round of a minute or more starts on a clock minute, so that it spans whole fixed windows."""
    models = {f"gemini-entry-{index}": entry for index, entry in enumerate(entries)}
    quotas = {model: Quota(tpm=TPM, window=entry.window) for model, entry in models.items() if entry.window}
    with ExitStack() as stack:
        standin = stack.enter_context(StandIn.launch(models=quotas, **LATENCY))
        for source in calls.values():
            workload.register(standin, source)
        teams = [Team(stack, entry, model, pythons[entry.contestant], folder) for model, entry in models.items()]
        for team in teams:
            team.brief(standin, calls[team.entry.trace])
        for team in teams:
            team.replies()
        start = math.ceil((time.time() + 1) / 60) * 60 if seconds >= 60 else time.time() + 1
        for team in teams:
            team.start(start, seconds)
        cpu = _watch_cpu(start, seconds)
        figures = [team.figures() for team in teams]
        log = standin.log()
    runs = [
        Run(entry=team.entry, arrivals=team.arrivals(log, start + seconds), **own)
        for team, own in zip(teams, figures, strict=True)
    ]
    return Round(seconds=seconds, cpu=cpu, runs=runs)


def _call(call: workload.Call, with_text: bool) -> Call:
    prompt = call.prompt if with_text else f"[[input={call.input_tokens} output={call.output_tokens}]]"
    return Call(prompt, call.input_tokens, LATENCY["latency_s"] + LATENCY["latency_per_token_s"] * call.output_tokens)


def _watch_cpu(start: float, seconds: float) -> list[float]:
    """The busy share of all cores, sample by sample. Linux only."""
    ticks = []
    for sample in range(int(seconds / SAMPLE_S) + 1):
        time.sleep(max(start + sample * SAMPLE_S - time.time(), 0))
        counts = [int(count) for count in Path("/proc/stat").read_text().split()[1:9]]
        ticks.append((counts[3] + counts[4], sum(counts)))
    return [1 - (idle - idle_0) / (total - total_0) for (idle_0, total_0), (idle, total) in itertools.pairwise(ticks)]
