"""The input estimator: how many tokens the provider will count in a request."""

import hashlib
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from tokenpace.config import Settings
from tokenpace.limiter.estimators import regression
from tokenpace.limiter.estimators.features import Features, Structure
from tokenpace.limiter.estimators.regression import NEUTRAL, Fit, Vector
from tokenpace.limiter.notices import Notices
from tokenpace.limiter.store import Store
from tokenpace.limiter.store.ids import unique_id
from tokenpace.limiter.store.scripts import LuaTable, Script, Step

_READ = Script(__file__, "read_input")
_OBSERVE = Script(__file__, "observe_input")
_HEALTH = Script(__file__, "input_health")

# A process looks again sooner for what nobody has learned yet, so that a cold fleet warms up together.
_FRESH_S, _FRESH_UNSEEN_S = 1.0, 0.25
_MAX_COPIES = 4096
# Standard errors that `cautious` adds: enough for about nine requests in ten.
_CAUTION = 1.3
# Relative errors where nothing was measured.
_UNSEEN_ERROR, _BORROWED_ERROR, _MEDIA_ERROR, _UNSIZED_ERROR = 0.35, 0.1, 0.15, 1.0
# A file of unknown size is expected to be small, and may well be many times that.
_FILE_ERROR = 3.0
# The provider's smallest explicit caches are about this size.
_UNSEEN_CACHE_TOKENS = 4096
# A count this many times above or below the usual is wild. Where nothing measures part of a request, counts do scatter.
_WILD, _WILD_UNSIZED = 2, 20


class InputEstimate(NamedTuple):
    tokens: int
    cautious: int
    known: bool


class _Copy:
    """What Redis lately held under one key."""

    def __init__(self, sums: Vector | None, now: float) -> None:
        self.sums = sums
        self.stale_at = now + (_FRESH_S if sums else _FRESH_UNSEEN_S)
        # The last fit, with the prior that it started from.
        self.fitted: tuple[Vector, Fit] | None = None


class _Guess(NamedTuple):
    coefficients: Vector
    error: float
    known: bool


class InputEstimator:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._server = settings.gemini.server
        self._backend = settings.gemini.backend
        self._max_languages = settings.estimates.max_languages
        self._ttl_s = round(settings.estimates.forget_after)
        self._copies: dict[tuple[str, str], _Copy] = {}
        self._notices = Notices()

    def estimate(self, model: str, features: Features) -> InputEstimate:
        for step in self._refresh_steps(model, features):
            self._store.run(step)
        return self._estimate(model, features)

    async def aestimate(self, model: str, features: Features) -> InputEstimate:
        for step in self._refresh_steps(model, features):
            await self._store.arun(step)
        return self._estimate(model, features)

    def _refresh_steps(self, model: str, features: Features) -> Iterator[Step[None]]:
        """The steps that refresh this process's stale copies of what an estimate for these features needs."""
        keys = [features.language, features.kind, *features.kind.split("+")]
        keys += [self._key(each) for each in (features, _without_extras(features)) if not each.is_text_only]
        for key in filter(None, keys):
            copy, now = self._copies.get((model, key)), self._store.monotonic()
            if copy is None or copy.stale_at < now:
                if copy is not None:
                    # Other calls use the old copy meanwhile.
                    copy.stale_at = now + _FRESH_UNSEEN_S
                args = {"server": self._server, "model": model, "key": key}
                yield Step(_READ, args, partial(self._keep_read, model, key))

    def _estimate(self, model: str, features: Features) -> InputEstimate:
        sizes = regression.row(features)
        if features.has_extras:
            guess = self._with_extras(model, features, sizes)
        else:
            guess = self._without_extras(model, features, sizes)
        # A fit can dip too low for a request unlike any seen.
        tokens = max(regression.dot(guess.coefficients, sizes), regression.dot(NEUTRAL, sizes) / 50, 1)
        return InputEstimate(round(tokens), math.ceil(tokens + _CAUTION * guess.error), guess.known)

    def observe_step(
        self, model: str, features: Features, true_tokens: int, estimated: int | None = None
    ) -> Step[None]:
        """Learn from the provider's count. `estimated` is what was expected, for the record of live error."""
        sizes = regression.row(features)
        keys = {"detected": features.kind, "named": features.language}
        if not features.is_text_only:
            keys = {"cached" if features.cache else "detected": self._key(features)}
        args = {
            "server": self._server,
            "id": unique_id(),
            "model": model,
            "keys": keys,
            "row": (*sizes, true_tokens),
            "weight": regression.weight(sizes),
            "estimated": estimated,
            "rough": regression.ROUGH[: len(sizes)],
            "wild": _WILD_UNSIZED if features.unsized or features.hidden else _WILD,
            "max_keys": self._max_languages,
            "ttl_s": self._ttl_s,
        }
        return Step(_OBSERVE, args, lambda reply: self._observed(model, reply))

    def health(self, model: str) -> dict[str, Any]:
        """`error` (mean, relative) and `bias` (of the sum) of recent estimates; None until one has been checked."""
        reply = self._store.run(Step(_HEALTH, {"server": self._server, "model": model}, dict))
        return {
            "error": reply.get("error"),
            "bias": reply.get("bias"),
            "samples": reply.get("samples", 0),
            "languages": sorted(key for key in reply["languages"] if "/" not in key),
        }

    def _text(self, model: str, features: Features, sizes: Vector) -> _Guess:
        """The best fit for this text: that of its language, else of its script, else of the scripts that it mixes."""
        if features.language and (fit := self._fit(model, features.language, NEUTRAL)):
            return _Guess(fit.coefficients, fit.error(sizes), True)
        blended = self._blend(model, features.kind) if "+" in features.kind else None
        unseen_error = _UNSEEN_ERROR * regression.dot(NEUTRAL, sizes)
        if fit := self._fit(model, features.kind, blended or NEUTRAL):
            if features.language:
                return _Guess(fit.coefficients, max(fit.error(sizes), unseen_error), False)
            return _Guess(fit.coefficients, fit.error(sizes), True)
        if blended:
            return _Guess(blended, _BORROWED_ERROR * regression.dot(blended, sizes), True)
        return _Guess(NEUTRAL, unseen_error, False)

    def _blend(self, model: str, kind: str) -> Vector | None:
        first, second = (self._fit(model, script, NEUTRAL) for script in kind.split("+"))
        return regression.blend(first, second) if first and second else None

    def _without_extras(self, model: str, features: Features, sizes: Vector) -> _Guess:
        """The fit for a request's text and structure.

        Requests with a `Structure` have their own regression. It starts from that of their text.
        """
        if not any(features.structure):
            return self._text(model, features, sizes)
        text = self._text(model, features, regression.row(features._replace(structure=Structure())))
        structure_prior = regression.STRUCTURE_PRIORS[self._backend]
        prior = (*text.coefficients, *structure_prior)
        if fit := self._fit(model, self._key(features), prior, open_ended=bool(features.structure.provider_tools)):
            return _Guess(fit.coefficients, fit.error(sizes), True)
        return _Guess(prior, text.error + _UNSIZED_ERROR * regression.dot(structure_prior, features.structure), False)

    def _with_extras(self, model: str, features: Features, sizes: Vector) -> _Guess:
        """The fit for a whole request.

        Requests with media or unseen content have their own regression. It starts from that of their other parts.
        """
        rest = _without_extras(features)
        text = self._without_extras(model, rest, regression.row(rest))
        prior = regression.with_extras(text.coefficients)
        open_ended = bool(features.cache or features.unsized or features.hidden)
        if fit := self._fit(model, self._key(features), prior, open_ended=open_ended):
            return _Guess(fit.coefficients, fit.error(sizes), not features.unsized)
        cache_tokens = _UNSEEN_CACHE_TOKENS if features.cache else 0
        media_error = features.media_tokens * (_FILE_ERROR if features.unsized else _MEDIA_ERROR)
        return _Guess(
            regression.with_extras(prior, cache_tokens),
            text.error + media_error + cache_tokens * _UNSIZED_ERROR,
            text.known and not open_ended,
        )

    def _key(self, features: Features) -> str:
        """The key of the regression for a request that is not text alone."""
        if not any(features.structure):
            return _extras_key(features)
        # A call's values would make the kind flip between prose and JSON within one conversation.
        kind = "latin" if features.kind in ("code", "json", "numbers") else features.kind
        # The provider's own tools can add any amount to a prompt, which says nothing of requests without them.
        tools = "/tools" if features.structure.provider_tools else ""
        return f"{_extras_key(features._replace(kind=kind))}/{self._backend}{tools}"

    def _fit(self, model: str, key: str, prior: Vector, *, open_ended: bool = False) -> Fit | None:
        if (copy := self._copies.get((model, key))) is None or not copy.sums:
            return None
        fitted = copy.fitted
        # Requests in different languages can share a key, as they do a cache, but not a prior.
        if fitted is None or fitted[0] != prior:
            fitted = copy.fitted = prior, regression.fit(copy.sums, prior, open_ended=open_ended)
        return fitted[1]

    def _keep(self, model: str, key: str, sums: Vector | None) -> None:
        self._copies.pop((model, key), None)
        self._copies[model, key] = _Copy(sums, self._store.monotonic())
        if len(self._copies) > _MAX_COPIES:
            # The newer half stays, since it includes what an estimate under way has just read.
            self._copies = dict(list(self._copies.items())[_MAX_COPIES // 2 :])

    def _keep_read(self, model: str, key: str, reply: LuaTable) -> None:
        self._keep(model, key, reply.get("sums"))

    def _observed(self, model: str, reply: LuaTable) -> None:
        for key, sums in (reply.get("sums") or {}).items():
            self._keep(model, key, sums)
        if reply.get("full"):
            self._notices.warn(
                f"Model {model!r} already has {self._max_languages} languages, so new ones are not learned from. "
                "Pass language tags such as 'en' as `language`, or raise max_languages under [estimates]."
            )


def _without_extras(features: Features) -> Features:
    return features._replace(media_tokens=0, hidden=False, unsized=False, cache=None)


def _extras_key(features: Features) -> str:
    extras = (
        "file" if features.unsized else "hidden" if features.hidden else "media" if features.media_tokens else "text"
    )
    if features.cache:
        return f"{hashlib.sha256(features.cache.encode(errors='surrogatepass')).hexdigest()[:16]}/{extras}"
    return f"{features.kind}/{extras}"
