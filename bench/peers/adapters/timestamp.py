"""One shared timestamp. A call waits for it, and moves it on by its share of a minute."""

import time
from pathlib import Path

import redis

from bench.peers.adapters import Job, Sender, after


def connect(job: Job) -> Sender:
    book = redis.Redis.from_url(job.redis_url).register_script(Path(__file__).with_suffix(".lua").read_bytes())
    return after(lambda tokens: time.sleep(book([job.model], [round(tokens * 60e6 / job.limit)]) / 1e6), job)
