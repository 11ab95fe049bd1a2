"""What differs between those who use the gates: how long they wait, and what else they keep in Redis."""

import math
import time
from collections.abc import Sequence
from typing import Any, Literal

from tokenpace.limiter.ledger import Denial
from tokenpace.limiter.pacer import Answer, KindWait
from tokenpace.limiter.scripts import Step

# "back_out" gives back what a call took that will not be sent. "finish" records one that was.
Duty = Literal["back_out", "finish"]


class Caller:
    """This one waits for no other hold, for the quota without end, and not for Redis. Any method may raise to leave."""

    # Whether this process keeps the hold from expiring until the call is finished.
    renews_hold = False
    # By `time.monotonic`, for a call that may have passed the gates before and that an erasure cannot reach.
    began_at: float | None = None

    def first_steps(self) -> Sequence[Step[Any]]:
        """They run before the gates, in the same script."""
        return ()

    def turn_steps(self) -> Sequence[Step[Any]]:
        """They run once the call has its hold and its place among the lane's customers."""
        return ()

    def go_steps(self) -> Sequence[Step[Any]]:
        """They run in the script that lets the call go."""
        return ()

    def back_out_steps(self) -> Sequence[Step[Any]]:
        return ()

    def check(self) -> None:
        """Called twice a second during a wait, so it must not use Redis."""

    def check_before_asking(self) -> None:
        """Called before each question that could let the call go."""

    def kind_wait_s(self, wait: KindWait) -> float:
        """How much longer to wait for the call's kind, which is backing off."""
        return self.quota_wait_s(None)

    def budget_wait_s(self, denial: Denial) -> float:
        """How much longer to wait for the other holds that block the call."""
        return 0.0

    def passed_budget(self) -> None:
        """From here on, the call waits only for the quota."""

    def quota_wait_s(self, answer: Answer | None) -> float:
        """How much longer to wait for the pacer. With no `answer`, others in this process are ahead."""
        return math.inf

    def gives_up_on_redis(self, duty: Duty) -> bool:
        return True


class TimedCaller(Caller):
    """Waits up to `wait_s` for other holds, `timeout_s` for the pacer, and `finish_s` for Redis to record the call."""

    renews_hold = True

    def __init__(self, wait_s: float = 0.0, timeout_s: float | None = None, finish_s: float = 0.0) -> None:
        self._allowed_s = {"budget": wait_s, "quota": math.inf if timeout_s is None else timeout_s, "finish": finish_s}
        self._began_at: dict[str, float] = {}

    def budget_wait_s(self, denial: Denial) -> float:
        return self._left_s("budget")

    def quota_wait_s(self, answer: Answer | None) -> float:
        return self._left_s("quota")

    def gives_up_on_redis(self, duty: Duty) -> bool:
        return duty == "back_out" or self._left_s("finish") <= 0

    def _left_s(self, wait: str) -> float:
        now = time.monotonic()
        return self._allowed_s[wait] - (now - self._began_at.setdefault(wait, now))
