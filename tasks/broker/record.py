"""A task's record in Redis, which makes a second delivery cost no second call. See `lua/claim.lua`."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from celery.backends.redis import RedisBackend

from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.scripts import LuaTable, Script, Step, ignore
from tokenpace.limiter.store import Store

_CLAIM, _SENDING, _CONCLUDE, _CLOSE = (Script(__file__, name) for name in ("claim", "sending", "conclude", "close"))

# How long Redis remembers what it can do without of a task that waits. The task itself waits without end.
WAITING_KEPT_S = 30 * 86400


class Claim(NamedTuple):
    stop: bool
    busy: bool = False
    finished: bool = False
    taken: bool = False
    outcome: str | None = None
    orphan: str | None = None
    sent: int | None = None


class ClaimRefused(Exception):
    """Another delivery of the task has been at work."""

    def __init__(self, claim: Claim) -> None:
        super().__init__()
        self.claim = claim


class ClaimLost(Exception):
    """This delivery no longer has the task: its lease lapsed, or Redis lost the record."""


class HopsFound(Exception):
    """Earlier deliveries paid for the start of the answer, so the try must be made anew from `TaskRecord.hops`."""


@dataclass
class TaskRecord:
    task: str
    owner: str
    publication: str
    fingerprint: str
    # As of the last claim.
    tries: dict[str, Any] | None = None
    # The paid start of a long answer. It is stored with `tries`.
    hops: dict[str, Any] | None = None
    # Its customer was erased during the last try.
    is_erased: bool = False

    def claim_step(self, hold: str) -> Step[None]:
        """Raises `ClaimRefused` or `HopsFound`."""

        def parse(reply: LuaTable) -> None:
            self.tries = json.loads(reply.pop("tries", "{}"))
            known, self.hops = self.hops, self.tries.pop("hops", None)
            if self.hops != known:
                raise HopsFound
            if reply.get("stop"):
                raise ClaimRefused(Claim(**reply))

        return Step(_CLAIM, {**self._names, "hold": hold, "result_key": result_key(self.task)}, parse)

    def read_tries(self, store: Store) -> None:
        with store.reachable():
            kept = json.loads(store.redis.hget(store.key("call", self.task), "tries") or "{}")
        self.tries = {name: value for name, value in kept.items() if name != "hops"}

    def sending_step(self, tokens: int) -> Step[None]:
        """Raises `ClaimLost`."""

        def parse(reply: LuaTable) -> None:
            if reply.get("stop"):
                raise ClaimLost

        return Step(_SENDING, {"task": self.task, "owner": self.owner, "tokens": tokens}, parse)

    def conclude_step(self, hold: str, **kept: dict[str, Any]) -> Step[None]:
        """`kept` is `tries` or `outcome`, for whichever delivery comes next."""
        if self.hops and "tries" in kept:
            kept["tries"] = kept["tries"] | {"hops": self.hops}
        args = {"task": self.task, "hold": hold, "ttl_s": WAITING_KEPT_S}

        def parse(reply: LuaTable) -> None:
            self.is_erased = "erased" in reply

        return Step(_CONCLUDE, args | {name: json.dumps(value) for name, value in kept.items()}, parse)

    def close_step(self, spent_key: str | None = None) -> Step[None]:
        """`spent_key` holds what the result now has."""
        return Step(_CLOSE, {**self._names, "spent_key": spent_key}, ignore)

    @property
    def _names(self) -> dict[str, str]:
        return {
            "task": self.task,
            "owner": self.owner,
            "publication": self.publication,
            "fingerprint": self.fingerprint,
        }


def result_key(task: str) -> str:
    return f"{RedisBackend.task_keyprefix}{task}"


def id_taken(task: str) -> InvalidRequest:
    return InvalidRequest(
        f"task id {task!r:.100} is in use for another request, customer or endpoint; "
        "choose a new id, or forget() that task",
        kind="task_id_taken",
    )


def stream_keys(store: Store, task: str) -> list[str]:
    """See streaming.py and vectors.py."""
    return [store.key(kind, task) for kind in ("stream", "stream-reader", "vectors")]


def has_left(store: Store, task: str) -> bool:
    """Whether a live worker has sent the task's request."""
    with store.reachable():
        owner, sent, outcome = store.redis.hmget(store.key("call", task), "owner", "sent", "outcome")
        return bool((sent or outcome) and store.redis.zscore(store.key("queue-leases"), owner))
