"""A model's routes as one process sees them, and which of them a call should take."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tokenpace.calls.routing.account import Account
from tokenpace.calls.routing.health import Health
from tokenpace.limiter.admission import Gates
from tokenpace.limiter.pacer import LANES, Outlook, PacerControl, PacerView, quota_of

# The pacer books this far ahead for each lane (see book.lua). A call that waits longer is in a queue.
_AT_ONCE_S = (0.6, 0.4, 0.2)
# A short burst stays on the endpoint that is preferred.
_SHORT_WAIT_S, _SHORT_QUEUE = 1.0, 8
# Up to this share of the quota, an interactive call borrows from the pace (see pacer_borrow.lua).
_BORROWS = 0.02
_FRESH_S = 0.1
_SILENCE_S, _FIRST_OPEN_S, _LONGEST_OPEN_S = 0.5, 1.0, 15.0
_SHEDDING_S = 15.0
# A route is quiet when this many calls have left since its last reply, and the last of them is long overdue.
_QUIET_CALLS, _LEAST_QUIET_S, _QUIET_TIMES_SLOWEST = 2, 1.0, 2.0
# These keep calls from a route that is full or slow, or that somebody wants stopped. The model is not down for that.
_NOT_DOWN = {"operator", "minute_quota", "busy", "spend_rate", "quiet"}


class EndpointClient(NamedTuple):
    """What one process's calls to one endpoint share. Its gates have that endpoint's view of the settings."""

    gates: Gates
    account: Account
    health: Health


class Need(NamedTuple):
    """What a call needs of a route: its expected input, and its lane's rank."""

    tokens: int
    rank: int


class Route:
    """One model at one endpoint, with a circuit breaker that keeps this process's calls away while it fails."""

    # Set by `Router.look`.
    outlook: Outlook

    def __init__(self, client: EndpointClient, model: str) -> None:
        self.client, self.model, self.gates, self.settings = client, model, client.gates, client.gates.settings
        self.endpoint, self.name = self.settings.gemini, self.settings.route_name(model)
        self.quota, self._now = quota_of(self.settings, model), self.gates.store.monotonic
        # Until then, calls go by their estimates, because a count has just failed.
        self.counts_rest_until = -math.inf
        # For each lane, the calls that chose this route and have yet to start: how many, and the quota's time for them.
        self._queued, self._queued_s = [0] * len(LANES), [0.0] * len(LANES)
        self._failures, self._failed_for = 0, ""
        self._answered_at = self._open_until = 0.0
        self._open_s, self._shed_at = _FIRST_OPEN_S, -math.inf
        # How long the slowest of its recent answers took, the calls sent since the last, and when those are overdue.
        self._slowest_s, self._unanswered, self._quiet_at = math.inf, 0, math.inf

    @property
    def tpm(self) -> int:
        """The token limit in force when this process last asked."""
        return self.gates.pacer.tpm_seen[self.quota]

    async def view(self) -> PacerView:
        return await self.gates.store.arun(PacerControl(self.gates.store, self.settings).view_step(self.model))

    @property
    def is_available(self) -> bool:
        return self.outlook.stopped is None and self._now() >= self._open_until

    @property
    def is_down(self) -> bool:
        return not self.is_available and (self.outlook.stopped or self._failed_for) not in _NOT_DOWN

    @property
    def is_shedding_flex(self) -> bool:
        return self._now() - self._shed_at < _SHEDDING_S

    def shed_flex(self) -> None:
        self._shed_at = self._now()

    def duration_s(self, tokens: float) -> float:
        """How much of the quota's time a call of this size takes."""
        outlook = self.outlook
        return outlook.window_s / outlook.factor * max(tokens / outlook.tpm, 1 / outlook.rpm if outlook.rpm else 0)

    def wait_s(self, need: Need, *, is_first: bool = False) -> float:
        """About how long a call would wait. `is_first` leaves out this process's other calls."""
        outlook = self.outlook
        borrows = need.rank == 0 and need.tokens <= _BORROWS * outlook.tpm and outlook.stopped is None
        for_room_s = self.duration_s(need.tokens - outlook.room) if need.tokens > outlook.room else 0
        ahead_s = 0 if is_first else sum(self._queued_s[: need.rank + 1])
        return max(0 if borrows else outlook.wait_s, for_room_s) + ahead_s

    def has_room(self, need: Need) -> bool:
        is_short = sum(self._queued[: need.rank + 1]) < _SHORT_QUEUE
        return self.wait_s(need) <= (_SHORT_WAIT_S if is_short else _AT_ONCE_S[need.rank])

    def count(self, need: Need, seconds: float, change: int) -> None:
        """Note that a call joined (1) or left (-1) this process's queue for the route."""
        self._queued[need.rank] += change
        self._queued_s[need.rank] = self._queued_s[need.rank] + change * seconds if self._queued[need.rank] else 0.0

    def taken(self) -> None:
        """Note that a call chose this route. If the breaker was open, it is the probe, and others keep away."""
        if self._open_until:
            self._open_until = self._now() + self._open_s

    def sent(self) -> None:
        """Note that a request left. Silence opens the breaker too, since calls would fail only at `call_timeout`."""
        now, self._unanswered = self._now(), self._unanswered + 1
        if self._unanswered == _QUIET_CALLS:
            self._quiet_at = now + max(_LEAST_QUIET_S, _QUIET_TIMES_SLOWEST * self._slowest_s)
        elif now >= self._quiet_at:
            self._failed_for = self._failed_for if self._failures else "quiet"
            self._open_breaker(now)

    def answered(self, took_s: float | None) -> None:
        """`took_s` is None for a call that says nothing of how long others take."""
        if took_s is not None:
            self._slowest_s = took_s if self._slowest_s == math.inf else max(took_s, 0.9 * self._slowest_s)
        self._unanswered, self._quiet_at = 0, math.inf
        self._failures, self._answered_at, self._open_until, self._open_s = 0, self._now(), 0.0, _FIRST_OPEN_S

    def failed(self, kind: str, *, is_certain: bool) -> None:
        """Note a failure. One may be the call's own fault, but two with no recent answer open the breaker."""
        now, self._failures, self._failed_for = self._now(), self._failures + 1, kind
        self._unanswered, self._quiet_at = 0, math.inf
        if is_certain or (self._failures > 1 and now - self._answered_at > _SILENCE_S):
            self._open_breaker(now)

    def _open_breaker(self, now: float) -> None:
        if self._open_until:
            self._open_s = min(1.5 * self._open_s, _LONGEST_OPEN_S)
        self._open_until = now + self._open_s


class Router:
    """`own` are the asked model's routes, and `fallbacks` those of its fallback models, in order of preference."""

    def __init__(self, own: list[Route], fallbacks: list[Route]) -> None:
        self.own, self.routes = own, own + fallbacks
        self._store, self._looked_at = own[0].gates.store, -math.inf

    async def look(self, *, anew: bool = False) -> None:
        """Read the quotas from Redis, unless that was only just done."""
        if anew or self._store.monotonic() - self._looked_at > _FRESH_S:
            if self._looked_at > -math.inf:
                # Other calls go by the last reading meanwhile.
                self._looked_at = self._store.monotonic()
            steps = [route.gates.pacer.outlook_step(route.quota) for route in self.routes]
            replies = await self._store.achain(*steps)
            for route, step in zip(self.routes, steps, strict=True):
                route.outlook = replies[step]
            self._looked_at = self._store.monotonic()

    def choose(self, allowed: Sequence[Route], need: Need, failed: Collection[str], patience_s: float) -> Route:
        """`failed` names the routes on which this call has failed. Past `patience_s`, another model will do."""
        own = [route for route in allowed if route in self.own]
        best = _best(own or allowed, need, failed)
        if own and not all(route.is_down for route in own) and best.wait_s(need) <= patience_s:
            return best
        is_urgent = any(not route.is_down for route in own)
        for model in dict.fromkeys(route.model for route in allowed if route not in own):
            other = _best([route for route in allowed if route.model == model], need, failed)
            if other.is_available and need.tokens <= other.outlook.tpm and (other.has_room(need) or not is_urgent):
                return other
        return best


def same_account(routes: Sequence[Route], owner: Route) -> Sequence[Route]:
    """The routes with the owner's account. If there is none, all are kept, and the provider will say what is wrong."""
    return [route for route in routes if route.endpoint.account == owner.endpoint.account] or routes


def _best(routes: Sequence[Route], need: Need, failed: Collection[str]) -> Route:
    """The first that has room, else the one with the shortest wait, among the routes that are most likely to serve."""

    def doubts(route: Route) -> tuple[bool, ...]:
        return (
            need.tokens > route.outlook.tpm,
            route.outlook.stopped is not None,
            not route.is_available,
            route.name in failed,
        )

    fewest = min(map(doubts, routes))
    likely = [route for route in routes if doubts(route) == fewest]
    return next((route for route in likely if route.has_room(need)), min(likely, key=lambda route: route.wait_s(need)))
