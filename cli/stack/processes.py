"""Workers and Flower as child processes."""

import json
import math
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tokenpace.config import Settings, TokenpaceError

Process = subprocess.Popen[bytes]


@contextmanager
def child_process(settings: Settings, *arguments: str, log: Path | None = None) -> Iterator[Process]:
    """Run `tokenpace ARGUMENTS` with exactly these settings. Leaving waits for a warm shutdown; Ctrl-C then kills."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tokenpace-"))
        file = write_settings(settings, Path(folder))
        output = stack.enter_context(log.open("ab")) if log else None
        process = subprocess.Popen(
            # -P keeps the user's folder off the import path.
            [sys.executable, "-P", "-m", "tokenpace.cli.stack.child", folder, *arguments],
            env=os.environ | {"TOKENPACE_CONFIG": str(file), "TOKENPACE_REDIS_URL": settings.redis_url or ""},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            # Ctrl-C goes to the parent alone, which stops its children in order.
            start_new_session=True,
        )
        try:
            yield process
        finally:
            try:
                ask_to_stop(process)
                process.wait()
            finally:
                process.kill()
                process.wait()


def ask_to_stop(process: Process) -> None:
    assert process.stdin
    process.stdin.close()


def flower_command(port: int) -> list[str]:
    # Whatever Flower's variables say, since this is where the parent looks for it.
    return ["flower", "--address=127.0.0.1", f"--port={port}", "--unix-socket="]


def check_running(process: Process, name: str, log: Path | None) -> None:
    if process.poll() is not None:
        last_lines = log.read_text(errors="replace").splitlines()[-10:] if log else []
        raise TokenpaceError("\n".join([f"{name} ended with code {process.returncode}", *last_lines]))


def claim_port(port: int) -> int:
    """Check that a loopback port is free. 0 finds one that is."""
    try:
        with socket.create_server(("127.0.0.1", port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise TokenpaceError(f"port {port}: {os.strerror(error.errno or 0)}; choose another with --port") from None


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def page_address(port: int) -> str:
    """The address of the quota page.

    Flower's variables and its file can add a prefix or TLS, so they are read as the child reads them.
    """
    from tokenpace.workers.dashboard.flower.options import configure, page_url

    configure([*flower_command(port)[1:], "--logging=none"], behind_loopback=False)
    return page_url(port)


def write_settings(settings: Settings, folder: Path) -> Path:
    """Write the settings to a file, leaving out `redis_url` so that its password stays off the disk."""
    file = folder / "tokenpace.toml"
    data = settings.model_dump(exclude={"redis_url"}, exclude_none=True)
    file.write_text("\n".join(f"{key} = {_toml(value)}" for key, value in data.items()), encoding="utf-8")
    # The fleet follows the newest file's quota, so a copy must not look newer than its original.
    os.utime(file, (settings.written_at, settings.written_at))
    return file


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    return "inf" if value == math.inf else json.dumps(value, ensure_ascii=False)
