"""`tokenpace demo`."""

import math
import os
from typing import Annotated

import typer

from tokenpace.cli.stack.signals import StopSignal

_USERS_OWN = ("TOKENPACE_", "GOOGLE_", "GEMINI_", "CELERY_", "FLOWER_")


def demo(
    seconds: Annotated[int, typer.Option(min=0, help="How long to send calls; 0 is until Ctrl-C.")] = 60,
    keep_running: Annotated[bool, typer.Option("--keep-running", help="Run until Ctrl-C, to explore Flower.")] = False,
) -> None:
    """Run the whole system on a local stand-in for Gemini, with no key and no set-up."""
    stop = StopSignal()
    leave_users_environment()

    from tokenpace.cli.demo.session import run_demo

    run_demo(math.inf if keep_running or not seconds else seconds, stop)


def leave_users_environment() -> None:
    """Clear every variable that could lead the demo to the user's Redis, key or proxy."""
    for name in list(os.environ):
        if name.upper().startswith(_USERS_OWN) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    os.environ.update(GEMINI_API_KEY="demo-dummy-key", NO_GCE_CHECK="true", NO_PROXY="*")
