import uuid
from contextlib import ExitStack, contextmanager

import pytest
from hypothesis import settings as hypothesis_settings

from bench.fleet import Fleet
from bench.servers import RedisServer  # importing bench also sets the dummy credentials
from tests.fleets import POLICY, ROOMY
from tokenpace.config import parse_settings
from tokenpace.standin import StandIn

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


class Clock:
    """A clock for `Store(settings, clock=...)` that moves only when told."""

    def __init__(self, now=1_800_000_000.0):
        self.now = now

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), persist=False) as server:
        yield server


@pytest.fixture(scope="session")
def make_settings(redis_server):
    """Settings on the shared Redis, each under a prefix of its own."""

    def make(**data):
        base = {"redis_url": redis_server.url, "prefix": f"t{uuid.uuid4().hex[:12]}", "models": {"m": {"tpm": 60_000}}}
        return parse_settings(base | data)

    return make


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
