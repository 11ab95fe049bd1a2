"""Taking a response, or a stream's chunk, into the reply, whatever form a gateway has given it."""

import re
from collections.abc import Callable
from typing import Any

from google.genai import errors

from tokenpace.gemini.decoding import decode_reply
from tokenpace.gemini.reply import Received, Reply, is_response
from tokenpace.gemini.request import WireRequest, read

# The SDK passes on the lines of a stream that hold no data, such as a gateway's keep-alive comments.
_NOT_DATA = re.compile(r"(:|event:|id:|retry:|\s*$)")
_ERROR_START = re.compile(r'[\s\[]*\{\s*"error"')


def take_whole(request: WireRequest, reply: Reply, received: Received) -> Received:
    """Gives it in the form that the SDK can read."""
    body, text = whole_body(received.text)
    reply.add(body, received.headers)
    if request.is_embedding:
        reply.is_whole = len(reply.vectors) == len(request.inputs)
    else:
        # It is the provider's answer with or without a finish reason. But a hop with no candidate would end a long
        # answer as if it were complete.
        reply.is_whole = bool(reply.parts) if request.is_continuation else is_response(body)
    return received._replace(text=text)


def take_chunk(reply: Reply, received: Received, push: Callable[[str], object] = len) -> Received | None:
    """As `take_whole`, with None for a line that holds no data. `push` gets the text that it adds to the answer."""
    if _NOT_DATA.match(event := received.text.removeprefix("data:")):
        return None
    chunk, text = _decoded(event)
    push(reply.add(chunk, received.headers))
    _raise_any_error(chunk)
    return received._replace(text=text)


def whole_body(text: str) -> tuple[Any, str]:
    body, text = _decoded(text)
    if not read(body, "candidates"):
        _raise_any_error(body)
    return body, text


def _decoded(text: str) -> tuple[Any, str]:
    """The value, which may come in a list of one, and its own text."""
    try:
        value = decode_reply(text)
    except ValueError:
        if not _ERROR_START.match(text):
            raise
        value = {"error": "the provider's error was cut short"}
    return (value[0], text.strip()[1:-1]) if isinstance(value, list) and len(value) == 1 else (value, text)


def _raise_any_error(reply: Any) -> None:
    """For an error that came with HTTP 200."""
    if (error := read(reply, "error")) is not None:
        error = error if isinstance(error, dict) else {"message": str(error)}
        code = error["code"] if isinstance(error.get("code"), int) and error["code"] >= 400 else 500
        raise errors.APIError(code, {"error": error})
