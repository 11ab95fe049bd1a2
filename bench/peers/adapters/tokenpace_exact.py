"""`Limiter.pace` with the true count, and `slot.correct` after the call."""

import time

from bench.peers.adapters import Call, Job, Sender, post
from tokenpace.config import Settings
from tokenpace.limiter import Limiter


def open_limiter(job: Job) -> Limiter:
    return Limiter(Settings.model_validate({"redis_url": job.redis_url, "models": {job.model: {"tpm": job.limit}}}))


def connect(job: Job) -> Sender:
    limiter = open_limiter(job)

    def send(call: Call) -> float:
        slot = limiter.pace(job.model, call.input_tokens)
        started = time.monotonic()
        if post(job, call):
            slot.correct(call.input_tokens)
        return started

    return send
