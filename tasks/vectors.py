"""The vectors that an `embed` call has paid for. They wait in Redis, packed, so that a repeat buys only the rest."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgpack

from tokenpace.calls.call import Result
from tokenpace.calls.journal import Sink
from tokenpace.calls.protocol import Advance, Json
from tokenpace.config import TokenpaceError
from tokenpace.gemini.protocols.embed_limits import VECTORS_APART
from tokenpace.limiter.errors import InvalidRequest, RedisUnavailable
from tokenpace.limiter.store import Store, retry_while_away
from tokenpace.limiter.store.blocking import in_redis_thread
from tokenpace.limiter.store.scripts import Step, ignore
from tokenpace.tasks.answer_sizes import MOST_PASSED_ON, PACKED_BYTES, is_whole_in_result
from tokenpace.tasks.arguments import EmbedArguments
from tokenpace.tasks.broker.flow import customer_mark
from tokenpace.tasks.broker.memory import answer_too_large, redis_memory, require_room_to_answer
from tokenpace.tasks.broker.operations import operation

_KEEP, _RESUME, _OFFER = (operation(f"results/{name}_vectors") for name in ("keep", "resume", "offer"))
# For each number: the result, the next task's message, and the commands that store them; and where those must fit.
_PASSING_BYTES, _PASSING_SHARE = 60, 0.85


class VectorSink(Sink):
    def __init__(self, store: Store, task: str, arguments: EmbedArguments, *, is_queued: bool) -> None:
        settings = store.settings
        self._store, self._task, self._expected_bytes = store, task, arguments.numbers * PACKED_BYTES
        # The broker admits a queued call by the size of its answer, and any other must ask for itself.
        self._unadmitted = None if is_queued else arguments.flow("", "")
        self._names = {
            "task": task,
            "fingerprint": arguments.fingerprint(settings.gemini.name),
            "ttl_s": round(settings.result_ttl),
            "mark": customer_mark(settings, arguments.customer),
        }

    async def resume(self, progress: Json | None) -> Json | None:
        """Go on from this task's earlier requests, or from a call for the same inputs that failed."""
        if flow := self._unadmitted:
            await in_redis_thread(lambda: require_room_to_answer(self._store, flow, self._expected_bytes))
            self._unadmitted = None
        found = await self._store.arun(Step(_RESUME, self._names | {"expected": self._expected_bytes}, dict))
        if "most" in found:
            raise answer_too_large(self._expected_bytes, found["most"])
        return {"done": found["done"], "totals": json.loads(found["totals"])} if found else None

    def save_steps(self, result: Result, advance: Advance | None) -> Sequence[Step[Any]]:
        if advance is None:
            return ()
        first, packed, progress = advance.output
        kept = {"first": first, "done": progress["done"], "vectors": packed, "totals": json.dumps(progress["totals"])}
        return [Step(_KEEP, self._names | kept, ignore)]

    async def abandon(self) -> None:
        """Keep the vectors for the next call with the same inputs."""
        with suppress(RedisUnavailable):
            await self._store.arun(Step(_OFFER, self._names, ignore))

    def with_vectors(self, result: Json) -> Json:
        retry_while_away(lambda: fetch_vectors(self._store, self._task, result))
        return result

    def belong_in(self, result: Json, *, is_passed_on: bool, is_stock: bool) -> bool:
        """Whether a task's result is to hold its vectors. Raises `InvalidRequest` if it must and cannot."""
        numbers: int = result["count"] * result["dimensions"]
        if is_passed_on and not is_whole_in_result(numbers, is_passed_on=False, is_stock=False):
            room_bytes = retry_while_away(lambda: redis_memory(self._store)).room_bytes(_PASSING_SHARE)
            if numbers > min(MOST_PASSED_ON, room_bytes / _PASSING_BYTES):
                raise InvalidRequest(
                    f"the vectors have {numbers:,} numbers, too many to pass through Redis to another task; they are "
                    "kept, so send the same call alone and get() them, or split the inputs among several calls"
                )
        return is_whole_in_result(numbers, is_passed_on=is_passed_on, is_stock=is_stock)


def lacks_vectors(result: object) -> bool:
    """Whether a result's vectors lie apart. One that an earlier release stored has None in their place."""
    if not isinstance(result, dict) or "count" not in result:
        return False
    return VECTORS_APART in result or result.get("embeddings", ()) is None


def fetch_vectors(store: Store, task: str, result: Any) -> None:
    """Put a result's vectors in it, if they lie apart. One request's are read at a time, so Redis serves others too."""
    if not lacks_vectors(result):
        return
    vectors: list[Any] = []
    while len(vectors) < result["count"]:
        with store.reachable():
            packed = store.redis.execute_command("HGET", store.key("vectors", task), len(vectors), NEVER_DECODE=True)
        if packed is None:
            raise TokenpaceError(f"Redis no longer has the vectors of task {task!r:.100}; send it under a new id")
        vectors += msgpack.unpackb(packed)
    result["embeddings"] = vectors
    result.pop(VECTORS_APART, None)
