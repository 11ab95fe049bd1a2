"""throttled-py's GCRA, with the smallest burst that admits every call."""

from throttled import Quota, RedisStore, Throttled, per_min

from bench.peers.adapters import TIMEOUT_S, Job, Sender, after


def connect(job: Job) -> Sender:
    return connect_with(job, per_min(job.limit, burst=job.largest_tokens))


def connect_with(job: Job, quota: Quota) -> Sender:
    throttle = Throttled(using="gcra", quota=quota, store=RedisStore(server=job.redis_url))

    def wait(tokens: int) -> None:
        if throttle.limit(job.model, cost=tokens, timeout=TIMEOUT_S).limited:
            raise TimeoutError

    return after(wait, job)
