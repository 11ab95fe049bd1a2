"""Members, tags and erasure, through a real worker."""

import subprocess
import sys

import pytest
from celery import Celery, chain, chord

from bench.servers import RedisServer, wait_for
from tests.fleets import ROOMY, answers, billed, limited, sent, stage_count, wait_until_idle
from tokenpace.limiter import Limiter
from tokenpace.standin import answer_for
from tokenpace.tasks import BudgetExceeded, InvalidRequest

SETTINGS = {
    "models": {"m": ROOMY | {"max_output_tokens": 100}, "paused": ROOMY, "full": ROOMY | {"tpm": 60_000}},
    "default_model": "m",
    "credits": {"token": {"price": 0.001, "rates": {"m": {"input": 2, "output": 10}}}},
    "plans": {"team": {"default": True, **limited(10**9, per_member=10**6)}},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RedisServer(folder := tmp_path_factory.mktemp("redis"), persist=False) as server:
        server.client.config_set("rdbcompression", "no")
        yield server, folder


@pytest.fixture(scope="module")
def running(open_fleet, server):
    with open_fleet(1, "-l", "INFO", redis_url=server[0].url, **SETTINGS) as fleet:
        yield fleet


def command(fleet, *words, typed=""):
    program = [sys.executable, "-c", "from tokenpace.cli.main import main; main()", "customer", *words]
    return subprocess.run(program, env=fleet.env, input=typed, capture_output=True, text=True, check=False)


def test_a_members_call_is_rated_tagged_logged_and_limited(fleet, customer):
    job = fleet.infer.delay("hi [[input=100 output=30]]", customer=customer, member="ada", tags={"feature": "x"})
    job.get(timeout=60)
    [event] = [each.data for each in fleet.limiter.events.consumer("first").read(1000) if each.customer == customer]
    fleet.limiter.events.remove("first")
    assert (event["amount"], event["member"], event["tags"], event["task_id"]) == (500, "ada", {"feature": "x"}, job.id)
    assert any(job.id in line and "'feature': 'x'" in line for line in fleet.logs().splitlines())
    fleet.limiter.set_limit(customer, None, 500, member="ada")
    with pytest.raises(BudgetExceeded) as denied:
        fleet.infer.delay("hi", customer=customer, member="ada").get(timeout=60)
    assert denied.value.level == "member"


def test_a_member_who_waits_for_their_own_holds_delays_no_other(fleet, customer):
    hold = fleet.limiter.reserve(customer, value=10**6, member="ada")
    blocked = [fleet.infer.delay("hers", customer=customer, member="ada") for _ in range(60)]
    assert fleet.infer.delay("his", customer=customer, member="bo").get(timeout=60)["text"] == answer_for("his")
    assert not sent(fleet, "hers")
    fleet.limiter.release(hold)
    assert {type(result) for result in answers(blocked)} == {dict}


def test_after_an_erasure_a_dump_holds_nothing_of_the_customer_and_the_totals_stand(fleet, server):
    (redis, folder), limiter = server, fleet.limiter
    mine = {"customer": "[gone]*", "member": "leaver", "tags": {"mail": "private"}}
    spent_before = limiter.spend().used_usd

    def send(text, **options):
        return fleet.infer.s(f"SECRET {text}", **mine | options)

    kept = fleet.infer.delay("public", customer="gone")
    ended = answers([kept, send("done").delay(), send("streamed", stream=True).delay()])
    send("unstored", stream=True).apply_async(ignore_result=True)
    wait_until_idle(fleet)
    fleet.control.pause("paused")
    limiter.pace("full", 59_000)
    jobs = [send("queued", model="paused").delay(), send("waiting", model="full").delay()]
    jobs += [send("delayed").apply_async(countdown=600), send("x" * 200_000, model="paused").delay()]
    chord([send("part"), send("other part", model="paused")], fleet.infer.s(**mine))()
    jobs.append(chain(send("calling [[latency=3]]"), fleet.infer.s(**mine))().parent)
    wait_for(
        lambda: len(sent(fleet)) == 6 and stage_count(fleet, "waiting", "full") and fleet.app.flows.census().delayed
    )
    texts = ["SECRET", "U0VDUkVU", "NFQ1JFV", "TRUNSRV", "[gone]*", "leaver", "private"]
    texts += [
        answer_for(f"SECRET {text}") for text in ("done", "streamed", "unstored", "part", "calling [[latency=3]]")
    ]

    def found():
        redis.client.save()
        return [text for text in texts if text.encode() in (folder / "dump.rdb").read_bytes()]

    assert len(found()) > 6
    erased = limiter.erase(mine["customer"])
    assert (erased.tasks, erased.results, erased.members, erased.open_holds) == (6, 3, 1, 2)
    assert {(type(error), error.kind) for error in answers(jobs)} == {(InvalidRequest, "erased")}
    wait_for(lambda: limiter.ledger.totals().holds == 0 and not any(w.busy for w in fleet.app.flows.census().workers))
    assert (found(), len(sent(fleet)), limiter.ledger.exists(mine["customer"])) == ([], 6, False)
    assert fleet.infer.AsyncResult(kept.id).get(timeout=60) == ended[0]
    rows = [row for row in limiter.export() if row.customer in ("(erased)", "gone")]
    assert sum(row.input_tokens + row.output_tokens for row in rows) == billed(sent(fleet))
    assert limiter.spend().used_usd - spent_before == pytest.approx(float(sum(row.cost_usd for row in rows)))


def test_the_command_asks_first_and_keeps_unread_events_and_if_asked_the_usage(fleet, customer):
    consumer = fleet.limiter.events.consumer("billing")
    for who in (customer, "other", customer, customer):
        fleet.limiter.allow(who, value=5)
    consumer.ack(consumer.read(10_000)[-3])
    declined = command(fleet, "erase", customer, typed="n\n")
    assert declined.returncode == 1 and "2 events stay" in declined.stdout and fleet.limiter.value(customer) == 15
    assert command(fleet, "erase", customer, "--keep-usage", typed="y\n").returncode == 0
    assert [event.customer for event in consumer.read()] == [customer] * 2
    assert (fleet.limiter.value(customer), [row.used for row in fleet.limiter.export(customer)]) == (0, [15])
    late, seen = fleet.limiter.events.consumer("late"), []
    while batch := late.read(1):
        seen += batch
        late.ack(batch[-1])
    assert sum(event.customer == customer for event in seen) == 2


def test_messages_that_no_worker_has_sorted_are_erased_too(make_settings, redis_server):
    settings = make_settings()
    with Celery(broker=redis_server.url, set_as_current=False) as stock:
        for number in range(120):
            stock.send_task("tokenpace.infer", ["hi"], {"customer": "ab"[number % 2]}, queue=settings.prefix)
    assert (Limiter(settings).erase("a").tasks, redis_server.client.llen(settings.prefix)) == (60, 60)
