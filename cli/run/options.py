"""From the options of `tokenpace run` to settings and a generation config."""

import json
import os
from pathlib import Path
from typing import Any

from tokenpace.config import ConfigError, Settings, config_path, load_settings, parse_settings
from tokenpace.tasks.arguments import default_model
from tokenpace.tasks.bulk.job import BulkError
from tokenpace.tasks.bulk.reading.decoding import read_text


def settings_for(model: str | None, tpm: int | None, *, embeds: bool = False) -> Settings:
    if not (config_path().exists() or os.environ.get("TOKENPACE_CONFIG")):
        if model is None or tpm is None:
            raise ConfigError("there is no tokenpace.toml here; pass --model and --tpm, or run `tokenpace init`")
        return _with_quota({}, model, tpm)
    settings = load_settings()
    if tpm is None:
        return settings
    model = model or default_model(settings, embeds=embeds)
    if not settings.models and settings.redis_url is None:
        return _with_quota(settings.model_dump(exclude_none=True), model, tpm)
    if model not in settings.models or settings.models[model].tpm != tpm:
        # Other workers may share the queue, and the quota would outlast this run.
        raise ConfigError(f"--tpm stands in for a file, but {settings.path} sets the quotas; set {model}'s tpm there")
    return settings


def _with_quota(data: dict[str, Any], model: str, tpm: int) -> Settings:
    settings = parse_settings(data | {"models": {model: {"tpm": tpm}}}, source="--tpm")
    # The pacer follows the newest file, and --tpm must not sweep away a running fleet's limits or an operator's.
    # This dates it before any file, and still after an earlier --tpm.
    settings.set_origin(None, settings.written_at / 1000)
    return settings


def text_or_file(option: str, text: str | None, file: Path | None) -> str | None:
    if text is not None and file is not None:
        raise BulkError(f"pass {option} or {option}-file, not both")
    # Path.is_file raises for a name that is too long, as a prompt may be.
    if text is not None and os.path.isfile(text):  # noqa: PTH113
        raise BulkError(f"{option} takes the text itself, and {text} is a file; pass it as {option}-file")
    # Editors end a file with a newline that nobody meant as part of the prompt.
    return text if file is None else read_text(file).rstrip("\n")


def tags_from(pairs: list[str]) -> dict[str, str] | None:
    tags: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise BulkError(f"--tag takes KEY=VALUE, as in --tag feature=backfill, not {pair!r}")
        if tags.setdefault(name, value) != value:
            raise BulkError(f"--tag {name!r} is given twice; a tag has one value")
    return tags or None


def generation_config(
    generation: str | None, instruction: str | None, schema: Path | None, max_output_tokens: int | None
) -> dict[str, Any]:
    if schema and not (answer_schema := _object(read_text(schema), str(schema))):
        raise BulkError(f"{schema}: the schema is empty, so it says nothing of the answers")
    given = {
        "system_instruction": instruction,
        "response_json_schema": schema and answer_schema,
        "max_output_tokens": max_output_tokens,
    }
    return _object(generation or "{}", "--generation") | {name: value for name, value in given.items() if value}


def _object(text: str, where: str) -> dict[str, Any]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BulkError(f"{where}: not JSON ({error})") from None
    if not isinstance(data, dict):
        raise BulkError(f"{where}: must be a JSON object")
    return data
