"""A Celery queue as one list for each lane, model, endpoint and customer. See `lua/lib/queue.lua`."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenpace.config import Settings
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.store import Store
from tokenpace.limiter.store.scripts import LuaTable, Script, Step, ignore
from tokenpace.tasks.broker.memory import LARGEST_MESSAGE, REFUSES, drop_read_results, redis_full
from tokenpace.tasks.broker.record import WAITING_KEPT_S, id_taken, stream_keys
from tokenpace.tasks.broker.results import result_key

_PUT, _CENSUS, _PURGE, _MOVE = (Script(__file__, name) for name in ("put", "census", "purge", "move"))
_LENGTH, _LOCATE, _RECALL, _AHEAD = (Script(__file__, name) for name in ("length", "locate", "record/recall", "ahead"))

# As many as lua/fetch.lua looks at.
_GROUPS_SCAN = 1000
# The marks of lua/lib/queue.lua.
_DIED, _LARGE = "\x01", "\x02"
# Larger messages have flows of their own, which a worker serves only while it has memory to spare.
LARGE_BYTES = 100_000


class Flow(NamedTuple):
    """Messages that keep their order among themselves, and take turns with other flows."""

    rank: int
    queue: str
    model: str
    # Empty if the sender named none, as a stock Celery app does not.
    endpoint: str
    # The customer, a line break, and what keeps some of their tasks apart from others.
    whose: str
    is_large: bool = False
    # How many workers in a row have died holding the message.
    deaths: int = 0

    @property
    def customer(self) -> str:
        return self.whose.partition("\n")[0]

    @property
    def group(self) -> str:
        return f"{self.rank}{self.queue}\n{self.model}" + (self.endpoint and f"\t{self.endpoint}")

    @property
    def name(self) -> str:
        return f"{self.group}\n{self.whose}" + _LARGE * self.is_large + _DIED * self.deaths

    def for_size(self, message_bytes: int) -> "Flow":
        return self._replace(is_large=message_bytes > LARGE_BYTES)

    @classmethod
    def parse(cls, name: str) -> "Flow | None":
        """The flow that a list holds, or None for one of stock Celery's own lists."""
        if name[0] == "=":
            return None
        home = name.rstrip(_DIED)
        queue, target, whose = home[1:].removesuffix(_LARGE).split("\n", 2)
        return cls(int(name[0]), *_split_group(f"{queue}\n{target}"), whose, home[-1] == _LARGE, len(name) - len(home))


def _split_group(group: str) -> tuple[str, str, str]:
    """Split a group's name into its queue, model and endpoint."""
    queue, _, target = group.partition("\n")
    model, _, endpoint = target.partition("\t")
    return queue, model, endpoint


def stock_lists(queue: str) -> list[str]:
    """The lists in which a stock Celery app puts a queue's messages, most urgent first."""
    return [queue, *(f"{queue}\x06\x16{priority}" for priority in (3, 6, 9))]


@dataclass(frozen=True)
class WorkerReport:
    """A live worker's limit on calls, and for each model how many tasks are in each stage."""

    name: str
    threads: int
    busy: int
    # Waiting for the pacer; lately handed back to wait for their customer's other holds; and with the provider.
    waiting: dict[str, int]
    blocked: dict[str, int]
    calling: dict[str, int]
    # The models in its file.
    models: list[str]
    # What its calls keep meeting, and whether it has therefore taken itself out.
    fault: str | None = None
    is_out: bool = False
    # Why it has lately left tasks to others, and whether it holds as many large requests as its memory allows.
    unknown: list[str] = field(default_factory=list)
    is_memory_full: bool = False

    def knows(self, model: str) -> bool:
        return model in self.models


@dataclass(frozen=True)
class Census:
    """The broker as one endpoint's settings see it."""

    # Messages in the broker that its workers may take, for each model.
    queued: dict[str, int]
    # Messages that no worker has sorted yet; those waiting out a countdown or a retry; those in workers.
    unsorted: int
    delayed: int
    leased: int
    workers: list[WorkerReport]
    # For each other endpoint, its live workers.
    other_workers: dict[str, int] = field(default_factory=dict)
    # Messages for each endpoint that has no live worker. Under "" are those that name none, while workers differ.
    stranded: dict[str, int] = field(default_factory=dict)


class Flows:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self._default_queue, self._endpoint = settings.prefix, settings.gemini.name

    def put(
        self,
        flow: Flow,
        message: str,
        publication: str,
        fingerprints: dict[str, str],
        marks: Sequence[str] = (),
        *,
        is_owed: bool = False,
    ) -> None:
        """Queue a message.

        Raises `InvalidRequest` if one of the task ids in `fingerprints` belongs to another request. Raises `RedisFull`,
        unless the task `is_owed`: it follows from one that was taken. `marks` name the customers of its later tasks.
        """
        ids = [
            {"task": task, "request": request, "result": result_key(task), "leftovers": stream_keys(self._store, task)}
            for task, request in fingerprints.items()
        ]
        args = {
            "flow": flow.for_size(len(message)).name,
            "message": message,
            "publication": publication,
            "ids": ids,
            "customer": flow.customer or "",
            "marks": marks,
            "ttl_s": WAITING_KEPT_S,
        }
        step = Step(_PUT, args if is_owed else args | {"full_share": REFUSES, "largest_share": LARGEST_MESSAGE}, dict)
        if (reply := self._store.run(step)).get("is_too_large"):
            raise InvalidRequest(
                f"the task takes {len(message) / 1e6:,.1f} MB, and this Redis has room for none over "
                f"{reply['limit'] * LARGEST_MESSAGE / 1e6:,.1f} MB; raise maxmemory, or upload its files",
                kind="too_large",
            )
        if "used" in reply:
            drop_read_results(self._store, self._settings, wanted_bytes=len(message))
            if "used" in (reply := self._store.run(step)):
                raise redis_full(reply["used"], reply["limit"])
        if "taken" in reply:
            raise id_taken(reply["taken"])

    def census(self, queue: str | None = None) -> Census:
        """Count the tasks and workers of every queue, or of the one that is named."""
        reply = self._store.run(Step(_CENSUS, {"stock": stock_lists(queue or self._default_queue)}, dict))
        serving = Counter(report["endpoint"] for report in reply["workers"])
        queued: Counter[str] = Counter()
        stranded: Counter[str] = Counter()
        for group, count in zip(reply["depth"][::2], reply["depth"][1::2], strict=True):
            its_queue, model, endpoint = _split_group(group)
            if queue in (None, its_queue):
                if endpoint in (self._endpoint, ""):
                    queued[model] += int(count)
                on_queue = {each["endpoint"] for each in reply["workers"] if its_queue in each["queues"]}
                if endpoint not in serving if endpoint else len(on_queue) > 1:
                    stranded[endpoint] += int(count)
        workers = [_report(each) for each in reply["workers"] if each["endpoint"] == self._endpoint]
        del serving[self._endpoint]
        counts = (reply["stock"], reply["delayed"], reply["leased"])
        return Census(dict(queued), *counts, workers, dict(serving), dict(stranded))

    def served_at(self) -> dict[str, float]:
        """For each model with tasks, when its most neglected queue was last taken from, or ceased to be empty."""
        with self._store.reachable():
            groups = self._store.redis.zrange(self._store.key("queue-groups"), 0, _GROUPS_SCAN - 1, withscores=True)
        parsed = ((_split_group(group), at_us) for group, at_us in reversed(groups))
        return {
            model: at_us / 1e6 - self._store.clock.offset_s
            for (_, model, endpoint), at_us in parsed
            if endpoint in (self._endpoint, "")
        }

    def move_here(self, endpoint: str) -> int:
        """Give the tasks that wait for another endpoint, or with "" for none, to this one. Says how many."""
        if endpoint == self._endpoint:
            raise InvalidRequest(f"{endpoint!r} is this configuration's own endpoint; name the one to take tasks from")
        return self._in_batches(_MOVE, {"from": endpoint, "to": self._endpoint}, "moved")

    def purge(self, queue: str) -> int:
        return self._in_batches(_PURGE, {"queue": queue}, "dropped")

    def length(self, flow: str) -> int:
        """How many messages wait for a worker. Here and below, a flow includes its lists for large and poison tasks."""
        return self._store.run(Step(_LENGTH, {"flow": flow}, lambda reply: int(reply["length"])))

    def ahead_step(self, flow: Flow) -> Step[int]:
        """Gives how many calls the quota must serve before the flow's last has gone."""
        return Step(_AHEAD, {"flow": flow.name}, lambda reply: int(reply["calls"]))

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

    def _in_batches(self, script: Script, args: dict[str, str], counted: str) -> int:
        reply: LuaTable = {"cursor": "0", "more": True}
        total = 0
        while reply["more"]:
            reply = self._store.run(Step(script, {**args, "cursor": reply["cursor"]}, dict))
            total += reply[counted]
        return total


def _report(data: dict[str, Any]) -> WorkerReport:
    waiting, blocked, calling = (dict(data[stage]) for stage in ("waiting", "blocked", "calling"))
    more = {name: data[name] for name in ("models", "fault", "is_out", "unknown", "is_memory_full") if name in data}
    return WorkerReport(data["name"], data["threads"], data["busy"], waiting, blocked, calling, **more)
