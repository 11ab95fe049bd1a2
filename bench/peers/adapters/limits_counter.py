"""The sliding window counter of limits. It cannot wait, so a refused caller asks again."""

import random
import time

from limits import RateLimitItemPerMinute
from limits.storage import storage_from_string
from limits.strategies import SlidingWindowCounterRateLimiter

from bench.peers.adapters import Job, Sender, after


def connect(job: Job) -> Sender:
    limiter = SlidingWindowCounterRateLimiter(storage_from_string(job.redis_url))
    quota = RateLimitItemPerMinute(job.limit)

    def wait(tokens: int) -> None:
        while not limiter.hit(quota, job.model, cost=tokens):
            time.sleep(random.uniform(0.25, 0.75))

    return after(wait, job)
