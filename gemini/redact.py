"""Keeping the request and the API key out of the provider's error messages, which can quote either."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

_LONGEST = 500
# Shorter runs that a message shares with the request are ordinary words.
_RUN = 16
_HIDDEN = "[hidden]"


def redact(message: str, request: Any, secrets: Iterable[str]) -> str:
    for secret in secrets:
        message = message.replace(secret, _HIDDEN)
    message = message[:_LONGEST]
    texts = list(_texts(request))
    joined = "\0".join(texts)
    spans = [match.span(2) for match in re.finditer(r"""(["'`])(.+?)(?:\1|$)""", message) if match[2] in joined]
    for text in {text for text in texts if 4 < len(text) < _RUN}:
        spans += [match.span() for match in re.finditer(rf"(?<!\w){re.escape(text)}(?!\w)", message)]
    spans += [(at, at + _RUN) for at in range(len(message) - _RUN + 1) if message[at : at + _RUN] in joined]
    hidden = {at for start, end in spans for at in range(start, end)}
    return re.sub("\0+", _HIDDEN, "".join("\0" if at in hidden else char for at, char in enumerate(message)))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        if isinstance(value.get("data"), str) and value.keys() & {"mime_type", "mimeType"}:
            # A message quotes only the start of inline media, and the whole would be copied to be searched.
            value = value | {"data": value["data"][: 4 * _LONGEST]}
        yield from _texts([item for key, item in value.items() if key not in ("role", "mime_type", "mimeType")])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
