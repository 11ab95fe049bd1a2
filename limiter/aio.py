"""The limiter for async programs: each operation runs in a thread, so the event loop never waits for Redis."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from tokenpace.limiter.ledger import Hold

if TYPE_CHECKING:
    from tokenpace.limiter.limiter import Limiter

P = ParamSpec("P")
T = TypeVar("T")


class AsyncLimiter:
    """`limiter.aio`. To pace as well, use `async with limiter.call(...)`."""

    def __init__(self, limiter: "Limiter") -> None:
        self._limiter = limiter
        # Not the loop's own pool, which an outage of Redis would fill.
        self._threads = ThreadPoolExecutor(32, "tokenpace-aio")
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
        self.grant = self._awaitable(limiter.grant)

    async def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a blocking function. Cancelling the caller does not stop it, but a hold that it gives is released."""
        future = self._threads.submit(function, *args, **kwargs)
        try:
            return await asyncio.shield(asyncio.wrap_future(future))
        except asyncio.CancelledError:
            self._threads.submit(self._release_unclaimed, future)
            raise

    def _awaitable(self, function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
        async def call(*args: P.args, **kwargs: P.kwargs) -> T:
            return await self.run(function, *args, **kwargs)

        return call

    def _release_unclaimed(self, future: Future[Any]) -> None:
        if isinstance(hold := future.result(), Hold):
            self._limiter.release(hold)
