"""What release 0.1.0 stored opens whole. record.py made v1.json."""

import base64
import json
import zlib
from pathlib import Path

import pytest

from bench.servers import RedisServer
from tests.fleets import answers, sent, wait_until_idle
from tests.released.record import SETTINGS, readings
from tokenpace.limiter import Hold
from tokenpace.standin import answer_for
from tokenpace.tasks import ProviderError, bulk

STORED = json.loads(Path(__file__).with_name("v1.json").read_text())


def as_bytes(value):
    return [as_bytes(item) for item in value] if isinstance(value, list) else value.encode("latin-1")


def restore(client, key, kind, value):
    if kind == "stream":
        for entry_id, fields in value:
            client.execute_command("XADD", key, entry_id, *fields)
    else:
        command = {"string": "SET", "hash": "HSET", "set": "SADD", "list": "RPUSH", "zset": "ZADD"}[kind]
        client.execute_command(command, key, *{"string": [value], "zset": value[::-1]}.get(kind, value))


@pytest.fixture
def fleet(open_fleet, tmp_path):
    with RedisServer(tmp_path, persist=False) as server, open_fleet(0, redis_url=server.url, **SETTINGS) as fleet:
        for key, (kind, value) in STORED["redis"].items():
            restore(server.client, as_bytes(key), kind, as_bytes(value))
        for name, packed in STORED["files"].items():
            (fleet.folder / name).write_bytes(zlib.decompress(base64.b64decode(packed)))
        yield fleet


def test_books_estimates_quotas_results_queued_tasks_and_a_half_done_run(fleet):
    limiter, result = fleet.limiter, fleet.infer.AsyncResult
    assert json.loads(json.dumps(readings(limiter, fleet.control))) == STORED["readings"]
    assert result("done-0").get()["usage"]["total"] > 0
    with pytest.raises(ProviderError, match="no quota"):
        result("failed").get()
    assert limiter.settle(Hold.from_dict(STORED["hold"]), 70).state in ("open", "expired")
    assert not limiter.grant("ada", "chat", 500, key="payment")

    fleet.control.set_quota("slow", tpm=10**7)
    fleet.add_workers()
    summary = bulk.run(bulk.Job(fleet.folder / "in.jsonl", fleet.folder / "out.jsonl", model="slow"), app=fleet.app)
    lines = [json.loads(line) for line in (fleet.folder / "out.jsonl").read_text().splitlines()]
    assert summary.ok and len(lines) == 30
    assert {line["key"]: line["text"] for line in lines} == {
        f"k{n}": answer_for(f"row {n} [[input=40]]") for n in range(30)
    }
    # Only the last call that the killed worker sent can have been lost with it.
    assert {call.prompt_start for call in sent(fleet, "row")}.isdisjoint(STORED["rows_paid"][:-1])

    assert sent(fleet, "queued") == []
    fleet.control.resume("paused")
    names = ["in-flight", "queued-0", "queued-1", "queued-2"]
    assert [each["text"] for each in answers(map(result, names))] == list(map(answer_for, names))
    assert "in-flight" in [call.task_id for call in limiter.ledger.unknown_outcomes()]
    wait_until_idle(fleet)
    assert limiter.ledger.totals() == (0, 0)
