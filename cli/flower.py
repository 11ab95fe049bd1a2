"""`tokenpace flower`: Flower with the quota page."""

import os
from typing import Annotated

import typer


def flower(
    flower_options: Annotated[
        list[str] | None, typer.Argument(metavar="--NAME=VALUE", help="More of Flower's own options.")
    ] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="5555 unless given.")] = None,
    address: Annotated[str | None, typer.Option(help="Loopback unless given. Any other needs a login.")] = None,
    url_prefix: Annotated[str | None, typer.Option(help="Serve every page under this path.")] = None,
    basic_auth: Annotated[
        str | None, typer.Option(metavar="USER:PASSWORD", help="A login. FLOWER_BASIC_AUTH keeps it out of `ps`.")
    ] = None,
    behind_loopback: Annotated[
        bool,
        typer.Option(
            "--behind-loopback",
            help="Listen on every interface with no login: for a container whose port is published on loopback only.",
        ),
    ] = False,
    open_metrics: Annotated[bool, typer.Option("--open-metrics", help="Serve /metrics with no login.")] = False,
) -> None:
    """Run Flower, with the quota page at /tokenpace."""
    from tokenpace.cli.stack.embedded_redis import redis_for
    from tokenpace.tasks import app
    from tokenpace.workers.dashboard.flower import internals
    from tokenpace.workers.dashboard.flower.options import configure

    named = {"port": port, "address": address, "url-prefix": url_prefix, "basic-auth": basic_auth}
    arguments = [f"--{name}={value}" for name, value in named.items() if value is not None]
    if open_metrics:
        arguments.append("--open-metrics")
    configure([*arguments, *(flower_options or ())], behind_loopback=behind_loopback)
    with redis_for(app.settings):
        internals.serve(app, announce=lambda url: typer.echo(f"Quota page: {url}"))
    # A normal exit waits for Flower's threads, which take minutes to give up on a frozen Redis.
    os._exit(0)
