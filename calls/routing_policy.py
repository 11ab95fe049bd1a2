"""The routing policy: which route and tier a try takes, when a waiting one should move, and where a retry goes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenpace.calls.call import Again, Call, Done, Dropped, Failed, State
from tokenpace.calls.charges import lost_cost
from tokenpace.calls.failure import Failure
from tokenpace.calls.history import with_history
from tokenpace.calls.protocol import Measure, Reader
from tokenpace.calls.retries import RetryDecision
from tokenpace.calls.routing import signatures
from tokenpace.calls.routing.deadline import Deadline
from tokenpace.calls.routing.kinds import CallKind
from tokenpace.calls.routing.routes import Need, Route
from tokenpace.calls.runtime import Runtime
from tokenpace.calls.sizing import estimated_size
from tokenpace.config import TokenpaceError
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.pacer import QuotaId
from tokenpace.limiter.pacer.booking import lane_rank
from tokenpace.limiter.store.blocking import offload
from tokenpace.limiter.store.scripts import Step

# A waiting call looks at its other routes this often, and leaves a route on which even the first in line waits so long.
_LOOK_EVERY_S, _LONG_WAIT_S = 0.25, 2.0
# This much of `max_wait` is kept for getting a call to a fallback model.
_LAST_MOMENT_S = 0.4
_AT_ONCE_S = 0.01


class Choice(NamedTuple):
    """A request that is ready for one route."""

    route: Route
    request: Any
    measure: Measure
    is_flex: bool = False


class Routing:
    """The routing of one try. With one route and no deadline there is nothing to choose, and it does very little."""

    # Set once a request has been built.
    choice: Choice

    def __init__(self, call: Call, state: State, runtime: Runtime, wait_until: float) -> None:
        self._call, self._state, self._runtime, self._wait_until = call, state, runtime, wait_until
        self._router, self._now = runtime.router(call.model), runtime.now
        self._has_choices = call.deadline is not None or len(self._router.routes) > 1
        self._allowed = self._listed()
        # The kind of the request that was last built, whatever its endpoint.
        self._kind = CallKind()
        self._need, self._seeks_flex = Need(0, lane_rank(call.options.lane)), False
        # The route in whose queue this try is counted, and for how much of the quota's time.
        self._queued_at: Route | None = None
        self._duration_s = 0.0
        self._looked_at = self._now()

    @property
    def first_route(self) -> Route:
        return self._allowed[0]

    @property
    def turns_of(self) -> QuotaId | None:
        """A model with several routes has one order of customers for them all, kept under this quota."""
        return self._router.own[0].quota if self._has_choices else None

    async def choose(self) -> Choice:
        """Choose the route and the tier, and join that route's queue until `leave_queue`."""
        if self._has_choices or self._call.protocol.slices_input:
            await self._router.look()
        self.choice = first = await self._first_that_takes_it(self._allowed)
        if not self._has_choices:
            return first
        if self._kind != CallKind():
            self._router = self._router.for_kind(self._kind)
            self._allowed = self._listed()
            await self._router.look()
            route = next(route for route in self._allowed if route.name == first.route.name)
            self.choice = first = first._replace(route=route)
        await self._narrow(first)
        while True:
            route = self._best(self._state)
            self._join_queue(route)
            try:
                self.choice = await self._on_its_tier(first if route is first.route else await self._prepare(route))
                return self.choice
            except InvalidRequest:
                # One backend lacks some fields of the other.
                if route is first.route:
                    raise
                self.leave_queue()
                self._allowed = [other for other in self._allowed if other is not route] or [first.route]

    def leave_queue(self) -> None:
        if self._queued_at is not None:
            self._queued_at.count(self._need, self._duration_s, -1)
            self._queued_at = None

    @property
    def flex_wait_s(self) -> float:
        """How much longer a try on the flex tier may wait before it must move to the standard one."""
        return max(self._flex_wait_s(self._duration_s), _AT_ONCE_S) if self.choice.is_flex else math.inf

    async def should_move(self, *, at_once: bool = False, anew: bool = False) -> bool:
        """Whether a waiting try had better choose again. Unless asked `at_once`, it looks a few times a second."""
        if not self._has_choices or not (at_once or self._now() - self._looked_at > _LOOK_EVERY_S):
            return False
        self._looked_at = self._now()
        if self.choice.is_flex and self._flex_wait_s(self._duration_s) <= 0:
            return True
        await self._router.look(anew=anew)
        here, other = self.choice.route, self._best(self._state)
        if other is here or not other.is_available:
            return False
        is_stuck = here.wait_s(self._need, is_first=True) > _LONG_WAIT_S
        is_late = self._wait_until - self._now() < _LAST_MOMENT_S + _LOOK_EVERY_S and here in self._router.own
        return bool(here.outlook.stopped) or ((is_stuck or is_late) and other.has_room(self._need))

    @property
    def first_output_s(self) -> float:
        """The time within which a request that leaves now must show output.

        A flex call can queue at the provider, so it is cut while there is still time for a standard one.
        """
        return max(self._flex_wait_s(self._duration_s), _LOOK_EVERY_S) if self.choice.is_flex else math.inf

    def answered(self, reader: Reader) -> list[Step[None]]:
        """Note what the answer shows of the flex tier, and give the steps that remember its signatures."""
        route, state = self.choice.route, self._state
        if not self._has_choices:
            return []
        if self.choice.is_flex:
            route.flex_answered_at = self._now()
        elif route.name in state.no_flex_on and not state.losses:
            route.flex_rejected_at = self._now()
        if signatures.is_remembered(route, self._router.routes[0]) and (digests := reader.signatures()):
            return [signatures.note_step(digests, route, is_bulk=self._call.options.lane == "bulk")]
        return []

    def failed(self, failure: Failure, decision: RetryDecision) -> RetryDecision:
        """The decision after a failure, as other routes and tiers change it."""
        if not self._has_choices or decision.failure.kind in ("stream_broken", "reader_left"):
            return decision
        if self.choice.is_flex:
            return self._after_flex_failed(decision)
        route, state = self.choice.route, decision.state
        if self._is_detour and failure.then != "wait":
            # A call must be no worse off for having been moved here, so this costs it no attempt.
            losses = state.losses + (failure.then == "retry")
            state = state._replace(attempts=self._state.attempts, losses=losses)
            is_rejected = failure.then != "retry" or route.name in state.failed_on
            decision = decision._replace(retry_in_s=decision.retry_in_s or _AT_ONCE_S)
        else:
            # Regions differ in what they offer.
            is_rejected = failure.status == 404 or failure.kind == "zero_quota"
        state = state._replace(failed_on=sorted({*state.failed_on, route.name}))
        if is_rejected and (without := self._without_route(state)):
            return decision._replace(state=without, retry_in_s=_AT_ONCE_S)
        if decision.retry_in_s is None or failure.pushback is None:
            return decision._replace(state=state) if self._is_detour else decision
        is_untried = self._best(state).name not in state.failed_on
        return decision._replace(state=state, retry_in_s=_AT_ONCE_S if is_untried else decision.retry_in_s)

    def back_from_detour(self) -> Again | None:
        """The next step for a call that may not go on the chosen route, if it has a route that it would prefer."""
        state = self._without_route(self._state) if hasattr(self, "choice") and self._is_detour else None
        return None if state is None else Again(state, "next")

    async def give_up(self, end: Failed | Dropped) -> Done | Failed | Dropped:
        """Let the protocol make what it can of the requests that are paid for, when this one cannot be had."""
        lost = lost_cost(self._state.lost_nano)
        if isinstance(end, Failed) and lost and not lost.keys() & end.error.fields.keys():
            end = end._replace(error=type(end.error)(str(end.error), end.error.fields, **lost))
        if not hasattr(self, "choice"):
            return end
        protocol, progress, (route, request, _, _) = self._call.protocol, self._state.progress, self.choice
        error = end.error if isinstance(end, Failed) else TokenpaceError("the task expired or was revoked", lost)
        made = await offload(lambda: protocol.give_up(route, request, progress, error), when=progress is not None)
        if isinstance(made, dict):
            return Done(made)
        return end._replace(error=made) if isinstance(end, Failed) else end

    def _after_flex_failed(self, decision: RetryDecision) -> RetryDecision:
        route, state = self.choice.route, self._state
        if decision.retry_in_s is not None:
            route.shed_flex()
            return decision._replace(retry_in_s=max(min(decision.retry_in_s, self.flex_wait_s), _AT_ONCE_S))
        # Flex may not be offered here. If the request itself is at fault, the standard tier will say so.
        # A try that was cut shows in the result, but leaves the standard tier all of its attempts.
        losses = state.losses + (decision.charge != "nothing")
        # Once its time for flex is up here, a quicker endpoint would leave it only enough for another cut try.
        is_time_up = self._flex_wait_s(self._duration_s) <= _LOOK_EVERY_S
        names = dict.fromkeys([*state.no_flex_on, route.name, *(each.name for each in self._allowed if is_time_up)])
        state = state._replace(no_flex_on=list(names), losses=losses)
        return decision._replace(state=state, retry_in_s=_AT_ONCE_S, is_urgent=True)

    @property
    def _is_detour(self) -> bool:
        """Whether the chosen route is one that the call would not have if it had only its first."""
        return self.choice.route is not self.first_route

    def _without_route(self, state: State) -> State | None:
        """The state of a call that is to keep off the chosen route, if its model has another."""
        route = self.choice.route
        has_others = any(other is not route and other in self._router.own for other in self._allowed)
        if not has_others or route.name in state.rejected_on:
            return None
        return state._replace(rejected_on=[*state.rejected_on, route.name])

    def _listed(self) -> list[Route]:
        """The routes that the caller allows. An answer that has begun can go on only where it began."""
        call, router = self._call, self._router
        routes = router.routes if call.options.fallback else router.own
        if call.endpoints is not None:
            named = {self._runtime.settings.gemini.name, *call.endpoints}
            routes = [route for route in routes if route.endpoint.name in named]
        if not any(route in router.own for route in routes):
            raise InvalidRequest(f"model {call.model!r} is at none of the endpoints that its sender's settings name")
        began_on = (self._state.progress or {}).get("route")
        return [route for route in routes if route.name == began_on] or routes

    async def _prepare(self, route: Route, flex_request: Any = None) -> Choice:
        protocol, progress, language = self._call.protocol, self._state.progress, self._call.options.language

        def prepare() -> Choice:
            request = flex_request or protocol.next_request(route, progress)
            return Choice(route, request, protocol.measure(route, request, progress, language), bool(flex_request))

        choice = await offload(prepare, when=protocol.is_heavy)
        if choice.measure.follows is not None:
            choice = choice._replace(measure=await with_history(self._runtime.store, choice.measure))
        self._kind = choice.measure.kind
        kind = await route.kind_here(self._kind)
        return choice if kind is self._kind else choice._replace(measure=choice.measure._replace(kind=kind))

    async def _first_that_takes_it(self, routes: Sequence[Route]) -> Choice:
        first = routes[0]
        try:
            return await self._prepare(first)
        except InvalidRequest:
            for other in routes:
                if other.model == first.model and other.endpoint.backend != first.endpoint.backend:
                    return await self._prepare(other)
            raise

    async def _narrow(self, first: Choice) -> None:
        """Keep the routes on which the request is valid. While it has time for flex, keep those that may offer it."""
        protocol, routes, state = self._call.protocol, self._router.routes, self._state
        valid = protocol.valid_routes(first.request, routes)
        if digests := protocol.signatures(first.request):
            is_continuation = first.measure.features.hidden
            valid = await signatures.signers_routes(digests[-1], routes, valid, is_continuation=is_continuation)
        allowed = [route for route in self._allowed if route in valid] or [first.route]
        self._allowed = [route for route in allowed if route.name not in state.rejected_on] or allowed
        size = await estimated_size(first.route, first.measure, self._call.options.input_tokens)
        self._need = self._need._replace(tokens=size.tokens)
        with_flex = [route for route in self._allowed if route.name not in state.no_flex_on]
        self._seeks_flex = any(
            route in self._router.own
            and self._flex_wait_s(route.duration_s(size.tokens)) > 0
            and protocol.on_flex(route, first.request) is not None
            for route in with_flex
        )
        if self._seeks_flex:
            self._allowed = with_flex

    async def _on_its_tier(self, choice: Choice) -> Choice:
        if self._call.deadline and choice.measure.terms.service_tier != "standard":
            raise InvalidRequest("deadline chooses the service tier, so leave out service_tier")
        is_offered = choice.route.name not in self._state.no_flex_on and not choice.route.lacks_flex
        if not is_offered or self._flex_wait_s(self._duration_s) <= 0:
            return choice
        flex_request = self._call.protocol.on_flex(choice.route, choice.request)
        return choice if flex_request is None else await self._prepare(choice.route, flex_request)

    def _best(self, state: State) -> Route:
        patience_s = max(self._wait_until - self._now() - _LAST_MOMENT_S, _AT_ONCE_S)
        shedding = [route.name for route in self._allowed if self._seeks_flex and route.is_shedding_flex]
        return self._router.choose(self._allowed, self._need, [*state.failed_on, *shedding], patience_s)

    def _join_queue(self, route: Route) -> None:
        self._queued_at, self._duration_s = route, route.duration_s(self._need.tokens)
        route.count(self._need, self._duration_s, 1)

    def _flex_wait_s(self, call_s: float) -> float:
        """A call is not given up at `max_wait` with the standard tier untried, so that limits the wait too."""
        if (deadline := self._call.deadline) is None:
            return -math.inf
        last_start = Deadline(self._wait_until, self._call.options.max_wait_s or 0)
        return min(deadline.slack_s(self._now(), call_s), last_start.slack_s(self._now(), call_s))
