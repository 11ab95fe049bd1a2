"""The later tasks of a chain or a chord. A worker sends them, so their ids are checked when the first task is sent."""

import hashlib
import json
from collections.abc import Collection, Iterator
from typing import Any

from tokenpace.tasks.broker import headers


def mark_links(task_names: Collection[str], options: dict[str, Any], fingerprint: str) -> dict[str, str]:
    """Give a fingerprint to each such task that will follow the one with these options. Returns them by task id."""
    # A chord's body takes the answers of all its group, and no one task of the group stands for them.
    cause = options.get("group_id") if options.get("chord") else fingerprint
    marked = {}
    for link in _signatures([options.get("chain"), options.get("chord"), options.get("link")]):
        if link["task"] in task_names and (task_id := link["options"].get("task_id")):
            identity = json.dumps([cause, link["args"], link["kwargs"]], sort_keys=True, default=repr)
            marked[task_id] = hashlib.sha256(identity.encode()).hexdigest()[:32]
            link["options"]["headers"] = {**(link["options"].get("headers") or {}), headers.LINK: marked[task_id]}
    return marked


def _signatures(canvas: object) -> Iterator[dict[str, Any]]:
    if isinstance(canvas, list | tuple):
        for part in canvas:
            yield from _signatures(part)
    elif isinstance(canvas, dict):
        yield canvas
        inner = canvas["kwargs"] if canvas.get("subtask_type") else {}
        yield from _signatures([*map(inner.get, ("tasks", "header", "body")), canvas["options"].get("link")])
