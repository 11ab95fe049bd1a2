"""A worker holds many calls at once, within its limits, and its upkeep outlasts a failing chore."""

import resource
from pathlib import Path

from bench.servers import wait_for
from tests.fleets import sent
from tokenpace.workers import limits


def test_a_default_worker_holds_a_thousand_calls_on_a_few_threads(open_fleet):
    with open_fleet(0, standin={"latency_s": 600}) as fleet:
        for number in range(1000):
            fleet.infer.apply_async([str(number)], ignore_result=True)
        [worker] = fleet.add_workers()
        wait_for(lambda: fleet.standin.stats().peak_in_flight == 1000)
        assert len(list(Path(f"/proc/{worker.pid}/task").iterdir())) < 30
        assert len(sent(fleet)) == 1000


def test_calls_in_flight_fit_the_open_files_and_the_container(tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    assert [limits.calls_in_flight(wanted, tmp_path) for wanted in (100, 10_000)] == [100, 896]
    monkeypatch.setattr(resource, "getrlimit", lambda _: (10**6, 10**6))
    assert limits.calls_in_flight(10_000, tmp_path) == 10_000
    monkeypatch.setattr(limits, "container_limits", lambda _: [1_000_000_000])
    assert limits.calls_in_flight(10_000, tmp_path) == 2000


def test_a_chore_that_keeps_failing_is_tried_again_and_stops_no_heartbeat(open_fleet):
    with open_fleet(0, worker={"recover_after": "2s"}) as fleet:
        (fleet.folder / "broken.py").write_text(
            "from tokenpace.workers import upkeep\nupkeep.drop_read_results = None\n"
        )
        fleet.add_workers(1, "--include", "broken")
        # The lease lapses after eight turns of the chore, unless it is renewed.
        wait_for(lambda: fleet.logs().count("Could not free Redis's memory") > 12)
        assert len(fleet.app.flows.census().workers) == 1
