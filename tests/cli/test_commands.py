import re
import socket
import sys
import tomllib

import pytest

from tests.cli.conftest import TOKENPACE
from tokenpace.cli.main import main
from tokenpace.config import load_settings, parse_settings


@pytest.fixture
def tokenpace(machine, monkeypatch, capsys):
    monkeypatch.chdir(machine.folder)
    monkeypatch.setenv("TOKENPACE_STATE_DIR", str(machine.state))

    def run(*words, code=0):
        monkeypatch.setattr(sys, "argv", ["tokenpace", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        output = "".join(capsys.readouterr())
        assert ended.value.code == code, output
        return output

    return run


def test_init_loads_as_written_and_with_every_example_in_use(tokenpace, machine):
    tokenpace("init")
    assert load_settings().models
    uncommented = re.sub(r"(?m)^#(?=\S)", "", (machine.folder / "tokenpace.toml").read_text())
    assert parse_settings(tomllib.loads(uncommented)).default_plan == "free"


def test_init_never_overwrites(tokenpace, machine):
    (machine.folder / "tokenpace.toml").write_text("mine")
    assert "already exists" in tokenpace("init", code=2)
    assert (machine.folder / "tokenpace.toml").read_text() == "mine"


def test_an_operators_changes_last_in_the_embedded_redis(tokenpace, machine):
    machine.configure()
    tokenpace("quota", "m", "--tpm", "5000", "--rpm", "60", "--rpd", "900", "--spend-per-10m", "2.5")
    tokenpace("pause", "m", "--reason", "moving house")
    assert tokenpace("quota", "m") == (
        "m: 5,000 tokens per minute, 60 requests per minute, 900 requests per day, 2.5 USD per 10 minutes; "
        "set by an operator.\nIt is paused: moving house\n"
    )
    assert tokenpace("resume", "m") == "m is running.\n"
    assert tokenpace("quota", "m", "--reset") == "m: 600,000 tokens per minute; set by the configuration file.\n"


def test_customer_and_status_start_the_embedded_redis(tokenpace, machine):
    assert "Usage" in tokenpace("customer", "show", "--help")
    machine.configure(plans={"free": {"default": True, "entitlements": {"chat": {"limit": {"value": 777}}}}})
    assert "777" in tokenpace("customer", "show", "ada")
    assert "600000" in tokenpace("status", "--json")


def test_bad_input_gets_one_line(tokenpace, machine):
    def refusal(*words):
        (line,) = tokenpace(*words, code=2).splitlines()
        return line

    assert "run `tokenpace init`" in refusal("up")
    machine.configure()
    assert "has no quota in the configuration" in refusal("pause", "other")
    assert "from 1 to" in refusal("quota", "m", "--tpm", "0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal("standin", "--port", str(taken.getsockname()[1]))


def test_a_worker_that_cannot_start_says_why_in_one_line(machine):
    machine.configure(modles={})
    assert re.fullmatch(r"tokenpace: .*did you mean 'models'\?\n", machine.run(TOKENPACE, "worker", code=2))
    machine.configure()
    output = machine.run(TOKENPACE, "up", "--port", "0", code=2, env={"GEMINI_API_KEY": ""})
    assert output == "tokenpace: no API key: set GEMINI_API_KEY\n"


def test_help_loads_nothing_heavy(machine):
    output = machine.run(sys.executable, "-X", "importtime", TOKENPACE, "--help")
    assert "demo" in output
    assert not re.findall(r"(?m)\| +(celery|redis|numpy|tornado|google)$", output)
