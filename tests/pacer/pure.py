"""The circuit's pure Lua on virtual time, with a small model of the pacer, against the stand-in's meter. No Redis."""

import heapq
import itertools
import math
import random
from collections import Counter, deque
from pathlib import Path

from lupa.lua51 import LuaRuntime

from tokenpace.limiter import pacer
from tokenpace.standin.pool import capacity, phase_at
from tokenpace.standin.quota import Meter

LIBRARIES = Path(pacer.__file__).parent / "lua" / "lib"
_NAMES = ["circuit_advance", "circuit_sent", "circuit_failed", "rate_take", "rate_count", "rate_in_force"]
_NAMES += ["marks_new", "marks_add", "marks_run"]
_SOURCE = "".join(
    (LIBRARIES / f"{name}.lua").read_text() for name in ("marks", "accepted", "rate", "breaker", "circuit")
)
runtime = LuaRuntime(unpack_returned_tuples=True)
lua = runtime.execute(_SOURCE + "return {" + ", ".join(f"{name} = {name}" for name in _NAMES) + "}")

EPOCH, BOOKED_AHEAD_S = 1_800_000_000, 0.4


class Run:
    """A fleet that always has a call to send. `stated` is its tokens for each `window_s`, or None for "auto"."""

    def __init__(self, quota, stated, seconds, *, window_s=60, size=1000, spread=0.0, refusal_s=0.02, seed=0):
        self.quota = quota.model_copy(update={"pool": quota.pool.model_copy(update={"seed": seed})})
        self.accepted, self.sent, self.refused = Counter(), Counter(), Counter()
        dice, self._stated, self._refusal_s = random.Random(seed), stated or math.inf, refusal_s
        self._sizes = (size * dice.lognormvariate(-(spread**2) / 2, spread) for _ in itertools.count())
        self._circuit, self._meter = runtime.table(), Meter()
        pace = 0.994 * self._stated / window_s
        self._limits = runtime.table(stated=pace, window_s=window_s, guard_s=window_s + 0.2, window_sum=0)
        self._window, self._retries, self._events, self._order = deque(), deque(), [], itertools.count()
        self._now = self._next_at = self._booked = 0.0
        self._after(0, self._book, next(self._sizes))
        while self._now < seconds:
            self._now, _, action, args = heapq.heappop(self._events)
            while self._window and self._window[0][0] < self._now - window_s - 0.2:
                self._limits.window_sum -= self._window.popleft()[1]
            lua.circuit_advance(self._circuit, self._limits, self._now_us)
            action(*args)

    def used(self, start, end):
        return sum(self.accepted[second] for second in range(start, end)) / capacity(self.quota.pool, start, end)

    def refused_beyond_chance(self, start, end):
        seconds = range(start, end)
        by_chance = sum(self.sent[second] * phase_at(self.quota.pool, second).refused_share for second in seconds)
        return (sum(self.refused[second] for second in seconds) - by_chance) / self.calls(start, end)

    def calls(self, start, end):
        return sum(self.sent[second] for second in range(start, end))

    @property
    def _now_us(self):
        return (EPOCH + self._now) * 1e6

    @property
    def _paused_s(self):
        return self._circuit.pause and max(self._circuit.pause.until_us - self._now_us, 0) / 1e6

    def _after(self, seconds, action, *args):
        heapq.heappush(self._events, (self._now + seconds, next(self._order), action, args))

    def _book(self, tokens):
        control, start = self._circuit.control, max(self._next_at, self._now)
        cap = (control.window_cap or math.inf) * self._limits.guard_s
        is_full = self._limits.window_sum + self._booked + tokens > min(self._stated, cap)
        if wait_s := self._paused_s or max(start - self._now - BOOKED_AHEAD_S, 0) or 0.05 * is_full:
            self._after(min(wait_s, 0.5) + 0.01, self._book, tokens)
            return
        paced, drain_s = lua.rate_take(control, tokens)
        self._next_at = max(self._next_at, start - 0.25) + paced / lua.rate_in_force(control, self._limits) + drain_s
        self._booked += tokens
        self._after(start - self._now, self._send, tokens)
        self._after(0.001, self._book, self._retries.popleft() if self._retries else next(self._sizes))

    def _send(self, tokens):
        self._booked -= tokens
        if self._paused_s:
            return
        call, second = lua.circuit_sent(self._circuit, self._limits, tokens, self._now_us), int(self._now)
        self.sent[second] += 1
        if excess := self._meter.admit(self.quota, EPOCH + self._now, tokens, 0):
            self.refused[second] += 1
            self._after(self._refusal_s, self._fail, call, 503 if excess.kind == "unavailable" else 429)
        else:
            self.accepted[second] += tokens
            self._window.append((self._now, tokens))
            self._limits.window_sum += tokens

    def _fail(self, call, status):
        fault = runtime.table(reason="busy", status=status, gap_us=2e5, longest_gap_us=5e6, is_load=True)
        lua.rate_count(self._circuit.control, call.at_us / 1e6, -call.tokens)
        lua.circuit_failed(self._circuit, self._limits, call, fault, self._now_us)
        self._after(0.25, self._retries.append, call.tokens)
