"""Rules about the code: its names, where it may rely on a library's internals, and how Lua steps fit together."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tokenpace.limiter.scripts import BrokenChain, Script, Step
from tokenpace.limiter.store import Store

ROOT = Path(__file__).parent.parent
FOLDERS = ("cli", "config", "gemini", "limiter", "standin", "tasks", "testing", "workers")
SOURCES = {path.relative_to(ROOT): path.read_text() for name in FOLDERS for path in (ROOT / name).rglob("*.py")}


def test_no_two_classes_have_one_name():
    names = Counter(name for text in SOURCES.values() for name in re.findall(r"^class ([A-Z]\w*)", text, re.M))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("internals", "home"),
    [
        (
            r"celery\.(backends|worker|loaders|result)|kombu\.(transport|utils)|celery-task-meta|exc_type",
            "tasks/broker",
        ),
        (r"_api_client|google\.genai\._|google\.genai import _", "gemini/sdk"),
    ],
)
def test_a_librarys_internals_are_used_in_one_place(internals, home):
    users = [path for path, text in SOURCES.items() if re.search(internals, text)]
    assert users and [path for path in users if not str(path).startswith(home)] == []


@pytest.fixture
def step(tmp_path):
    (tmp_path / "lua").mkdir()

    def make(name, source):
        (tmp_path / "lua" / f"{name}.lua").write_text(f"{source}\n")
        return Step(Script(str(tmp_path / "module.py"), name), {}, dict)

    return make


def test_what_steps_pass_each_other_is_declared_and_checked(step, make_settings):
    store = Store(make_settings())
    give, need = step("give", "-- Gives: x\nSHARED.x = 5"), step("need", "-- Needs: x\nreturn {x = SHARED.x}")
    assert store.chain(give, need)[need] == {"x": 5}
    with pytest.raises(BrokenChain, match="no earlier step gives"):
        store.chain(need, give)
    for name, source in {"reads": "return {x = SHARED.x}", "sets": "SHARED.y = 1", "idle": "-- Gives: z"}.items():
        with pytest.raises(BrokenChain, match="unlike what it declares"):
            store.chain(give, step(name, source))


def test_an_optional_step_may_fail_and_a_stop_ends_the_chain(step, make_settings, caplog):
    fails, stops, last = (
        step("fails", "redis.call('INCR')").optional(),
        step("stops", "return {stop = true}"),
        step("last", ""),
    )
    replies = Store(make_settings()).chain(fails, stops, last)
    assert [replies.get(each) for each in (fails, stops, last)] == [None, {"stop": True}, None]
    assert "without the step 'fails'" in caplog.text


def test_the_lua_linter_finds_a_missing_library(step, tmp_path):
    step("wrong", "-- A comment.\nlocal unused\nreturn prefix_for('server', A.server)")
    lint = subprocess.run(
        [sys.executable, ROOT / "scripts/lint_lua.py", tmp_path], capture_output=True, text=True, check=False
    )
    assert lint.returncode == 1
    assert re.findall(r"wrong.lua:(\d): (\w+)", lint.stderr) == [("2", "W211"), ("3", "W113")]
