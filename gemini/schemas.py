"""Whether an answer satisfies the JSON Schema that it was asked for."""

from typing import Any

from tokenpace.gemini.request import Json


def first_violation(value: Any, schema: Json) -> Json | None:
    """Where the value breaks the schema, as a `path` such as "$.items[0]" and a `message`; None if nowhere."""
    import jsonschema
    from referencing import Registry

    # An empty registry, so that a $ref to a URL is never fetched.
    validator = jsonschema.validators.validator_for(schema)(schema, registry=Registry())
    error = jsonschema.exceptions.best_match(validator.iter_errors(value))
    return None if error is None else {"path": error.json_path, "message": error.message[:300]}
