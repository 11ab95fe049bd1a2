import uuid

import pytest
from hypothesis import settings as hypothesis_settings

from bench.servers import RedisServer  # importing bench also sets the dummy credentials
from tokenpace.config import parse_settings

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
