"""How far concurrent calls overspend a hard limit, and how much of it they get to use.

    python -m bench.overspend TRACE.csv [TRACE.csv ...]

A trace has the columns `input_tokens` and `output_tokens`. In each trial, 32 callers take consecutive calls from a
random place in it and spend one budget, the size of 100 average calls, from a cold start. Time is simulated (a call
takes 0.3 s plus 20 ms an output token), while every decision is the real ledger's, in Redis. A call that is blocked
only by other holds waits for them, and a caller stops at its first refusal. Every rule knows a call's input.

- Check, then record: a call starts if the recorded use is under the limit.
- Hold max_tokens: a call holds its input and `--max-tokens`, which is what `strict = true` does. By default that is
  the smallest power of two that cuts no answer of the trace short, which is the best case for this rule.
- tokenpace: a call holds the predicted p90, and states its input plus `--max-tokens` as its largest size. Until one
  has settled, it holds as the rule above does. It runs again with `overshoot = inf`, which leaves only the holds.

The sudden change is the worst case. Inputs are 200 tokens. Answers of 20 to 100 tokens teach small holds, and after 200
calls every answer takes all of its 16,384. The budget is 12 of the long calls, or 100, and 500 callers spend it.
"""

import argparse
import csv
import heapq
import math
import random
import statistics
import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count, cycle, islice, repeat
from pathlib import Path
from typing import NamedTuple

from bench.report import publish, table
from bench.servers import RedisServer
from tokenpace.config import parse_settings
from tokenpace.limiter import Denial, Hold, Limiter

CALLERS, BUDGET_CALLS, TRIALS = 32, 100, 20

SHORT_CALLS, SHIFT_MAX_TOKENS, SHIFT_CALLERS = 200, 16_384, 500

Rule = Callable[[Limiter, int, int], Hold | Denial]


class Trial(NamedTuple):
    used: float
    seconds: float


def check_then_record(limiter: Limiter, _input_tokens: int, _max_tokens: int) -> Hold | Denial:
    # A hold of nothing is granted while any room is left, and takes none of it.
    return limiter.admit("ada", "chat", 0)


def hold_max_tokens(limiter: Limiter, input_tokens: int, max_tokens: int) -> Hold | Denial:
    return limiter.admit("ada", "chat", input_tokens + max_tokens)


def hold_prediction(limiter: Limiter, input_tokens: int, max_tokens: int) -> Hold | Denial:
    context = {"model": "m", "input": input_tokens}
    value = None if limiter.estimate("ada", "chat", context=context) else input_tokens + max_tokens
    return limiter.admit("ada", "chat", value, context=context, largest=input_tokens + max_tokens)


RULES = {
    "Check, then record": (check_then_record, {}),
    "Hold max_tokens": (hold_max_tokens, {}),
    "tokenpace": (hold_prediction, {}),
    "tokenpace, overshoot = inf": (hold_prediction, {"overshoot": math.inf}),
}


class Case(NamedTuple):
    name: str
    budget: int
    max_tokens: int
    callers: int
    # For a trial's number: calls that are settled beforehand, and those that race.
    calls: Callable[[int], tuple[list[tuple[int, int]], Iterator[tuple[int, int]]]]


def trace_case(trace: Path, max_tokens: int | None) -> Case:
    with trace.open(encoding="utf-8") as file:
        sizes = [(int(row["input_tokens"]), int(row["output_tokens"])) for row in csv.DictReader(file)]
    budget = round(BUDGET_CALLS * statistics.fmean(map(sum, sizes)))
    max_tokens = max_tokens or 1 << (max(output for _, output in sizes) - 1).bit_length()
    starts = random.Random(0).choices(range(len(sizes)), k=TRIALS)
    return Case(trace.stem, budget, max_tokens, CALLERS, lambda trial: ([], islice(cycle(sizes), starts[trial], None)))


def sudden_change(long_calls: int) -> Case:
    def calls(trial: int) -> tuple[list[tuple[int, int]], Iterator[tuple[int, int]]]:
        rng = random.Random(trial)
        return [(200, rng.randint(20, 100)) for _ in range(SHORT_CALLS)], repeat((200, SHIFT_MAX_TOKENS))

    budget = SHORT_CALLS * 260 + long_calls * (200 + SHIFT_MAX_TOKENS)
    return Case(f"Sudden change, room for {long_calls}", budget, SHIFT_MAX_TOKENS, SHIFT_CALLERS, calls)


def run_trial(url: str, rule: Rule, settings: dict[str, float], case: Case, number: int) -> Trial:
    budget, max_tokens, (earlier, calls) = case.budget, case.max_tokens, case.calls(number)
    plans = {"p": {"default": True, "entitlements": {"chat": {"limit": {"value": budget}}}}}
    limiter = Limiter(parse_settings({"redis_url": url, "prefix": uuid.uuid4().hex, "plans": plans, **settings}))
    for input_tokens, output_tokens in earlier:
        limiter.settle(rule(limiter, input_tokens, max_tokens), input_tokens + output_tokens)
    waiting, running, order, now_s = deque(islice(calls, case.callers)), [], count(), 0.0
    while waiting or running:
        while waiting:
            input_tokens, output_tokens = waiting[0][0], min(waiting[0][1], max_tokens)
            outcome = rule(limiter, input_tokens, max_tokens)
            if isinstance(outcome, Hold):
                ends_s = now_s + 0.3 + 0.02 * output_tokens
                heapq.heappush(running, (ends_s, next(order), outcome, input_tokens + output_tokens))
            elif outcome.blocked:
                break
            waiting.popleft()
        if running:
            now_s, _, hold, used = heapq.heappop(running)
            limiter.settle(hold, used)
            waiting.append(next(calls))
    trial = Trial(limiter.value("ada", "chat") / budget, now_s)
    limiter.close()
    return trial


def rows_for(url: str, case: Case) -> Iterator[list[object]]:
    for name, (rule, settings) in RULES.items():
        trials = [run_trial(url, rule, settings, case, number) for number in range(TRIALS)]
        over = [max(0.0, trial.used - 1) for trial in trials]
        yield [
            f"{case.name} ({case.max_tokens:,})",
            name,
            f"{statistics.fmean(over):.2%}",
            f"{max(over):.2%}",
            f"{statistics.fmean(min(1.0, trial.used) for trial in trials):.1%}",
            f"{statistics.fmean(trial.seconds for trial in trials):.0f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--max-tokens", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder), persist=False) as server:
        cases = [
            *(trace_case(trace, arguments.max_tokens) for trace in arguments.traces),
            *map(sudden_change, (12, 100)),
        ]
        rows = [row for case in cases for row in rows_for(server.url, case)]
    header = ["Trace (max_tokens)", "Rule", "Overspend, mean", "Overspend, worst", "Budget used", "Seconds to spend it"]
    publish("overspend", table(header, rows))


if __name__ == "__main__":
    main()
