"""A saturated fleet on a simulated clock: the real scripts, against a judge that shares no code with them."""

import heapq
import itertools
import random
import statistics
from collections import Counter, deque

from tokenpace.limiter.pacer import Booking, Pacer, Pushback, QuotaId, Suspects
from tokenpace.limiter.store import Store
from tokenpace.limiter.usage import Usage

QUOTA = QuotaId("m", "developer")


class Simulation:
    def __init__(self, settings, clock, true_tpm, *, latency_s=2.0, refusal=None, jitter_s=0.0):
        self.clock, self.began, self.true_tpm, self.latency_s = clock, clock.now, true_tpm, latency_s
        self.store = Store(settings, clock=clock)
        self.pacer = Pacer(self.store, settings)
        self.jitter_s, self._dice = jitter_s, random.Random(0)
        self.refusal = refusal or Pushback("load", "busy", status=429)
        self._retries, self._breakers = deque(), {}
        self.accepted, self.refused, self.waits = [], [], []
        self._window, self._in_window, self._events, self._order = deque(), 0, [], itertools.count()

    def run(self, calls, seconds, workers=2):
        """`calls` yields (estimate, cautious, true count) without end."""
        for _ in range(workers):
            self._after(0, self._take, calls)
        while self._events[0][0] < self.began + seconds:
            self.clock.now, _, action, args = heapq.heappop(self._events)
            action(*args)
        return self

    def used(self, start, end):
        return sum(n for at, n in self.accepted if start <= at < end) / (self.true_tpm * (end - start) / 60)

    def roughness(self, end, start=0):
        bins = Counter()
        for at, n in self.accepted:
            bins[int(at // 5)] += n
        totals = [bins[i] for i in range(start // 5, end // 5)]
        return statistics.pstdev(totals) / statistics.mean(totals)

    def _after(self, seconds, action, *args):
        heapq.heappush(self._events, (self.clock.now + seconds, next(self._order), action, args))

    def _take(self, calls):
        *sizes, true, breaker = self._retries.popleft() if self._retries else (*next(calls), None)
        self._breakers[(booking := Booking(QUOTA, *sizes)).id] = breaker
        self._ask(calls, booking, true, self.clock.now)

    def _book(self, booking, since):
        step = self.pacer.book_step(booking)
        step.args["waited_us"] = round((self.clock.now - since) * 1e6)
        return self.store.run(step)

    def _ask(self, calls, booking, true, since):
        answer = self._book(booking, since)
        if answer.verdict in ("go", "booked"):
            self.waits.append(self.clock.now - since)
            self._after(answer.wait_s, self._send, booking, true)
            self._after(0.001, self._take, calls)
        else:
            self._after(min(answer.wait_s, 0.5) + 0.01, self._ask, calls, booking, true, since)

    def _send(self, booking, true):
        if self._book(booking, self.clock.now).verdict != "go":
            self.store.run(self.pacer.cancel_step(booking))
            return
        self._after(self._dice.uniform(0, self.jitter_s), self._arrive, booking, true)

    def _arrive(self, booking, true):
        at = self.clock.now - self.began
        while self._window and self._window[0][0] <= at - 60:
            self._in_window -= self._window.popleft()[1]
        if self._in_window + true > self.true_tpm:
            self.refused.append(at)
            self._after(0.05, self._refuse, booking, true)
        else:
            self._window.append((at, true))
            self._in_window += true
            self.accepted.append((at, true))
            self._after(self.latency_s, self.store.run, self.pacer.correct_step(booking, Usage(true)))

    def _refuse(self, booking, true):
        """As a worker does: tell the pacer, and try again later."""
        blame = self.store.run(self.pacer.blame_step(booking, self.refusal, Suspects(task=self._breakers[booking.id])))
        self._after(blame.retry_in_s, self._retries.append, (booking.tokens, booking.cautious, true, blame.task))
