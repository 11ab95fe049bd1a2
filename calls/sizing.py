"""How many input tokens a request has: by the estimator, or by asking the provider to count."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from tokenpace.calls.bounds import InputSize, largest_input
from tokenpace.calls.failure import Failure, unknown
from tokenpace.calls.http import Exchange, Timeouts
from tokenpace.calls.journal import Sink
from tokenpace.calls.options import CallOptions
from tokenpace.calls.protocol import Measure, Protocol
from tokenpace.calls.routing.routes import Route
from tokenpace.limiter.errors import InvalidRequest, RedisUnavailable
from tokenpace.limiter.pacer import LANES
from tokenpace.limiter.store.background import shared
from tokenpace.limiter.store.blocking import offload
from tokenpace.limiter.store.scripts import Script, Step

logger = logging.getLogger(__name__)

_TURN = Script(__file__, "count_turn")
# Estimates are checked by a count for each such share of the quota, since answers may take minutes to show an error.
# A 25% error in that much would use the room that the pacer leaves.
_RISKY_SHARE = 0.02
# After a count is above its cautious estimate, every call is counted until this many in a row are not.
_DOUBTS = 5
_LONGEST_WAIT_S, _COUNT_TIMEOUT_S = 5.0, 15.0
# After a count fails, calls go by the estimate for this long, so that they do not each wait for one to fail.
_REST_S = 3.0
_NOT_NOW = Failure("count_busy", "countTokens is busy or resting", "wait", "unsent")


async def estimated_size(route: Route, measure: Measure, stated: int | None = None) -> InputSize:
    """The size without asking the provider. `stated` is the caller's own count."""
    if measure.known_input is not None:
        tokens, is_exact = measure.known_input
        return InputSize(tokens, tokens, tokens if is_exact else 4 * tokens, tokens, True, is_exact)
    estimate = await route.gates.inputs.aestimate(measure.model, measure.features)
    largest = largest_input(measure.model, measure.features, estimate) + measure.history
    if stated is not None:
        return InputSize(stated, stated, max(largest, stated), estimate.tokens, estimate.known)
    tokens, cautious = estimate.tokens + measure.history, estimate.cautious + measure.history
    return InputSize(tokens, cautious, largest, estimate.tokens, estimate.known)


class Sizer:
    """Sizes one request. Where there is no size to be had, its methods give the `Failure` that says why."""

    def __init__(
        self, protocol: Protocol, route: Route, request: Any, measure: Measure, options: CallOptions, began_at: float
    ) -> None:
        self._protocol, self._route, self._request, self._measure = protocol, route, request, measure
        self._is_urgent, self._customer, self._began_at = options.lane == LANES[0], options.customer, began_at
        # Whether it has waited for a count, which may be why its call is late.
        self.has_counted = False

    async def size(self, stated: int | None) -> InputSize | Failure:
        """Estimate, and count where the settings ask for it or a wrong estimate would do harm."""
        route, measure = self._route, self._measure
        size, mode = await estimated_size(route, measure, stated), route.settings.models[route.model].count
        if stated is not None or measure.known_input or measure.uncountable or mode == "estimate":
            return size
        if mode == "api" or measure.features.unsized or size.cautious > _RISKY_SHARE * route.tpm:
            return await self._count_or_keep(size)
        return await self._count_if_wanted(size) if self._wants_count(size) or self._is_counting else self._take(size)

    async def count(self, size: InputSize) -> InputSize | Failure:
        route, measure, store = self._route, self._measure, self._route.gates.store
        if measure.uncountable is not None:
            return Failure("rejected", measure.uncountable, "invalid", "unsent")
        if store.monotonic() < route.counts_rest_until:
            return _NOT_NOW
        gap_us = round(61e6 / route.settings.models[route.model].count_rpm)
        args = {"quota": route.quota, "gap_us": gap_us, "longest_wait_us": _LONGEST_WAIT_S * 1e6}
        if not (turn := await store.arun(Step(_TURN, args, dict))):
            return _NOT_NOW
        self.has_counted = True
        await asyncio.sleep(turn["wait_us"] / 1e6)
        if isinstance(tokens := await self._ask(), Failure):
            if tokens.then != "invalid" and store.monotonic() >= route.counts_rest_until:
                route.counts_rest_until = store.monotonic() + _REST_S
                logger.warning("countTokens failed for %s, so estimates serve: %s", route.model, tokens.message)
            return tokens
        lesson = route.gates.inputs.observe_step(route.model, measure.features, tokens, size.estimated)
        await store.achain(lesson.optional())
        return size._replace(tokens=tokens, cautious=tokens, largest=tokens, counted=True)

    async def too_large(self, size: InputSize) -> Failure | None:
        """The failure of a call that keeps meeting 429s because, unlike its estimate, it is larger than the quota."""
        gates = self._route.gates
        try:
            if not size.counted and isinstance(counted := await self.count(size), InputSize):
                await gates.store.arun(
                    gates.pacer.fits_step(self._route.quota, counted.tokens, self._measure.kind.account)
                )
        except InvalidRequest as error:
            kind = "erased" if error.fields.get("kind") == "erased" else "too_large"
            return Failure(kind, str(error), "invalid", "unsent", 429)
        except RedisUnavailable:
            pass
        return None

    async def _ask(self) -> int | Failure:
        protocol, route = self._protocol, self._route
        question = protocol.count_request(route, self._request)
        request = await offload(lambda: protocol.encode(route, question), when=protocol.is_heavy)
        store = route.gates.store
        if self._customer is not None:
            # A count carries the whole request, and comes before the ledger has had its say.
            await store.arun(route.gates.ledger.not_erased_step(self._customer, store.monotonic() - self._began_at))
        exchange = Exchange(protocol.reader(route, question), store.monotonic)
        timeouts = Timeouts(min(route.settings.call_timeout, _COUNT_TIMEOUT_S))
        await exchange.run(route.client.account, request, timeouts, Sink())
        tokens = exchange.failure or exchange.reader.usage(0).prompt_tokens
        return unknown("no_answer", "the reply had no count") if tokens is None else tokens

    async def _count_or_keep(self, size: InputSize) -> InputSize | Failure:
        counted = await self.count(size)
        # An estimate over the quota would fail the call for good, and may be wrong, so that call waits for its count.
        must_wait = isinstance(counted, Failure) and counted.may_pass and self._is_over_quota(size)
        return counted if must_wait or isinstance(counted, InputSize) else size

    def _is_over_quota(self, size: InputSize) -> bool:
        return size.tokens > self._route.tpm and self._route.settings.models[self._route.model].tpm != "auto"

    def _wants_count(self, size: InputSize) -> bool:
        sample = self._route.sample
        return not size.known or sample.doubts > 0 or sample.unchecked + size.tokens > _RISKY_SHARE * self._route.tpm

    def _take(self, size: InputSize) -> InputSize:
        self._route.sample.unchecked += size.tokens
        return size

    @property
    def _counting(self) -> dict[object, asyncio.Event]:
        """The counts under way for which similar calls wait."""
        return shared("sample counts", dict)

    @property
    def _similar(self) -> object:
        return self._route, self._measure.features.language, self._measure.features.kind

    @property
    def _is_counting(self) -> bool:
        return self._similar in self._counting

    async def _count_if_wanted(self, size: InputSize) -> InputSize | Failure:
        """Count one call for all those like it. They wait, since its count teaches the estimator."""
        route, sample = self._route, self._route.sample
        if size.known and self._is_urgent:
            return size
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT_S):
                while self._is_counting and not sample.doubts:
                    self.has_counted = True
                    await self._counting[self._similar].wait()
        done = self._counting.setdefault(self._similar, asyncio.Event())
        try:
            if not self._wants_count(size := await estimated_size(route, self._measure)):
                return self._take(size)
            sample.unchecked, counted = 0, await self._count_or_keep(size)
            if size.known:
                is_wrong = isinstance(counted, InputSize) and counted.tokens > 1.01 * size.cautious
                sample.doubts = _DOUBTS if is_wrong else max(sample.doubts - 1, 0)
            return counted
        finally:
            self._counting.pop(self._similar, None)
            done.set()
