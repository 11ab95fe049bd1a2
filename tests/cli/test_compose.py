"""No container engine is needed: the file is checked against its schema, and its commands run on loopback."""

import shutil
import sys
from pathlib import Path
from urllib.request import urlopen

import pytest
import redis
import yaml

from bench.servers import free_port, wait_for
from tests.cli.conftest import ROOT, finish
from tokenpace.cli.stack.processes import is_listening
from tokenpace.config import load_settings, parse_settings
from tokenpace.config.fields import parse_duration
from tokenpace.tasks import App

COMPOSE = ROOT / "docker-compose.yml"
SERVICES = yaml.safe_load(COMPOSE.read_text())["services"]


def test_the_file_fits_the_compose_schema(machine):
    check = (sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec")
    misspelt = machine.folder / "misspelt.yml"
    misspelt.write_text(COMPOSE.read_text().replace("stop_grace_period", "stop_grace"))
    output = machine.run(*check, COMPOSE, misspelt, code=1)
    assert "stop_grace" in output
    assert COMPOSE.name not in output


def test_only_flower_is_published_and_workers_can_scale_and_drain():
    assert {name: each["ports"] for name, each in SERVICES.items() if "ports" in each} == {
        "flower": ["127.0.0.1:5555:5555"]
    }
    assert not SERVICES["worker"].keys() & {"container_name", "hostname"}
    assert parse_duration(SERVICES["worker"]["stop_grace_period"]) > parse_settings({}).call_timeout


def test_a_users_own_file_and_key_are_left_alone(machine):
    machine.configure()
    show = ("sh", "-c", 'echo "$TOKENPACE_CONFIG|$GEMINI_API_KEY"')
    assert machine.run("sh", ROOT / "docker/entrypoint.sh", *show, env={"GEMINI_API_KEY": "mine"}) == "|mine\n"


@pytest.mark.skipif(not shutil.which("redis-server"), reason="the compose file runs redis-server")
def test_the_standin_profile_answers_with_no_key_and_no_file(machine):
    ports = {port: free_port() for port in ("6379", "8089", "5555")}
    image = machine.root / "image"
    places = {"//redis:": "//127.0.0.1:", "//standin:": "//127.0.0.1:", "0.0.0.0": "127.0.0.1"}

    def on_loopback(text):
        for old, new in (places | ports | {"/opt/tokenpace": image}).items():
            text = text.replace(f":{old}", f":{new}") if old in ports and text != old else text.replace(old, str(new))
        return text

    shutil.copytree(ROOT / "docker", image)
    (image / "standin.toml").write_text(on_loopback((image / "standin.toml").read_text()))
    machine.env = {"PATH": f"{Path(sys.executable).parent}:{machine.env['PATH']}", "NO_GCE_CHECK": "true"}

    def start(name, *more):
        service = SERVICES[name]
        env = {key: on_loopback(value) for key, value in service.get("environment", {}).items() if value}
        return machine.start(*map(on_loopback, service.get("entrypoint", []) + service["command"]), *more, env=env)

    start("redis", "--bind", "127.0.0.1", "--port", str(ports["6379"]))
    start("standin")
    wait_for(lambda: is_listening(ports["6379"]))
    machine.run("sh", "-c", SERVICES["redis"]["healthcheck"]["test"][1].replace("ping", f"-p {ports['6379']} ping"))
    workers = [start("worker"), start("worker")]
    start("flower")
    wait_for(lambda: all(map(is_listening, ports.values())))

    url = on_loopback(SERVICES["worker"]["environment"]["TOKENPACE_REDIS_URL"])
    with App(load_settings(image / "standin.toml").model_copy(update={"redis_url": url})) as app:
        wait_for(lambda: len({report.name for report in app.flows.census().workers}) == 2)
        assert app.infer.delay("Hello").get(timeout=60)["finish_reason"] == "STOP"
    assert urlopen(f"http://127.0.0.1:{ports['5555']}/tokenpace").status == 200
    config = redis.Redis.from_url(url, decode_responses=True).config_get("*")
    assert (config["appendonly"], config["maxmemory-policy"]) == ("yes", "noeviction")
    for worker in workers:
        worker.terminate()
    for worker in workers:
        assert "No tokenpace.toml" in finish(worker)
