"""Seeded random operations, with the Lua compared to tests/ledger/model.py after each."""

import random
from collections import Counter
from math import inf
from zoneinfo import ZoneInfo

import pytest

from tests.ledger.conftest import events
from tests.ledger.model import Account, period

HOUR, DAY = 3600, 86400
ZONE, TTL_S, NANO_PER_UNIT = "America/New_York", 8 * HOUR, 8000
LIMITS = {
    "day": {"value": 600, "reset": "daily", "mode": "hard"},
    "week": {"value": 1500, "reset": "weekly", "mode": "hard"},
    "month": {"value": 3000, "reset": "monthly:31", "mode": "hard"},
    "ever": {"value": 6000, "reset": "never", "mode": "hard"},
    "soft": {"value": 500, "reset": "weekly", "mode": "soft"},
    "watch": {"value": 100, "reset": "monthly:10", "mode": "observe"},
}


class Machine:
    def __init__(self, limiter, clock, rng):
        self.limiter, self.clock, self.rng = limiter, clock, rng
        self.accounts = {
            name: Account(LIMITS["day"], clock, ZoneInfo(ZONE), TTL_S, NANO_PER_UNIT) for name in ("a", "a:{b}")
        }
        self.holds, self.seen = [], Counter()

    def decided(self, account, amount, outcome):
        verdict = True if outcome else (outcome.reason, outcome.blocked)
        assert verdict == account.verdict(amount)
        self.seen[verdict] += 1
        return bool(outcome)

    def amount(self, name):
        # Often exactly what is left, or one more, since that is where a mistake would show.
        left = self.limiter.balance(name).left
        return self.rng.choice([0, left, left + 1, *(self.rng.randrange(400) for _ in range(6))])

    def reserve(self, name, account):
        amount = self.amount(name)
        self.decided(account, amount, self.limiter.check(name, "chat", amount))
        if self.decided(account, amount, hold := self.limiter.admit(name, "chat", amount)):
            self.holds.append((account, hold, account.hold(amount)))

    def allow(self, name, account):
        amount, key = self.amount(name), str(self.rng.random())
        if self.decided(account, amount, self.limiter.allow(name, "chat", amount, key=key)):
            account.settle(account.hold(amount), amount)
            assert self.limiter.allow(name, "chat", amount, key=key)

    def end(self, *_):
        # An expired hold's record is kept for thirty days.
        recent = [each for each in self.holds[-8:] if self.clock.now - each[2].at < 30 * DAY]
        if not recent:
            return
        account, hold, twin = self.rng.choice(recent)
        action = self.rng.choice(["settle", "settle", "settle", "release", "renew"])
        if action == "settle":
            amount = self.rng.randrange(2 * min(hold.amount, 400) + 1)
            expected = "repeat" if twin.ended else "open" if account.is_open(twin) else "expired"
            assert self.limiter.settle(hold, amount).state == expected
            self.seen[expected] += 1
            account.settle(twin, amount)
        elif action == "release":
            assert self.limiter.release(hold) != twin.ended
            twin.ended = True
        else:
            self.limiter.renew(hold)
            twin.deadline = self.clock.now + TTL_S if account.is_open(twin) else twin.deadline

    def wait(self, *_):
        self.clock.advance(self.rng.choice([1, HOUR, 5 * HOUR, 7 * HOUR, TTL_S, DAY, 6 * DAY]))

    def change(self, name, account):
        rng, limiter = self.rng, self.limiter
        what, for_s = rng.choice(["plan", "plan", "grant", "limit", "cap"]), rng.choice([None, 6 * HOUR, 3 * DAY])
        if what == "plan":
            limiter.set_plan(name, plan := rng.choice(list(LIMITS)))
            account.rule = LIMITS[plan]
        elif what == "grant":
            limiter.grant(name, "chat", amount := rng.randrange(1, 700), expires_in=for_s)
            account.grant(amount, for_s)
        elif what == "limit":
            limiter.set_limit(name, "chat", value := rng.choice([None, 0, 300, 2000]), expires_in=for_s)
            account.override = value, self.clock.now + (for_s or inf)
        else:
            limiter.set_cap(name, usd := rng.choice([None, 0.004, 0.01]), reset="weekly")
            account.cap_nano = usd and round(usd * 1e9)

    def compare(self):
        for name, account in self.accounts.items():
            balance = self.limiter.balance(name)
            assert (balance.used, balance.held) == account.figures()[:2]
            assert (balance.limit, balance.granted) == (account.limit(), account.granted())
        amounts = [twin.amount for account, _, twin in self.holds if account.is_open(twin)]
        assert self.limiter.ledger.totals() == (len(amounts), sum(amounts))

    def compare_events_and_export(self):
        stream = events(self.limiter)
        for name, account in self.accounts.items():
            own = [event for event in stream if event.customer == name]
            changes = [event.data for event in own if event.type == "meter-changed"]
            charges = [(day.isoformat(), amount, granted) for day, amount, granted in account.charges]
            assert [(each["day"], each["amount"], each["granted"]) for each in changes] == charges
            start, _ = period(account.rule["reset"], account.today())
            assert sum(each["amount"] for each in changes if each["day"] >= str(start)) == self.limiter.value(name)
            assert sum(event.data["amount"] for event in own if event.type == "meter-overage") == account.overage
            [row] = self.limiter.export(name, by="total")
            assert (row.used, row.overage) == (sum(each["amount"] for each in changes), account.overage)
            assert row.cost_usd * 10**9 == row.used * NANO_PER_UNIT


@pytest.mark.parametrize("seed", range(6))
def test_the_ledger_agrees_with_the_model(make_limiter, clock, seed):
    plans = {
        name: {"default": name == "day", "entitlements": {"chat": {"limit": limit | {"credit": "token"}}}}
        for name, limit in LIMITS.items()
    }
    credits = {"token": {"price": 0.00002, "overhead_cost": NANO_PER_UNIT / 1e9}}
    rng = random.Random(seed)
    machine = Machine(make_limiter(plans=plans, credits=credits, timezone=ZONE, hold_ttl=TTL_S), clock, rng)
    operations = [machine.reserve, machine.allow, machine.end, machine.wait, machine.change]
    for operation in rng.choices(operations, [6, 1, 6, 2, 2], k=700):
        operation(*rng.choice(list(machine.accounts.items())))
        machine.compare()
    machine.compare_events_and_export()
    assert {True, ("limit", True), ("limit", False), "open", "expired", "repeat"} <= set(machine.seen)
