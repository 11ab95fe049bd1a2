"""Attaching to the demo, and how it ends. test_install.py runs it to its summary."""

import json
import os
import pty
import sys

import pytest

from bench.servers import wait_for
from tests.cli.conftest import TOKENPACE, finish, needs_proc, press_ctrl_c

pytestmark = needs_proc

IN_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


@pytest.mark.parametrize("newest", ["tokenpace.standin", "tokenpace.cli.stack.child"])
def test_ctrl_c_during_start_up_leaves_nothing(machine, newest):
    demo = machine.start(TOKENPACE, "demo")
    wait_for(lambda: machine.find(newest))
    press_ctrl_c(demo)
    finish(demo)
    machine.wait_until_empty()
    assert not list(machine.tmp.iterdir())


def test_status_attaches_and_closing_the_terminal_leaves_nothing(machine):
    screen, terminal = pty.openpty()
    command = (sys.executable, "-c", IN_TERMINAL, TOKENPACE, "demo", "--keep-running")
    demo = machine.start(*command, stdin=terminal, start_new_session=False, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    while b"marks the quota" not in shown:
        shown += os.read(screen, 4096)

    def attached():
        [model] = json.loads(finish(machine.start(TOKENPACE, "status", "--demo", "--json")))["models"]
        # A terminal that is not read would stop the demo.
        os.read(screen, 10**6)
        return model["limit"]["reason"] == "token_quota" and model

    # Well within the first minute, over which the quota is counted.
    model = wait_for(attached, timeout_s=30)
    assert 0.85 <= model["usage"]["quota_used"] <= 1
    os.close(screen)
    demo.wait(60)
    machine.wait_until_empty()
    assert not list(machine.tmp.iterdir())
