"""What a dry run shows of a request, and how large a one the model takes."""

import json

from tokenpace.config import Settings
from tokenpace.gemini.request import Json, listed, read
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.tasks.bulk.rows import Row

# Gemini's usual window, for a model of which the table of prices does not say.
_USUAL_WINDOW = 1_048_576


def context_window(model: str) -> int:
    # The table takes a fifth of a second to load.
    from genai_prices.data_snapshot import get_snapshot

    try:
        _, info = get_snapshot().find_provider_model(model.lower().rpartition("models/")[2], None, None, None)
    except LookupError:
        return _USUAL_WINDOW
    # The table rounds the usual window down to a million.
    return _USUAL_WINDOW if info.context_window in (None, 1_000_000) else info.context_window or _USUAL_WINDOW


def prompt_text(settings: Settings, model: str, row: Row) -> str:
    """From the request as it goes on the wire. Turns are labelled only if there are several."""
    from tokenpace.gemini.sdk import to_wire

    try:
        body = to_wire(settings.gemini, model, row.contents, row.config).body
    except InvalidRequest as error:
        return f"[refused: {error}]"
    turns = [("system", turn) for turn in listed(read(body, "systemInstruction"))]
    turns += [(read(turn, "role") or "user", turn) for turn in listed(body.get("contents"))]
    labelled = "[{}]\n{}" if len(turns) > 1 else "{1}"
    return "\n".join(
        labelled.format(role, "".join(map(_part_text, listed(read(turn, "parts"))))) for role, turn in turns
    )


def _part_text(part: Json) -> str:
    if file := read(part, "inlineData"):
        return f"[{read(file, 'mimeType')}, {len(file.get('data', '').rstrip('=')) * 3 // 4:,} bytes]"
    return str(part["text"]) if "text" in part else json.dumps(part, ensure_ascii=False)
