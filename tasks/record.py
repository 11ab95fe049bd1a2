"""A task's record in Redis, which makes a second delivery cost no second call. See `lua/claim.lua`."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenpace.limiter.store import Reply, Script, Step, Store, ignore

_CLAIM, _SENDING, _CONCLUDE, _CLOSE = (Script(__file__, name) for name in ("claim", "sending", "conclude", "close"))

# A message header that is the same in every copy of one message, and differs when a task id is used again.
PUBLICATION_HEADER = "tokenpace_publication"


@dataclass
class Tries:
    attempts: int = 0
    # Refusals waited out, which use no attempt.
    waits: int = 0
    # When the provider last denied access, by Redis's clock.
    denied_at: float | None = None


class Claim(NamedTuple):
    tries: Tries
    busy: bool = False
    finished: bool = False
    outcome: str | None = None
    orphan: str | None = None
    sent: bool = False
    stop: bool = False


@dataclass(frozen=True)
class Record:
    task: str
    owner: str
    publication: str
    leased: bool

    def claim_step(self, hold: str, ttl_s: float) -> Step[Claim]:
        args = {
            "task": self.task,
            "owner": self.owner,
            "hold": hold,
            "publication": self.publication,
            "result_key": f"celery-task-meta-{self.task}",
            "ttl_ms": round(ttl_s * 1000),
        }
        return Step(_CLAIM, args, lambda reply: Claim(Tries(**json.loads(reply.pop("tries", "{}"))), **reply))

    def sending_step(self) -> Step[bool]:
        """False if the task has been given to another worker."""
        return Step(_SENDING, {"task": self.task, "owner": self.owner, "leased": self.leased}, _goes_on)

    def conclude_step(self, hold: str, tries: Tries, outcome: dict[str, Any] | None = None) -> Step[None]:
        field, value = ("tries", vars(tries)) if outcome is None else ("outcome", outcome)
        args = {"task": self.task, "hold": hold, "field": field, "value": json.dumps(value)}
        return Step(_CONCLUDE, args, ignore)

    def close_step(self) -> Step[None]:
        return Step(_CLOSE, {"task": self.task, "owner": self.owner, "publication": self.publication}, ignore)


def has_left(store: Store, task: str) -> bool:
    """Whether a live worker has sent the task's request."""
    with store.reachable():
        owner, sent, outcome = store.redis.hmget(store.key("call", task), "owner", "sent", "outcome")
        return bool((sent or outcome) and store.redis.zscore(store.key("queue-leases"), owner))


def _goes_on(reply: Reply) -> bool:
    return not reply.get("stop")
