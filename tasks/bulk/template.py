"""A prompt with named fields. Values go in as text, and nothing is evaluated."""

import json
import re
from collections.abc import Mapping
from typing import Any

# A name starts with a letter or digit and has no quote or colon, so the braces of JSON need no escape.
_NAME = r"""[ ]*\w[^{}"':\n]*"""
_PLACE = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")


class Template:
    """`{name}` is a field, `{{name}}` is the text `{name}`, and any other brace stands for itself."""

    def __init__(self, text: str) -> None:
        # Literal text at even positions, and field names between.
        first, *rest = _PLACE.split(text)
        self._pieces = [first]
        for escaped, name, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            if escaped:
                self._pieces[-1] += escaped + after
            else:
                self._pieces += [name.strip(), after]
        self.fields = list(dict.fromkeys(self._pieces[1::2]))

    def fill(self, values: Mapping[str, Any]) -> list[Any]:
        """The literal pieces and the values, in order."""
        return [values[piece] if index % 2 else piece for index, piece in enumerate(self._pieces)]

    def render(self, values: Mapping[str, str]) -> str:
        return "".join(self.fill(values))


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value, ensure_ascii=False)
