"""`tokenpace up`."""

from typing import Annotated

import typer


def up(
    workers: Annotated[int, typer.Option(min=1, max=64, help="How many workers to run.")] = 1,
    port: Annotated[int, typer.Option(min=0, max=65535, help="Flower's port on loopback; 0 takes a free one.")] = 5555,
) -> None:
    """Run a worker, Flower and, with no redis_url, the embedded Redis. Whatever dies is started again."""
    from tokenpace.cli.supervisor import supervise
    from tokenpace.config import ConfigError, load_settings

    settings = load_settings()
    if not settings.models:
        # A worker would refuse too, but would name its own copy of the file.
        raise ConfigError(f'{settings.path}: models: add one with its quota, as [models."NAME"] and tpm = ...')
    supervise(settings, workers, port)
