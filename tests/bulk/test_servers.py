"""A rehearsal's answers never pass for another server's."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from bench.servers import wait_for
from tests.bulk.conftest import leftovers
from tests.bulk.test_resume import Crash
from tokenpace.tasks import bulk
from tokenpace.tasks.bulk import BulkError, runner
from tokenpace.tasks.bulk.storage.journal import Journal
from tokenpace.tasks.bulk.storage.servers import Servers

ELSEWHERE = "https://gateway.example"


def relabel(files, server):
    """Make the output read as if that server had answered."""
    lines = [line | {"text": "rehearsed", "server": server} for line in files.lines().values()]
    kept = ({name: value for name, value in line.items() if value is not None} for line in lines)
    files.output.write_text("".join(json.dumps(line) + "\n" for line in kept))


def texts(files):
    return [line["text"] for line in files.lines().values()]


def test_a_trial_at_another_server_counts_as_changed(fleet, files):
    prompts, table = files.write(files.prompts(5)), files.folder / "table.jsonl"
    bulk.run(files.job(limit=3), app=fleet.app)
    assert {line["server"] for line in files.lines().values()} == {files.standin.url}
    relabel(files, ELSEWHERE)
    for action in (bulk.run, bulk.forecast):
        with pytest.raises(BulkError, match=f"server has changed for 3 .* {ELSEWHERE} answered .* --changed redo"):
            action(files.job(), app=fleet.app)
    assert bulk.forecast(files.job(changed="redo"), app=fleet.app).left == 5
    assert bulk.run(files.job(changed="keep", limit=4), app=fleet.app).ok and texts(files).count("rehearsed") == 3
    assert bulk.join(files.job(), table).answered == 4
    bulk.run(files.job(changed="redo", limit=1), app=fleet.app)
    assert bulk.join(files.job(), table).errors == {"changed": 2, "not_run": 1}
    assert bulk.run(files.job(changed="redo"), app=fleet.app).ok and len(files.calls()) == 8
    files.assert_answered(prompts, once=False)


@pytest.mark.parametrize("server", [None, "http://127.0.0.1:1"])
def test_no_server_or_the_standins_earlier_port_is_a_match(fleet, files, server):
    files.write(files.prompts(3))
    bulk.run(files.job(limit=2), app=fleet.app)
    relabel(files, server)
    assert bulk.run(files.job(), app=fleet.app).ok and texts(files).count("rehearsed") == 2
    assert bulk.join(files.job(), files.folder / "table.jsonl").answered == len(files.calls()) == 3


@pytest.mark.parametrize(("server", "calls"), [(ELSEWHERE, 6), ("http://127.0.0.1:1", 3), (None, 3)])
def test_results_that_a_killed_run_left_in_redis_keep_their_server(fleet, files, monkeypatch, server, calls):
    prompts, before, add = files.write(files.prompts(3)), leftovers(fleet), Journal.add

    def crash(_):
        wait_for(lambda: leftovers(fleet)[0] == before[0] + 3)
        raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Journal, "add", lambda self, notes: add(self, [note._replace(server=server) for note in notes]))
        patch.setattr(runner.Loop, "_recall", lambda _: None)
        bulk.run(files.job(), app=fleet.app, on_progress=crash)
    files.output.unlink()
    assert bulk.run(files.job(), app=fleet.app).ok and len(files.calls()) == calls
    assert {line.get("server") for line in files.lines().values()} == {files.standin.url if calls == 6 else server}
    files.assert_answered(prompts, once=False)
    assert bulk.join(files.job(), files.folder / "table.jsonl").answered == 3 and leftovers(fleet) == before


def test_another_port_matches_only_on_loopback_and_only_for_a_standin(standin):
    others = ["http://127.0.0.1:1", "http://127.0.0.1:1/v1", "http://gateway.example:1", "google", "http://["]
    assert list(map(Servers(standin.url).matches, others)) == [True, False, False, False, False]
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        assert not Servers(f"http://127.0.0.1:{proxy.server_port}").matches(standin.url)
