"""How many input tokens a request has: by the estimator, or by asking countTokens."""

import logging
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from tokenpace.limiter import Limiter
from tokenpace.limiter.errors import InvalidRequest, RedisUnavailable
from tokenpace.limiter.estimators import Features
from tokenpace.limiter.store import Script, Step
from tokenpace.tasks.gemini.client import CountFailed, Gemini
from tokenpace.tasks.gemini.prompt import Prompt
from tokenpace.tasks.gemini.refusals import Failure
from tokenpace.tasks.gemini.sizing import request_features
from tokenpace.tasks.request import Request
from tokenpace.tasks.seat import ComeBackLater

logger = logging.getLogger(__name__)

_TURN = Script(__file__, "count_turn")
# A 25% error in a call of this share of the quota is half of the room that the pacer leaves.
_RISKY_SHARE = 0.02
_LONGEST_WAIT_S = 5.0
# After countTokens fails, calls go by the estimate for this long, so that they do not each wait for it to fail.
_REST_S = 3.0
_NOT_NOW = Failure("count_busy", "countTokens is busy or resting", "wait", "unsent")


class Size(NamedTuple):
    features: Features
    tokens: int
    cautious: int
    # The estimator's own figure, whatever `tokens` came from.
    estimated: int
    counted: bool = False


class Sizer:
    def __init__(self, limiter: Limiter, gemini: Gemini) -> None:
        self._limiter = limiter
        self._gemini = gemini
        self._resting_until: dict[str, float] = {}
        # Calls in an unseen language wait for one count, which teaches the estimator for all of them.
        self._lessons = [threading.Lock() for _ in range(64)]

    def size(self, request: Request, prompt: Prompt) -> Size:
        table = self._limiter.settings.models[request.model]
        features = request_features(request.model, *prompt.as_data(), request.language)
        size, known = self._estimate(request.model, features)
        if request.input_tokens is not None:
            return size._replace(tokens=request.input_tokens, cautious=request.input_tokens)
        if table.count == "estimate":
            return size
        if (
            table.count == "api"
            or features.unsized
            or size.cautious > _RISKY_SHARE * self._limiter.pacer.tpm_seen[request.model]
        ):
            return self._count_or_keep(request, prompt, size)
        if known:
            return size
        lesson = self._lessons[hash((request.model, features.language, features.kind)) % len(self._lessons)]
        had_turn = lesson.acquire(timeout=_LONGEST_WAIT_S)
        try:
            size, known = self._estimate(request.model, features)
            return size if known else self._count_or_keep(request, prompt, size)
        finally:
            if had_turn:
                lesson.release()

    def count(self, request: Request, prompt: Prompt, size: Size) -> Size:
        """The provider's own count, or `CountFailed`."""
        model, store = request.model, self._limiter.store
        if size.features.cache and self._limiter.settings.gemini.backend == "vertex":
            raise CountFailed(
                Failure("rejected", "Vertex's countTokens leaves out cached content", "invalid", "unsent")
            )
        if prompt.config.continuation_token:
            raise CountFailed(
                Failure("rejected", "countTokens leaves out the output that is continued", "invalid", "unsent")
            )
        if time.monotonic() < self._resting_until.get(model, 0):
            raise CountFailed(_NOT_NOW)
        gap_us = round(61e6 / self._limiter.settings.models[model].count_rpm)
        turn = store.run(
            Step(_TURN, {"model": model, "gap_us": gap_us, "longest_wait_us": _LONGEST_WAIT_S * 1e6}, dict)
        )
        if not turn:
            raise CountFailed(_NOT_NOW)
        time.sleep(turn["wait_us"] / 1e6)
        try:
            tokens = self._gemini.count(model, prompt)
        except CountFailed as error:
            if error.failure.then != "invalid" and time.monotonic() >= self._resting_until.get(model, 0):
                self._resting_until[model] = time.monotonic() + _REST_S
                logger.warning("countTokens failed for %s, so estimates serve: %s", model, error.failure.message)
            raise
        store.run(self._limiter.inputs.observe_step(model, size.features, tokens, size.estimated))
        return size._replace(tokens=tokens, cautious=tokens, counted=True)

    def too_large(self, request: Request, prompt: Prompt, size: Size) -> Failure | None:
        """For a call that keeps meeting 429s: is it, unlike its estimate, larger than the whole quota?"""
        if not size.counted:
            with suppress(CountFailed, RedisUnavailable):
                size = self.count(request, prompt, size)
                try:
                    self._limiter.pacer.check(request.model, size.tokens)
                except InvalidRequest as error:
                    return Failure("too_large", str(error), "invalid", "unsent", 429)
        return None

    def _estimate(self, model: str, features: Features) -> tuple[Size, bool]:
        estimate = self._limiter.inputs.estimate(model, features)
        return Size(features, estimate.tokens, estimate.cautious, estimate.tokens), estimate.known

    def _count_or_keep(self, request: Request, prompt: Prompt, size: Size) -> Size:
        try:
            return self.count(request, prompt, size)
        except CountFailed as error:
            if error.failure.then in ("wait", "retry") and size.tokens > self._limiter.pacer.tpm_seen[request.model]:
                # The estimate would fail the task for good, and may be wrong.
                raise ComeBackLater(delay_s=_REST_S) from None
            return size
