"""Accuracy and cost of both estimators, through a real Redis.

    python -m bench.estimators --text news.jsonl --traces azure_conv.csv ... [--tokenizer tokenizer.json]

Every replay is in file order, from a cold start, and each prediction is made before its call is settled.

Input: the mean of |estimate - count| / count, and the bias of the sum, over all documents. `--tokenizer` (which
needs `tokenizers` 1.0) adds Python and JSON files found in this environment, and an English instruction over
a document in another script, each counted by that tokenizer.

Holds: reserve and settle through `Limiter`, with a refit every 200 calls, over the first `--rows` calls of a trace,
scored from call 50. Cells are coverage / held over used / pinball loss. "One customer" sends every call, so their own
window serves. A new customer is every run of 20 calls. "Estimated input" gives each call's input the error of a
replayed document. The baselines are rules as their projects describe them, computed here.

Daemon: 10,000 customers settle calls over four models while `Refitter.run` works at its default pace. Its CPU is its
thread's, without the import of scikit-learn. Memory is measured with every window full, on a sample of customers.
"""

import argparse
import csv
import importlib
import itertools
import json
import math
import random
import sysconfig
import tempfile
import threading
import time
import timeit
import uuid
from collections import deque
from pathlib import Path

import numpy as np

from bench.report import publish, table
from bench.servers import RedisServer
from tokenpace.config import parse_settings
from tokenpace.limiter import Limiter
from tokenpace.limiter.estimators import Refitter, measure

QUANTILE, SCORED_FROM, REFIT_CALLS, MAX_TOKENS, CUSTOMERS = 0.9, 50, 200, 4096, 10_000


def new_limiter(url):
    limit = {"credit": "token", "value": 10**12, "reset": "monthly:1"}
    data = {
        "redis_url": url,
        "prefix": f"b{uuid.uuid4().hex[:8]}",
        "models": {"m": {"tpm": 1_000_000}},
        "credits": {"token": {}},
        "plans": {"free": {"default": True, "entitlements": {"chat": {"limit": limit}}}},
    }
    return Limiter(parse_settings(data))


def replay_text(url, documents, *, tagged):
    """Rows of (estimate, cautious, count)."""
    limiter, rows = new_limiter(url), []
    for document in documents:
        features = measure([document["text"]], language=document["lang"] if tagged else None)
        estimate = limiter.inputs.estimate("m", features)
        limiter.store.run(limiter.inputs.observe_step("m", features, document["tokens"], estimate.tokens))
        rows.append((estimate.tokens, estimate.cautious, document["tokens"]))
    return np.array(rows)


def text_row(name, documents, rows):
    estimate, cautious, count = rows.T
    quarters = np.array([len(document["text"]) / 4 for document in documents])
    return (
        name,
        len(rows),
        f"{np.mean(abs(estimate - count) / count):.1%}",
        f"{estimate.sum() / count.sum() - 1:+.1%}",
        f"{np.mean(count <= cautious):.0%}",
        f"{np.mean(abs(quarters - count) / count):.1%}",
    )


def other_texts(tokenizer_path, news):
    from tokenizers import Tokenizer

    tokenizer, rng = Tokenizer.from_file(str(tokenizer_path)).compile(), random.Random(1)

    def excerpts(folder, pattern):
        paths = [path for path in sorted(Path(sysconfig.get_path(folder)).glob(pattern)) if path.stat().st_size > 2000]
        for path in rng.choices(paths, k=300):
            text, length = path.read_text(encoding="utf-8", errors="replace"), round(rng.lognormvariate(7.3, 0.8))
            start = rng.randrange(max(len(text) - length, 1))
            yield text[start : start + length]

    english = [document["text"] for document in news if document["lang"] == "en"]
    foreign = [document["text"] for document in news if document["lang"] in ("zh", "ja", "ru", "hi", "ar")]
    groups = {
        "Python": excerpts("stdlib", "*.py"),
        "JSON": excerpts("purelib", "**/*.json"),
        "English over another script": (f"{rng.choice(english)}\n\n{rng.choice(foreign)}" for _ in range(300)),
    }
    return [
        {"lang": name, "text": text, "tokens": max(len(tokenizer.encode(text, add_special_tokens=False)), 1)}
        for name, texts in groups.items()
        for text in texts
    ]


def input_tables(url, news, tokenizer_path):
    """The Markdown, and each document's estimate over its count."""
    tagged, detected = replay_text(url, news, tagged=True), replay_text(url, news, tagged=False)
    rows = [text_row("Prose, language given", news, tagged), text_row("Prose, language detected", news, detected)]
    if tokenizer_path:
        others = other_texts(tokenizer_path, news)
        mixed = random.Random(2).sample(news + others, len(news) + len(others))
        results = replay_text(url, mixed, tagged=False)
        for name in dict.fromkeys(document["lang"] for document in others):
            places = [place for place, document in enumerate(mixed) if document["lang"] == name]
            rows.append(text_row(f"{name}, among the prose", [mixed[place] for place in places], results[places]))
    header = ("Input", "Requests", "Mean error", "Bias", "Within the cautious size", "Error of characters / 4")
    return f"{table(header, rows)}\n\n{timing(url, news)}", detected[:, 0] / detected[:, 2]


def timing(url, news):
    limiter, times_ms = new_limiter(url), {}
    for language in sorted({document["lang"] for document in news}):
        prose = " ".join(document["text"] for document in news if document["lang"] == language).encode()
        text = (prose * math.ceil(100_000 / len(prose)))[:100_000].decode(errors="ignore")
        limiter.observe_input("m", text, 25_000)
        runs = timeit.repeat(lambda text=text: limiter.estimate_input("m", text), number=1, repeat=51)
        times_ms[language] = 1000 * np.median(runs)
    slowest = max(times_ms, key=times_ms.get)
    return f"Estimating 100 KB of text takes {times_ms[slowest]:.2f} ms in the slowest language ({slowest})."


def replay_calls(url, calls, customer_of):
    limiter, holds = new_limiter(url), []
    for place, (basis, used) in enumerate(calls):
        customer, context = customer_of(place), {"model": "m", "input": basis}
        hold = limiter.reserve(customer, "chat" if customer else None, context=context)
        limiter.settle(hold, used, context=context)
        holds.append(hold.amount)
        if place % REFIT_CALLS == REFIT_CALLS - 1:
            limiter.refit()
    return np.array(holds)


def weighted_line(calls):
    """Limitr's rule: exponentially weighted least squares, plus 1.28 standard deviations."""
    mean_x, mean_y = calls[0]
    xx = xy = yy = 0.0
    for basis, used in calls:
        slope, x, y = xy / xx if xx else 0.0, basis - mean_x, used - mean_y
        yield mean_y + slope * x + 1.28 * math.sqrt(max(yy - slope * xy, 0))
        mean_x, mean_y = mean_x + 0.1 * x, mean_y + 0.1 * y
        xx, xy, yy = 0.9 * (xx + 0.1 * x * x), 0.9 * (xy + 0.1 * x * y), 0.9 * (yy + 0.1 * y * y)


def recent_outputs(calls):
    """fenic's rule: the input, plus 1.15 times the p95 of the last 256 outputs."""
    outputs = deque(maxlen=256)
    for basis, used in calls:
        yield basis + (1.15 * sorted(outputs)[math.ceil(0.95 * len(outputs)) - 1] if outputs else MAX_TOKENS)
        outputs.append(used - basis)


def score(calls, holds):
    used, held = np.array(calls)[SCORED_FROM:, 1], np.array(list(holds))[SCORED_FROM:]
    pinball = np.maximum(QUANTILE * (used - held), (QUANTILE - 1) * (used - held)).mean()
    return f"{np.mean(used <= held):.1%} / {held.sum() / used.sum():.2f} / {pinball:.1f}"


def hold_column(url, calls, input_errors):
    estimated = [(round(basis * error), used) for (basis, used), error in zip(calls, itertools.cycle(input_errors))]
    first = calls[:2000]
    covered = replay_calls(url, first, lambda place: f"c{place // 20}") >= np.array(first)[:, 1]
    return {
        "tokenpace, all calls together": score(calls, replay_calls(url, calls, lambda _: None)),
        "tokenpace, one customer": score(calls, replay_calls(url, calls, lambda _: "ada")),
        "tokenpace, estimated input": score(calls, replay_calls(url, estimated, lambda _: None)),
        "Limitr's rule": score(calls, weighted_line(calls)),
        "fenic's rule": score(calls, recent_outputs(calls)),
        f"LiteLLM's rule, max_tokens {MAX_TOKENS}": score(calls, (basis + MAX_TOKENS for basis, _ in calls)),
        "tokenpace, a new customer's calls 6 to 20": f"{covered[np.arange(len(first)) % 20 >= 5].mean():.1%}",
    }


def hold_table(url, traces, input_errors):
    columns = [hold_column(url, calls, input_errors) for calls in traces.values()]
    header = ("Coverage / held over used / pinball loss", *(f"{name} ({len(traces[name]):,})" for name in traces))
    return table(header, ((rule, *(column[rule] for column in columns)) for rule in columns[0]))


def switch_table(url, traces):
    long, rows = [name for name, calls in traces.items() if len(calls) >= 1500], []
    for before, after in itertools.permutations(long, 2):
        calls = traces[before][:600] + traces[after][:1500]
        covered = (replay_calls(url, calls, lambda _: None) >= np.array(calls)[:, 1])[600:]
        rows.append((f"{before} to {after}", f"{covered[:500].mean():.1%}", f"{covered[500:].mean():.1%}"))
    return table(("Coverage after a switch", "Calls 1 to 500", "Calls 501 to 1,500"), rows)


def daemon_cost(server, calls):
    importlib.import_module("tokenpace.limiter.estimators.quantile")
    limiter, stop, cpu_s, source = new_limiter(server.url), threading.Event(), [], itertools.cycle(calls)

    def daemon():
        Refitter(limiter.store, limiter.settings).run(stop)
        cpu_s.append(time.thread_time())

    def call(customer):
        basis, used = next(source)
        context = {"model": f"m{customer % 4}", "input": basis}
        limiter.settle(limiter.reserve(f"c{customer}", "chat", context=context), used, context=context)

    thread, started = threading.Thread(target=daemon), time.monotonic()
    thread.start()
    for place in range(2 * CUSTOMERS):
        call(place % CUSTOMERS)
    for place in range(20 * 120):
        call(place % 20)
    stop.set()
    thread.join()
    elapsed_s = time.monotonic() - started
    keys = server.client.scan_iter(f"{limiter.store.prefix}at:*\thold-estimate:*", count=10_000)
    sizes = {key: server.client.memory_usage(key) for key in keys}
    full = sum(size for key, size in sizes.items() if key.endswith(tuple(f"\tc{n}" for n in range(20)))) / 20
    return (
        f"With {CUSTOMERS:,} customers and {(2 * CUSTOMERS + 2400) / elapsed_s:,.0f} calls a second, the refit daemon "
        f"took {cpu_s[0] / elapsed_s:.1%} of a core. The windows took {sum(sizes.values()) / 1e6:.1f} MB of Redis. "
        f"A customer's full window takes {full:,.0f} bytes, so they stop growing at {full * CUSTOMERS / 1e6:.0f} MB."
    )


def read_trace(path, rows):
    with path.open(encoding="utf-8") as file:
        sizes = [(int(row["input_tokens"]), int(row["output_tokens"])) for row in csv.DictReader(file)]
    return [(basis, basis + output) for basis, output in sizes[:rows]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True, help="JSON lines with lang, text and tokens")
    parser.add_argument("--traces", type=Path, nargs="+", required=True, help="CSV with input_tokens, output_tokens")
    parser.add_argument("--tokenizer", type=Path, help="the tokenizer.json that gave the text's counts")
    parser.add_argument("--rows", type=int, default=6000, help="calls to replay from each trace")
    args = parser.parse_args()
    with args.text.open(encoding="utf-8") as file:
        news = [json.loads(line) for line in file]
    traces = {path.stem: read_trace(path, args.rows) for path in args.traces}
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder), persist=False) as server:
        inputs, input_errors = input_tables(server.url, news, args.tokenizer)
        holds, switches = hold_table(server.url, traces, input_errors), switch_table(server.url, traces)
        publish(
            "estimators", "\n\n".join([inputs, holds, switches, daemon_cost(server, max(traces.values(), key=len))])
        )


if __name__ == "__main__":
    main()
