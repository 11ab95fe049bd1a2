"""Keeping Redis from filling up. As it fills, read results go, then bulk runs wait, then tasks, then workers."""

import json
from dataclasses import dataclass

from tokenpace.config import Settings, TokenpaceError
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.store import Store
from tokenpace.limiter.store.scripts import Script, Step
from tokenpace.tasks.broker.results import as_stored, result_key

_MEMORY, _DROP_READ = Script(__file__, "results/memory"), Script(__file__, "results/drop_read")

# Shares of Redis's limit. What is above the last is for settling, storing paid answers, and showing status.
TIGHT, BULK_WAITS, REFUSES, WORKERS_WAIT = 0.5, 0.6, 0.7, 0.85
# The most that read results may take, and one message.
_BUDGET_SHARE, LARGEST_MESSAGE = 0.25, 0.2
_SAMPLED_KEYS = 1000
# So that one turn of a heartbeat, or one `.delay()`, stays short.
_MOST_BATCHES = 25


class RedisFull(RedisUnavailable):
    """Redis is too full for a new task. It was not queued."""


class ResultDropped(TokenpaceError):
    """The task's result had been read, and was then dropped to save memory."""


@dataclass(frozen=True)
class RedisMemory:
    used_bytes: int
    # `maxmemory`, or else half of the server's memory.
    limit_bytes: int
    # All results, judged by a sample of the keys; and those that have been read, which go when room is needed.
    results_bytes: int
    read_results_bytes: int

    @property
    def results_share(self) -> float:
        """The share of the memory in use that results take."""
        return self.results_bytes / self.used_bytes

    @property
    def is_refusing(self) -> bool:
        """Whether `.delay()` raises `RedisFull`."""
        return self.room_bytes(REFUSES) < 0

    @property
    def is_holding_workers(self) -> bool:
        """Whether workers take no tasks until results are read. A backlog alone shrinks only if they go on."""
        unread_bytes = self.results_bytes - self.read_results_bytes
        return self.room_bytes(WORKERS_WAIT) < 0 and unread_bytes > self.limit_bytes * (1 - WORKERS_WAIT) / 2

    def room_bytes(self, share: float) -> float:
        return self.limit_bytes * share - self.used_bytes + self.read_results_bytes


def redis_memory(store: Store, *, sampled_keys: int = _SAMPLED_KEYS) -> RedisMemory:
    """Read Redis's memory figures, in one round trip. It works on a Redis that is full."""
    reply = store.run(Step(_MEMORY, {"result_prefix": result_key(""), "sample": sampled_keys}, dict))
    results = min(max(reply["results"], reply["read"]), reply["used"])
    return RedisMemory(reply["used"], int(reply["limit"]), results, reply["read"])


def drop_read_results(store: Store, settings: Settings, *, wanted_bytes: int = 0) -> tuple[int, int]:
    """Keep read results within their budget, and leave room for `wanted_bytes`. Gives the bytes used and the limit."""
    args = {
        "result_prefix": result_key(""),
        "error": json.dumps(as_stored(result_dropped())),
        "ttl_s": round(settings.result_ttl),
        "budget": settings.result_memory_mb * 10**6,
        "budget_share": _BUDGET_SHARE,
        "tight_share": TIGHT,
        "wanted": wanted_bytes,
    }
    for _ in range(_MOST_BATCHES):
        if not (reply := store.run(Step(_DROP_READ, args, dict)))["more"]:
            break
    return reply["used"], int(reply["limit"])


def redis_full(used_bytes: int, limit_bytes: int) -> RedisFull:
    return RedisFull(
        f"Redis is too full for new tasks: it uses {used_bytes / 1e6:,.1f} of {limit_bytes / 1e6:,.1f} MB, and the "
        "rest is kept for calls under way. Let the backlog shrink, get() or forget() results, or raise maxmemory",
        used_bytes=used_bytes,
        limit_bytes=limit_bytes,
    )


def result_dropped() -> ResultDropped:
    return ResultDropped("this result was read, and later dropped to save Redis's memory; see result_memory_mb")
