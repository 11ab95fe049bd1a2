"""One call's way among its routes and tiers: where each try goes, and when a waiting one should go elsewhere."""

import math
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from tokenpace.config.endpoint import Endpoint
from tokenpace.gemini.attempt import Attempt, Conclusion, Guide, Site
from tokenpace.gemini.caller import ComeBackLater, GoElsewhere
from tokenpace.gemini.decision import Decision, Tries
from tokenpace.gemini.options import CallOptions
from tokenpace.gemini.refusals import Failure
from tokenpace.gemini.reply import Reply
from tokenpace.gemini.request import WireRequest
from tokenpace.gemini.routing.deadline import Deadline, may_go_on_flex, on_flex
from tokenpace.gemini.routing.routes import Need, Route, Router
from tokenpace.gemini.routing.services import Services
from tokenpace.gemini.routing.ties import names_resources, note_signatures, valid_routes
from tokenpace.gemini.sizing import request_features
from tokenpace.limiter.admission import Admission
from tokenpace.limiter.admission.waiting import Waiting
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.failures import Failures
from tokenpace.limiter.pacer.booking import lane_rank

# A waiting call looks at its other routes this often, and leaves a route on which even the first in line waits so long.
_LOOK_EVERY_S, _LONG_WAIT_S = 0.25, 2.0
# This much of `max_wait` is kept for getting a call to a fallback model.
_LAST_MOMENT_S = 0.4
_AT_ONCE_S, _PARKED_SNOOZE_S = 0.01, 1.0


@dataclass(eq=False, repr=False)
class Itinerary:
    """`wire` gives the request for an endpoint and a model, and `make` the try at it."""

    services: Services
    model: str
    options: CallOptions
    wire: Callable[[Endpoint, str], WireRequest]
    make: Callable[[Site, WireRequest], Attempt]
    # When `max_wait` passes, by `time.monotonic`.
    wait_until: float = math.inf
    deadline: Deadline | None = None
    # The names of the only endpoints that may answer beside the first, and of the only route.
    endpoints: Collection[str] | None = None
    route: str | None = None
    _allowed: Sequence[Route] = field(init=False, default=())
    _seeks_flex: bool = field(init=False, default=False)

    def has_choices(self) -> bool:
        return self.deadline is not None or len(self.services.router(self.model).routes) > 1

    def attempt(self, tries: Tries) -> Attempt:
        """The next try. Sizing it may ask the provider for a count, or raise `CountLater`."""
        router = self.services.router(self.model)
        if not self.has_choices():
            [route] = self._listed(router)
            return self.make(route.site, self.wire(route.endpoint, route.model))
        first, request = self._first_that_takes_it(self._listed(router))
        valid = valid_routes(first.site.gates.store, request, router.routes)
        allowed = [route for route in self._listed(router) if route in valid] or [first]
        self._allowed = [route for route in allowed if route.name not in tries.rejected_on] or allowed
        tokens = first.site.gates.inputs.estimate(first.model, request_features(request, self.options.language)).tokens
        need = Need(self.options.input_tokens or tokens, lane_rank(self.options.lane))
        router.look()
        self._keep_to_flex(router, request, need, tries)
        while True:
            with router.lock:
                leg = _Leg(self, router, self.choose(router, need, tries), need, tries)
            try:
                return leg.attempt(request if leg.route is first else None)
            except InvalidRequest:
                # One backend lacks some fields of the other.
                if leg.route is first:
                    raise
                self._allowed = [route for route in self._allowed if route is not leg.route] or [first]

    def choose(self, router: Router, need: Need, tries: Tries) -> Route:
        patience_s = max(self.wait_until - time.monotonic() - _LAST_MOMENT_S, _AT_ONCE_S)
        shedding = [route.name for route in self._allowed if self._seeks_flex and route.is_shedding_flex]
        return router.choose(self._allowed, need, [*tries.failed_on, *shedding], patience_s)

    def flex_wait_s(self, call_s: float) -> float:
        """How much longer it may wait for flex. A call is not given up at `max_wait` with the standard tier untried."""
        if self.deadline is None:
            return -math.inf
        last_start = Deadline(self.wait_until, self.options.max_wait_s or 0)
        return min(self.deadline.slack_s(call_s), last_start.slack_s(call_s))

    def other_own_routes(self, router: Router, route: Route) -> list[Route]:
        return [other for other in self._allowed if other is not route and other in router.own]

    def prefers(self, route: Route) -> bool:
        return route is self._allowed[0]

    def _keep_to_flex(self, router: Router, request: WireRequest, need: Need, tries: Tries) -> None:
        """While there is time, a call that one endpoint has no flex for waits for another's."""
        left = [route for route in self._allowed if route.name not in tries.no_flex_on]
        self._seeks_flex = any(
            route in router.own
            and may_go_on_flex(request, route.endpoint)
            and self.flex_wait_s(route.duration_s(need.tokens)) > 0
            for route in left
        )
        if self._seeks_flex:
            self._allowed = left

    def _listed(self, router: Router) -> list[Route]:
        routes = router.routes if self.options.fallback else router.own
        if self.endpoints is not None:
            named = {self.services.settings.gemini.name, *self.endpoints}
            routes = [route for route in routes if route.endpoint.name in named]
        if not any(route in router.own for route in routes):
            raise InvalidRequest(f"model {self.model!r} is at none of the endpoints that its sender's settings name")
        return [route for route in routes if route.name == self.route] or routes

    def _first_that_takes_it(self, routes: Sequence[Route]) -> tuple[Route, WireRequest]:
        first, *others = [route for route in routes if route.model == routes[0].model]
        try:
            return first, self.wire(first.endpoint, first.model)
        except InvalidRequest:
            if others := [route for route in others if route.endpoint.backend != first.endpoint.backend]:
                return others[0], self.wire(others[0].endpoint, first.model)
            raise


class _Leg(Guide):
    """One try on the route that was chosen for it. It is made under the router's lock, and joins that route's queue."""

    def __init__(self, itinerary: Itinerary, router: Router, route: Route, need: Need, tries: Tries) -> None:
        self._itinerary, self._router, self.route, self._need, self._tries = itinerary, router, route, need, tries
        self.turns_of = router.own[0].quota
        self._duration_s, self._is_flex = route.duration_s(need.tokens), False
        route.taken()
        route.count(need, self._duration_s, 1)
        # It also runs if the try is dropped before it reaches the gates.
        self._leave_queue = weakref.finalize(self, route.count, need, self._duration_s, -1)

    def attempt(self, request: WireRequest | None) -> Attempt:
        request = request or self._itinerary.wire(self.route.endpoint, self.route.model)
        if self._itinerary.deadline and request.terms.service_tier != "standard":
            raise InvalidRequest("deadline chooses the service tier, so leave out service_tier")
        is_offered = may_go_on_flex(request, self.route.endpoint) and self.route.name not in self._tries.no_flex_on
        self._is_flex, self._request = is_offered and self._flex_wait_s() > 0, request
        attempt = self._itinerary.make(
            self.route.site, on_flex(request, self.route.endpoint) if self._is_flex else request
        )
        attempt.guide, self.is_patient = self, self._is_flex
        return attempt

    def watch(self, admitting: Waiting[Admission]) -> Waiting[Admission]:
        looked_at = time.monotonic()
        try:
            with closing(admitting):
                while True:
                    try:
                        pause = next(admitting)
                    except StopIteration as end:
                        admission: Admission = end.value
                        return admission
                    yield pause
                    if time.monotonic() - looked_at > _LOOK_EVERY_S:
                        looked_at = time.monotonic()
                        self._reconsider()
        except ComeBackLater as later:
            self._reconsider(anew=not (later.delay_s or later.snooze_s))
            if self._is_flex and later.snooze_s:
                later.snooze_s = max(min(later.snooze_s, self._flex_wait_s()), _AT_ONCE_S)
            elif self.route.outlook.stopped and not (later.delay_s or later.snooze_s):
                # Other calls of the model may have a route, so the broker will not hold this one back by itself.
                later.snooze_s = _PARKED_SNOOZE_S
            raise
        finally:
            with self._router.lock:
                self._leave_queue()

    def leaving(self, request: WireRequest) -> WireRequest:
        """A flex call can queue at the provider, so it is cut while there is still time for a standard one."""
        if not self._is_flex:
            self._left_at = self.route.sent()
            return request
        return replace(request, answer_within_s=max(self._slack_s(), _LOOK_EVERY_S))

    def review(self, reply: Reply, conclusion: Conclusion) -> Conclusion:
        route, router, decision, failure = self.route, self._router, conclusion.decision, reply.failure
        if decision is None or failure is None:
            route.answered(None if self._is_flex else time.monotonic() - self._left_at)
            is_bulk = self._itinerary.options.lane == "bulk"
            note_signatures(route.site.gates.store, reply, route, router.routes[0], is_bulk=is_bulk)
            return conclusion
        if decision.failure.kind in ("stream_broken", "reader_left"):
            return conclusion
        if self._is_flex:
            if decision.retry_in_s is None:
                # Flex may not be offered here. If the request itself is at fault, the standard tier will say so.
                tries = self._tries._replace(no_flex_on=[*self._tries.no_flex_on, route.name])
                decision = decision._replace(tries=tries, retry_in_s=_AT_ONCE_S)
            else:
                route.shed_flex()
            retry_in_s = max(min(decision.retry_in_s or 0, self._flex_wait_s()), _AT_ONCE_S)
            return conclusion._replace(decision=decision._replace(retry_in_s=retry_in_s))
        return conclusion._replace(decision=self._after_failure(failure, decision))

    def _after_failure(self, failure: Failure, decision: Decision) -> Decision:
        route, router, itinerary = self.route, self._router, self._itinerary
        is_not_found = failure.status == 404 or failure.kind == "zero_quota"
        # A file or a cache that is gone must not send other people's calls elsewhere.
        lacks_model = is_not_found and not (failure.status == 404 and names_resources(self._request))
        may_pass = failure.pushback is not None and decision.retry_in_s is not None
        pushback = decision.failure.pushback
        if lacks_model or (may_pass and not (pushback and pushback.blame == "kind")):
            route.failed(failure.kind, is_certain=lacks_model or failure.kind == "unreachable")
        if lacks_model:
            # Nothing else would show it: the pacer is not slowed, and the call may yet be answered elsewhere.
            cause = "not_found" if failure.status == 404 else failure.kind
            Failures(route.site.gates.store).note_route_fault(route.name, cause)
        tries = decision.tries._replace(failed_on=sorted({*self._tries.failed_on, route.name}))
        # Regions and models differ in what they take. A call must not fail for having been moved to this one.
        is_rejected = is_not_found or (failure.then == "invalid" and not itinerary.prefers(route))
        if is_rejected and route.name not in tries.rejected_on and itinerary.other_own_routes(router, route):
            tries = tries._replace(rejected_on=[*tries.rejected_on, route.name])
            return decision._replace(tries=tries, retry_in_s=_AT_ONCE_S)
        if not (lacks_model or may_pass):
            return decision
        if itinerary.choose(router, self._need, tries).name not in tries.failed_on:
            decision = decision._replace(retry_in_s=_AT_ONCE_S)
        return decision._replace(tries=tries)

    def _slack_s(self) -> float:
        deadline = self._itinerary.deadline
        return -math.inf if deadline is None else deadline.slack_s(self._duration_s)

    def _flex_wait_s(self) -> float:
        return self._itinerary.flex_wait_s(self._duration_s)

    def _reconsider(self, *, anew: bool = False) -> None:
        """Raises `GoElsewhere` if this try had better not be made."""
        if self._is_flex and self._flex_wait_s() <= 0:
            raise GoElsewhere
        self._router.look(anew=anew)
        here, other = self.route, self._itinerary.choose(self._router, self._need, self._tries)
        is_stuck = here.outlook.stopped or here.wait_s(self._need, is_first=True) > _LONG_WAIT_S
        is_late = self._itinerary.wait_until - time.monotonic() < _LAST_MOMENT_S + _LOOK_EVERY_S
        if (
            other is not here
            and other.is_open
            and (
                here.outlook.stopped
                or ((is_stuck or (is_late and here in self._router.own)) and other.has_room(self._need))
            )
        ):
            raise GoElsewhere
