"""Bulk runs, through the real `tokenpace run` against the stand-in. Each part publishes its own table.

kills     The command runs with its own worker and embedded Redis. It gets SIGKILL at a quarter, a half and three
          quarters of the rows, and is restarted at once on the input reshuffled. Answers are checked against the
          prompts, and calls are counted in the stand-in's log.
quota     One cold, uninterrupted run with slow calls on a fleet. The share of the quota is the stand-in's count from
          the first call to the last.
forecast  A fleet is warmed in two ways: by another run, of the 300 calls that follow this one's in the trace, and by a
          trial of this run's own first 300 rows. The forecast is then set against the rest of the run: tokens from the
          stand-in's log, and the command's whole time on the clock.
memory    The command's peak resident memory (Linux's VmHWM) and Redis's peak, on a fleet. The input is whole and real.
          So that a million rows take minutes, the output starts with made-up lines of real size for all but --live
          rows, spread evenly, which run for real. --complete starts from nothing and sends every row. A last case has
          4 MB documents, which nearly fill a context window, all sent.
tables    As memory, but from Parquet, in pandas's default of one row group for a million rows. The answers are then
          joined back to each format, and the table's rows are counted.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas
import pyarrow
import tomli_w
from pyarrow import parquet

from bench import workload
from bench.fleet import Fleet, memory_mb
from bench.report import publish, table
from bench.servers import RedisServer, wait_for
from tokenpace.standin import StandIn, answer_for, summarize
from tokenpace.standin.options import Quota
from tokenpace.tasks import bulk
from tokenpace.tasks.bulk.source import Source

MODEL = "m"
UNLIMITED = 10**10
WARM_CALLS = 300
FORMATS = ("Parquet", "CSV", "JSONL")


def models(tpm: int) -> dict[str, Any]:
    return {MODEL: {"tpm": tpm, "prices": {"input": 0.3, "output": 2.5}}}


def prompt(index: int, size: int = 400) -> str:
    return f"Summarise document {index}. " + "The ferry left late in thick fog. " * (size // 34)


def write_rows(path: Path, prompts: Iterable[tuple[int, str]]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"key": f"doc-{index}", "prompt": text}) + "\n" for index, text in prompts)


def start(folder: Path, env: dict[str, str], words: str = "run in.jsonl -o out.jsonl") -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", "from tokenpace.cli.main import main; main()", *words.split()]
    return subprocess.Popen(command, cwd=folder, env=env, stdout=sys.stderr)


def finish(process: subprocess.Popen[bytes]) -> None:
    if process.wait():
        raise RuntimeError(f"the run ended with code {process.returncode}")


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        yield from map(json.loads, file)


@contextmanager
def fleet_for(tpm: int, workers: int, **options: Any) -> Iterator[tuple[Fleet, RedisServer]]:
    with (
        tempfile.TemporaryDirectory() as name,
        RedisServer(Path(name)) as server,
        StandIn.launch(quota=Quota(tpm=tpm), **options) as standin,
        Fleet(Path(name), server.url, standin, models=models(tpm)) as fleet,
    ):
        fleet.add_workers(workers)
        yield fleet, server


def kills(args: argparse.Namespace) -> str:
    order, rng = list(range(args.rows)), random.Random(0)
    with tempfile.TemporaryDirectory() as name, StandIn.launch(latency_s=0.2, log_size=3 * args.rows) as standin:
        folder, output = Path(name), Path(name, "out.jsonl")
        config = {"models": models(UNLIMITED), "gemini": {"base_url": standin.url}}
        (folder / "tokenpace.toml").write_text(tomli_w.dumps(config), encoding="utf-8")
        for quarter in (1, 2, 3, 4):
            rng.shuffle(order)
            write_rows(folder / "in.jsonl", ((index, prompt(index)) for index in order))
            process = start(folder, os.environ | {"TOKENPACE_STATE_DIR": str(folder / "state")})
            if quarter < 4:
                _kill_at(process, output, args.rows * quarter // 4)
        finish(process)
        wait_for(lambda: not (folder / "state" / "redis.sock").exists(), what="the embedded Redis to stop")
        lines = [(line["key"], line.get("text")) for line in read_lines(output)]
        paid = Counter(call.prompt_hash for call in standin.log() if call.billed)
    keys, expected = {key for key, _ in lines}, {f"doc-{index}": answer_for(prompt(index)) for index in order}
    right = sum(expected.get(key) == text for key, text in lines)
    figures = [args.rows, right, len(expected.keys() - keys), len(lines) - len(keys), paid.total() - len(paid)]
    header = ["Rows, killed three times", "Right answers", "Missing keys", "Doubled keys", "Calls paid twice"]
    return table(header, [[f"{figure:,}" for figure in figures]])


def _kill_at(process: subprocess.Popen[bytes], output: Path, lines: int) -> None:
    wait_for(output.exists, timeout_s=600, what="the output")
    with output.open("rb") as file:
        while (lines := lines - file.read().count(b"\n")) > 0:
            if process.poll() is not None:
                raise RuntimeError(f"the run ended with code {process.returncode} before it could be killed")
            time.sleep(0.02)
    process.kill()
    process.wait()


def _load(fleet: Fleet, path: Path, calls: list[workload.Call]) -> None:
    workload.register(fleet.standin, calls)
    write_rows(path, enumerate(call.prompt for call in calls))


def _paced_calls(args: argparse.Namespace) -> list[workload.Call]:
    return workload.take_tokens(workload.calls(args.trace, args.texts), args.tpm * args.seconds / 60)


def quota(args: argparse.Namespace) -> str:
    with fleet_for(args.tpm, args.workers, latency_s=args.latency) as (fleet, _):
        _load(fleet, fleet.folder / "in.jsonl", _paced_calls(args))
        process, most_queued = start(fleet.folder, fleet.env), 0
        while process.poll() is None:
            most_queued = max(most_queued, fleet.app.flows.census().queued.get(MODEL, 0))
            time.sleep(0.25)
        finish(process)
        run, peak = summarize(fleet.standin.log(), args.tpm), fleet.standin.stats().peak_in_flight
    header = ["Quota (TPM)", "Workers", "Call", "Rows", "Span", "Quota used", "429s", "Most calling", "Most queued"]
    row = [f"{args.tpm:,}", args.workers, f"{args.latency:g} s", f"{run.calls:,}", f"{run.span_s:.0f} s"]
    return table(header, [[*row, f"{run.used:.1%}", run.refused, peak, most_queued]])


def forecast(args: argparse.Namespace) -> str:
    rows = [row for by_trial in (False, True) for row in _forecast_case(args, by_trial=by_trial)]
    return table(["Warmed by", "Figure", "Forecast", "Run", "Error"], rows)


def _forecast_case(args: argparse.Namespace, *, by_trial: bool) -> list[list[str]]:
    with fleet_for(args.tpm, args.workers, latency_s=args.latency) as (fleet, _):
        folder, calls = fleet.folder, _paced_calls(args)
        later = itertools.islice(workload.calls(args.trace, args.texts, seed=1), len(calls), len(calls) + WARM_CALLS)
        _load(fleet, folder / "warm.jsonl", calls[:WARM_CALLS] if by_trial else list(later))
        warm = bulk.Job(folder / "warm.jsonl", folder / ("out.jsonl" if by_trial else "warm-out.jsonl"))
        bulk.run(warm, app=fleet.app)
        _load(fleet, folder / "in.jsonl", calls)
        said = bulk.forecast(bulk.Job(folder / "in.jsonl", folder / "out.jsonl"), app=fleet.app)
        offset, began = fleet.standin.stats().arrivals, time.monotonic()
        finish(start(folder, fleet.env))
        took_s, billed = time.monotonic() - began, [call for call in fleet.standin.log(offset) if call.billed]
        cost = sum(line["cost_usd"] for line in read_lines(folder / "out.jsonl")) - said.spent_usd
    inputs, outputs = sum(call.input_tokens for call in billed), sum(call.generated_tokens for call in billed)
    pairs = [
        ("Input tokens", said.input_tokens, inputs, 0),
        ("Output tokens", said.output_tokens, outputs, 0),
        ("All tokens", said.input_tokens + said.output_tokens, inputs + outputs, 0),
        ("Seconds", said.duration_s, took_s, 0),
        (f"USD (range {said.cost_low_usd:.2f} to {said.cost_high_usd:.2f})", said.cost_usd, cost, 2),
    ]
    case = f"{'A trial' if by_trial else 'Other calls'}, {said.left:,} rows left"
    return [[case, name, f"{a:,.{places}f}", f"{b:,.{places}f}", f"{a / b - 1:+.1%}"] for name, a, b, places in pairs]


def memory(args: argparse.Namespace) -> str:
    cases = [(rows, rows if args.complete else min(args.live, rows), 400) for rows in args.sizes]
    header = ["Rows", "Bytes a row", "Sent in this run", "Command's peak", "Redis's peak"]
    return table(header, [_memory_case(*case) for case in (*cases, (60, 60, 4_000_000))])


def _memory_case(rows: int, live: int, size: int) -> list[str]:
    with fleet_for(UNLIMITED, 1, log_size=1000) as (fleet, server):
        folder = fleet.folder
        write_rows(folder / "in.jsonl", ((index, prompt(index, size)) for index in range(rows)))
        sent = rows - _prefill(fleet, "in.jsonl", every=rows // live)
        peak_mb = _peak_mb(start(folder, fleet.env))
        with (folder / "out.jsonl").open("rb") as file:
            if sum(1 for _ in file) != rows or fleet.standin.stats().arrivals < sent:
                raise RuntimeError("the run did not answer every row")
        redis_peak = server.client.info("memory")["used_memory_peak"]
    return [f"{rows:,}", f"{size:,}", f"{sent:,}", f"{peak_mb:.0f} MB", f"{redis_peak / 1e6:.0f} MB"]


def tables(args: argparse.Namespace) -> str:
    rows, figures = max(args.sizes), []
    with fleet_for(UNLIMITED, 1, log_size=1000) as (fleet, _):
        folder, rng = fleet.folder, random.Random(0)
        # Random text, since Parquet would pack a repeated one into almost nothing.
        texts = [rng.randbytes(200).hex(" ", 4)[:400] for _ in range(rows)]
        parquet.write_table(pyarrow.table({"id": range(rows), "prompt": texts}), folder / "in.parquet")
        del texts
        sent = rows - _prefill(fleet, "in.parquet", every=1 if args.complete else max(rows // args.live, 1))
        steps = {f"run, {sent:,} rows sent": "run in.parquet -o out.jsonl"}
        steps |= {f"join to {name}": f"join in.parquet --answers out.jsonl -o t.{name.lower()}" for name in FORMATS}
        for name, words in steps.items():
            began = time.monotonic()
            peak_mb = _peak_mb(start(folder, fleet.env, words))
            figures.append([name, f"{rows:,}", f"{peak_mb:.0f} MB", f"{time.monotonic() - began:.0f} s"])
        joined = parquet.read_table(folder / "t.parquet", columns=["id", "answer"])
        counts = [sum(1 for _ in read_lines(folder / "t.jsonl")), pandas.read_csv(folder / "t.csv").answer.count()]
        if joined["id"].to_pylist() != list(range(rows)) or joined["answer"].null_count or counts != [rows, rows]:
            raise RuntimeError("a table lacks rows or answers")
    return table(["Step", "Parquet rows", "Command's peak", "Time"], figures)


def _peak_mb(process: subprocess.Popen[bytes]) -> float:
    peak_mb = 0.0
    while process.poll() is None:
        # A process that has just ended has no figure.
        with suppress(OSError, StopIteration):
            peak_mb = memory_mb(process.pid, "VmHWM")
        time.sleep(0.02)
    finish(process)
    return peak_mb


def _prefill(fleet: Fleet, name: str, every: int) -> int:
    """Write lines for all rows but each `every`th, and say how many."""
    source = Source(bulk.Job(fleet.folder / name, fleet.folder / "out.jsonl"), fleet.settings)
    usage = {"input": 100, "cached": 0, "output": 40, "thinking": 0, "total": 140}
    answer = {"text": answer_for("", 40), "finish_reason": "STOP", "usage": usage, "cost_usd": 0.00013, "model": MODEL}
    count = 0
    with (fleet.folder / "out.jsonl").open("w", encoding="utf-8") as file:
        for row in (source.row(record) for record in source.records() if record.line % every):
            place = {"line": row.line, "fingerprint": row.fingerprint, "task_id": f"{row.line:036}"}
            place["server"] = source.servers.current
            file.write(json.dumps({"key": row.key, **answer, **place}) + "\n")
            count += 1
    return count


def main() -> None:
    parts = {part.__name__: part for part in (kills, quota, forecast, memory, tables)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--rows", type=int, default=100_000, help="kills")
    parser.add_argument("--trace", type=Path, help="quota, forecast: call sizes; else made up")
    parser.add_argument("--texts", type=Path, help="quota, forecast: a corpus; else made up")
    parser.add_argument("--tpm", type=int, default=4_000_000, help="quota, forecast")
    parser.add_argument("--seconds", type=float, default=90, help="quota, forecast: how much of the quota to fill")
    parser.add_argument("--latency", type=float, default=10, help="quota, forecast: seconds a call")
    parser.add_argument("--workers", type=int, default=2, help="quota, forecast")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000], help="memory, tables: rows")
    parser.add_argument("--live", type=int, default=5000, help="memory, tables: rows to send")
    parser.add_argument("--complete", action="store_true", help="memory, tables: send every row")
    args = parser.parse_args()
    for name in args.parts:
        publish(f"bulk-{name}", parts[name](args))


if __name__ == "__main__":
    main()
