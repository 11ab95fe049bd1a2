"""The other controllers, each with an endless backlog. This runs in an environment of its own, with their packages.

It reads the stand-in's address, the calls and the entries from one line of input, and runs until it is ended.
"""

import asyncio
import itertools
import json
import sys
import time
from collections.abc import Awaitable, Callable
from types import SimpleNamespace

import aiohttp
from botocore.retries import adaptive, bucket, throttling
from inspect_ai.util._concurrency import AdaptiveConcurrency, AdaptiveConcurrencyController

from bench.peers.caller import loopback_only

# The largest pool needs about a thousand calls in flight.
MOST_IN_FLIGHT = 2000
# A refused call keeps its place for this long, as a retry's backoff would.
BACKOFF_S = 1.0

# Sends a call of that many tokens, and gives the reply's status.
Send = Callable[[int], Awaitable[int]]


async def keep_sending(
    sizes: list[int], send: Send, wait: Callable[[int], Awaitable[object]], hear: Callable[[int], object]
) -> None:
    """Start a call each time that `wait` allows, and tell `hear` its status."""
    places = asyncio.Semaphore(MOST_IN_FLIGHT)

    async def call(tokens: int) -> None:
        hear(status := await send(tokens))
        await asyncio.sleep(0 if status == 200 else BACKOFF_S)
        places.release()

    async with asyncio.TaskGroup() as calls:
        for tokens in itertools.cycle(sizes):
            await places.acquire()
            await wait(tokens)
            calls.create_task(call(tokens))


async def timestamp(sizes: list[int], send: Send, tpm: int) -> None:
    """One timestamp at a fixed rate, which ignores refusals."""
    next_at = time.monotonic()

    async def wait(tokens: int) -> None:
        nonlocal next_at
        await asyncio.sleep(next_at - time.monotonic())
        next_at += tokens * 60 / tpm

    await keep_sending(sizes, send, wait, lambda _: None)


async def botocore(sizes: list[int], send: Send, _tpm: int) -> None:
    """The limiter of `retry_mode = "adaptive"`, put together as botocore does. Only a 429 counts as a throttle."""
    clock = bucket.Clock()
    limiter = adaptive.ClientRateLimiter(
        throttling.CubicCalculator(starting_max_rate=0, start_time=clock.current_time()),
        adaptive.RateClocker(clock),
        bucket.TokenBucket(max_rate=1, clock=clock),
        SimpleNamespace(is_throttling_error=lambda status: status == 429),
        clock,
    )
    await keep_sending(
        sizes,
        send,
        lambda _: asyncio.to_thread(limiter.on_sending_request, None),
        lambda status: limiter.on_receiving_response(status=status),
    )


async def inspect(sizes: list[int], send: Send, _tpm: int) -> None:
    """Inspect's adaptive concurrency, with its upper bound raised from 100 so that slow calls could fill the pool."""
    controller = AdaptiveConcurrencyController("pool", AdaptiveConcurrency(max=MOST_IN_FLIGHT), visible=False)
    backlog = itertools.cycle(sizes)

    async def caller() -> None:
        while True:
            async with controller.semaphore:
                if (status := await send(next(backlog))) == 200:
                    controller.notify_success()
                    continue
                if status == 429:
                    controller.notify_retry()
                await asyncio.sleep(BACKOFF_S)

    await asyncio.gather(*(caller() for _ in range(MOST_IN_FLIGHT)))


async def main(url: str, sizes: list[int], entries: dict[str, tuple[str, int]]) -> None:
    rivals = {each.__name__: each for each in (timestamp, botocore, inspect)}
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:

        def sender(model: str) -> Send:
            async def send(tokens: int) -> int:
                body = {"contents": [{"role": "user", "parts": [{"text": f"[[input={tokens}]]"}]}]}
                address = f"{url}/v1beta/models/{model}:generateContent"
                async with session.post(address, json=body, headers={"x-goog-api-key": "dummy"}) as reply:
                    await reply.read()
                return reply.status

            return send

        await asyncio.gather(*(rivals[name](sizes, sender(model), tpm) for model, (name, tpm) in entries.items()))


if __name__ == "__main__":
    sys.addaudithook(loopback_only)
    asyncio.run(main(*json.loads(input())))
