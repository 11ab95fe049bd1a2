"""`tokenpace up`."""

from typing import Annotated

import typer


def up(
    workers: Annotated[int, typer.Option(min=1, max=64, help="How many workers to run.")] = 1,
    port: Annotated[int, typer.Option(min=0, max=65535, help="Flower's port on loopback; 0 takes a free one.")] = 5555,
) -> None:
    """Run a worker, Flower and, with no redis_url, the embedded Redis. Whatever dies is started again."""
    from tokenpace.cli.stack.supervisor import supervise
    from tokenpace.config import load_settings

    settings = load_settings()
    # A worker would refuse too, but would name its own copy of the file.
    settings.require_models()
    supervise(settings, workers, port)
