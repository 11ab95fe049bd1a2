import pytest

from tokenpace.limiter import Limiter

# USD per million tokens, so one input token is 1,000 nano-USD and one output token 10,000.
MODELS = {"m": {"tpm": 60_000_000, "prices": {"input": 1.0, "cached": 0.1, "output": 10.0}}}


def plan(value=1000, *, default=False, **limit):
    limit = {"credit": "token", "value": value, "reset": "monthly:1"} | limit
    return {"default": default, "entitlements": {"chat": {"limit": limit}}}


@pytest.fixture
def make_limiter(make_settings, clock):
    """A limiter on the test's clock, whose default plan "free" has one entitlement, "chat", with the given limit."""
    made = []

    def make(value=1000, *, limit=None, **settings):
        plans = {"free": plan(value, default=True, **limit or {}), "pro": plan(100 * (value or 1))}
        base = {"models": MODELS, "credits": {"token": {"price": 0.00002}}, "plans": plans}
        made.append(Limiter(make_settings(**base | settings), clock=clock))
        return made[-1]

    yield make
    for limiter in made:
        limiter.close()


@pytest.fixture
def limiter(make_limiter):
    return make_limiter()


def events(limiter, kind=None):
    found = limiter.events.consumer("test").read(100_000)
    return [event for event in found if kind in (None, event.type)]
