"""Which routes the output's answers came by, and what that saved."""

import json
from collections import Counter
from pathlib import Path

from tokenpace.limiter.pricing import BATCH, Pricer, Terms
from tokenpace.limiter.usage import Usage
from tokenpace.tasks.bulk.verdicts import Line

PAID_TWICE = "maybe_paid_twice"


class Savings:
    def __init__(self, pricer: Pricer, output: Path) -> None:
        self._pricer, self._output = pricer, output
        self.count_afresh()

    def count_afresh(self) -> None:
        self.rows = Counter(dict.fromkeys((BATCH, "flex", "standard"), 0))
        self.saved_usd, self.paid_twice = 0.0, 0
        with self._output.open("rb") as file:
            for raw in file:
                if not raw.isspace():
                    self.add(json.loads(raw))

    def add(self, line: Line) -> None:
        self.paid_twice += PAID_TWICE in line
        if "usage" not in line:
            return
        self.rows[tier := line.get("tier", "standard")] += 1
        if tier in (BATCH, "flex"):
            usage = Usage(*(line["usage"][name] for name in Usage._fields))
            full, paid = (self._pricer.cost_nano(line["model"], usage, terms=t) or 0 for t in (Terms(), Terms(tier)))
            self.saved_usd += (full - paid) / 1e9
