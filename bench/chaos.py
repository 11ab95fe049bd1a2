"""20,000 tasks through killed workers, Redis restarts and failovers, and provider faults, and then an audit.

The seed fixes the faults' order and rates. Two workers run, with `recover_after` and `call_timeout` shortened so that
the run takes minutes. Every few seconds a worker is killed or stopped warm and replaced, Redis is restarted (after TERM
or KILL) or drops its connections, or the provider refuses everything for a moment; other faults strike single calls.
Redis has a replica and a Sentinel, and one more strike kills the primary for good, so that the replica takes over.
A third worker, whose proxy is down, comes and goes. One task in 200 always meets a 429, and one in 400 has a 5 MB
photo.
Tasks are queued throughout. A fifth go to a model whose quota is full, and two customers have room for few holds.
The audit compares results, the ledger's meters, its events and the stand-in's log, task by task. It fails the run.
"""

import argparse
import json
import random
import socket
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from bench.fleet import MODEL, Fleet, fresh_fleet
from bench.report import publish, table
from bench.servers import ReplicatedRedis, wait_for
from tokenpace.limiter.store import retry_while_away
from tokenpace.standin import answer_for, prompt_hash
from tokenpace.tasks.broker.results import stored_error

CUSTOMERS = [f"customer{number}" for number in range(20)]
PASSER_BY = "passer-by"
# These hold a twentieth of their limit for each call.
TIGHT = dict.fromkeys(CUSTOMERS[:2], 5 * 10**7)
CALL_FAULTS = {"internal": 0.003, "unavailable": 0.003, "bare": 0.002, "drop": 0.002, "silent": 0.001, "empty": 0.001}
BAD = "always refused"
PHOTO = {
    "inline_data": {"mime_type": "image/jpeg", "data": b"\xff\xd8\xff\xe0" + random.Random(0).randbytes(5 * 10**6)}
}
SETTINGS = {
    "models": {MODEL: {"tpm": 10**8}, "full": {"tpm": 300_000}},
    "default_model": MODEL,
    "worker": {"recover_after": "9s"},
    "call_timeout": "5s",
    "give_up_after": "20s",
    "credits": {"token": {"price": 0.00001}},
    "plans": {"paid": {"default": True, "entitlements": {"chat": {"limit": {"credit": "token", "value": 10**9}}}}},
}


def strike(kind: str, fleet: Fleet, redis: ReplicatedRedis, rng: random.Random) -> None:
    if kind in ("worker killed", "worker stopped"):
        worker = rng.choice([worker for worker in fleet.workers if worker.poll() is None])
        worker.kill() if kind == "worker killed" else worker.terminate()
        worker.wait(60)
        fleet.add_workers()
    elif kind == "bad worker":
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            [worker] = fleet.add_workers(http_proxy=f"http://127.0.0.1:{closed.getsockname()[1]}", no_proxy="")
            time.sleep(8)
            worker.terminate()
            worker.wait(60)
    elif kind in ("Redis killed", "Redis stopped"):
        redis.stop(kill=kind == "Redis killed")
        time.sleep(rng.uniform(0.5, 4))
        redis.start()
    elif kind == "failover":
        redis.fail_over()
    elif kind == "connections dropped":
        redis.client.client_kill_filter(_type="normal", skipme=True)
    else:
        fleet.standin.fault(rng.choice(["bad_key", "per_minute", "prepay_empty"]), quota_value=10**8, times=5)
        # A paused model sends only probes, so refusals that were left armed would pile up faster than they are spent.
        time.sleep(3)
        fleet.standin.clear_faults()
        arm_call_faults(fleet, rng.randrange(2**32))


def arm_call_faults(fleet: Fleet, seed: int) -> None:
    fleet.standin.fault("bare", marker=BAD)
    for kind, rate in CALL_FAULTS.items():
        fleet.standin.fault(kind, rate=rate, seed=seed)


def feed(fleet: Fleet, tasks: dict[str, tuple[str, str]]) -> None:
    """As a careful client would: a `.delay()` that fails is repeated under the same id."""
    for number, (task_id, (customer, prompt)) in enumerate(tasks.items()):
        options = {"customer": customer, "hold": TIGHT.get(customer), "model": MODEL if number % 5 else "full"}
        contents = [prompt, PHOTO] if number % 400 == 1 else prompt
        retry_while_away(partial(fleet.infer.apply_async, [contents], options, task_id=task_id))
        time.sleep(0.004)


def is_settled_beside_traffic(fleet: Fleet) -> bool:
    """A bad task is blamed only while other calls get through."""
    is_settled = fleet.settled()
    if not is_settled:
        fleet.infer.delay("passing by", customer=PASSER_BY).get(timeout=120)
        time.sleep(1)
    return is_settled


def audit(fleet: Fleet, redis: ReplicatedRedis, tasks: dict[str, tuple[str, str]], kills: int) -> list[list[object]]:
    arrivals, charges = defaultdict(list), defaultdict(list)
    for call in fleet.standin.log():
        if call.verb != "count":
            arrivals[call.prompt_hash].append(call)
    events = read_events(fleet)
    for event in events:
        if event.type == "charge-estimated":
            charges[event.data["task_id"]].append(event.data["amount"])
    evented = sum(
        event.data["amount"] for event in events if event.type == "meter-changed" and event.customer != PASSER_BY
    )
    answered, repeats, unbooked, overbooked, expected = 0, 0, 0, 0, Counter[str]()
    for task_id, (customer, prompt) in tasks.items():
        meta = json.loads(redis.client.get(f"celery-task-meta-{task_id}") or "{}")
        if BAD in prompt and meta.get("status") == "FAILURE" and stored_error(meta)[2].get("kind") == "refused":
            answered += 1
            expected[customer] += sum(charges[task_id])
            continue
        if meta.get("status") != "SUCCESS" or meta["result"]["text"] != answer_for(prompt):
            print("unanswered:", task_id, meta)
            continue
        answered += 1
        *earlier, last = [call for call in arrivals[prompt_hash(prompt)] if call.status == 200]
        expected[customer] += last.billed_tokens + sum(charges[task_id])
        repeats += len(earlier)
        unbooked += max(len(earlier) - len(charges[task_id]), 0)
        overbooked += max(len(charges[task_id]) - len(earlier), 0)
    meters = {customer: fleet.limiter.value(customer) for customer in CUSTOMERS}
    failures = {
        "Tasks without their right answer, or bad ones without their cause": len(tasks) - answered,
        "Holds left open": fleet.limiter.ledger.totals().holds,
        "Customers whose meter is not the stand-in's count of their answers plus their estimates": sum(
            meters[customer] != expected[customer] for customer in CUSTOMERS
        ),
        "Tokens between the events' sum and the meters": abs(evented - sum(meters.values())),
        "Repeated calls not booked as outcome unknown": unbooked,
        "Workers that died unasked": 2 - sum(worker.poll() is None for worker in fleet.workers),
    }
    # A killed worker may have noted one fetch's worth of calls that it had yet to send.
    if any(failures.values()) or overbooked > 64 * kills:
        raise SystemExit(f"the audit failed: {failures}; {overbooked} booked but never sent")
    billed = sum(call.billed_tokens for _, prompt in tasks.values() for call in arrivals[prompt_hash(prompt)])
    return [
        *map(list, failures.items()),
        ["Calls repeated / booked as outcome unknown", f"{repeats} / {sum(map(len, charges.values()))}"],
        ["Of those booked, never reached the provider", overbooked],
        ["Tokens in the ledger / billed by the stand-in", f"{sum(meters.values()):,} / {billed:,}"],
    ]


def read_events(fleet: Fleet) -> list[Any]:
    consumer, events = fleet.limiter.events.consumer("audit"), []
    while batch := consumer.read(1000):
        events += batch
        consumer.ack(batch[-1])
    return events


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, strikes = random.Random(args.seed), Counter[str]()
    kinds = ["worker killed", "worker stopped", "bad worker", "Redis killed", "Redis stopped"]
    kinds += ["failover", "connections dropped", "provider down"]
    with fresh_fleet({"latency_s": 0.2}, ReplicatedRedis, **SETTINGS) as (fleet, redis), ThreadPoolExecutor(1) as pool:
        fleet.limiter.events.consumer("audit")
        arm_call_faults(fleet, args.seed)
        tasks = {
            f"task-{n}": (rng.choice(CUSTOMERS), f"{n} {BAD * (n % 200 == 7)} {'word ' * rng.randint(5, 300)}")
            for n in range(args.tasks)
        }
        fleet.add_workers(2)
        began, feeding = time.monotonic(), pool.submit(feed, fleet, tasks)
        while not feeding.done() or fleet.app.flows.census().queued:
            time.sleep(rng.uniform(2, 6))
            # Every kind strikes once before any strikes again.
            kind = rng.choice([kind for kind in kinds if strikes[kind] == min(strikes[each] for each in kinds)])
            strike(kind, fleet, redis, rng)
            strikes[kind] += 1
        feeding.result()
        wait_for(partial(is_settled_beside_traffic, fleet), 600, "the last tasks")
        rows = [
            ["Tasks, seed, duration", f"{args.tasks:,}, {args.seed}, {time.monotonic() - began:.0f} s"],
            ["Strikes", ", ".join(f"{kind} {strikes[kind]}" for kind in kinds)],
            *audit(fleet, redis, tasks, strikes["worker killed"]),
        ]
    publish("chaos", table(["Measure", "Result"], rows))


if __name__ == "__main__":
    main()
