"""The limiter on its own: both gates and both estimators, for any provider and without Celery."""

import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from datetime import date
from functools import cached_property
from typing import Any, Literal, Self

from tokenpace.config import Settings, load_settings
from tokenpace.config.policy import MAX_AMOUNT
from tokenpace.limiter.aio import AsyncLimiter
from tokenpace.limiter.call import Call, Request
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.estimators import Estimate, Features, HoldEstimator, InputEstimator, Refitter, measure
from tokenpace.limiter.ledger import Denial, Hold, Ledger, Settlement, UsageRow, checks, validate_customer
from tokenpace.limiter.ledger.export import Grouping, usage_rows
from tokenpace.limiter.pacer import Pacer, Slot
from tokenpace.limiter.pricing import CostLine, Pricer
from tokenpace.limiter.renewal import Renewer
from tokenpace.limiter.store import Step, Store
from tokenpace.limiter.usage import Usage

Context = Mapping[str, Any]


class Limiter:
    """Safe to share between threads. A `customer` of None is the built-in unlimited account.

    A `context` describes a call to the hold estimator. Its "model" and "input" also price the call.
    """

    def __init__(self, settings: Settings, *, clock: Callable[[], float] | None = None) -> None:
        self.settings = settings
        self.store = Store(settings, clock=clock)
        self.ledger = Ledger(self.store, settings)
        self.pacer = Pacer(self.store, settings)
        self.inputs = InputEstimator(self.store, settings)
        self.holds = HoldEstimator(self.store, settings)
        self.pricer = Pricer(settings)
        self.renewer = Renewer(self.ledger, settings)

        self.ensure_customer = self.ledger.ensure_customer
        self.set_plan = self.ledger.set_plan
        self.set_limit = self.ledger.set_limit
        self.set_cap = self.ledger.set_cap
        self.set_deployment_cap = self.ledger.set_deployment_cap
        self.grant = self.ledger.grant
        self.balance = self.ledger.balance
        self.spend = self.ledger.spend
        self.events = self.ledger.events

    @classmethod
    def from_config(cls, path: str | os.PathLike[str] | None = None) -> Self:
        return cls(load_settings(path))

    @cached_property
    def aio(self) -> AsyncLimiter:
        """The same operations as coroutines."""
        return AsyncLimiter(self)

    def reserve(
        self,
        customer: str | None,
        entitlement: str | None = None,
        value: int | None = None,
        *,
        context: Context | None = None,
    ) -> Hold | None:
        """Hold `value`, or else the prediction for `context`. None when denied; `check` says why."""
        outcome = self.admit(customer, entitlement, value, context=context)
        return outcome if isinstance(outcome, Hold) else None

    def admit(
        self,
        customer: str | None,
        entitlement: str | None = None,
        value: int | None = None,
        *,
        context: Context | None = None,
    ) -> Hold | Denial:
        """`reserve`, but with the `Denial` in place of None."""
        context = _context(context)
        model, cost = self._pricing(context)
        reserve = self.ledger.reserve_step(
            hold_id=secrets.token_hex(12), model=model, value=value, cost=cost, priced_by_usage=False
        )
        outcome: Hold | Denial = self._decide(customer, entitlement, context if value is None else None, reserve)
        if isinstance(outcome, Hold):
            outcome.context.update(context)
        return outcome

    def check(
        self,
        customer: str | None,
        entitlement: str | None = None,
        value: int | None = None,
        *,
        context: Context | None = None,
    ) -> Literal[True] | Denial:
        """Would `reserve` succeed now? True, or a `Denial`, which is false."""
        context = _context(context)
        check = self.ledger.check_step(value=value, cost=self._pricing(context)[1])
        denial: Denial | None = self._decide(customer, entitlement, context if value is None else None, check)
        return True if denial is None else denial

    def allow(
        self,
        customer: str | None,
        entitlement: str | None = None,
        value: int = 1,
        *,
        context: Context | None = None,
        overhead: float | None = None,
        key: str | None = None,
    ) -> Literal[True] | Denial:
        """Check and record in one step. For a day, a repeat with the same `key` records nothing more."""
        model, cost = self._pricing(_context(context))
        cost_nano = None if overhead is None else checks.nano("overhead", overhead)
        allow = self.ledger.allow_step(value, key=key, model=model, cost=cost, cost_nano=cost_nano)
        denial: Denial | None = self._decide(customer, entitlement, None, allow)
        return True if denial is None else denial

    def settle(
        self,
        hold: Hold,
        value: int | Usage,
        *,
        context: Context | None = None,
        overhead: float | None = None,
        estimated: bool = False,
        learn: bool = True,
    ) -> Settlement:
        """Record what the call used, free its hold and teach the estimate. A repeat has no effect.

        `overhead` is the provider's cost in USD; without it a `Usage` is priced by the hold's model. `estimated` marks
        a call whose outcome is unknown, and `learn=False` one that was cut short. Neither teaches the estimate.
        """
        _require_hold(hold)
        usage = checks.usage(value) if isinstance(value, Usage) else None
        amount = checks.amount("value", value if usage is None else usage.total)
        cost_nano = None if overhead is None else checks.nano("overhead", overhead)
        if cost_nano is None and usage is not None and hold.model is not None:
            cost_nano = self.pricer.cost_nano(hold.model, usage)
        steps: list[Step[Any]] = [
            self.ledger.settle_step(hold.id, amount, usage=usage, cost_nano=cost_nano, estimated=estimated, hold=hold)
        ]
        context = hold.context if context is None else _context(context)
        if learn and context and not estimated:
            steps.append(self.holds.observe_step(hold.customer, context, amount))
        settlement: Settlement = self.store.chain(*steps)[0]
        return settlement

    def release(self, hold: Hold) -> bool:
        """Free the hold and record nothing. False if it had already ended."""
        _require_hold(hold)
        return self.store.run(self.ledger.release_step(hold.id, hold=hold))

    def renew(self, hold: Hold) -> None:
        """Give an open hold a full `hold_ttl` from now."""
        _require_hold(hold)
        self.ledger.renew([hold.id])

    def call(
        self,
        customer: str | None = None,
        entitlement: str | None = None,
        value: int | None = None,
        *,
        model: str | None = None,
        input_tokens: int | None = None,
        context: Context | None = None,
        lane: str = "default",
        wait: float = 0.0,
        timeout: float | None = None,
    ) -> Call:
        """A `with` or `async with` block that holds, paces if given a `model`, and always settles or releases.

        It waits up to `wait` seconds for other holds, then raises `BudgetExceeded`; and up to `timeout` for the pacer.
        """
        if not (isinstance(wait, int | float) and wait >= 0):
            raise InvalidRequest(f"wait must be a number of seconds, or math.inf; got {wait!r}")
        context = dict(_context(context))
        if input_tokens is not None:
            context.setdefault("input", checks.amount("input_tokens", input_tokens))
        if model is not None:
            if input_tokens is None:
                raise InvalidRequest("pacing a model needs input_tokens; estimate_input gives a figure")
            context.setdefault("model", model)
        return Call(self, Request(customer, entitlement, value, context, model, input_tokens or 0, lane, wait, timeout))

    def value(self, customer: str | None, entitlement: str | None = None) -> int:
        """What is recorded in the current period."""
        return self.ledger.balance(customer, entitlement).used

    def held(self, customer: str | None, entitlement: str | None = None) -> int:
        """What open holds take of the current period."""
        return self.ledger.balance(customer, entitlement).held

    def export(
        self,
        customer: str | None = None,
        *,
        since: date | None = None,
        until: date | None = None,
        by: Grouping = "month",
    ) -> Iterator[UsageRow]:
        """Usage and money by period, customer, entitlement and model. Both dates are included."""
        return usage_rows(self.store, customer, since, until, by)

    def estimate(
        self,
        customer: str | None,
        entitlement: str | None = None,
        *,
        context: Context | None = None,
        quantile: float | None = None,
    ) -> Estimate | None:
        """What `reserve` would hold. None before any call has settled."""
        return self.holds.estimate(validate_customer(customer), entitlement, _context(context), quantile)

    def pace(self, model: str, tokens: int, *, lane: str = "default", timeout: float | None = None) -> Slot:
        """Block until a call of `tokens` input tokens may start. Correct the slot once the true count is known."""
        return self.pacer.pace(model, tokens, lane=lane, timeout=timeout)

    def estimate_input(self, model: str, text: str, language: str | None = None) -> int:
        return self.inputs.estimate(checks.name("model", model), _measure(text, language)).tokens

    def observe_input(self, model: str, text: str, tokens: int, language: str | None = None) -> None:
        """Teach the input estimator the provider's own count."""
        features, tokens = _measure(text, language), checks.amount("tokens", tokens)
        expected = self.inputs.estimate(checks.name("model", model), features).tokens
        self.store.run(self.inputs.observe_step(model, features, tokens, expected))

    def refit(self) -> int:
        """One pass of the refit daemon, now. Gives how many lines were fitted."""
        return Refitter(self.store, self.settings).refit()

    def close(self) -> None:
        self.store.close()

    def _decide(self, customer: str | None, entitlement: str | None, predict: Context | None, last: Step[Any]) -> Any:
        steps: list[Step[Any]] = [self.ledger.account_step(customer, entitlement)]
        if predict is not None:
            steps.append(self.holds.predict_step(customer, predict, ceiling=MAX_AMOUNT))
        outcome = self.ledger.decide(*steps, last)
        if isinstance(outcome, Denial) and outcome.reason == "needs_exact":
            raise InvalidRequest(f"{outcome}; pass it as value")
        return outcome

    def _pricing(self, context: Context) -> tuple[str | None, CostLine | None]:
        model, input_tokens = context.get("model"), context.get("input")
        if not isinstance(model, str):
            return None, None
        # With no count of the input, all of the hold is priced as output, which is the dearer kind.
        return model, self.pricer.line(model, checks.count_or_zero(input_tokens))


def _context(context: Context | None) -> Context:
    if context is None:
        return {}
    if not isinstance(context, dict | Mapping):
        raise InvalidRequest(f"context must be a dict, not a {type(context).__name__}")
    return context


def _require_hold(hold: object) -> None:
    if not isinstance(hold, Hold):
        raise InvalidRequest(f"expected a Hold, not {type(hold).__name__}; reserve gives None when it denies a call")


def _measure(text: str, language: str | None) -> Features:
    if not isinstance(text, str):
        raise InvalidRequest(f"text must be a str, not {type(text).__name__}")
    if not isinstance(language, str | None):
        raise InvalidRequest(f'language must be a tag such as "en", not {type(language).__name__}')
    return measure([text], language=language)
