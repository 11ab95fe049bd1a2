"""Who takes part, and the environments that keep the peers apart from the product."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENTS = ROOT / ".venv-peers"


@dataclass(frozen=True)
class Contestant:
    name: str
    adapter: str
    # The first is the peer itself. With none, it runs in the product's environment.
    requirements: tuple[str, ...] = ()
    min_python: tuple[int, int] = (3, 11)
    # Whether a 429 changes what it does next. If so, it needs a run for each kind of window.
    reacts: bool = False
    ours: bool = False
    reads_text: bool = False
    # The CPU that one run needs, against the lightest.
    weight: int = 1


_THROTTLED = ("throttled-py[redis]>=3.5,<3.6", "redis>=7,<8")
CONTESTANTS = (
    Contestant("tokenpace, exact counts", "tokenpace_exact", reacts=True, ours=True),
    Contestant("tokenpace, own estimates", "tokenpace_estimates", reacts=True, ours=True, reads_text=True),
    Contestant("Celery rate_limit", "celery_bucket"),
    Contestant("Bare timestamp", "timestamp"),
    Contestant("throttled-py", "throttled_default", _THROTTLED),
    Contestant("throttled-py, small burst", "throttled_gcra", _THROTTLED),
    Contestant("limits", "limits_counter", ("limits[redis]>=5.8,<5.9", "redis>=7,<8")),
    Contestant(
        "token-throttle", "token_throttle_bucket", ("token-throttle[redis]>=14,<15", "redis>=7,<9"), (3, 12), weight=2
    ),
    Contestant("LiteLLM Router", "litellm_router", ("litellm>=1.115,<1.116", "redis>=8,<9"), reacts=True, weight=5),
)
BY_NAME = {contestant.name: contestant for contestant in CONTESTANTS}


def interpreter(contestant: Contestant) -> str | None:
    """Build the contestant's environment, or reuse it. None if no Python here is new enough."""
    if not contestant.requirements:
        return sys.executable
    folder = ENVIRONMENTS / contestant.adapter
    python, stamp, wanted = folder / "bin" / "python", folder / "requirements.txt", "\n".join(contestant.requirements)
    if not (python.exists() and stamp.exists() and stamp.read_text() == wanted):
        if not (base := find_python(contestant.min_python)):
            return None
        print(f"Installing {contestant.name} in {folder}", flush=True)
        subprocess.run([base, "-m", "venv", "--clear", folder], check=True)
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*install, *contestant.requirements], check=True)
        stamp.write_text(wanted)
    return str(python)


def find_python(least: tuple[int, int]) -> str | None:
    names = [sys.executable, os.environ.get("PEERS_PYTHON", ""), *(f"python3.{minor}" for minor in range(12, 20))]
    check = f"import sys; sys.exit(sys.version_info < {least})"
    found = filter(None, map(shutil.which, names))
    return next((path for path in found if subprocess.run([path, "-c", check]).returncode == 0), None)


def version(contestant: Contestant, python: str) -> str:
    package = contestant.requirements[0].split(">")[0].split("[")[0]
    code = f"from importlib.metadata import version; print(version({package!r}))"
    return f"{package} {subprocess.check_output([python, '-c', code], text=True).strip()}"
