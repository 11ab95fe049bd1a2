"""The vectors that an `embed` call has paid for. They wait in Redis, so that a repeat buys only the rest."""

import json
from typing import Any

from tokenpace.config import TokenpaceError
from tokenpace.gemini.decision import lost_cost, lost_in
from tokenpace.gemini.request import Json
from tokenpace.limiter.scripts import Script, Step, ignore
from tokenpace.limiter.store import Store

_KEEP, _MOVE = Script(__file__, "keep_vectors"), Script(__file__, "move_vectors")
_NOTHING: Json = {
    "usage": {"input": 0, "cached": 0, "output": 0, "thinking": 0, "total": 0},
    "usage_estimated": False,
    "estimated_input": 0,
    "cost_usd": 0.0,
    "waited_s": 0.0,
    "requests": 0,
    "dimensions": 0,
    "truncated": [],
}


class PaidVectors:
    def __init__(self, store: Store, task: str, fingerprint: str, ttl_s: float, customer_mark: str | None) -> None:
        self._store, self._kept = store, {"task": task, "ttl_s": round(ttl_s), "mark": customer_mark}
        self._names = {"task": task, "fingerprint": fingerprint}
        self.task = task
        self.done, self.totals = 0, _NOTHING

    def resume(self) -> None:
        """Go on from this task's earlier deliveries, or from a call for the same inputs that failed."""
        found = self._store.run(Step(_MOVE, self._names, dict))
        self.done, self.totals = found.get("done", 0), json.loads(found["totals"]) if found else _NOTHING

    def set_aside(self) -> None:
        self._store.run(Step(_MOVE, {**self._names, "sets_aside": True}, ignore))

    def add(self, bought: Json) -> Step[None]:
        """Count one more request. The step stores its vectors."""
        before, first, vectors = self.totals, self.done, bought["embeddings"]
        costs = (before["cost_usd"], bought["cost_usd"])
        self.done += len(vectors)
        self.totals = {
            "usage": {name: count + before["usage"][name] for name, count in bought["usage"].items()},
            "usage_estimated": before["usage_estimated"] or bought["usage_estimated"],
            "estimated_input": before["estimated_input"] + bought["estimated_input"],
            "cost_usd": None if None in costs else round(sum(costs), 9),
            "waited_s": round(before["waited_s"] + bought["waited_s"], 3),
            "requests": before["requests"] + 1,
            "dimensions": len(vectors[0]),
            "truncated": before["truncated"] + [first + index for index in bought["truncated"]],
            **lost_cost(lost_in(before, bought)),
        }
        texts = {"vectors": json.dumps(vectors, separators=(",", ":")), "totals": json.dumps(self.totals)}
        return Step(_KEEP, {**self._kept, "first": first, "done": self.done, **texts}, ignore)


def vectors_key(store: Store, task: str) -> str:
    return store.key("vectors", task)


def read_vectors(store: Store, task: str, count: int) -> list[Any]:
    """One request's at a time, so that Redis serves others in between."""
    vectors: list[Any] = []
    while len(vectors) < count:
        with store.reachable():
            text = store.redis.hget(vectors_key(store, task), str(len(vectors)))
        if text is None:
            raise TokenpaceError(f"Redis no longer has the vectors of task {task!r:.100}; send it under a new id")
        vectors += json.loads(text)
    return vectors
