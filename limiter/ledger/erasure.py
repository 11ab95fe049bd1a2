"""Taking one customer out of the ledger. The deployment's totals stay as they were."""

from collections import Counter
from decimal import Decimal
from typing import Any

from tokenpace.config import Settings
from tokenpace.limiter.ledger.policy import lua_policy
from tokenpace.limiter.scripts import LuaTable, Script, Step
from tokenpace.limiter.store import Store, literal

_BOOKS, _HOLDS, _ROWS = (Script(__file__, f"erase_{name}") for name in ("books", "holds", "rows"))
_EVENTS_BATCH = 2000


class BookEraser:
    def __init__(self, store: Store, settings: Settings, customer: str, *, dry_run: bool) -> None:
        self._store, self._customer, self._dry_run = store, customer, dry_run
        self._policy = lua_policy(settings)

    def erase(self, *, keep_usage: bool) -> Counter[str]:
        start = self._store.key("hold", "*").removesuffix("*")
        for keys in () if self._dry_run else self._store.key_pages(f"{start}*"):
            self._run(_HOLDS, ids=[key.removeprefix(start) for key in keys])
        members = self._store.hash_pages(self._store.key("members", self._customer))
        counts = Counter(members=len({field.partition(b"\t")[0] for page in members for field in page}))
        counts += Counter(self._run(_BOOKS, dry=self._dry_run))
        if not keep_usage:
            counts["usage_rows"] = self._erase_rows()
        return counts + self._erase_events()

    def _run(self, script: Script, **args: Any) -> LuaTable:
        return self._store.run(Step(script, {"policy": self._policy, "customer": self._customer, **args}, dict))

    def _erase_rows(self) -> int:
        with self._store.reachable():
            days = self._store.redis.zrange(self._store.key("usage"), 0, -1)
        count = 0
        for day in days:
            for page in self._store.hash_pages(self._store.key("usage", day), f"{literal(self._customer)}\t*"):
                count += len(page)
                if page and not self._dry_run:
                    self._run(_ROWS, day=day, fields=[field.decode() for field in page])
        return count

    def _erase_events(self) -> Counter[str]:
        """Those that every consumer has read."""
        key, client, counts = self._store.key("events"), self._store.redis, Counter[str]()
        with self._store.reachable():
            cursors = client.hvals(self._store.key("events:consumers"))
            read_up_to = min((int(cursor.partition(" ")[0]) for cursor in cursors), default=float("inf"))
            after, [(last, _)] = "-", client.xrevrange(key, count=1) or [("0", None)]
            while entries := client.xrange(key, after, last, count=_EVENTS_BATCH):
                own = [entry for entry in entries if entry[1]["customer"] == self._customer]
                read = [entry_id for entry_id, fields in own if Decimal(fields["seq"]) <= read_up_to]
                counts += Counter(events=len(read), unread_events=len(own) - len(read))
                if read and not self._dry_run:
                    client.xdel(key, *read)
                after = f"({entries[-1][0]}"
        return counts
