"""The broker's side of a Celery queue: one list for each lane, model and customer. See `lua/lib/queue.lua`."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenpace.limiter.store import Reply, Script, Step, Store, ignore

_PUT, _CENSUS, _PURGE = (Script(__file__, name) for name in ("put", "census", "purge"))
_LENGTH, _LOCATE, _RECALL = (Script(__file__, name) for name in ("length", "locate", "recall"))

# As many as lua/fetch.lua looks at.
_GROUPS_SCAN = 1000


class Flow(NamedTuple):
    """Messages that keep their order among themselves, and take turns with other flows."""

    rank: int
    queue: str
    model: str
    whose: str

    @property
    def group(self) -> str:
        return f"{self.rank}{self.queue}\n{self.model}"

    @property
    def name(self) -> str:
        return f"{self.group}\n{self.whose}"

    @property
    def is_recovered(self) -> bool:
        return self.whose.endswith("\x01")

    @classmethod
    def parse(cls, name: str) -> "Flow | None":
        """None for one of Celery's plain lists."""
        return None if name[0] == "=" else cls(int(name[0]), *name[1:].split("\n", 2))


def plain_lists(queue: str) -> list[str]:
    """The lists in which a stock Celery app puts a queue's messages, most urgent first."""
    return [queue, *(f"{queue}\x06\x16{priority}" for priority in (3, 6, 9))]


@dataclass(frozen=True)
class WorkerReport:
    """A live worker's threads, and for each model how many tasks are in each stage."""

    name: str
    threads: int
    busy: int
    # Waiting for the pacer, waiting for their customer's other holds, and with the provider.
    waiting: dict[str, int]
    blocked: dict[str, int]
    calling: dict[str, int]


@dataclass(frozen=True)
class Census:
    # Messages in the broker, for each model.
    queued: dict[str, int]
    # Messages that no worker has sorted yet; those waiting out a countdown or a retry; those in workers.
    unsorted: int
    delayed: int
    leased: int
    workers: list[WorkerReport]


class Flows:
    def __init__(self, store: Store, default_queue: str) -> None:
        self._store = store
        self._default_queue = default_queue

    def put(self, flow: Flow, message: str, publication: str) -> None:
        self._store.run(Step(_PUT, {"flow": flow.name, "message": message, "publication": publication}, ignore))

    def census(self, queue: str | None = None) -> Census:
        """Of every queue, unless one is named."""

        def parse(reply: Reply) -> Census:
            queued: Counter[str] = Counter()
            for group, count in zip(reply["depth"][::2], reply["depth"][1::2], strict=True):
                its_queue, _, model = group.partition("\n")
                if queue in (None, its_queue):
                    queued[model] += int(count)
            workers = [_report(report) for report in reply["workers"]]
            return Census(dict(queued), reply["plain"], reply["delayed"], reply["leased"], workers)

        return self._store.run(Step(_CENSUS, {"plain": plain_lists(queue or self._default_queue)}, parse))

    def served_at(self) -> dict[str, float]:
        """For each model with tasks, when its most neglected queue was last taken from, or ceased to be empty."""
        with self._store.reachable():
            groups = self._store.redis.zrange(self._store.key("queue-groups"), 0, _GROUPS_SCAN - 1, withscores=True)
        return {group.partition("\n")[2]: at_us / 1e6 for group, at_us in reversed(groups)}

    def purge(self, queue: str) -> int:
        reply: Reply = {"cursor": "0", "more": True}
        dropped = 0
        while reply["more"]:
            reply = self._store.run(Step(_PURGE, {"queue": queue, "cursor": reply["cursor"]}, dict))
            dropped += reply["dropped"]
        return dropped

    def length(self, flow: str) -> int:
        """How many messages wait for a worker. Here and below, a flow's name also covers its recovered messages."""
        return self._store.run(Step(_LENGTH, {"flow": flow}, lambda reply: int(reply["length"])))

    def count(self, flows: Collection[str]) -> int | None:
        """How many messages are queued, with a worker or waiting out a retry. None if Redis cannot tell just now."""
        return self._store.run(Step(_LOCATE, {"flows": dict.fromkeys(flows, True)}, lambda reply: reply.get("count")))

    def task_ids(self, flows: Collection[str]) -> set[str] | None:
        """As `count`, but it reads every message."""
        reply = self._store.run(Step(_LOCATE, {"flows": dict.fromkeys(flows, True), "ids": True}, dict))
        return set(reply["ids"]) if reply else None

    def recall(self, flows: Collection[str]) -> None:
        """Drop the messages that wait for a worker."""
        if flows:
            self._store.run(Step(_RECALL, {"flows": list(flows)}, ignore))


def _report(data: dict[str, Any]) -> WorkerReport:
    stages = (dict(data[stage]) for stage in ("waiting", "blocked", "calling"))
    return WorkerReport(data["name"], data["threads"], data["busy"], *stages)
