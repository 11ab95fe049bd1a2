"""Where a task is, by what Redis holds. Nothing is stored for this, so it costs the tasks themselves nothing."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tokenpace.config import Settings
from tokenpace.limiter.store import Store
from tokenpace.limiter.store.scripts import LuaTable, Script, Step
from tokenpace.tasks.broker.flows import Flow, stock_lists
from tokenpace.tasks.broker.results import result_key, stored_error

_RECORDS, _FIND, _FLOW_NAMES = (
    Script(__file__, name) for name in ("record/task_records", "find_message", "flow_names")
)
# As in lua/find_message.lua.
_SPAN = 200
_BATCH = 500
# A task that tokenpace's own app sent is found by bisection. For any other, the search ends after this many messages.
MOST_READ = 100_000
# The fields of a result that say nothing of the prompt or the answer.
SHOWN = ("usage", "finish_reason", "blocked", "cost_usd", "waited_s")

Phase = Literal["queued", "delayed", "waiting", "calling", "done", "failed", "revoked", "unknown"]


@dataclass(frozen=True)
class TaskPlace:
    # "waiting" and "calling" are in a worker. "unknown" is also said of an id that was never used.
    state: Phase
    # None until a worker has sorted a stock Celery app's message, and once the task has ended.
    flow: Flow | None = None
    # Of a queued task: the messages before it in its flow, and all of that flow's.
    ahead: int | None = None
    length: int | None = None
    # Until a delayed task is queued again.
    due_in_s: float | None = None
    # The worker that had it has stopped renewing its lease.
    is_orphan: bool = False
    # Its id is taken, and it has not ended.
    is_pending: bool = False
    # Every message was looked at.
    is_certain: bool = True
    # Of an ended task, if its result is kept: some of the result's fields, or the error's class, message and fields.
    summary: dict[str, Any] = field(default_factory=dict)
    error: tuple[str, str, dict[str, Any]] | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in ("done", "failed", "revoked")


class TaskFinder:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._default_queue = store, settings.prefix

    def glance(self, tasks: Sequence[str]) -> list[TaskPlace]:
        """Find tasks without reading the queue. One that no worker has is then "unknown", though it may be pending."""
        found: list[TaskPlace] = []
        for first in range(0, len(tasks), _BATCH):
            batch = tasks[first : first + _BATCH]
            reply = self._store.run(Step(_RECORDS, {"tasks": batch, "result_prefix": result_key("")}, dict))
            found += map(self._from_record, batch, reply["tasks"])
        return found

    def find(self, task: str) -> TaskPlace:
        [found] = self.glance([task])
        # A message can move from a part that is yet to be read to one that has been.
        for _ in range(2 if found.is_pending else 1):
            if found.state == "unknown":
                searched = self._search(task)
                [found] = self.glance([task])
                if found.state == "unknown":
                    found = replace(searched, is_pending=found.is_pending)
        return found

    def _from_record(self, task: str, record: LuaTable) -> TaskPlace:
        if record["has_result"] and (ended := self._ended(task)):
            return ended
        if "lease_us" in record or "delay_us" in record:
            return _held(record)
        if record["is_closed"] and not record["is_pending"]:
            return TaskPlace("done")
        return TaskPlace("unknown", is_pending=record["is_pending"])

    def _ended(self, task: str) -> TaskPlace | None:
        with self._store.reachable():
            text = self._store.redis.get(result_key(task))
        if text is None:
            return None
        meta = json.loads(text)
        if meta["status"] == "FAILURE":
            return TaskPlace("failed", error=stored_error(meta))
        if meta["status"] == "REVOKED":
            return TaskPlace("revoked")
        result = meta["result"]
        # The user's own tasks keep their results in the same Redis.
        is_ours = isinstance(result, dict) and {"usage", "cost_usd", "model"} <= result.keys()
        names = (*SHOWN, "model", "endpoint", "attempts") if is_ours else ()
        return TaskPlace("done", summary={name: result[name] for name in names if name in result})

    def _search(self, task: str) -> TaskPlace:
        sets = self._store.run(Step(_FLOW_NAMES, {}, dict))["sets"]
        flows = [flow for key in sets for flow in self._members(key)]
        flows += [f"={name}" for name in stock_lists(self._default_queue)]
        reply = self._walk(task, "flows", flows)
        is_certain = True
        for name in () if "name" in reply else ("queue-leases", "queue-delayed"):
            leased = self._walk(task, "leases", list(self._members(self._store.key(name))))
            is_certain &= not leased.get("is_cut")
            if "name" in leased:
                return _held(leased | {"lease": leased["name"], "has_left": False})
        skip, read = 0, 0
        while "name" not in reply and reply["longer"] and (read := read + reply["read"]) < MOST_READ:
            is_certain &= not reply["is_cut"]
            reply = self._walk(task, "flows", reply["longer"], skip := skip + _SPAN)
        if "name" in reply:
            return TaskPlace("queued", Flow.parse(reply["name"]), reply["ahead"], reply["length"])
        return TaskPlace("unknown", is_certain=is_certain and not (reply["longer"] or reply["is_cut"]))

    def _walk(self, task: str, kind: str, names: list[str], skip: int = 0) -> LuaTable:
        """Search one span of each list, in scripts that are each short. It replies as `find_message.lua` does."""
        done, read, longer = 0, 0, []
        while done < len(names) and read < 2 * MOST_READ:
            args = {"task": task, kind: names[done : done + _BATCH], "skip": skip}
            if "name" in (reply := self._store.run(Step(_FIND, args, dict))):
                return reply
            done, read = done + reply["done"], read + reply["read"]
            longer += reply["longer"]
        return {"read": read, "longer": longer, "is_cut": done < len(names)}

    def _members(self, key: str) -> Iterator[str]:
        with self._store.reachable():
            yield from (member for member, _ in self._store.redis.zscan_iter(key, count=1000))


def _held(record: LuaTable) -> TaskPlace:
    """The place of a message that is leased."""
    flow = Flow.parse(record["lease"].partition(" ")[2])
    if "delay_us" in record:
        return TaskPlace("delayed", flow, due_in_s=max(record["delay_us"] / 1e6, 0))
    return TaskPlace("calling" if record["has_left"] else "waiting", flow, is_orphan=record["lease_us"] < 0)
