import shutil
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import ROOT


@pytest.fixture
def bare_path(machine):
    """A PATH of made-up programs that print how they were called."""

    def make(programs):
        for name, script in programs.items():
            (machine.tmp / name).write_text(f"#!/bin/sh\n{script}\n")
            (machine.tmp / name).chmod(0o755)
        (machine.tmp / "env").symlink_to(shutil.which("env"))
        return {"PATH": str(machine.tmp)}

    return make


@pytest.mark.parametrize(
    ("manager", "user", "expected"),
    [
        ("apt-get", 0, ["ran update", "ran install -y --no-install-recommends redis-server"]),
        ("dnf", 1000, ["sudo", "ran install -y redis"]),
        ("apk", 0, ["ran add --no-cache redis"]),
        ("pacman", 1000, ["sudo", "ran -S --needed --noconfirm valkey"]),
        ("brew", 501, ["ran install redis"]),
    ],
)
def test_redis_is_announced_and_installed_once(machine, bare_path, manager, user, expected):
    install = f'echo "ran $*"; {shutil.which("cp")} "$PATH/id" "$PATH/redis-server"'
    env = bare_path({manager: install, "id": f"echo {user}", "sudo": 'echo sudo; "$@"'})
    notice, *calls = machine.run(ROOT / "scripts/need", "redis", env=env).splitlines()
    assert notice.startswith("redis is missing. Installing it with:")
    assert calls == expected
    assert machine.run(ROOT / "scripts/need", "redis", env=env) == ""


def test_a_failed_install_stops_the_set_up(machine, bare_path):
    env = bare_path({"dnf": "exit 1", "id": "echo 0"})
    assert "Could not install redis" in machine.run(ROOT / "scripts/need", "redis", env=env, code=1)


def test_each_import_contract_can_fail(machine):
    shutil.copy(ROOT / "pyproject.toml", machine.folder)
    wrong = {
        "calls": "",
        "cli": "",
        "config": "",
        "gemini": "import kombu",
        "limiter": "import celery, google.genai",
        "standin": "import tokenpace.config",
        "tasks": "import tokenpace.workers",
        "tasks/broker": "import kombu",
        "workers": "import tokenpace.standin",
    }
    for name, source in wrong.items():
        (package := machine.tmp / "tokenpace" / name).mkdir(parents=True)
        (package / "__init__.py").write_text(source)
    for name, other in ("ab", "ba"):
        (machine.tmp / "tokenpace/limiter" / f"{name}.py").write_text(f"import tokenpace.limiter.{other}")
    output = machine.run(Path(sys.executable).with_name("lint-imports"), env={"PYTHONPATH": str(machine.tmp)}, code=1)
    assert "0 kept, 7 broken" in output
    assert "tokenpace.limiter -> celery" in output
    assert "tokenpace.limiter -> google" in output
