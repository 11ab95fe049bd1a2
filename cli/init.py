"""`tokenpace init`."""

from importlib.resources import files

import typer

from tokenpace.config import ConfigError, config_path


def init() -> None:
    """Write a commented tokenpace.toml, here or where TOKENPACE_CONFIG says. It never overwrites one."""
    path, template = config_path(), files("tokenpace.cli").joinpath("template.toml").read_bytes()
    try:
        with path.open("xb") as file:
            file.write(template)
    except FileExistsError:
        raise ConfigError(f"{path}: already exists, and was left as it is; move it away to start afresh") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    typer.echo(f"Wrote {path}. Put your model's quota in it, set GEMINI_API_KEY, and run `tokenpace up`.")
