"""`tokenpace standin`."""

import os
from typing import Annotated

import typer

from tokenpace.config import TokenpaceError


def standin(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8089,
    address: Annotated[str, typer.Option(help="The IP address to listen on.")] = "127.0.0.1",
    allow_remote: Annotated[
        bool, typer.Option("--allow-remote", help="Allow an address beyond loopback. There is no login.")
    ] = False,
    tpm: Annotated[int | None, typer.Option(min=1, help="Refuse tokens past this in a sliding minute.")] = None,
    rpm: Annotated[int | None, typer.Option(min=1, help="Refuse requests past this in a sliding minute.")] = None,
    latency: Annotated[float, typer.Option(min=0, max=3600, help="Seconds that each answer takes.")] = 0.2,
    shared_pool: Annotated[
        bool,
        typer.Option("--shared-pool", help="Refuse at random, move the capacity and go down, as a shared pool does."),
    ] = False,
) -> None:
    """Run a local look-alike of Gemini, which takes any API key. Point base_url at it."""
    from tokenpace.standin import SHARED_POOL, Options, Quota, serve

    if shared_pool and (tpm or rpm):
        raise typer.BadParameter("give either --shared-pool or a quota")
    try:
        options = Options(quota=SHARED_POOL if shared_pool else Quota(tpm=tpm, rpm=rpm), latency_s=latency)
        serve(options, host=address, port=port, allow_remote=allow_remote, on_ready=_announce)
    except ValueError as error:
        raise TokenpaceError(str(error)) from None
    except OSError as error:
        raise TokenpaceError(f"cannot listen on {address}, port {port}: {os.strerror(error.errno or 0)}") from None


def _announce(url: str) -> None:
    typer.echo(f"The stand-in is at {url}")
