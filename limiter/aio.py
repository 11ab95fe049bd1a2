"""The limiter for async programs: each operation runs in a thread, so the event loop never waits for Redis."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, ParamSpec, TypeVar

from tokenpace.limiter.ledger import Hold
from tokenpace.limiter.ledger.checks import Duration
from tokenpace.limiter.operations import Operations
from tokenpace.limiter.slot import Slot, take_slot
from tokenpace.limiter.store import background, blocking

P = ParamSpec("P")
T = TypeVar("T")


class AsyncLimiter:
    """The limiter's async methods, as `limiter.aio`. A slot's methods take it as their first argument."""

    def __init__(self, limiter: Operations) -> None:
        self._limiter = limiter
        self.reserve = self._awaitable(limiter.reserve)
        self.admit = self._awaitable(limiter.admit)
        self.check = self._awaitable(limiter.check)
        self.allow = self._awaitable(limiter.allow)
        self.settle = self._awaitable(limiter.settle)
        self.release = self._awaitable(limiter.release)
        self.renew = self._awaitable(limiter.renew)
        self.value = self._awaitable(limiter.value)
        self.held = self._awaitable(limiter.held)
        self.balance = self._awaitable(limiter.balance)
        self.spend = self._awaitable(limiter.spend)
        self.estimate = self._awaitable(limiter.estimate)
        self.estimate_input = self._awaitable(limiter.estimate_input)
        self.observe_input = self._awaitable(limiter.observe_input)
        self.ensure_customer = self._awaitable(limiter.ensure_customer)
        self.set_plan = self._awaitable(limiter.set_plan)
        self.set_limit = self._awaitable(limiter.set_limit)
        self.set_cap = self._awaitable(limiter.set_cap)
        self.set_deployment_cap = self._awaitable(limiter.set_deployment_cap)
        self.erase = self._awaitable(limiter.erase)
        self.grant = self._awaitable(limiter.grant)
        self.revoke_grant = self._awaitable(limiter.revoke_grant)
        self.start_period = self._awaitable(limiter.start_period)
        self.suspend = self._awaitable(limiter.suspend)
        self.unsuspend = self._awaitable(limiter.unsuspend)
        self.run_spend = self._awaitable(limiter.run_spend)
        self.save_plan = self._awaitable(limiter.save_plan)
        self.delete_plan = self._awaitable(limiter.delete_plan)
        self.plans = self._awaitable(limiter.plans)
        self.correct = self._awaitable(Slot.correct)
        self.cancel = self._awaitable(Slot.cancel)
        self.refused = self._awaitable(Slot.refused)

    async def pace(self, model: str, tokens: int, *, lane: str = "default", timeout: Duration | None = None) -> Slot:
        """As `Limiter.pace`. It takes no thread while it waits, and a caller that is cancelled gives its slot back."""
        gates = self._limiter.gates_for(model)
        return await background.arun(take_slot(gates, model, tokens, lane, timeout), Slot.acancel)

    def _awaitable(self, function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
        async def call(*args: P.args, **kwargs: P.kwargs) -> T:
            return await blocking.in_redis_thread(partial(function, *args, **kwargs), self._release_unclaimed)

        return call

    def _release_unclaimed(self, result: object) -> None:
        if isinstance(result, Hold):
            self._limiter.release(result)
