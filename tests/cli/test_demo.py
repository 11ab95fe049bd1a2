"""How the demo ends. test_install.py runs it to its summary."""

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


def test_closing_the_terminal_leaves_nothing(machine):
    screen, terminal = pty.openpty()
    command = (sys.executable, "-c", IN_TERMINAL, TOKENPACE, "demo", "--keep-running")
    demo = machine.start(*command, stdin=terminal, start_new_session=False, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    while b"marks the quota" not in shown:
        shown += os.read(screen, 4096)
    os.close(screen)
    demo.wait(60)
    machine.wait_until_empty()
    assert not list(machine.tmp.iterdir())
