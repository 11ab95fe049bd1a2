"""`tokenpace worker`."""

import os
import secrets
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from tokenpace.tasks.broker.flows import Census


def worker(context: typer.Context) -> None:
    """Run one worker. Other options, such as -c 200 or -l INFO, go to `celery worker`."""
    from celery.bin.celery import celery

    from tokenpace.cli.stack.embedded_redis import redis_for
    from tokenpace.workers import app

    # A missing API key is reported here, before Redis starts or Celery prints anything.
    _ = app.runtime
    # Containers may share both a host name and a process id. A later -n of the user's replaces this one.
    name = f"{_node_prefix(os.getpid())}{secrets.token_hex(2)}@%h"
    with redis_for(app.settings):
        celery.main(["-A", "tokenpace.workers", "worker", "-n", name, *context.args], prog_name="tokenpace")


def have_joined(census: "Census", pids: list[int]) -> bool:
    """Whether the workers in these processes are taking tasks."""
    return all(any(report.name.startswith(_node_prefix(pid)) for report in census.workers) for pid in pids)


def _node_prefix(pid: int) -> str:
    return f"worker-{pid}-"
