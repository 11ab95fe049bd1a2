"""What a caller of the limiter alone can await and report."""

import asyncio

import pytest

from bench.servers import wait_for
from tokenpace.config import TokenpaceError
from tokenpace.limiter import InvalidRequest, Limiter
from tokenpace.limiter.pacer import PacerControl


@pytest.fixture
def limiter(make_settings):
    return Limiter(make_settings(models={"m": {"tpm": 10**6}}))


@pytest.fixture
def control(limiter):
    return PacerControl(limiter.store, limiter.settings)


def test_reported_refusals_are_free_are_shown_and_pause_the_model(limiter, control):
    def is_paused_after_one_more():
        with limiter.call(model="m", input_tokens=10, value=10) as call:
            call.refused(429)
        calls.append(call)
        return control.view("m").paused_for == "busy"

    calls = []
    wait_for(is_paused_after_one_more)
    assert sum(point.refused for point in control.history("m")) == len(calls)
    assert (limiter.value(None), limiter.held(None)) == (0, 0)
    with pytest.raises(InvalidRequest, match="status"):
        calls[0].refused(200)


def test_a_refusal_with_a_delay_pauses_the_quota_and_a_timeout_says_so(limiter):
    limiter.pace("m", 10).refused(retry_after=90)
    with pytest.raises(TimeoutError) as caught, limiter.call(model="m", input_tokens=10, timeout=0.01):
        pass
    assert isinstance(caught.value, TokenpaceError) and 30 < caught.value.retry_after <= 91


def test_an_awaited_slot_is_corrected(limiter, control):
    async def main():
        await limiter.aio.correct(await limiter.aio.pace("m", 10), 700)

    asyncio.run(main())
    assert control.view("m").window_tokens == 700
