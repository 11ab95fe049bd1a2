"""`tokenpace quota`, `pause`, `resume` and `move`: changes for the whole fleet, with no restart."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from tokenpace.limiter.pacer import PacerControl

Model = Annotated[str, typer.Argument(help="A model in the configuration.")]

Place = Annotated[str | None, typer.Option("--endpoint", help="Only at this one: gemini, or a name under endpoints.")]

_SOURCES = {
    "file": "the configuration file",
    "operator": "an operator",
    "provider": "the provider's refusal",
    "auto": "the fleet's own search, as it stands",
}


def quota(
    model: Model,
    tpm: Annotated[int | None, typer.Option(help="Tokens per minute.")] = None,
    rpm: Annotated[int | None, typer.Option(help="Requests per minute.")] = None,
    rpd: Annotated[int | None, typer.Option(help="Requests per day.")] = None,
    spend_per_10m: Annotated[float | None, typer.Option("--spend-per-10m", help="USD per ten minutes.")] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to the file's quota.")] = False,
    endpoint: Place = None,
) -> None:
    """Show a model's quota, or change it for every worker."""
    changes = any(value is not None for value in (tpm, rpm, rpd, spend_per_10m))
    if reset and changes:
        raise typer.BadParameter("give either --reset or a new quota")
    with _control(endpoint) as control:
        if reset:
            control.reset_quota(model)
        elif changes:
            control.set_quota(model, tpm=tpm, rpm=rpm, rpd=rpd, spend_per_10m=spend_per_10m)
        view = control.view(model)
    span = "minute" if view.window_s == 60 else f"{view.window_s:g} s"
    limits = {
        f"tokens per {span}": view.tpm,
        f"requests per {span}": view.rpm,
        "requests per day": view.rpd,
        "USD per 10 minutes": view.spend_per_10m,
    }
    figures = ", ".join(f"{value:,} {unit}" for unit, value in limits.items() if value is not None)
    typer.echo(f"{model}: {figures}; set by {_SOURCES[view.source]}.")
    if view.paused_for:
        typer.echo(f"It is paused: {view.pause_detail or view.paused_for}")


def pause(
    model: Model,
    reason: Annotated[str, typer.Option(help="Shown in the status and in Flower.")] = "",
    endpoint: Place = None,
) -> None:
    """Start no more calls to a model. Its tasks stay queued, and calls in flight finish."""
    with _control(endpoint) as control:
        control.pause(model, reason or "paused by an operator")
    typer.echo(f"{model} is paused until `tokenpace resume`.")


def resume(model: Model, endpoint: Place = None) -> None:
    """End a model's pause or slow-down, whatever began it."""
    with _control(endpoint) as control:
        control.resume(model)
        view = control.view(model)
    still = f"is still paused: {view.pause_detail or view.paused_for}"
    typer.echo(f"{model} {still if view.paused_for else 'is running.'}")


def move(
    endpoint: Annotated[
        str, typer.Argument(help='As `tokenpace status` names it; "unnamed" for tasks that name none.')
    ],
) -> None:
    """Give the tasks that wait for another endpoint to the one in this configuration."""
    from tokenpace.cli.stack.embedded_redis import redis_for
    from tokenpace.config import load_settings
    from tokenpace.limiter.store import Store
    from tokenpace.tasks.broker import Flows

    settings = load_settings()
    with redis_for(settings):
        moved = Flows(Store(settings), settings).move_here("" if endpoint == "unnamed" else endpoint)
    if not moved:
        raise typer.BadParameter(
            f"no task waits for {endpoint!r}; `tokenpace status` names the endpoints that have some"
        )
    typer.echo(f"Tasks moved from {endpoint} to {settings.gemini.name}: {moved:,}.")


@contextmanager
def _control(endpoint: str | None) -> Iterator["PacerControl"]:
    from tokenpace.cli.stack.embedded_redis import redis_for
    from tokenpace.config import load_settings
    from tokenpace.limiter.pacer import PacerControl
    from tokenpace.limiter.store import Store

    settings = load_settings()
    with redis_for(settings):
        yield PacerControl(Store(settings), settings if endpoint is None else settings.at(endpoint))
