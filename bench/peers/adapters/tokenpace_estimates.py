"""`Limiter.pace` with its own estimate from the text. It learns the true count only from an answer."""

import time

from bench.peers.adapters import Call, Job, Sender, post
from bench.peers.adapters.tokenpace_exact import open_limiter


def connect(job: Job) -> Sender:
    limiter = open_limiter(job)

    def send(call: Call) -> float:
        slot = limiter.pace(job.model, limiter.estimate_input(job.model, call.prompt))
        started = time.monotonic()
        if post(job, call):
            slot.correct(call.input_tokens)
            limiter.observe_input(job.model, call.prompt, call.input_tokens)
        return started

    return send
