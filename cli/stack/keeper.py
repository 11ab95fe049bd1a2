"""The process that owns the embedded Redis: it restarts a server that was killed, and stops it when nobody needs it.

It runs in a session of its own, so neither Ctrl-C nor the death of the command that started it reaches Redis.
Three file locks in the state folder say who is alive, since the kernel frees them however their holder ends:

- `users.lock` is shared by every command that uses Redis. The keeper takes it alone to shut down.
- `keeper.lock` is held by the keeper.
- `server.lock` is held by the server, so two can never write one append-only file.
"""

import fcntl
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

USERS, KEEPER, SERVER = "users.lock", "keeper.lock", "server.lock"


def try_lock(file: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def can_lock(path: Path, mode: int = fcntl.LOCK_EX) -> bool:
    with path.open("ab") as file:
        return try_lock(file.fileno(), mode)


def ask(address: Path, command: bytes) -> bytes:
    """Send a command, and give the start of the reply or nothing.

    It uses a bare socket, since the redis package would slow the keeper's start.
    """
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(2)
        try:
            connection.connect(str(address))
            connection.sendall(command + b"\r\n")
            return connection.recv(64)
        except OSError:
            return b""


def _start_server(program: str, address: Path, lock: int, memory_bytes: str) -> subprocess.Popen[bytes]:
    options = {
        "port": "0",
        "unixsocket": str(address),
        "unixsocketperm": "700",
        "dir": str(address.parent),
        "appendonly": "yes",
        "save": "",
        "maxmemory": memory_bytes,
        "maxmemory-policy": "noeviction",
        "loglevel": "warning",
    }
    # The server replaces a stale socket itself.
    words = [word for name, value in options.items() for word in (f"--{name}", value)]
    return subprocess.Popen([program, *words], pass_fds=[lock], umask=0o077)


def keep(program: str, address: Path, keeper_lock: int, memory_bytes: str) -> None:
    folder, unused = address.parent, threading.Event()
    users = os.open(folder / USERS, os.O_RDWR)
    server_lock = os.open(folder / SERVER, os.O_RDWR | os.O_CREAT, 0o600)

    def wait_for_last_user() -> None:
        fcntl.flock(users, fcntl.LOCK_EX)
        unused.set()

    threading.Thread(target=wait_for_last_user, daemon=True).start()
    # A server left by a keeper that was killed serves on until it is no longer needed.
    while not try_lock(server_lock):
        if unused.is_set():
            ask(address, b"SHUTDOWN")
        time.sleep(0.05)
    while not unused.is_set():
        server = _start_server(program, address, server_lock, memory_bytes)
        while server.poll() is None and not unused.wait(0.2):
            pass
        server.terminate()
        if server.wait() > 0:
            # It refused to run, and would again. The log says why.
            break
    # In this order, a command that is waiting to join finds no keeper and starts one.
    for lock in (server_lock, keeper_lock):
        os.close(lock)


if __name__ == "__main__":
    keep(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
