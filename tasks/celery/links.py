"""The later tasks of a chain or a chord. A worker sends them, so their ids are checked when the first task is sent."""

import hashlib
import json
from typing import Any

from tokenpace.limiter.store import Store
from tokenpace.tasks.arguments import ARGUMENTS
from tokenpace.tasks.broker import headers
from tokenpace.tasks.broker.canvas import signatures


def stamp_links(options: dict[str, Any], store: Store) -> None:
    """Give each call that will follow the task with these options its scope, and the time that an erasure goes by."""
    if not _calls(options):
        return
    # Celery has copied the tasks of a chain or a chord, but a callback is the caller's own, and may be used again.
    options |= {name: _copied(options[name]) for name in ("link", "link_error") if options.get(name)}
    began_at = store.steady_now()
    for link in _calls(options):
        link["kwargs"] = ARGUMENTS[link["task"]].in_scope(link["kwargs"])
        link["options"]["headers"] = {**(link["options"].get("headers") or {}), headers.BEGAN: began_at}


def mark_links(options: dict[str, Any], fingerprint: str) -> dict[str, str]:
    """Give a fingerprint to each such call, once it is stamped. Returns them by task id."""
    # A chord's body takes the answers of all its group, and no one task of the group stands for them.
    cause = options.get("group_id") if options.get("chord") else fingerprint
    marked = {}
    for link in _calls(options):
        if task_id := link["options"].get("task_id"):
            identity = json.dumps([cause, link["args"], link["kwargs"]], sort_keys=True, default=repr)
            marked[task_id] = hashlib.sha256(identity.encode()).hexdigest()[:32]
            link["options"]["headers"][headers.LINK] = marked[task_id]
    return marked


def linked_customers(options: dict[str, Any]) -> set[str]:
    return {customer for link in _calls(options) if isinstance(customer := link["kwargs"].get("customer"), str)}


def _calls(options: dict[str, Any]) -> list[dict[str, Any]]:
    canvas = [options.get(name) for name in ("chain", "chord", "link", "link_error")]
    return [link for link in signatures(canvas) if link["task"] in ARGUMENTS]


def _copied(value: Any) -> Any:
    """A signature's own deep copy shares its keywords."""
    if isinstance(value, dict):
        return {name: _copied(part) for name, part in value.items()}
    return [_copied(part) for part in value] if isinstance(value, list | tuple) else value
