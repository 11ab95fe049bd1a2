"""The messages that one worker holds, and how many more of each flow it will take.

A worker takes only a few waiting tasks from each flow and model. The backlog therefore stays in the broker, and a
saturated model or a blocked customer leaves threads free for everyone else.
"""

import itertools
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.scripts import Script, Step, ignore
from tokenpace.limiter.store import Store, retry_while_away
from tokenpace.tasks.broker.flows import Flow, stock_lists

_FETCH, _ACK, _HAND_BACK, _HEARTBEAT = (Script(__file__, name) for name in ("fetch", "ack", "hand_back", "heartbeat"))
_WAKE = Script(__file__, "wake")
_FLOW_LIMIT = 32
# A waiting request is in memory several times over.
_FLOW_BYTES = 8_000_000
_BATCH = 64
_REPORT_S = 6

Stage = Literal["waiting", "blocked", "calling", "other"]


@dataclass
class Delivery:
    """One message in this worker. The lease is its proof of ownership in Redis."""

    lease: str
    flow: Flow | None
    size: int
    stage: Stage = "other"
    begun: bool = False
    # Set once Celery has made a request of the message.
    is_cancelled: Callable[[], bool] = lambda: False
    announce_cancelled: Callable[[], object] = lambda: None
    send_event: Callable[[str], object] = lambda _name: None
    # Runs in the same script as the acknowledgement.
    on_ack: Step[None] | None = None
    # What events show in place of the result.
    summary: str = ""

    @property
    def tag(self) -> str:
        return self.lease.partition(" ")[0]


class Inbox:
    def __init__(self, store: Store, *, endpoint: str, threads: int, lease_s: float) -> None:
        self.id = uuid.uuid4().hex[:12]
        self.closing = threading.Event()
        # An idle worker blocks on these lists: its own, and the fleet's.
        self.wake_keys = [store.key("queue-bell", self.id), store.key("queue-bell")]
        self._store = store
        self._endpoint = endpoint
        self._queues: list[str] = []
        # Whether only workers of this endpoint serve those queues. Otherwise a task that names none is left to wait.
        self._is_only_endpoint = False
        self._threads = threads
        self._lease_us = round(lease_s * 1e6)
        self._batches = itertools.count()
        self._lock = threading.Lock()
        self._deliveries: dict[str, Delivery] = {}
        self._waiting: Counter[Flow] = Counter()
        self._waiting_bytes: Counter[Flow] = Counter()
        self._blocked: set[Flow] = set()
        # A flow that met its budget starts again with one task, and earns one more with each that passes.
        self._allowance: dict[Flow, int] = {}
        # The last fetch left these at their limit: each with the count at which to fetch again.
        self._wake_at: dict[Flow, int] = {}
        self._was_full = False

    def fetch(self, queues: list[str]) -> list[tuple[Delivery, str]]:
        self._queues = list(queues)
        with self._lock:
            slots = min(self._threads - len(self._deliveries), _BATCH)
            self._was_full = slots <= 0
            if self._was_full or self.closing.is_set():
                return []
            room, peak = self._room(), self._waiting.copy()
        args = {
            **room,
            "worker": self.id,
            "batch": f"{self.id}-{next(self._batches)}",
            "lease_us": self._lease_us,
            "slots": slots,
            "endpoint": self._endpoint,
            "is_only_endpoint": self._is_only_endpoint,
            "queues": dict.fromkeys(queues, True),
            "stock": [name for queue in queues for name in stock_lists(queue)],
        }
        messages = self._store.run(Step(_FETCH, args, lambda reply: list(reply["messages"])))
        fetched = [(Delivery(lease, Flow.parse(lease.partition(" ")[2]), len(text)), text) for lease, text in messages]
        with self._lock:
            for delivery, _ in fetched:
                self._deliveries[delivery.tag] = delivery
                self._enter(delivery, "waiting" if delivery.flow else "other")
            peak.update(delivery.flow for delivery, _ in fetched if delivery.flow)
            self._watch_crowded(peak, room["flow_limit"], room["group_limit"])
            # Tasks that stopped waiting during the fetch may already have made room for another.
            wake = any(self._waiting[flow] <= mark for flow, mark in self._wake_at.items())
        if wake:
            self._wake_fetcher()
        return fetched

    def find(self, tag: str | None) -> Delivery | None:
        return self._deliveries.get(tag or "")

    def move(self, delivery: Delivery, stage: Stage) -> None:
        with self._lock:
            wake = self._enter(delivery, stage)
        if wake:
            self._wake_fetcher()

    def passed_budget(self, delivery: Delivery) -> None:
        if delivery.flow in self._allowance:
            with self._lock:
                allowance = self._allowance.pop(delivery.flow, _FLOW_LIMIT) + 1
                if allowance < _FLOW_LIMIT:
                    self._allowance[delivery.flow] = allowance
                self._wake_at[delivery.flow] = _FLOW_LIMIT
        self.move(delivery, "waiting")

    def may_wait_for_budget(self, delivery: Delivery) -> bool:
        """One task of a blocked flow waits in its thread, while such tasks are few. The others must go back."""
        flow = delivery.flow
        if flow is None or delivery.stage == "blocked":
            return True
        if flow.is_recovered:
            return False
        with self._lock:
            if len(self._allowance) >= self._threads:
                del self._allowance[next(iter(self._allowance))]
            self._allowance[flow] = 1
            if flow in self._blocked or len(self._blocked) >= self._threads // 5:
                return False
            self._enter(delivery, "blocked")
            return True

    def ack(self, delivery: Delivery) -> None:
        self._close(delivery, _ACK, {}, delivery.on_ack)

    def hand_back(
        self, delivery: Delivery, *, delay_s: float = 0, snooze_s: float = 0, flow: Flow | None = None
    ) -> None:
        args = {
            "delay_us": round(delay_s * 1e6) or None,
            "snooze_us": round(snooze_s * 1e6) or None,
            "flow": flow and flow.name,
        }
        self._close(delivery, _HAND_BACK, args, None)

    def drain(self) -> None:
        """Hand back what no thread has begun, and wait for the rest to end."""
        for delivery in reversed(list(self._deliveries.values())):
            if not delivery.begun:
                self.hand_back(delivery)
        while self._deliveries:
            time.sleep(0.05)

    def forget(self, delivery: Delivery) -> bool:
        """Stop renewing the lease, and say whether there is now reason to fetch."""
        with self._lock:
            self._deliveries.pop(delivery.tag, None)
            wake = self._enter(delivery, "other") or self._was_full
            self._was_full = False
            return wake

    def heartbeat(self, name: str | None, *, recover: bool) -> int:
        """Renew every lease and report under `name` (None to leave). Returns how many messages were recovered."""
        with self._lock:
            deliveries = list(self._deliveries.values())
        report: dict[str, Any] = {"name": name, "threads": self._threads, "busy": len(deliveries)}
        queues = self._queues
        report |= {"endpoint": self._endpoint, "queues": queues}
        for stage in ("waiting", "blocked", "calling"):
            report[stage] = dict(Counter(d.flow.model for d in deliveries if d.flow and d.stage == stage))
        args = {
            "worker": self.id,
            "endpoint": self._endpoint,
            "leases": [delivery.lease for delivery in deliveries],
            "lease_us": self._lease_us,
            "report": report if name else None,
            "report_us": _REPORT_S * 10**6,
            "recover": recover,
        }
        reply = self._store.run(Step(_HEARTBEAT, args, dict))
        self._is_only_endpoint = bool(queues) and set(queues).isdisjoint(reply["shared_queues"])
        return int(reply["recovered"])

    def _close(self, delivery: Delivery, script: Script, args: dict[str, Any], also: Step[None] | None) -> None:
        if delivery.tag not in self._deliveries:
            return
        # The lease is forgotten first, so that the fetch which this wakes finds the room. It has most of its time left.
        wake = self.id if self.forget(delivery) else None
        steps = [
            Step(script, {**args, "lease": delivery.lease, "wake": wake}, ignore),
            *([also.optional()] if also else []),
        ]
        # A worker that is stopping need not wait for Redis: the lease lapses, and the message returns by itself.
        with suppress(RedisUnavailable):
            retry_while_away(lambda: self._store.chain(*steps), gives_up=self.closing.is_set)

    def _wake_fetcher(self) -> None:
        # If this fails, the next fetch is still only a fraction of a second away.
        with suppress(RedisUnavailable):
            self._store.run(Step(_WAKE, {"worker": self.id}, ignore))

    def _enter(self, delivery: Delivery, stage: Stage) -> bool:
        """Change the stage, and say whether that makes room worth a fetch."""
        flow, before, delivery.stage = delivery.flow, delivery.stage, stage
        if flow is None:
            return False
        change = (stage == "waiting") - (before == "waiting")
        self._waiting[flow] += change
        self._waiting_bytes[flow] += change * delivery.size
        waiting = self._waiting[flow]
        if not waiting:
            del self._waiting[flow], self._waiting_bytes[flow]
        if stage == "blocked":
            self._blocked.add(flow)
        elif before == "blocked":
            self._blocked.discard(flow)
        if waiting > self._wake_at.get(flow, -1):
            return False
        del self._wake_at[flow]
        return True

    def _room(self) -> dict[str, Any]:
        groups = _by_group(self._waiting)
        # Waiting tasks share a third of the threads, with a share kept for a newcomer.
        group_limit = max(self._threads // 3 // (len(groups) + 1), 2)
        flow_limit = min(group_limit // 2, _FLOW_LIMIT)
        flows = (*self._waiting, *self._allowance, *self._blocked)
        flow_room = {flow.name: self._flow_limit(flow, flow_limit) - self._waiting[flow] for flow in flows}
        return {
            "group_limit": group_limit,
            "flow_limit": flow_limit,
            "group_room": {group: group_limit - count for group, count in groups.items()},
            "flow_room": flow_room,
            "crowded": sum(room <= 0 for room in flow_room.values()),
        }

    def _flow_limit(self, flow: Flow, flow_limit: int) -> int:
        if flow in self._blocked or self._waiting_bytes[flow] > _FLOW_BYTES:
            return 0
        return min(self._allowance.get(flow, flow_limit), flow_limit)

    def _watch_crowded(self, peak: Counter[Flow], flow_limit: int, group_limit: int) -> None:
        groups = _by_group(peak)
        self._wake_at = {
            flow: count // 2
            for flow, count in peak.items()
            if count >= self._flow_limit(flow, flow_limit) or groups[flow.group] >= group_limit
        }


def _by_group(waiting: Counter[Flow]) -> Counter[str]:
    groups: Counter[str] = Counter()
    for flow, count in waiting.items():
        groups[flow.group] += count
    return groups
