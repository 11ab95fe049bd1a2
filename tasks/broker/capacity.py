"""How much more a worker will take, of whom. It shares out three things: threads, memory, and places at the pacer.

Only a few tasks wait for the pacer in a worker. The backlog stays in the broker, where it costs no thread.
"""

import time
from collections import Counter
from typing import Any, NamedTuple

from tokenpace.tasks.broker.flows import Flow

# By lane: the share of threads and of memory that it leaves to others, and the share of threads that it leaves even if
# its flow is new or quick.
_KEPT = (0.1, 0.15, 0.2)
_KEPT_FROM_ALL = (0.0, 0.05, 0.1)
# One flow may hold this many times what is still free: of memory, and of the threads that are kept back.
_TIMES_FREE = 4
_MOST_WAITING, _MOST_WAITING_BYTES, _BATCH, _MOST_SUSPECTS = 40, 24_000_000, 64, 8
_QUICK_CALL_S, _QUICK_KEPT_S, _MOST_QUICK = 10.0, 30.0, 32
# A crowd that arrives together must not take all the threads that are kept for newcomers.
_NEWCOMER_EVERY_S = 0.2
_FIRST_SNOOZE_S, _LONGEST_SNOOZE_S = 0.1, 4.0
_AVOID_S, _MOST_FLOWS_KEPT = 10.0, 1000
# A message of this many deaths has a worker to itself.
ALONE_AFTER_DEATHS = 3


class Room(NamedTuple):
    """What one fetch may take. Lists have an entry for each lane."""

    slots: int
    lane_slots: list[int]
    lane_bytes: list[int]
    suspect_slots: int
    is_idle: bool
    # How many more may wait for the pacer, in each group and for some flows. `crowded` counts the flows with no room.
    group_limit: int
    group_room: dict[str, int]
    flow_room: dict[str, int]
    crowded: int
    # Threads that are kept back, the flows that may have some, and unless it is too soon, those that are not newcomers.
    spare_slots: list[int]
    quick_flows: dict[str, int]
    running_flows: dict[str, bool] | None
    is_probe: bool = False
    least_urgent_first: bool = False


class _Held(NamedTuple):
    """A flow that was handed back. It starts again with one task, and earns one more with each that passes."""

    allowance: int
    snooze_s: float
    for_budget_at: float | None


class Capacity:
    """Not safe between threads; the inbox's lock guards it."""

    def __init__(self, threads: int, message_bytes: int) -> None:
        self._threads, self._message_bytes = threads, message_bytes
        self._tasks: Counter[Flow | None] = Counter()
        self._bytes: Counter[Flow | None] = Counter()
        self._waiting: Counter[Flow] = Counter()
        self._waiting_bytes: Counter[Flow] = Counter()
        self._held_back: dict[Flow, _Held] = {}
        self._avoided_until: dict[Flow, float] = {}
        self._quick_until: dict[Flow, float] = {}
        self._newcomer_at = 0.0

    def count(self, flow: Flow | None, size: int, change: int) -> None:
        """A message came (1) or went (-1)."""
        _add(self._tasks, flow, change)
        _add(self._bytes, flow, change * size)
        if (
            change > 0
            and flow
            and self._tasks[flow] == 1
            and self._tasks.total() > self._lane_threads(_KEPT)[flow.rank]
        ):
            self._newcomer_at = time.monotonic() + _NEWCOMER_EVERY_S

    def count_waiting(self, flow: Flow, size: int, change: int) -> None:
        _add(self._waiting, flow, change)
        _add(self._waiting_bytes, flow, change * size)

    def waiting_in(self, group: str) -> int:
        return sum(count for flow, count in self._waiting.items() if flow.group == group)

    def ended(self, flow: Flow, call_s: float) -> None:
        self._quick_until.pop(flow, None)
        if call_s < _QUICK_CALL_S:
            _keep(self._quick_until, flow, time.monotonic() + _QUICK_KEPT_S, _MOST_QUICK)

    def hold_back(self, flow: Flow, *, for_budget: bool) -> float:
        """Gives how long the flow should sleep: longer each time that it is handed back with none having passed."""
        flow, now = flow._replace(deaths=0), time.monotonic()
        before = self._held_back.pop(flow, None)
        snooze_s = min(1.5 * before.snooze_s, _LONGEST_SNOOZE_S) if before else 0.0
        held = _Held(1, max(snooze_s, _FIRST_SNOOZE_S), now if for_budget else None)
        _keep(self._held_back, flow, held, _MOST_FLOWS_KEPT)
        return held.snooze_s

    def passed(self, flow: Flow) -> bool:
        """Says whether the flow has more room than before."""
        if (held := self._held_back.pop(flow, None)) and held.allowance < _MOST_WAITING:
            self._held_back[flow] = held._replace(allowance=held.allowance + 1, snooze_s=0.0)
        return held is not None

    def is_held_back(self, flow: Flow) -> bool:
        return flow._replace(deaths=0) in self._held_back

    def avoid(self, flow: Flow) -> None:
        _keep(self._avoided_until, flow._replace(deaths=0), time.monotonic() + _AVOID_S, _MOST_FLOWS_KEPT)

    def blocked_flows(self) -> list[Flow]:
        """Those that are still asleep for their budget, or were a moment ago."""
        now = time.monotonic()
        return [
            flow for flow, held in self._held_back.items() if now - (held.for_budget_at or -1e9) < held.snooze_s + 2
        ]

    @property
    def is_memory_full(self) -> bool:
        return self._bytes.total() >= self._message_bytes * (1 - _KEPT[-1])

    @property
    def is_crowded(self) -> bool:
        """Whether the end of any task could make room for another."""
        return self.is_memory_full or self._tasks.total() >= self._lane_threads(_KEPT)[-1] or any(self._deaths(2))

    def room(self) -> Room:
        now, busy, free_bytes = time.monotonic(), self._tasks.total(), self._message_bytes - self._bytes.total()
        groups: Counter[str] = Counter()
        for flow, count in self._waiting.items():
            groups[flow.group] += count
        # Waiting tasks share a third of the threads, with a share kept for a newcomer.
        group_limit = max(min(self._threads // 3 // (len(groups) + 1), _MOST_WAITING), 2)
        self._avoided_until = {flow: until for flow, until in self._avoided_until.items() if until > now}
        large = (flow for flow in self._tasks if flow and flow.is_large)
        flows = {*self._waiting, *self._held_back, *self._avoided_until, *large}
        flow_room = {flow.name: self._flow_room(flow, free_bytes) for flow in flows}
        lane_slots = [threads - busy for threads in self._lane_threads(_KEPT)]
        free = 0 if any(self._deaths(ALONE_AFTER_DEATHS)) else self._threads - busy
        needs_spare = lane_slots[-1] < _BATCH
        quick = {
            flow: _TIMES_FREE * free - self._tasks[flow] for flow, until in self._quick_until.items() if until > now
        }
        running = (
            {flow.name: True for flow in self._tasks if flow} if needs_spare and now >= self._newcomer_at else None
        )
        return Room(
            slots=min(free, _BATCH),
            lane_slots=lane_slots,
            lane_bytes=[round(free_bytes - kept * self._message_bytes) for kept in _KEPT],
            suspect_slots=_MOST_SUSPECTS - sum(self._deaths(2)),
            is_idle=not busy,
            group_limit=group_limit,
            group_room={group: group_limit - count for group, count in groups.items()},
            flow_room=flow_room,
            crowded=sum(room <= 0 for room in flow_room.values()),
            spare_slots=[threads - busy for threads in self._lane_threads(_KEPT_FROM_ALL)],
            quick_flows={flow.name: min(room, 8) for flow, room in quick.items() if needs_spare and room > 0},
            running_flows=running,
        )

    def _flow_room(self, flow: Flow, free_bytes: int) -> int:
        is_too_large = flow.is_large and self._bytes[flow] >= _TIMES_FREE * free_bytes
        if is_too_large or flow in self._avoided_until or self._waiting_bytes[flow] > _MOST_WAITING_BYTES:
            return 0
        return (held.allowance if (held := self._held_back.get(flow)) else _BATCH + _MOST_WAITING) - self._waiting[flow]

    def _lane_threads(self, kept: tuple[float, ...]) -> list[int]:
        return [self._threads - int(share * self._threads) for share in kept]

    def _deaths(self, at_least: int) -> list[int]:
        return [count for flow, count in self._tasks.items() if flow and flow.deaths >= at_least]


def _add(counts: Counter[Any], key: object, change: int) -> None:
    counts[key] += change
    if not counts[key]:
        del counts[key]


def _keep(table: dict[Flow, Any], flow: Flow, value: object, most: int) -> None:
    table[flow] = value
    if len(table) > most:
        del table[next(iter(table))]
