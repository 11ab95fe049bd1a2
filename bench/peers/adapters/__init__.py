"""One module for each limiter, with a `connect(job)` that gives its `Sender`.

Each runs in its limiter's own environment, so this file uses only the standard library.
"""

import json
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import urlsplit

PROCESSES = 2
TIMEOUT_S = 600


class Call(NamedTuple):
    prompt: str
    input_tokens: int
    answer_s: float  # how long the stand-in takes over it


@dataclass(frozen=True)
class Job:
    adapter: str
    model: str
    limit: int  # tokens a minute, for all processes together
    mean_tokens: float
    largest_tokens: int
    standin_url: str
    redis_url: str


# Waits for the limiter, sends the call, and gives the monotonic time at which it was let through.
Sender = Callable[[Call], float]


def post(job: Job, call: Call) -> bool:
    """Whether the stand-in accepted the call."""
    body = json.dumps({"contents": [{"role": "user", "parts": [{"text": call.prompt}]}]}).encode()
    with closing(HTTPConnection(urlsplit(job.standin_url).netloc, timeout=TIMEOUT_S)) as connection:
        connection.request("POST", f"/v1beta/models/{job.model}:generateContent", body, {"x-goog-api-key": "dummy"})
        response = connection.getresponse()
        response.read()
    if response.status not in (200, 429):
        raise RuntimeError(f"the stand-in answered {response.status}")
    return response.status == 200


def after(wait: Callable[[int], object], job: Job) -> Sender:
    """The sender for a limiter that only waits, and is told nothing afterwards."""

    def send(call: Call) -> float:
        wait(call.input_tokens)
        started = time.monotonic()
        post(job, call)
        return started

    return send
