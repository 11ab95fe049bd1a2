import pytest

from tokenpace.limiter import Limiter


@pytest.fixture
def make_limiter(make_settings):
    """Limiters with one plan. The default pace of refits is so slow that none happens unasked."""

    def make(*, clock=None, entitlement=None, **estimates):
        chat = {"limit": {"credit": "token", "value": 10**12, "reset": "monthly:1"}} | (entitlement or {})
        plans = {"free": {"default": True, "entitlements": {"chat": chat}}}
        settings = make_settings(credits={"token": {}}, plans=plans, estimates={"refit_every": "1h"} | estimates)
        return Limiter(settings, clock=clock)

    return make


@pytest.fixture
def limiter(make_limiter):
    return make_limiter()
