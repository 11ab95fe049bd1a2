import json
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import urlsplit

import pandas as pd
import pytest

from bench.fleet import Fleet
from bench.servers import RedisServer, wait_for
from tests.bulk.conftest import MODELS, leftovers
from tests.inboxes import HandInbox, dying_inbox
from tokenpace.standin import answer_for
from tokenpace.tasks import App, bulk
from tokenpace.tasks.bulk import BulkError, runner
from tokenpace.tasks.bulk.sending.remote import Remote
from tokenpace.tasks.bulk.sending.reporter import Reporter
from tokenpace.tasks.bulk.storage.file import OutputFile
from tokenpace.tasks.bulk.storage.journal import Journal
from tokenpace.tasks.runs import read_reports


class Crash(BaseException):
    pass


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(
    ("owner", "step", "turn"),
    [
        (Journal, "add", 1),
        (Remote, "send", 10),
        (OutputFile, "append", 1),
        (Remote, "forget", 1),
        (Journal, "remove", 1),
    ],
)
def test_a_crash_around_any_step_loses_and_repeats_nothing(fleet, files, monkeypatch, owner, step, turn, after):
    prompts, before = files.write(files.prompts(20)), leftovers(fleet)
    real, turns = getattr(owner, step), []

    def crashing(self, first, *more):
        turns.extend([None] * bool(first))
        if len(turns) < turn or after:
            result = real(self, first, *more)
        if len(turns) == turn:
            # As with kill -9, nothing is taken back on the way out.
            patch.setattr(runner.Loop, "_recall", lambda _: None)
            raise Crash
        return result

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(owner, step, crashing)
        bulk.run(files.job(), app=fleet.app)
    assert bulk.run(files.job(), app=fleet.app).ok
    files.assert_answered(prompts)
    assert leftovers(fleet) == before


def test_a_resume_with_nothing_to_send_ends_the_report_of_the_run_before(fleet, files, monkeypatch):
    prompts, job = files.write(files.prompts(5)), files.job()

    def reported():
        reports = read_reports(fleet.limiter.store)
        return [(each.state, each.succeeded, each.left) for each in reports if each.id == job.shard_digest]

    with monkeypatch.context() as patch:
        patch.setattr(Reporter, "ended", lambda *_: None)
        bulk.run(job, app=fleet.app)
    assert [state for state, *_ in reported()] == ["running"]
    bulk.run(job, app=fleet.app)
    assert reported() == [("done", 5, 0)]
    files.assert_answered(prompts)


def test_a_rerun_with_nothing_to_send_leaves_an_ended_report_alone(fleet, files):
    files.write(files.prompts(5))
    job, reports = files.job(limit=2), []
    for _ in range(2):
        bulk.run(job, app=fleet.app)
        reports += [each for each in read_reports(fleet.limiter.store) if each.id == job.shard_digest]
    assert reports[0].state == "limit" and reports[1] == reports[0]


def test_a_rerun_with_nothing_to_send_succeeds_on_a_redis_that_it_cannot_use(fleet, files, make_settings):
    files.write(files.prompts(2))
    bulk.run(files.job(), app=fleet.app)
    no_such_database = urlsplit(fleet.app.settings.redis_url)._replace(path="/99").geturl()
    with App(make_settings(**fleet.data | {"redis_url": no_such_database})) as app:
        assert bulk.run(files.job(), app=app).ok


def test_the_report_counts_the_rows_that_a_killed_run_had_sent_past_the_limit(fleet, files, monkeypatch):
    files.write(files.prompts(20))
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(OutputFile, "append", Mock(side_effect=Crash))
        patch.setattr(runner.Loop, "_recall", lambda _: None)
        bulk.run(files.job(), app=fleet.app)
    job = files.job(limit=1)
    # The last report of progress may be up to a second older than the end.
    monkeypatch.setattr(Reporter, "running", lambda *_: None)
    summary = bulk.run(job, app=fleet.app)
    [report] = [each for each in read_reports(fleet.limiter.store) if each.id == job.shard_digest]
    assert summary.succeeded > 1
    assert (report.rows, report.succeeded, report.left) == (summary.succeeded, summary.succeeded, 0)


def test_kill_9_with_rows_inserted_and_reordered_then_ctrl_c(fleet, files):
    prompts = files.prompts(260, "[[latency=0.2]]")
    for sent in (signal.SIGKILL, signal.SIGINT):
        prompts |= files.prompts(10, start=len(prompts))
        files.write(dict(random.Random(len(prompts)).sample(list(prompts.items()), len(prompts))))
        done = files.count()
        process = files.start(fleet.env)
        wait_for(lambda done=done: files.count() > done)
        process.send_signal(sent)
        out, _ = process.communicate()
    assert process.returncode == 130 and "Run the same command to resume" in out
    assert len(files.lines()) == len(files.calls()) < len(prompts) and leftovers(fleet)[1] == 0
    assert bulk.run(files.job(), app=fleet.app).ok
    files.assert_answered(prompts)


def test_rows_that_were_in_flight_when_they_changed_or_left(fleet, files):
    prompts = files.write(files.prompts(3, "[[latency=0.5]]"))

    def crash(_):
        wait_for(lambda: len(files.calls()) == 3)
        raise Crash

    with pytest.raises(Crash):
        bulk.run(files.job(), app=fleet.app, on_progress=crash)
    files.write({"k0": prompts["k0"], "k1": "edited"})
    summary = bulk.run(files.job(), app=fleet.app)
    assert (summary.ok, summary.extra, len(files.calls())) == (True, 1, 4)
    files.assert_answered(prompts | {"k1": "edited"}, once=False)
    assert files.lines()["k1"]["earlier_cost_usd"] > 0


@pytest.mark.parametrize(("cut", "tail", "calls"), [(40, b"", 4), (40, b"\0\0", 4), (1, b"", 3), (0, b'{"ke', 3)])
def test_a_torn_last_line(fleet, files, cut, tail, calls):
    prompts = files.write(files.prompts(2))
    bulk.run(files.job(), app=fleet.app)
    data = files.output.read_bytes()
    files.output.write_bytes(data[: len(data) - cut] + tail)
    prompts = files.write(prompts | files.prompts(1, start=2))
    assert bulk.run(files.job(), app=fleet.app).ok and len(files.calls()) == calls
    files.assert_answered(prompts, once=False)


def test_a_replaced_line_goes_after_a_crash_and_a_damaged_one_is_named(fleet, files):
    prompts = files.write(files.prompts(2))
    bulk.run(files.job(), app=fleet.app)
    data = files.output.read_text()
    files.output.write_text(json.dumps(files.lines()["k0"] | {"text": "old"}) + "\n" + data)
    assert bulk.run(files.job(), app=fleet.app).ok
    files.assert_answered(prompts)
    files.output.write_text(data + '{"key": "k\n' + data)
    with pytest.raises(BulkError, match="line 3: not a result"):
        bulk.run(files.job(), app=fleet.app)


@pytest.mark.parametrize("taken_again", [False, True])
def test_a_dead_workers_rows_stay_in_flight_and_can_be_taken_back(make_settings, files, monkeypatch, taken_again):
    monkeypatch.setattr("tokenpace.tasks.bulk.sending.loop._AUDIT_S", 0)
    app, stop, in_flight = App(make_settings()), threading.Event(), []
    dead, live = dying_inbox(app, 100), HandInbox(app, 100)
    queues, held = [app.settings.prefix], []
    files.write(files.prompts(5))

    def watch(progress):
        in_flight.append(progress.in_flight)
        if len(in_flight) == 1:
            assert len(taken := dead.fetch(queues)) == live.heartbeat(None, recover=True) == 5
            assert app.flows.length(taken[0][0].flow.name) == 5
            held.extend(live.fetch(queues) if taken_again else [])
        elif len(in_flight) == 2:
            assert (app.flows.census().queued.get("m", 0), len(held)) == ((0, 5) if taken_again else (5, 0))
            for delivery, _ in held:
                live.hand_back(delivery)
            stop.set()

    summary = bulk.run(files.job(), app=app, on_progress=watch, stop=stop)
    assert in_flight[:2] == [5, 5]
    assert (summary.stopped, summary.in_flight, app.flows.census().queued) == ("interrupted", 0, {})


def test_rows_that_come_back_to_a_queue_with_no_worker_are_sent_again(fleet, files):
    prompts, held = files.write(files.prompts(3)), []
    leaving, deadline = HandInbox(fleet.app, 100), threading.Event()

    def crash(_):
        held.extend(leaving.fetch(["own"]))
        raise Crash

    def hand_back(_):
        turns.append(None)
        while held:
            leaving.hand_back(held.pop()[0])
        if len(turns) > 40:
            deadline.set()

    with pytest.raises(Crash):
        bulk.run(files.job(), app=fleet.app, queue="own", on_progress=crash)
    assert len(held) == 3
    turns = []
    assert bulk.run(files.job(), app=fleet.app, on_progress=hand_back, stop=deadline).ok
    files.assert_answered(prompts)


def test_redis_restarts_and_then_loses_the_queue(files, tmp_path_factory):
    prompts, folder, notices = files.write(files.prompts(100, "[[latency=0.2]]")), tmp_path_factory.mktemp("own"), []
    with (
        ThreadPoolExecutor() as pool,
        RedisServer(folder) as server,
        Fleet(folder, server.url, files.standin, models=MODELS, worker={"recover_after": 3}) as fleet,
    ):
        fleet.control.pause("m")
        run = pool.submit(bulk.run, files.job(model="m"), app=fleet.app, on_progress=notices.append)
        wait_for(lambda: fleet.app.flows.census().queued)
        server.client.flushall()
        fleet.add_workers(1, "--concurrency", "20")
        wait_for(files.count)
        server.stop()
        wait_for(lambda: notices[-1].waiting_for and "not available" in notices[-1].waiting_for)
        server.start()
        assert run.result(timeout=90).ok
    files.assert_answered(prompts)


def test_a_run_on_shards_resumes_after_kill_9_with_nothing_paid_twice(fleet, files):
    def shard(name, prompts):
        pd.DataFrame({"id": list(prompts), "prompt": list(prompts.values())}).to_parquet(files.folder / name)
        return prompts

    prompts = shard("b.parquet", files.prompts(60, "[[latency=0.2]]"))
    prompts |= shard("c.parquet", files.prompts(100, "[[latency=0.2]]", start=60))
    process = files.start(fleet.env, inputs=["*.parquet"])
    wait_for(files.count)
    process.kill()
    process.communicate()
    assert files.count() < len(prompts)
    prompts = shard("a.parquet", files.prompts(5, start=160)) | prompts
    job = bulk.Job(files.folder / "*.parquet", files.output)
    assert bulk.run(job, app=fleet.app).ok
    files.assert_answered(prompts)
    assert (Path(files.lines()["k159"]["file"]).name, files.lines()["k159"]["line"]) == ("c.parquet", 100)
    assert bulk.frame(job)[["id", "answer"]].values.tolist() == [
        [key, answer_for(text)] for key, text in prompts.items()
    ]
