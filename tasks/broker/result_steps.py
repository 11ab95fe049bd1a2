"""The operations that store, find and forget results."""

import json

from tokenpace.limiter.store import Store
from tokenpace.limiter.store.scripts import LuaTable, Script, Step, ignore
from tokenpace.tasks.broker.flows import stock_lists
from tokenpace.tasks.broker.memory import result_dropped
from tokenpace.tasks.broker.record import stream_keys
from tokenpace.tasks.broker.results import as_stored, result_key

_STORE, _FORGET, _FIND_DROPPED = (
    Script(__file__, name) for name in ("results/store_result", "results/forget", "results/find_dropped")
)


def store_result(task: str, record: str, ttl_s: int, *, is_unwanted: bool) -> Step[None]:
    args = {"task": task, "key": result_key(task), "result": record, "ttl_s": ttl_s, "is_unwanted": is_unwanted}
    return Step(_STORE, args, ignore)


def forget(store: Store, tasks: list[str]) -> Step[None]:
    keys = [
        key for task in tasks for key in (result_key(task), store.key("task-request", task), *stream_keys(store, task))
    ]
    return Step(_FORGET, {"tasks": tasks, "result_prefix": result_key(""), "keys": keys}, ignore)


def find_dropped(tasks: list[str], queue: str, ttl_s: int) -> Step[dict[str, str]]:
    """Gives a failure's record for each of the tasks whose result was dropped, and of which Redis has nothing left."""

    def parse(reply: LuaTable) -> dict[str, str]:
        failure = {"status": "FAILURE", "result": as_stored(result_dropped()), "traceback": None}
        return {task: json.dumps(failure | {"task_id": task}) for task in reply["tasks"]}

    args = {"tasks": tasks, "result_prefix": result_key(""), "ttl_s": ttl_s, "stock": stock_lists(queue)}
    return Step(_FIND_DROPPED, args, parse)
