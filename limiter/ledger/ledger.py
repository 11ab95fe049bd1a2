"""The ledger: holding room for calls and recording what they used."""

import uuid
from collections.abc import Sequence
from typing import Any

import msgpack

from tokenpace.config import Settings
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.ledger import checks
from tokenpace.limiter.ledger.customers import Customers
from tokenpace.limiter.ledger.events import Events
from tokenpace.limiter.ledger.results import Denial, Hold, Settlement, Totals, UnknownOutcome
from tokenpace.limiter.pricing import CostLine
from tokenpace.limiter.store import Reply, Script, Step, Store, ignore
from tokenpace.limiter.usage import Usage

_RESERVE, _CHECK, _ALLOW, _SETTLE, _RELEASE, _RENEW = (
    Script(__file__, name) for name in ("reserve", "check", "allow", "settle", "release", "renew")
)
_RENEW_BATCH = 2000
# A key of the caller's guards their own retries. Without one, only the store's single retry needs guarding.
_KEYED_ALLOW_S, _UNKEYED_ALLOW_S = 86400, 120


class Ledger(Customers):
    """Steps do no I/O while they are built. Those that decide must follow `account_step` in their chain."""

    def __init__(self, store: Store, settings: Settings) -> None:
        super().__init__(store, settings)
        self._ttl_us = round(settings.hold_ttl * 1e6)
        self.events = Events(store)

    def reserve_step(
        self,
        *,
        hold_id: str,
        model: str | None = None,
        value: int | None = None,
        cold: int | None = None,
        at_least: int | None = None,
        strict_value: int | None = None,
        cost: CostLine | None = None,
        priced_by_usage: bool = True,
    ) -> Step[Hold | Denial]:
        """Hold `strict_value` on a strict limit, else `value`, the prediction, `cold`, or the limit's increment.

        `cold` shrinks to the room that is left, down to `at_least`. Unless the call will be `priced_by_usage`, the
        money held is the larger of `cost` and the credit's overhead cost. A denial stops the chain.
        """
        args: dict[str, Any] = {"id": hold_id, "ttl_us": self._ttl_us, "model": checks.optional_name("model", model)}
        for key, amount in (("value", value), ("cold", cold), ("at_least", at_least), ("strict_value", strict_value)):
            if amount is not None:
                args[key] = checks.amount(key, amount)
        if cost is not None:
            args["line"], args["either_cost"] = cost, not priced_by_usage
        return Step(_RESERVE, args, self._hold_or_denial)

    def check_step(self, *, value: int | None = None, cost: CostLine | None = None) -> Step[Denial | None]:
        args = {"value": checks.optional_amount("value", value), "line": cost, "either_cost": True}
        return Step(_CHECK, args, self._denial)

    def allow_step(
        self,
        value: int,
        *,
        key: str | None = None,
        model: str | None = None,
        cost: CostLine | None = None,
        cost_nano: int | None = None,
    ) -> Step[Denial | None]:
        value = checks.amount("value", value)
        args = {
            "id": uuid.uuid4().hex if key is None else checks.name("key", key),
            "remember_s": _UNKEYED_ALLOW_S if key is None else _KEYED_ALLOW_S,
            "value": value,
            "model": checks.optional_name("model", model),
            "line": cost if cost_nano is None else CostLine(value, cost_nano, 0),
            "either_cost": cost_nano is None,
            "cost": cost_nano,
        }
        return Step(_ALLOW, args, self._denial)

    def settle_step(
        self,
        hold_id: str,
        value: int,
        *,
        usage: Usage | None = None,
        cost_nano: int | None = None,
        estimated: bool = False,
        task_id: str | None = None,
        hold: Hold | None = None,
    ) -> Step[Settlement]:
        """Record `value` and free the hold. Given the `hold` itself, it records even if Redis lost the reserve."""
        args = {"policy": self._policy, "id": hold_id, "value": checks.amount("value", value), "cost": cost_nano}
        if usage is not None:
            args["tokens"] = checks.usage(usage)
        if estimated:
            args["estimated"], args["task_id"] = True, task_id
        if hold is not None:
            args["copy"] = hold.record
        return Step(_SETTLE, args, self._settlement)

    def release_step(self, hold_id: str, *, hold: Hold | None = None) -> Step[bool]:
        """Its result is False if the hold had already ended."""
        return Step(_RELEASE, {"id": hold_id, "copy": hold and hold.record}, bool)

    def decide(self, *steps: Step[Any]) -> Any:
        """Run a chain that ends in a decision, and give it. Overdue holds are never the reason for a denial."""
        *before, last = steps
        raw: Step[Reply] = Step(last.script, last.args, dict)
        while (reply := self._store.chain(*before, raw)[-1]).get("overdue"):
            self.expire_overdue()
        return last.parse(reply)

    def renew(self, hold_ids: Sequence[str]) -> None:
        """Give each hold that is still open a full `hold_ttl` from now."""
        for start in range(0, len(hold_ids), _RENEW_BATCH):
            ids = list(hold_ids[start : start + _RENEW_BATCH])
            self._store.run(Step(_RENEW, {"ids": ids, "ttl_us": self._ttl_us}, ignore))

    def totals(self) -> Totals:
        """Open holds, and the amount that they hold, over all customers."""
        purse = self._purse(None)
        return Totals(purse["open"], purse["units"])

    def unknown_outcomes(self, limit: int = 100) -> list[UnknownOutcome]:
        """The newest of the last thousand estimated charges."""
        with self._store.reachable():
            key = self._store.key("unknown-outcomes")
            packed = self._store.redis.execute_command("LRANGE", key, 0, limit, NEVER_DECODE=True)
        return [UnknownOutcome(**msgpack.unpackb(each)) for each in packed[:limit]]

    def _hold_or_denial(self, reply: Reply) -> Hold | Denial:
        return Hold.from_reply(reply) if "hold" in reply else Denial.from_reply(reply, self._settings.timezone)

    def _denial(self, reply: Reply) -> Denial | None:
        if "before" in reply:
            raise InvalidRequest(f"this key has already recorded {reply['before']:,}; a new charge needs a new key")
        if "lagging" in reply:
            self.events.warn_lagging(*reply["lagging"])
        return Denial.from_reply(reply, self._settings.timezone) if "reason" in reply else None

    def _settlement(self, reply: Reply) -> Settlement:
        if "lagging" in reply:
            self.events.warn_lagging(*reply["lagging"])
        return Settlement(reply.get("state", "repeat"), reply.get("used"), reply.get("cost"))
