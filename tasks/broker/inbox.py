"""The messages that one worker holds: fetching them, renewing their leases, and letting them go."""

import itertools
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenpace.config import Settings
from tokenpace.gemini.health import ProcessHealth
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.ledger.policy import policy_digest
from tokenpace.limiter.pacer import quota_of
from tokenpace.limiter.scripts import Script, Step, ignore
from tokenpace.limiter.store import Store, retry_while_away
from tokenpace.tasks.broker.capacity import Capacity, Room
from tokenpace.tasks.broker.flows import Flow, stock_lists
from tokenpace.tasks.broker.record import WAITING_KEPT_S

_FETCH, _ACK, _HAND_BACK, _HEARTBEAT = (Script(__file__, name) for name in ("fetch", "ack", "hand_back", "heartbeat"))
_WAKE, _RESCORE = Script(__file__, "wake"), Script(__file__, "rescore")
_REPORT_S = 6
# With more tasks than this, and threads to spare, the ends of calls are worth gathering into batches.
_BUSY = 48
# How long the worker's report says why it left a task to others, and how many reasons it gives.
_UNKNOWN_SHOWN_S, _MOST_UNKNOWN = 25.0, 3

Stage = Literal["waiting", "calling", "other"]


@dataclass
class Delivery:
    """One message in this worker. The lease is its proof of ownership in Redis."""

    lease: str
    flow: Flow | None
    size: int
    # It tries out a worker that has taken itself out.
    is_probe: bool = False
    stage: Stage = "other"
    begun: bool = False
    # Its lease has ended: another worker took it over, or its customer was erased.
    is_lost: bool = False
    taken_at: float = field(default_factory=time.monotonic)
    called_at: float | None = None
    # Of an `infer` task. They are kept from Celery, which would hold two more copies.
    arguments: tuple[list[Any], dict[str, Any]] | None = None
    # Celery will give its result to another task.
    has_next: bool = False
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

    def rescore_step(self) -> Step[None]:
        assert self.flow is not None
        return Step(_RESCORE, {"flow": self.flow.name, "bytes": self.size}, ignore)


class Inbox:
    def __init__(
        self, store: Store, settings: Settings, health: ProcessHealth, *, threads: int, message_bytes: int
    ) -> None:
        self.id = uuid.uuid4().hex[:12]
        self.closing = threading.Event()
        self.health = health
        # While unread results fill Redis, more answers would have nowhere to go.
        self.is_redis_full = False
        # An idle worker blocks on these lists: its own, and the fleet's.
        self.wake_keys = [store.key("queue-bell", self.id), store.key("queue-bell")]
        self._store, self._threads = store, threads
        self._endpoint, self._models = settings.gemini.name, list(settings.models)
        # For each model, the quotas that could serve it. The first keeps the order of its customers.
        self._quotas = {
            name: [
                quota_of(settings.at(label), model)
                for model in (name, *table.fallback)
                for label in settings.endpoints_of(model)
            ]
            for name, table in settings.models.items()
        }
        self._policy = self._newest_policy = policy_version(settings)
        self._lease_us = round(settings.worker.recover_after * 1e6)
        self._queues: list[str] = []
        # Whether only workers of this endpoint serve those queues. Otherwise a task that names none is left to wait.
        self._is_only_endpoint = False
        self._batches = itertools.count()
        self._lock = threading.Lock()
        self._deliveries: dict[str, Delivery] = {}
        self._capacity = Capacity(threads, message_bytes)
        # The last fetch left these groups at their limit: each with the count at which to fetch again.
        self._wake_at: dict[str, int] = {}
        self._was_crowded = False
        self._unknown_at: dict[str, float] = {}
        store.batcher.is_busy = lambda: len(self._deliveries) > _BUSY and not self._capacity.is_crowded

    def fetch(self, queues: list[str]) -> list[tuple[Delivery, str]]:
        self._queues = list(queues)
        with self._lock:
            room, self._was_crowded = self._room(), self._capacity.is_crowded
        if room.slots <= 0 or self.closing.is_set() or self.is_redis_full:
            return []
        args = {
            **room._asdict(),
            "worker": self.id,
            "batch": f"{self.id}-{next(self._batches)}",
            "lease_us": self._lease_us,
            "endpoint": self._endpoint,
            "is_only_endpoint": self._is_only_endpoint,
            "queues": dict.fromkeys(queues, True),
            "models": self._quotas,
            "stock": [name for queue in queues for name in stock_lists(queue)],
        }
        fetched = [
            (Delivery(lease, Flow.parse(lease.partition(" ")[2]), len(text), room.is_probe), text)
            for lease, text in self._store.run(Step(_FETCH, args, dict))["messages"]
        ]
        left = Counter(room.group_room)
        with self._lock:
            for delivery, _ in fetched:
                self._deliveries[delivery.tag] = delivery
                self._capacity.count(delivery.flow, delivery.size, 1)
                if delivery.flow:
                    self._enter(delivery, "waiting")
                    left[delivery.flow.group] = left.get(delivery.flow.group, room.group_limit) - 1
            self._wake_at = {group: room.group_limit // 2 for group, places in left.items() if places <= 0}
            self._was_crowded |= self._capacity.is_crowded
            # Tasks that stopped waiting during the fetch may already have made room for another.
            wake = any(self._capacity.waiting_in(group) <= mark for group, mark in self._wake_at.items())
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
        with self._lock:
            has_more_room = delivery.flow is not None and self._capacity.passed(delivery.flow)
        if has_more_room:
            self._wake_fetcher()

    def hold_back(self, delivery: Delivery, *, for_budget: bool) -> float:
        """Take the task's flow one at a time for now. Gives how long it should sleep."""
        with self._lock:
            return self._capacity.hold_back(delivery.flow, for_budget=for_budget) if delivery.flow else 1.0

    def leave_to_others(self, delivery: Delivery, why: str, *, whole_flow: bool) -> None:
        with self._lock:
            self._unknown_at.pop(why, None)
            self._unknown_at = dict([*self._unknown_at.items(), (why, time.monotonic())][-_MOST_UNKNOWN:])
            if whole_flow and delivery.flow:
                self._capacity.avoid(delivery.flow)

    def has_older_policy(self, senders: object) -> bool:
        """Whether the sender's file, or another worker's, is newer than this worker's and has other plans."""
        own_digest, own_written_at = self._policy
        versions = [self._newest_policy, *([senders] if isinstance(senders, list) else [])]
        return any(digest != own_digest and written_at > own_written_at for digest, written_at in versions)

    def ack(self, delivery: Delivery) -> None:
        with self._lock:
            frees_budget = delivery.flow is not None and self._capacity.is_held_back(delivery.flow)
            if delivery.flow and delivery.called_at is not None:
                self._capacity.ended(delivery.flow, time.monotonic() - delivery.called_at)
        self._close(delivery, _ACK, {"frees_budget": frees_budget}, delivery.on_ack, wake=frees_budget)

    def hand_back(
        self,
        delivery: Delivery,
        *,
        delay_s: float = 0,
        snooze_s: float = 0,
        flow: Flow | None = None,
        task: str | None = None,
    ) -> None:
        """`flow` and `task` are for a message that has just been sorted."""
        args = {
            "delay_us": round(delay_s * 1e6) or None,
            "snooze_us": round(snooze_s * 1e6) or None,
            "flow": flow and flow.name,
            "task": task,
            "ttl_s": WAITING_KEPT_S,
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
            if self._deliveries.pop(delivery.tag, None):
                self._capacity.count(delivery.flow, delivery.size, -1)
            delivery.arguments = None
            wake, self._was_crowded = self._enter(delivery, "other") or self._was_crowded, False
            return wake

    def heartbeat(self, name: str | None, *, recover: bool) -> int:
        """Renew every lease and report under `name` (None to leave). Returns how many messages were recovered."""
        queues = self._queues
        with self._lock:
            leases, report = [delivery.lease for delivery in self._deliveries.values()], self._report(queues)
        args = {
            "worker": self.id,
            "endpoint": self._endpoint,
            "leases": leases,
            "lease_us": self._lease_us,
            "report": {"name": name, **report} if name else None,
            "report_us": _REPORT_S * 10**6,
            "recover": recover,
        }
        reply = self._store.run(Step(_HEARTBEAT, args, dict))
        for lease in reply["lost"]:
            if delivery := self.find(lease.partition(" ")[0]):
                delivery.is_lost = True
        self._is_only_endpoint = bool(queues) and set(queues).isdisjoint(reply["shared_queues"])
        self.health.hear_of_peers(has_healthy_peer=bool(reply.get("has_healthy_peer")))
        self._newest_policy = reply.get("policy", self._policy)
        return int(reply["recovered"])

    def _room(self) -> Room:
        room = self._capacity.room()
        if not self.health.is_out:
            return room
        is_probing = any(delivery.is_probe for delivery in self._deliveries.values())
        slots = min(room.slots, 1 if self.health.is_probe_due and not is_probing else 0)
        return room._replace(slots=slots, is_probe=True, least_urgent_first=self.health.fails_slowly)

    def _report(self, queues: list[str]) -> dict[str, Any]:
        deliveries, since = self._deliveries.values(), time.monotonic() - _UNKNOWN_SHOWN_S
        return {
            "threads": self._threads,
            "busy": len(deliveries),
            "waiting": dict(Counter(d.flow.model for d in deliveries if d.flow and d.stage == "waiting")),
            "calling": dict(Counter(d.flow.model for d in deliveries if d.flow and d.stage == "calling")),
            "blocked": dict(Counter(flow.model for flow in self._capacity.blocked_flows())),
            "endpoint": self._endpoint,
            "queues": queues,
            "models": self._models,
            "policy": self._policy,
            "fault": self.health.fault,
            "is_out": self.health.is_out,
            "unknown": [why for why, at in self._unknown_at.items() if at > since],
            "is_memory_full": self._capacity.is_memory_full,
        }

    def _close(
        self, delivery: Delivery, script: Script, args: dict[str, Any], also: Step[None] | None, *, wake: bool = False
    ) -> None:
        if delivery.tag not in self._deliveries:
            return
        # The lease is forgotten first, so that the fetch which this wakes finds the room. It has most of its time left.
        woken = self.id if self.forget(delivery) or wake else None
        steps = [
            Step(script, {**args, "lease": delivery.lease, "wake": woken}, ignore),
            *([also.optional()] if also else []),
        ]
        # A worker that is stopping need not wait for Redis: the lease lapses, and the message returns by itself.
        with suppress(RedisUnavailable):
            retry_while_away(lambda: self._store.chain(*steps, can_wait=True), gives_up=self.closing.is_set)

    def _wake_fetcher(self) -> None:
        # If this fails, the next fetch is still only a fraction of a second away.
        with suppress(RedisUnavailable):
            self._store.run(Step(_WAKE, {"worker": self.id}, ignore))

    def _enter(self, delivery: Delivery, stage: Stage) -> bool:
        """Change the stage, and say whether that makes room worth a fetch."""
        flow, before, delivery.stage = delivery.flow, delivery.stage, stage
        if stage == "calling":
            delivery.called_at = time.monotonic()
        if flow is None or not (change := (stage == "waiting") - (before == "waiting")):
            return False
        self._capacity.count_waiting(flow, delivery.size, change)
        if flow.group not in self._wake_at or self._capacity.waiting_in(flow.group) > self._wake_at[flow.group]:
            return False
        del self._wake_at[flow.group]
        return True


def policy_version(settings: Settings) -> list[Any]:
    return [policy_digest(settings), settings.written_at]
