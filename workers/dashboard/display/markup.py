"""Users' text as the content of an element, which leaves the words around it in their order."""

import html
import re

from tokenpace.workers.dashboard.wording import visible

# A name in tokenpace's sentences, and in its errors.
_QUOTED = re.compile(r"(“[^”]*”|(?<!\w)'[^']*')")


def isolated(text: str) -> str:
    """Text with each name in it set apart.

    Right-to-left names would otherwise trade places with each other, and with the numbers after them.
    """
    parts = [html.escape(part, quote=False) for part in _QUOTED.split(visible(text))]
    parts[1::2] = [f"{name[0]}<bdi>{name[1:-1]}</bdi>{name[-1]}" for name in parts[1::2]]
    return "".join(parts)
