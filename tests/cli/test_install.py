"""Installs from a wheel and from a git URL. The dependencies are this environment's; tokenpace itself is not."""

import re
import shutil
import subprocess
import sys
import venv
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from bench.servers import free_port
from tests.cli.conftest import ROOT, finish, needs_proc, wait_for_output
from tokenpace.standin import StandIn, answer_for

FOLDERS = ("cli", "config", "gemini", "limiter", "standin", "tasks", "testing", "workers")
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
CALLER = """
import sys
from tokenpace.tasks import infer
print(infer.delay("Hello").get(timeout=90)["text"])
for name, module in list(sys.modules.items()):
    assert not name.startswith("tokenpace.") or module.__file__.startswith(sys.prefix), module
"""


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def files_in(root):
    paths = (path for folder in FOLDERS for path in (root / folder).rglob("*"))
    return {path.relative_to(root) for path in paths if path.is_file() and "__pycache__" not in path.parts}


def link_dependencies(packages):
    """Only what the installed tokenpace requires, so that no development tool can hide a missing dependency."""
    todo, seen = [(*metadata.distributions(name="tokenpace", path=[str(packages)]), "")], set()
    while todo:
        parent, extra = todo.pop()
        for need in map(Requirement, parent.requires or ()):
            if need in seen or (need.marker and not need.marker.evaluate({"extra": extra})):
                continue
            seen.add(need)
            found = metadata.distribution(need.name)
            todo += [(found, extra) for extra in need.extras or [""]]
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (packages / top).exists():
                    (packages / top).symlink_to(found.locate_file(top))


@pytest.fixture
def repository(tmp_path):
    repository = tmp_path / "repository"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for words in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "The working tree"]):
        run(*git, *words, cwd=repository)
    return repository


@pytest.fixture(params=["wheel", "git"])
def programs(request, repository, tmp_path):
    source = f"git+{repository.as_uri()}"
    if request.param == "wheel":
        run(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        (source,) = tmp_path.glob("*.whl")
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    run(*PIP, "--python", home / "bin/python", "install", "--no-deps", source)
    (packages,) = home.glob("lib/*/site-packages")
    assert files_in(packages / "tokenpace") == files_in(repository), "pyproject.toml leaves out a package or a file"
    shutil.rmtree(repository)
    link_dependencies(packages)
    return home / "bin"


@needs_proc
@pytest.mark.timeout(300)
def test_the_demo_and_a_call_work_in_a_users_folder(machine, programs):
    machine.add_users_modules()
    with StandIn.launch() as standin:
        machine.configure(gemini={"base_url": standin.url})
        worker = machine.start(programs / "tokenpace", "worker", "--loglevel", "INFO")
        users_own = {
            "TOKENPACE_REDIS_URL": f"redis://127.0.0.1:{free_port()}",
            "TOKENPACE_CONFIG": "missing.toml",
            "GEMINI_API_KEY": "",
        }
        demo = machine.start(programs / "tokenpace", "demo", "--seconds", "2", env=users_own)
        wait_for_output(worker, " ready.")
        assert machine.run(programs / "python", "-c", CALLER).strip() == answer_for("Hello").strip()
        worker.terminate()
        finish(worker)
        output = finish(demo)
        assert sum(call.verb == "generate" for call in standin.log()) == 1
    assert re.search(r"http://127.0.0.1:\d+/tokenpace", output)
    assert re.search(r"Calls accepted +[1-9]", output)
    assert re.search(r"Refused \(429\) +0\n", output)
    assert "\x1b" not in output
    machine.wait_until_empty()
    assert not list(machine.tmp.iterdir())
