"""From the options of `tokenpace run` to settings and a generation config."""

import json
import os
from pathlib import Path
from typing import Any

from tokenpace.config import ConfigError, Settings, config_path, load_settings, parse_settings
from tokenpace.tasks.bulk.job import BulkError, read_text
from tokenpace.tasks.bulk.source import digest
from tokenpace.tasks.request import default_model


def settings_for(model: str | None, tpm: int | None) -> Settings:
    if not (config_path().exists() or os.environ.get("TOKENPACE_CONFIG")):
        if model is None or tpm is None:
            raise ConfigError("there is no tokenpace.toml here; pass --model and --tpm, or run `tokenpace init`")
        data: dict[str, Any] = {"models": {model: {"tpm": tpm}}}
        if not os.environ.get("TOKENPACE_REDIS_URL"):
            # This run's worker knows one model, so it shares a queue and a quota only with runs on that model.
            data["prefix"] = f"tokenpace-{digest(model)[:8]}"
        return parse_settings(data, source="--tpm")
    settings = load_settings()
    if tpm is None:
        return settings
    model = model or default_model(settings)
    if not settings.models and settings.redis_url is None:
        return parse_settings(settings.model_dump(exclude_none=True) | {"models": {model: {"tpm": tpm}}}, "--tpm")
    if model not in settings.models or settings.models[model].tpm != tpm:
        # Other workers may share the queue, and the quota would outlast this run.
        raise ConfigError(f"--tpm stands in for a file, but {settings.path} sets the quotas; set {model}'s tpm there")
    return settings


def text_or_file(option: str, text: str | None, file: Path | None) -> str | None:
    if text is not None and file is not None:
        raise BulkError(f"pass {option} or {option}-file, not both")
    # Path.is_file raises for a name that is too long, as a prompt may be.
    if text is not None and os.path.isfile(text):  # noqa: PTH113
        raise BulkError(f"{option} takes the text itself, and {text} is a file; pass it as {option}-file")
    # Editors end a file with a newline that nobody meant as part of the prompt.
    return text if file is None else read_text(file).rstrip("\n")


def generation_config(
    generation: str | None, instruction: str | None, schema: Path | None, max_output_tokens: int | None
) -> dict[str, Any]:
    given = {
        "system_instruction": instruction,
        "response_json_schema": schema and _object(read_text(schema), str(schema)),
        "max_output_tokens": max_output_tokens,
    }
    return _object(generation or "{}", "--generation") | {name: value for name, value in given.items() if value}


def _object(text: str, where: str) -> dict[str, Any]:
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        raise BulkError(f"{where}: not JSON ({error})") from None
    if not isinstance(data, dict):
        raise BulkError(f"{where}: must be a JSON object")
    return data
