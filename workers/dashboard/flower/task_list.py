"""Flower's list of tasks: how `infer` tasks read in it, and how it is reconciled with Redis."""

import ast
import hashlib
import re
import time
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from celery import states
from celery.events import state as event_state

from tokenpace.config import Settings
from tokenpace.config.models import is_embedding_model
from tokenpace.limiter.failures import KEPT, Failures
from tokenpace.limiter.store import Store
from tokenpace.tasks.arguments import ARGUMENTS, EMBED_NAME, TASK_NAME
from tokenpace.tasks.broker.whereabouts import TaskFinder, TaskPlace
from tokenpace.workers.dashboard.wording import clipped, outcome, visible

_FINAL = [states.SUCCESS, states.FAILURE, states.REVOKED]
_CELERY_STATES = {"done": states.SUCCESS, "failed": states.FAILURE, "delayed": "QUEUED"}
# Events are given this long to arrive by themselves.
_QUIET_S = 3.0
_CHARGES_READ = 5000
_LONGEST_ERROR = 200
_ERROR_REPR = re.compile(r"""(\w+)\(("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')[,)]""")


class ListedTask(event_state.Task):  # type: ignore[misc]
    """A task in Flower's list.

    Celery ranks a state that it does not know above all but success and failure, so a waiting task could never show as
    revoked, nor a queued one as received again. Here a final state stays, and otherwise the newest wins.
    """

    def event(self, type_: str, timestamp: float, local_received: float, fields: dict[str, Any]) -> None:
        is_late = timestamp < (self.timestamp or 0)

        def rank(state: str) -> int:
            return _FINAL.index(state) if state in _FINAL else len(_FINAL) + (is_late and state != self.state)

        super().event(type_, timestamp, local_received, fields, precedence=rank)


def readable(task: Any) -> Any:
    """The task with words in place of the two dicts that a worker's events carry."""
    if task.name not in ARGUMENTS:
        return task
    if task.kwargs:
        shown = ast.literal_eval(task.kwargs)
        # A bare lane would read as a customer.
        task.kwargs = " · ".join(f"{value} lane" if name == "lane" else value for name, value in shown.items())
        task.kwargs = visible(task.kwargs)
    if task.state == states.SUCCESS and task.result:
        task.result = outcome(ast.literal_eval(task.result))
    elif task.state == states.FAILURE:
        task.result = clipped(visible(_error_text(task.exception or "")), _LONGEST_ERROR)
    return task


def _error_text(exception: str) -> str:
    """An error's class and message. An event has the error's repr, in which its fields follow its message."""
    if not (found := _ERROR_REPR.match(exception)):
        return exception
    return f"{found[1]}: {ast.literal_eval(found[2])}"


def celery_state(state: str) -> str:
    return str(_CELERY_STATES.get(state, state.upper()))


class Sighting(NamedTuple):
    """A task that the ledger charged, or that failed."""

    model: str
    at: float
    error: str | None = None
    # Only of a failure. An event that a consumer has yet to read outlasts an erasure, so its customer is not used.
    customer: str | None = None


class Reconciler:
    """Finds the tasks whose events were lost, as they are whenever Redis or Flower is away."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._failures = store, Failures(store)
        self.finder = TaskFinder(store, settings)
        # The id of the last event dealt with and the time of the last failure; and the same for those only read.
        self._done: tuple[str | None, float] = (None, 0.0)
        self._read: tuple[str | None, float] = self._done

    def sightings(self) -> dict[str, Sighting]:
        """The tasks that were charged or failed since `move_on`.

        At first they are the latest ones, so that a restart does not empty the list.
        """
        key, (last_event, failed_at) = self._store.key("events"), self._done
        with self._store.reachable():
            seconds, _ = self._store.redis.time()
            until_ms = round((seconds - _QUIET_S) * 1000)
            if last_event is None:
                events = self._store.redis.xrevrange(key, until_ms, "-", count=_CHARGES_READ // 5)[::-1]
            else:
                events = self._store.redis.xrange(key, f"({last_event}", until_ms, count=_CHARGES_READ)
        failed = [call for call in self._failures.latest(KEPT) if failed_at < call.at < until_ms / 1000]
        self._read = (events[-1][0] if events else last_event or "0-0", failed[0].at if failed else failed_at)
        found = {
            event["task_id"]: Sighting(event.get("model", ""), int(name.partition("-")[0]) / 1000)
            for name, event in events
            if event.get("task_id")
        }
        return found | {
            call.task_id: Sighting(call.model, call.at, call.message, call.customer) for call in failed if call.task_id
        }

    def erased(self, tasks: Iterable[Any]) -> list[str]:
        """The ids of those whose customer has been erased since. An erasure cannot reach Flower's memory itself."""
        owned = [(task, mark) for task in tasks if task.name in ARGUMENTS and (mark := _erasure_mark(task.kwargs))]
        marks = list({mark for _, mark in owned})
        with self._store.reachable():
            times_us = self._store.redis.mget([self._store.key("erased", mark) for mark in marks]) if marks else []
        erased_at = {mark: int(at_us) / 1e6 for mark, at_us in zip(marks, times_us, strict=True) if at_us}
        # A worker reports a task a moment after it took it.
        return [
            task.uuid for task, mark in owned if mark in erased_at and (task.received or 0) < erased_at[mark] + _QUIET_S
        ]

    def move_on(self) -> None:
        self._done = self._read


@lru_cache(maxsize=50_000)
def _erasure_mark(kwargs: str | None) -> str | None:
    """The digest under which `erase_books.lua` notes when the task's customer was erased."""
    try:
        customer = ast.literal_eval(kwargs or "{}").get("customer")
    except (SyntaxError, ValueError):
        # A stock app's own event may have its arguments cut short.
        return None
    return hashlib.sha1(str(customer).encode(errors="replace"), usedforsecurity=False).hexdigest() if customer else None


def is_doubtful(task: Any) -> bool:
    """Whether its last event should have been followed by another."""
    return task.state not in _FINAL and time.time() - (task.local_received or 0) > _QUIET_S


def corrections(task: Any, found: TaskPlace, sighting: Sighting | None) -> dict[str, Any]:
    """The fields to set on a listed task. `task` is None if it is not listed."""
    fields: dict[str, Any] = {}
    state = celery_state(found.state)
    if found.error:
        fields["exception"] = ": ".join(filter(None, found.error[:2]))
    elif sighting and sighting.error and not (found.summary or found.is_pending or found.flow):
        state, fields["exception"] = states.FAILURE, sighting.error
    elif found.state == "done":
        fields["result"] = repr(found.summary) if found.summary else None
    elif found.state == "unknown" and found.is_pending:
        state = "QUEUED"
    elif found.state == "unknown" and (task is None or task.state not in ("WAITING", "CALLING")):
        # It was a direct call, or is the user's own task.
        return {}
    if sighting and (task is None or task.name is None):
        name = EMBED_NAME if is_embedding_model(sighting.model) else TASK_NAME
        shown = {"model": sighting.model} | ({"customer": sighting.customer} if sighting.customer else {})
        fields |= {"name": name, "kwargs": repr(shown), "received": sighting.at}
    if found.error and found.error[0] == "ResultDropped":
        state, fields["exception"], fields["result"] = states.SUCCESS, None, None
    if task is not None and task.state in _FINAL:
        return {name: value for name, value in fields.items() if name in ("name", "kwargs", "received")}
    return fields | {"state": state} if fields or task is None or task.state != state else {}
