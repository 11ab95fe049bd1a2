"""Finding a running demo from another terminal."""

import os
import tempfile
from pathlib import Path

from tokenpace.cli.stack.embedded_redis import MAX_SOCKET_BYTES, has_users
from tokenpace.config import Settings, TokenpaceError, load_settings

FOLDER_PREFIX = "tokenpace-demo-"


def parent_folder() -> Path:
    """Where a demo's own folder goes. The path of its Redis's socket must be short."""
    is_short = len(os.fsencode(tempfile.gettempdir())) < MAX_SOCKET_BYTES - 40
    return Path(tempfile.gettempdir() if is_short else "/tmp")


def running_demo() -> Settings:
    """The settings of this user's newest demo. It also leads this process to the demo's Redis."""
    files = [
        file
        for folder in parent_folder().glob(f"{FOLDER_PREFIX}*")
        if folder.lstat().st_uid == os.getuid() and (file := folder / "tokenpace.toml").exists() and has_users(folder)
    ]
    if not files:
        raise TokenpaceError("no demo is running; start one with `tokenpace demo --keep-running`")
    file = max(files, key=lambda file: file.stat().st_mtime)
    os.environ["TOKENPACE_STATE_DIR"] = str(file.parent)
    return load_settings(file)
