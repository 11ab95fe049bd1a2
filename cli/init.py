"""`tokenpace init`."""

import re
import secrets
from importlib.resources import files

import typer

from tokenpace.config import ConfigError, config_path


def init() -> None:
    """Write a commented tokenpace.toml, here or where TOKENPACE_CONFIG says. It never overwrites one."""
    path, template = config_path(), files("tokenpace.cli").joinpath("template.toml").read_bytes()
    # Projects on one machine share the embedded Redis, and two folders may have one name.
    project = re.sub(r"[^a-z0-9]+", "-", path.parent.name.lower())[:24].strip("-") or "tokenpace"
    template = template.replace(b"PREFIX", f"{project}-{secrets.token_hex(3)}".encode())
    try:
        with path.open("xb") as file:
            file.write(template)
    except FileExistsError:
        raise ConfigError(f"{path}: already exists, and was left as it is; move it away to start afresh") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    typer.echo(f"Wrote {path}. Put your model's quota in it, set GEMINI_API_KEY, and run `tokenpace up`.")
    typer.echo('For Vertex\'s pay-as-you-go, which has no fixed quota, write tpm = "auto".')
