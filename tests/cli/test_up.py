import os
import re
import signal
import subprocess
from urllib.request import urlopen

import pytest

from bench.servers import wait_for
from tests.cli.conftest import TOKENPACE, finish, needs_proc, press_ctrl_c, wait_for_output
from tokenpace.cli.stack.embedded_redis import redis_for
from tokenpace.cli.stack.processes import is_listening
from tokenpace.config import load_settings
from tokenpace.standin import StandIn
from tokenpace.tasks import App

pytestmark = needs_proc


@pytest.fixture
def standin():
    with StandIn.launch() as standin:
        yield standin


@pytest.fixture
def app(machine, standin, monkeypatch):
    machine.configure(gemini={"base_url": standin.url})
    monkeypatch.setenv("TOKENPACE_STATE_DIR", str(machine.state))
    with App(load_settings(machine.folder / "tokenpace.toml")) as app:
        yield app


def start_slow_call(app, standin):
    app.infer.apply_async(["[[latency=2]] slow"], task_id="slow")
    wait_for(lambda: standin.stats().in_flight)


def assert_slow_call_was_answered(app):
    with redis_for(app.settings):
        assert b'"SUCCESS"' in app.backend.get(b"celery-task-meta-slow")


def test_up_revives_what_dies_and_stops_warm(machine, app, standin):
    machine.add_users_modules()
    (machine.folder / "redis.py").write_text("raise SystemExit('imported the own redis.py of the user')")
    up = machine.start(TOKENPACE, "up", "--port", "0", env={"FLOWER_URL_PREFIX": "flower"})
    page, port = re.search(r"is at (http://127.0.0.1:(\d+)\S+)", wait_for_output(up, "Ready.")).groups()

    children = machine.processes().keys() - {up.pid}
    assert len(children) == 4
    for pid in children:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not children & machine.processes().keys())
    wait_for(lambda: machine.find("redis-server unixsocket") and is_listening(int(port)))
    assert urlopen(page).status == 200

    start_slow_call(app, standin)
    press_ctrl_c(up)
    assert finish(up).count("starting it again") == 3
    machine.wait_until_empty()
    assert not list(machine.tmp.iterdir())
    assert_slow_call_was_answered(app)


def test_when_up_is_killed_its_calls_finish_and_nothing_stays(machine, app, standin):
    up = machine.start(TOKENPACE, "up", "--port", "0", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert any(b"Ready." in line for line in up.stdout)
    start_slow_call(app, standin)
    up.stdout.close()
    up.kill()
    machine.wait_until_empty()
    assert not list(machine.tmp.iterdir())
    assert_slow_call_was_answered(app)
