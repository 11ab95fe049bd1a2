"""How many input tokens a request has: by the estimator, or by asking countTokens."""

import logging
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from tokenpace.gemini.provider import CountFailed, Gemini
from tokenpace.gemini.refusals import Failure
from tokenpace.gemini.request import WireRequest
from tokenpace.gemini.sizing import largest_input, request_features
from tokenpace.limiter.admission import Gates
from tokenpace.limiter.errors import InvalidRequest, RedisUnavailable
from tokenpace.limiter.estimators import Features
from tokenpace.limiter.pacer import quota_of
from tokenpace.limiter.scripts import Script, Step

logger = logging.getLogger(__name__)

_TURN = Script(__file__, "count_turn")
# The pacer leaves 1% of the quota free. A 25% error in a call of this share would use half of that.
_RISKY_SHARE = 0.02
_LONGEST_WAIT_S = 5.0
# After countTokens fails, calls go by the estimate for this long, so that they do not each wait for it to fail.
_REST_S = 3.0
_NOT_NOW = Failure("count_busy", "countTokens is busy or resting", "wait", "unsent")


class CountLater(Exception):
    """The call cannot go without a count, and none is to be had just now."""


class InputSize(NamedTuple):
    features: Features
    tokens: int
    cautious: int
    largest: int
    # The estimator's own figure, whatever `tokens` came from, and whether it had seen such requests.
    estimated: int
    known: bool
    counted: bool = False


class Sizer:
    def __init__(self, gates: Gates, gemini: Gemini) -> None:
        self._gates, self._settings = gates, gates.settings
        self._gemini = gemini
        self._resting_until: dict[str, float] = {}
        # Calls in an unseen language wait for one count, which teaches the estimator for all of them.
        self._first_count_locks = [threading.Lock() for _ in range(64)]

    def size(self, request: WireRequest, language: str | None, stated: int | None) -> InputSize:
        """`stated` is the caller's own count."""
        mode, features = self._settings.models[request.model].count, request_features(request, language)
        size = self._estimate(request, features)
        if stated is not None:
            return size._replace(tokens=stated, cautious=stated, largest=max(size.largest, stated))
        if mode == "estimate" or request.is_embedding:
            return size
        if mode == "api" or features.unsized or size.cautious > _RISKY_SHARE * self._tpm(request):
            return self._count_or_keep(request, size)
        if size.known:
            return size
        locks = self._first_count_locks
        lock = locks[hash((request.model, features.language, features.kind)) % len(locks)]
        is_locked = lock.acquire(timeout=_LONGEST_WAIT_S)
        try:
            size = self._estimate(request, features)
            return size if size.known else self._count_or_keep(request, size)
        finally:
            if is_locked:
                lock.release()

    def count(self, request: WireRequest, size: InputSize) -> InputSize:
        """The provider's own count, or `CountFailed`."""
        model, store = request.model, self._gates.store
        if size.features.cache and self._settings.gemini.backend == "vertex":
            raise CountFailed(_cannot("Vertex's countTokens leaves out cached content"))
        if request.is_embedding:
            raise CountFailed(_cannot("countTokens does not take an embedding request"))
        if request.is_continuation:
            raise CountFailed(_cannot("countTokens leaves out the output that is continued"))
        if time.monotonic() < self._resting_until.get(model, 0):
            raise CountFailed(_NOT_NOW)
        gap_us = round(61e6 / self._settings.models[model].count_rpm)
        args = {"quota": quota_of(self._settings, model), "gap_us": gap_us, "longest_wait_us": _LONGEST_WAIT_S * 1e6}
        if not (turn := store.run(Step(_TURN, args, dict))):
            raise CountFailed(_NOT_NOW)
        time.sleep(turn["wait_us"] / 1e6)
        try:
            tokens = self._gemini.count(request)
        except CountFailed as error:
            if error.failure.then != "invalid" and time.monotonic() >= self._resting_until.get(model, 0):
                self._resting_until[model] = time.monotonic() + _REST_S
                logger.warning("countTokens failed for %s, so estimates serve: %s", model, error.failure.message)
            raise
        store.chain(self._gates.inputs.observe_step(model, size.features, tokens, size.estimated).optional())
        return size._replace(tokens=tokens, cautious=tokens, largest=tokens, counted=True)

    def too_large(self, request: WireRequest, size: InputSize) -> Failure | None:
        """For a call that keeps meeting 429s: is it, unlike its estimate, larger than the whole quota?"""
        if not size.counted:
            with suppress(CountFailed, RedisUnavailable):
                fits = self._gates.pacer.fits_step(
                    quota_of(self._settings, request.model), self.count(request, size).tokens
                )
                try:
                    self._gates.store.run(fits)
                except InvalidRequest as error:
                    return Failure("too_large", str(error), "invalid", "unsent", 429)
        return None

    def _estimate(self, request: WireRequest, features: Features) -> InputSize:
        estimate = self._gates.inputs.estimate(request.model, features)
        largest = largest_input(request, features, estimate)
        return InputSize(features, estimate.tokens, estimate.cautious, largest, estimate.tokens, estimate.known)

    def _count_or_keep(self, request: WireRequest, size: InputSize) -> InputSize:
        try:
            return self.count(request, size)
        except CountFailed as error:
            if error.failure.may_pass and size.tokens > self._tpm(request):
                # The estimate would fail the task for good, and may be wrong.
                raise CountLater from None
            return size

    def _tpm(self, request: WireRequest) -> int:
        return self._gates.pacer.tpm_seen[quota_of(self._settings, request.model)]


def _cannot(why: str) -> Failure:
    return Failure("rejected", why, "invalid", "unsent")
