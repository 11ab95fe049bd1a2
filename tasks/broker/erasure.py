"""Removing one customer's tasks: their messages, wherever they wait, and their results and streams."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import redis

from tokenpace.config import Settings
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.store import Store, literal
from tokenpace.limiter.store.scripts import LuaTable, Script, Step
from tokenpace.tasks.broker import headers
from tokenpace.tasks.broker.canvas import signatures
from tokenpace.tasks.broker.flows import Flow, stock_lists
from tokenpace.tasks.broker.results import CHORD_PARTS, as_stored, result_key

_MESSAGES, _RESULTS = Script(__file__, "erase_messages"), Script(__file__, "results/erase_results")
_REPLACE = Script(__file__, "replace_message")
# For this long, asking for an erased task's result gives an error where it would hang. Every call has ended by then.
_TOLD_S = 86400


def customer_mark(settings: Settings, customer: str) -> str:
    """The customer's digest, which results and streams carry so that an erasure can find them among others."""
    return hashlib.sha256(f"{settings.prefix}\t{customer}".encode()).hexdigest()[:16]


def erased() -> InvalidRequest:
    return InvalidRequest("the task's customer was erased", kind="erased")


def erase_tasks(store: Store, settings: Settings, customer: str, *, dry_run: bool) -> Counter[str]:
    eraser, counts = _TaskEraser(store, settings, customer, dry_run), Counter[str]()
    # A message can move between its flow and a worker during a pass, and a call that has just ended can send another.
    empty_passes = 0
    while empty_passes < 2:
        found = eraser.unsorted() + eraser.leased() + eraser.queued()
        counts["tasks"] += found
        empty_passes = 2 if dry_run else 0 if found else empty_passes + 1
    counts["results"] = eraser.results()
    if not dry_run:
        counts["tasks"] += eraser.links()
        eraser.streams()
        eraser.marked_hashes()
        eraser.chord_parts()
    return counts


class _TaskEraser:
    def __init__(self, store: Store, settings: Settings, customer: str, dry_run: bool) -> None:
        self._store, self._settings, self._customer, self._dry_run = store, settings, customer, dry_run
        self._mark, self._pattern = customer_mark(settings, customer), f"*\n{literal(customer)}\n*"
        self._error = as_stored(erased())

    def queued(self) -> int:
        start, count = self._store.key("queue", "*").removesuffix("*"), 0
        flows = {key.removeprefix(start) for keys in self._store.key_pages(start + self._pattern) for key in keys}
        for flow in filter(self._is_own, flows):
            if self._dry_run:
                with self._store.reachable():
                    count += self._store.redis.llen(start + flow)
            while not self._dry_run and (dropped := self._run(_MESSAGES, flow=flow)["count"]):
                count += dropped
        return count

    def leased(self) -> int:
        leases = {
            lease
            for name in ("queue-leases", "queue-delayed")
            for lease in self._members(self._store.key(name), self._pattern)
        }
        own = [lease for lease in leases if self._is_own(lease.partition(" ")[2])]
        for first in () if self._dry_run else range(0, len(own), 50):
            self._run(_MESSAGES, leases=own[first : first + 50])
        return len(own)

    def unsorted(self) -> int:
        """Erase the customer's unsorted messages.

        A stock Celery app's messages lie in Celery's own lists until a worker sorts them.
        """
        count = 0
        for name in stock_lists(self._settings.prefix):
            # Messages join at the left and leave at the right, so walking from the left can skip none.
            position = 0
            while page := self._range(name, position):
                position += len(page)
                for message in page:
                    if (task := self._own_task(message)) is not None:
                        count += 1
                        if not self._dry_run:
                            position -= self._run(_MESSAGES, list=name, message=message, task=task)["count"]
        return count

    def links(self) -> int:
        """Empty the customer's later tasks in chains and chords that begin with somebody else's."""
        store, index = self._store, self._store.key("queue-carriers", self._mark)
        with store.reachable():
            carriers = store.redis.smembers(index)

        def may_carry(name: str) -> bool:
            customer = (flow := Flow.parse(name)) and flow.customer
            return hashlib.sha1((customer or "").encode(), usedforsecurity=False).hexdigest() in carriers

        lists, start = list(stock_lists(self._settings.prefix)), store.key("queue", "*").removesuffix("*")
        if carriers:
            lists += [key for keys in store.key_pages(f"{start}*") for key in keys if may_carry(key[len(start) :])]
            for name in ("queue-leases", "queue-delayed"):
                leases = (lease for lease in self._members(store.key(name)) if may_carry(lease.partition(" ")[2]))
                lists += [store.key("queue-out", lease) for lease in leases]
        count = 0
        for name in lists:
            for message in self._messages(name):
                if (emptied := self._without_own_links(message)) is not None:
                    count += self._run(_REPLACE, list=name, old=message, new=emptied)["count"]
        with store.reachable():
            store.redis.unlink(index)
        return count

    def results(self) -> int:
        pages = self._store.key_pages(result_key("*"))
        return sum(self._run(_RESULTS, keys=keys, mark=self._mark, dry=self._dry_run)["count"] for keys in pages)

    def streams(self) -> None:
        """Erase the streams of tasks that stored no result."""
        for keys in self._store.key_pages(self._store.key("stream", "*")):
            with self._store.reachable():
                for key in keys:
                    if any(fields.get("mark") == self._mark for _, fields in self._store.redis.xrange(key, count=1)):
                        self._store.redis.unlink(key)

    def marked_hashes(self) -> None:
        """Erase the vectors that are in no result, and the records of when `max_wait` ends."""
        for kind in ("vectors", "vectors-spare", "task-wait"):
            for keys in self._store.key_pages(self._store.key(kind, "*")):
                with self._store.reachable():
                    for key in keys:
                        if self._store.redis.hget(key, "mark") == self._mark:
                            self._store.redis.unlink(key)

    def chord_parts(self) -> None:
        """Erase the customer's parts of chords.

        Until a chord is complete, Celery keeps a second copy of each of its tasks' results.
        """
        for keys in self._store.key_pages(CHORD_PARTS):
            for key in keys:
                with self._store.reachable(), suppress(ValueError, redis.ResponseError):
                    for part in list(self._members(key)):
                        if self._store.redis.hget(self._store.key("call", json.loads(part)[1]), "erased"):
                            self._store.redis.zrem(key, part)

    def _run(self, script: Script, **args: Any) -> LuaTable:
        told = {"result_prefix": result_key(""), "error": json.dumps(self._error), "ttl_s": _TOLD_S}
        return self._store.run(Step(script, told | args, dict))

    def _is_own(self, name: str) -> bool:
        flow = Flow.parse(name)
        return flow is not None and flow.customer == self._customer

    def _own_task(self, message: str) -> str | None:
        with suppress(ValueError, TypeError, LookupError, AttributeError):
            envelope = json.loads(message)
            if json.loads(base64.b64decode(envelope["body"]))[1].get("customer") == self._customer:
                return str(envelope["headers"]["id"])
        return None

    def _without_own_links(self, message: str) -> str | None:
        with suppress(ValueError, TypeError, LookupError, AttributeError):
            envelope = json.loads(message)
            body = json.loads(base64.b64decode(envelope["body"]))
            own = [link for link in signatures([*body[2].values()]) if link["kwargs"].get("customer") == self._customer]
            for link in own:
                link.update(args=["(erased)"], kwargs={}, immutable=True)
                link["options"]["headers"] = {**(link["options"].get("headers") or {}), headers.ERASED: True}
            if own:
                return json.dumps(envelope | {"body": base64.b64encode(json.dumps(body).encode()).decode()})
        return None

    def _messages(self, name: str) -> Iterator[str]:
        position = 0
        while page := self._range(name, position):
            position += len(page)
            yield from page

    def _range(self, name: str, position: int) -> list[str]:
        with self._store.reachable():
            return list(self._store.redis.lrange(name, position, position + 49))

    def _members(self, key: str, pattern: str = "*") -> Iterator[str]:
        with self._store.reachable():
            yield from (member for member, _ in self._store.redis.zscan_iter(key, match=pattern, count=1000))
