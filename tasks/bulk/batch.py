"""A request of a Gemini Batch file, which has the REST shape, as the contents and config that `infer` takes."""

from functools import lru_cache
from typing import Any

from pydantic.alias_generators import to_snake

_snake = lru_cache(maxsize=256)(to_snake)


def from_rest(request: object, model: str) -> tuple[list[Any], dict[str, Any]]:
    """Raises ValueError with what is wrong. The worker checks the rest against the SDK's types."""
    if not isinstance(request, dict):
        raise ValueError('"request" must be an object with "contents"')
    config = snake_keys(request)
    generation = config.pop("generation_config", {})
    if not isinstance(generation, dict):
        raise ValueError('"generationConfig" must be an object')
    if str(config.pop("model", model)).rpartition("/")[2] != model.rpartition("/")[2]:
        raise ValueError(f"the request names another model than the run's, {model}; a run has one model")
    if not (contents := config.pop("contents", None)):
        raise ValueError('the request has no "contents"')
    if "system_instruction" in config:
        config["system_instruction"] = _turn(config["system_instruction"])
    for name in config.keys() & {"tools", "safety_settings"}:
        config[name] = _listed(config[name])
    turns = [_turn(turn) for turn in _listed(contents)]
    return turns, config | snake_keys(generation)


def snake_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """Only the top level is respelled: below it are the user's own names, as in a schema."""
    return {_snake(name): value for name, value in fields.items() if value is not None}


def _turn(turn: Any) -> Any:
    if isinstance(turn, dict) and "parts" in turn:
        return turn | {"parts": _listed(turn["parts"]), "role": turn.get("role") or "user"}
    return turn


def _listed(value: Any) -> list[Any]:
    """The REST API takes one object where it documents a list, and the SDK does not."""
    return value if isinstance(value, list) else [value]
