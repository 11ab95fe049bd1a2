"""The `tokenpace` command. Each command imports what is heavy itself, so that `--help` is quick."""

import functools
import io
import sys
from collections.abc import Callable
from typing import Any

import typer

from tokenpace.cli import customer, operate, probes
from tokenpace.cli.demo.command import demo
from tokenpace.cli.flower import flower
from tokenpace.cli.init import init
from tokenpace.cli.run.command import run
from tokenpace.cli.run.join import join
from tokenpace.cli.standin import standin
from tokenpace.cli.status import status, task
from tokenpace.cli.up import up
from tokenpace.cli.worker import worker
from tokenpace.config import TokenpaceError, load_settings


def _with_redis(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def joined(**arguments: Any) -> None:
        from tokenpace.cli.stack.embedded_redis import redis_for

        with redis_for(load_settings()):
            command(**arguments)

    return joined


def _customer_commands() -> typer.Typer:
    """Register the `customer` commands.

    Each joins Redis itself, since a callback on the group would also run before a command's --help.
    """
    group = typer.Typer(help=customer.app.info.help, no_args_is_help=True)
    for command in customer.app.registered_commands:
        assert command.callback
        group.command(command.name)(_with_redis(command.callback))
    return group


app = typer.Typer(
    help="Run Gemini calls at the edge of a quota, within each customer's budget.",
    no_args_is_help=True,
    add_completion=False,
    # Python's own tracebacks show no locals, which may hold a prompt or a key.
    pretty_exceptions_enable=False,
)
app.command()(demo)
app.command()(init)
app.command()(probes.check)
app.command()(up)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(worker)
app.command(context_settings={"ignore_unknown_options": True})(flower)
app.command()(run)
app.command()(join)
app.command()(status)
app.command()(task)
app.command()(probes.health)
app.command()(operate.quota)
app.command()(operate.pause)
app.command()(operate.resume)
app.command()(operate.move)
app.command()(standin)
app.add_typer(_customer_commands(), name="customer")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A prompt, a key or a path may hold what the locale's encoding cannot.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tokenpace")
    except TokenpaceError as error:
        typer.echo(f"tokenpace: {error}", err=True)
        sys.exit(2)
