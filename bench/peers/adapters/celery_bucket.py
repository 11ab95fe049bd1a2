"""The bucket that a Celery worker builds for `rate_limit`. It counts calls, in order, and in one process only."""

import time
from concurrent.futures import ThreadPoolExecutor

from kombu.utils.limits import TokenBucket

from bench.peers.adapters import PROCESSES, Job, Sender, after


def connect(job: Job) -> Sender:
    bucket = TokenBucket(job.limit / 60 / job.mean_tokens / PROCESSES, capacity=1)
    line = ThreadPoolExecutor(1)

    def take() -> None:
        while not bucket.can_consume(1):
            time.sleep(bucket.expected_time(1))

    return after(lambda _: line.submit(take).result(), job)
