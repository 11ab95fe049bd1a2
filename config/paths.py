"""Where the embedded Redis lives."""

import os
from pathlib import Path

import platformdirs


def state_dir() -> Path:
    """`TOKENPACE_STATE_DIR`, or the user's state folder."""
    return Path(os.environ.get("TOKENPACE_STATE_DIR") or platformdirs.user_state_dir("tokenpace")).absolute()


def embedded_socket() -> Path:
    return state_dir() / "redis.sock"
