"""The ledger's rules for one customer, written the slow and obvious way: a list of charges, and dates from datetime."""

import calendar
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from math import inf

ONE_DAY = timedelta(days=1)


def period(reset, day):
    if reset == "never":
        return date.min, date.max

    def is_first(d):
        if reset.startswith("monthly"):
            return d.day == min(int(reset.partition(":")[2]), calendar.monthrange(d.year, d.month)[1])
        return reset == "daily" or d.weekday() == 0

    start, end = day, day + ONE_DAY
    while not is_first(start):
        start -= ONE_DAY
    while not is_first(end):
        end += ONE_DAY
    return start, end


@dataclass
class Held:
    amount: int
    day: date
    at: float
    deadline: float
    member: str | None = None
    ended: bool = False


class Account:
    def __init__(self, limit, clock, zone, ttl_s, nano_per_unit):
        self.rule, self.clock, self.zone, self.ttl_s, self.nano_per_unit = limit, clock, zone, ttl_s, nano_per_unit
        self.holds, self.charges, self.grants = [], [], []
        self.override, self.cap_nano = (None, 0), None
        self.overage = 0
        self.member_charges, self.member_limits, self.warnings = [], {}, []

    def today(self):
        return datetime.fromtimestamp(self.clock(), self.zone).date()

    def limit(self):
        value, until = self.override
        return value if value is not None and until > self.clock() else self.rule["value"]

    def is_open(self, hold):
        return not hold.ended and hold.deadline > self.clock()

    def figures(self, day=None, reset=None):
        """Used, held, and the plan's room in the period around `day`."""
        start, end = period(reset or self.rule["reset"], day or self.today())
        charges = [(amount, granted) for when, amount, granted in self.charges if start <= when < end]
        held = sum(hold.amount for hold in self.holds if self.is_open(hold) and start <= hold.day < end)
        room = max(0, self.limit() - sum(amount - granted for amount, granted in charges))
        return sum(amount for amount, _ in charges), held, room

    def granted(self):
        return sum(left for until, left in self.grants if until > self.clock())

    def member_figures(self, member):
        """Used, held and the limit."""
        start, end = period(self.rule["reset"], self.today())
        used = sum(amount for day, who, amount in self.member_charges if who == member and start <= day < end)
        own = [hold for hold in self.holds if hold.member == member and self.is_open(hold)]
        limit = self.member_limits.get(member)
        limit = self.rule.get("per_member") if limit is None else limit
        return used, sum(hold.amount for hold in own if start <= hold.day < end), limit

    def verdict(self, amount, member=None):
        gates = []
        if self.rule["mode"] == "hard":
            _, held, room = self.figures()
            starts = {period(self.rule["reset"], hold.day)[0] for hold in self.holds if self.is_open(hold)}
            earlier = [self.figures(start) for start in starts - {period(self.rule["reset"], self.today())[0]}]
            spare = max(0, self.granted() - sum(max(0, held - room) for _, held, room in earlier))
            gates.append(("limit", amount, room + self.granted(), room + spare - held))
        used, held, limit = self.member_figures(member)
        if member and limit is not None:
            gates.append(("member", amount, max(0, limit - used), max(0, limit - used) - held))
        if self.cap_nano is not None:
            used, held, _ = (each * self.nano_per_unit for each in self.figures(reset="weekly"))
            gates.append(("cap", amount * self.nano_per_unit, self.cap_nano - used, self.cap_nano - used - held))
        denials = [(name, False) for name, need, room, _ in gates if max(1, need) > room]
        denials += [(name, True) for name, need, _, free in gates if max(1, need) > free]
        return denials[0] if denials else True

    def hold(self, amount, member=None):
        self.holds.append(Held(amount, self.today(), self.clock(), self.clock() + self.ttl_s, member))
        return self.holds[-1]

    def settle(self, hold, amount):
        if hold.ended:
            return
        hold.ended = True
        beyond = 0 if self.rule["mode"] == "observe" else max(0, amount - self.figures(hold.day)[2])
        granted = 0
        for grant in sorted(self.grants):
            if grant[0] > hold.at:
                part = min(grant[1], beyond - granted)
                grant[1] -= part
                granted += part
        self.overage += beyond - granted if self.rule["mode"] == "soft" else 0
        self.charges.append((hold.day, amount, granted))
        self.member_charges.append((hold.day, hold.member, amount))
        start, _ = period(self.rule["reset"], hold.day)
        for share in self.rule.get("warn_at", ()):
            if self.figures(hold.day)[0] >= share * self.limit() > 0 and (start, share) not in self.warnings:
                self.warnings.append((start, share))

    def grant(self, amount, for_s):
        # A grant is forgotten a day after it expired.
        self.grants = [grant for grant in self.grants if grant[0] > self.clock() - 86400]
        self.grants.append([self.clock() + (for_s or inf), amount])
