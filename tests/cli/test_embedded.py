import os
import signal
import socket
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import redis

from bench.servers import wait_for
from tests.cli.conftest import finish, needs_proc, press_ctrl_c, wait_for_output
from tokenpace.cli.stack.embedded_redis import has_users, redis_for
from tokenpace.cli.stack.keeper import KEEPER, can_lock
from tokenpace.cli.stack.processes import write_settings
from tokenpace.config import ConfigError, TokenpaceError, load_settings, parse_settings

pytestmark = needs_proc

USER = """
import sys
from tokenpace.cli.stack.embedded_redis import redis_for
from tokenpace.config import parse_settings
with redis_for(parse_settings({})):
    try:
        print("joined", flush=True)
        sys.stdin.read()
    except KeyboardInterrupt:
        pass
"""


@pytest.fixture
def settings(machine, monkeypatch):
    monkeypatch.setenv("TOKENPACE_STATE_DIR", str(machine.state))
    return parse_settings({})


@pytest.fixture
def client(settings):
    with redis.Redis.from_url(settings.redis_address, decode_responses=True, retry=None) as client:
        yield client


def start_user(machine):
    return machine.start(sys.executable, "-c", USER, stdin=subprocess.PIPE)


def server_pid(client):
    with suppress(redis.ConnectionError):
        return client.info("server")["process_id"]


def test_it_is_private_and_keeps_its_data(machine, settings, client):
    machine.state.mkdir(mode=0o755)
    with redis_for(settings):
        client.set("kept", "yes")
        config = client.config_get("*")
        assert (config["port"], config["appendonly"], config["maxmemory-policy"]) == ("0", "yes", "noeviction")
        assert machine.state.stat().st_mode & 0o777 == 0o700
    assert not machine.find("redis-server")
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(machine.state / "redis.sock"))
    with redis_for(settings):
        client.connection_pool.disconnect()
        assert client.get("kept") == "yes"


def test_commands_started_together_share_it_until_the_last_leaves(machine, client):
    users = [start_user(machine) for _ in range(3)]
    for user in users:
        wait_for_output(user, "joined")
    pid = server_pid(client)
    assert machine.find("redis-server unixsocket") == [pid]
    for user in users[:-1]:
        press_ctrl_c(user)
        finish(user)
    assert server_pid(client) == pid
    users[-1].kill()
    machine.wait_until_empty()


def test_joining_while_another_leaves_never_fails(settings):
    def visit(_):
        with redis_for(settings), redis.Redis.from_url(settings.redis_address, retry=None) as client:
            return client.incr("visits")

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(visit, range(24))) == list(range(1, 25))


def test_a_killed_server_comes_back_and_a_killed_keeper_leaves_no_orphan(machine, client):
    user = start_user(machine)
    wait_for_output(user, "joined")
    client.set("kept", "yes")
    os.kill(first := server_pid(client), signal.SIGKILL)
    wait_for(lambda: server_pid(client) not in (None, first))
    wait_for(lambda: not client.info("persistence")["loading"])
    assert client.get("kept") == "yes"
    (keeper,) = machine.find("tokenpace.cli.stack.keeper")
    os.kill(keeper, signal.SIGKILL)
    wait_for(lambda: not machine.find("tokenpace.cli.stack.keeper"))
    user.stdin.close()
    finish(user)
    machine.wait_until_empty()


def test_a_keeper_that_dies_while_the_last_user_leaves_leaves_no_orphan(machine):
    user = start_user(machine)
    wait_for_output(user, "joined")
    (keeper,) = machine.find("tokenpace.cli.stack.keeper")
    # Stopped, it holds its lock and does nothing, as a killed one does for a moment.
    os.kill(keeper, signal.SIGSTOP)
    user.stdin.close()
    wait_for(lambda: not has_users(machine.state))
    os.kill(keeper, signal.SIGKILL)
    finish(user)
    machine.wait_until_empty()


def test_the_last_user_says_so_and_leaves_if_no_keeper_can_start(machine):
    user = machine.start(sys.executable, "-c", f"{USER}    sys.executable = 'false'", stdin=subprocess.PIPE)
    wait_for_output(user, "joined")
    (keeper,) = machine.find("tokenpace.cli.stack.keeper")
    os.kill(keeper, signal.SIGKILL)
    wait_for(lambda: can_lock(machine.state / KEEPER))
    user.stdin.close()
    assert "has not stopped" in finish(user)


def test_a_damaged_file_is_reported_and_kept(machine, settings, client):
    with redis_for(settings):
        client.set("kept", "yes")
    file = max(machine.state.rglob("*.aof"), key=lambda path: "incr" in path.name)
    file.write_text("damaged\n")
    with pytest.raises(TokenpaceError, match=r"did not start.*redis\.log ends with: .+"), redis_for(settings):
        pass
    assert file.read_text() == "damaged\n"


def test_what_cannot_work_is_refused_with_the_fix(machine, settings, monkeypatch):
    def refusal(**env):
        with monkeypatch.context() as patch, pytest.raises(ConfigError) as caught:
            for name, value in env.items():
                patch.setenv(name, str(value))
            with redis_for(settings):
                pass
        return str(caught.value)

    assert "install one, or set redis_url" in refusal(PATH=machine.tmp)
    old = machine.root / "old" / "redis-server"
    old.parent.mkdir()
    old.write_text("#!/bin/sh\necho 'Redis server v=6.0.16 sha=00000000:0 malloc=jemalloc-5.2.1 bits=64'\n")
    old.chmod(0o755)
    assert "is version 6.0; install Redis 6.2 or later" in refusal(PATH=old.parent)
    assert "TOKENPACE_STATE_DIR to a shorter one" in refusal(TOKENPACE_STATE_DIR=machine.root / ("x" * 100))
    machine.configure()
    machine.folder.chmod(0o755)
    assert "mode 700" in refusal(TOKENPACE_STATE_DIR=machine.folder)
    assert machine.folder.stat().st_mode & 0o777 == 0o755


def test_a_child_gets_the_same_settings_and_no_password(tmp_path):
    data = {
        "models": {'odd "name".1 😀': {"tpm": 5, "window": "1500ms", "prices": {"input": 1e-7, "output": 2.0}}},
        "plans": {"p": {"default": True, "entitlements": {"chat": {"limit": {"value": 0, "reset": "monthly"}}}}},
    }
    settings = parse_settings(data | {"redis_url": "redis://:secret@127.0.0.1/0"})
    file = write_settings(settings, tmp_path)
    copy = load_settings(file)
    assert "redis_url" not in tomllib.loads(file.read_text())
    assert copy.model_dump() == parse_settings(data).model_dump()
    assert copy.written_at == pytest.approx(settings.written_at, abs=1e-3)
