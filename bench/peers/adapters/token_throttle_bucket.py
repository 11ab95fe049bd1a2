"""token-throttle's bucket. One caller a process asks at a time, since its Redis lock times out under a crowd.

With exact counts there is nothing to refund, so it is spared that step.
"""

from concurrent.futures import ThreadPoolExecutor

import redis
from token_throttle import PerModelConfig, Quota, SyncRateLimiter, SyncRedisBackendBuilder, UsageQuotas

from bench.peers.adapters import Job, Sender, after


def connect(job: Job) -> Sender:
    config = PerModelConfig(quotas=UsageQuotas([Quota(metric="tokens", limit=job.limit, per_seconds=60)]))
    backend = SyncRedisBackendBuilder(redis.Redis.from_url(job.redis_url), key_prefix="bench")
    limiter = SyncRateLimiter(config, backend=backend)
    line = ThreadPoolExecutor(1)
    return after(lambda tokens: line.submit(limiter.acquire_capacity, {"tokens": tokens}, job.model).result(), job)
