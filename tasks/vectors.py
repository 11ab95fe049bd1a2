"""The vectors that an `embed` call has paid for. They wait in Redis, so that a repeat buys only the rest."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tokenpace.calls.call import Result
from tokenpace.calls.journal import Sink
from tokenpace.calls.protocol import Advance, Json
from tokenpace.config import TokenpaceError
from tokenpace.limiter.errors import InvalidRequest, RedisUnavailable
from tokenpace.limiter.store import Store, retry_while_away
from tokenpace.limiter.store.scripts import Script, Step, ignore
from tokenpace.tasks.broker.memory import WORKERS_WAIT, redis_memory

_KEEP, _MOVE = Script(__file__, "keep_vectors"), Script(__file__, "move_vectors")
# A result with more numbers than this, about 50 MB of JSON, leaves them where they are for `get()` to fetch.
_MOST_IN_RESULT = 4_000_000
# Another task cannot fetch them, so it gets them whole, up to a message of half what Redis takes in one value.
_MOST_PASSED_ON = 16_000_000
# For each number: the result, the next task's message, and the commands that store them.
_PASSING_BYTES = 60


class VectorSink(Sink):
    def __init__(self, store: Store, task: str, fingerprint: str, ttl_s: float, customer_mark: str | None) -> None:
        self._store, self._task, self.key = store, task, _key(store, task)
        self._kept = {"task": task, "ttl_s": round(ttl_s), "mark": customer_mark}
        self._names = {"task": task, "fingerprint": fingerprint}

    async def resume(self, progress: Json | None) -> Json | None:
        """Go on from this task's earlier requests, or from a call for the same inputs that failed."""
        found = await self._store.arun(Step(_MOVE, self._names, dict))
        return {"done": found["done"], "totals": json.loads(found["totals"])} if found else None

    def save_steps(self, result: Result, advance: Advance | None) -> Sequence[Step[Any]]:
        if advance is None:
            return ()
        first, text, progress = advance.output
        kept = {"first": first, "done": progress["done"], "vectors": text, "totals": json.dumps(progress["totals"])}
        return [Step(_KEEP, self._kept | kept, ignore)]

    async def abandon(self) -> None:
        """Keep the vectors for the next call with the same inputs."""
        with suppress(RedisUnavailable):
            await self._store.arun(Step(_MOVE, {**self._names, "sets_aside": True}, ignore))

    def with_vectors(self, result: Json) -> Json:
        return result | {"embeddings": retry_while_away(lambda: read_vectors(self._store, self._task, result["count"]))}

    def belong_in(self, result: Json, *, is_passed_on: bool) -> bool:
        """Whether a task's result is to hold its vectors. Raises `InvalidRequest` if it must and cannot."""
        numbers: int = result["count"] * result["dimensions"]
        if numbers <= _MOST_IN_RESULT or not is_passed_on:
            return numbers <= _MOST_IN_RESULT
        room_bytes = retry_while_away(lambda: redis_memory(self._store)).room_bytes(WORKERS_WAIT)
        if numbers > min(_MOST_PASSED_ON, room_bytes / _PASSING_BYTES):
            raise InvalidRequest(
                f"the vectors have {numbers:,} numbers, too many to pass through Redis to another task; they are kept, "
                "so send the same call alone and get() them, or split the inputs among several calls"
            )
        return True


def read_vectors(store: Store, task: str, count: int) -> list[Any]:
    """Read one request's vectors at a time, so that Redis serves others in between."""
    vectors: list[Any] = []
    while len(vectors) < count:
        with store.reachable():
            text = store.redis.hget(_key(store, task), str(len(vectors)))
        if text is None:
            raise TokenpaceError(f"Redis no longer has the vectors of task {task!r:.100}; send it under a new id")
        vectors += json.loads(text)
    return vectors


def _key(store: Store, task: str) -> str:
    return store.key("vectors", task)
