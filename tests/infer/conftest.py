import uuid
from contextlib import ExitStack, contextmanager

import pytest

from bench.fleet import Fleet
from bench.servers import wait_for
from tokenpace.standin import StandIn

ROOMY = {"tpm": 10**9, "count": "estimate", "prices": {"input": 1.0, "output": 2.0}}


def limited(value, **more):
    return {"entitlements": {"chat": {"limit": {"credit": "token", "value": value, **more}}}}


POLICY = {
    "credits": {"token": {"price": 0.001}},
    "plans": {"big": {"default": True, **limited(10**12)}, "small": limited(100_000)},
}


@pytest.fixture(scope="module")
def open_fleet(tmp_path_factory, redis_server):
    """`with open_fleet(workers, **settings)`: real workers and a stand-in of their own."""

    @contextmanager
    def open_(workers=1, *options, redis_url=redis_server.url, standin=None, **settings):
        with ExitStack() as stack:
            server = stack.enter_context(StandIn.launch(**(standin or {})))
            settings = {"models": {"m": ROOMY}, **POLICY, **settings}
            fleet = stack.enter_context(Fleet(tmp_path_factory.mktemp("fleet"), redis_url, server, **settings))
            if workers:
                fleet.add_workers(workers, *options)
            yield fleet

    return open_


@pytest.fixture
def fleet(running):
    """The module's `running` fleet, with its stand-in reset."""
    running.standin.reset()
    return running


@pytest.fixture
def customer():
    return f"c{uuid.uuid4().hex[:8]}"


def sent(fleet, marker="", **fields):
    """The generate calls that reached the stand-in."""
    return [
        call
        for call in fleet.standin.log()
        if call.verb != "count"
        and marker in call.prompt_start
        and all(getattr(call, k) == v for k, v in fields.items())
    ]


def billed(calls):
    return sum(call.billed_tokens for call in calls)


def answers(jobs, timeout=90):
    return [job.get(timeout=timeout, propagate=False) for job in jobs]


def stage_count(fleet, stage, model):
    return sum(getattr(report, stage).get(model, 0) for report in fleet.app.flows.census().workers)


def wait_until_idle(fleet):
    wait_for(fleet.settled, what="an empty broker")
