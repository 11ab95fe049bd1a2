import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import tomli_w

from bench.servers import wait_for

ROOT = Path(__file__).parents[2]
TOKENPACE = str(Path(sys.executable).with_name("tokenpace"))

needs_proc = pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="finds processes through /proc")


def heed_hangups():
    """Under `nohup` the tests ignore a closed terminal, and what they start would inherit that."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


class Machine:
    """A user's folder, state folder and temporary folder. Its path is short enough for a socket."""

    def __init__(self, root):
        self.root, self.folder, self.state, self.tmp = root, root / "work", root / "state", root / "tmp"
        self.folder.mkdir()
        self.tmp.mkdir()
        self.env = {**os.environ, "TOKENPACE_STATE_DIR": str(self.state), "TMPDIR": str(self.tmp)}
        self._started = []

    def configure(self, **settings):
        data = {"default_model": "m", "models": {"m": {"tpm": 600_000}}, "worker": {"concurrency": 8}, **settings}
        (self.folder / "tokenpace.toml").write_text(tomli_w.dumps(data))

    def add_users_modules(self):
        (self.folder / "config").mkdir()
        for name in ("tasks.py", "config/__init__.py", "workers.py", "limiter.py", "cli.py"):
            (self.folder / name).write_text(f"raise SystemExit('imported the own {name} of the user')")

    def start(self, *command, env=None, **options):
        """In a session of its own, like a shell's job. Its output goes to `process.log`."""
        log = self.root / f"{len(self._started)}.log"
        with log.open("wb") as file:
            options = {"stdout": file, "stderr": file, "start_new_session": True, "preexec_fn": heed_hangups} | options
            process = subprocess.Popen(command, cwd=self.folder, env=self.env | (env or {}), **options)
        process.log = log
        self._started.append(process)
        return process

    def run(self, *command, code=0, env=None):
        return finish(self.start(*command, env=env), code)

    def processes(self):
        """The command line of every process that works in this machine's folders, by its id."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (entry / "cwd").readlink().is_relative_to(self.root):
                    found[int(entry.name)] = (entry / "cmdline").read_text().replace("\0", " ").strip()
        return found

    def find(self, ending):
        return [pid for pid, command in self.processes().items() if ending in command]

    def wait_until_empty(self):
        wait_for(lambda: not self.processes(), what="every process to end")

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        shutil.rmtree(self.root, ignore_errors=True)


def finish(process, code=0):
    process.wait(120)
    output = process.log.read_text()
    assert process.returncode == code, output
    assert "Traceback" not in output
    return output


def wait_for_output(process, text):
    wait_for(lambda: text in process.log.read_text() or process.poll() is not None, 120, repr(text))
    assert text in process.log.read_text(), process.log.read_text()
    return process.log.read_text()


def press_ctrl_c(process):
    os.killpg(process.pid, signal.SIGINT)


@pytest.fixture
def machine():
    machine = Machine(Path(tempfile.mkdtemp(prefix="tp", dir="/tmp")).resolve())
    yield machine
    machine.close()
