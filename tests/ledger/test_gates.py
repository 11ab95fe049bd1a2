"""What every caller of the gates gets alike, and what is kept apart."""

import asyncio
import threading

import pytest

from tests.fleets import learned_key
from tests.ledger.conftest import MODELS
from tokenpace.config import parse_settings
from tokenpace.limiter import InvalidRequest, Limiter, Usage
from tokenpace.limiter.pacer import Booking, PacerControl, quota_of


def pace(limiter, **options):
    limiter.pace("m", 1000, **options).correct(1000, output=60_000)


def call(limiter, **options):
    with limiter.call("ada", model="m", input_tokens=1000, **options) as block:
        block.record(Usage(1000, output=60_000))


def call_with_a_bare_amount(limiter, **options):
    with limiter.call("ada", model="m", input_tokens=1000, **options) as block:
        block.record(61_000)


@pytest.mark.parametrize("way_in", [pace, call, call_with_a_bare_amount])
def test_every_way_in_keeps_to_the_spend_rate(make_limiter, clock, way_in):
    limiter = make_limiter(10**9, models={"m": MODELS["m"] | {"spend_per_10m": 1.0}})
    way_in(limiter)
    clock.advance(300)
    with pytest.raises(TimeoutError):
        way_in(limiter, timeout=0)
    clock.advance(302)
    way_in(limiter, timeout=0)
    with pytest.raises(InvalidRequest, match="no known price"):
        way_in(make_limiter(models={"m": {"tpm": 10**6, "spend_per_10m": 1.0}}))


def test_a_chain_that_books_two_quotas_charges_each(make_limiter):
    limiter = make_limiter(models={"m": MODELS["m"], "n": MODELS["m"]})
    bookings = [
        Booking(quota_of(limiter.settings, model), tokens, tokens) for model, tokens in (("m", 300), ("n", 700))
    ]
    limiter.store.chain(*map(limiter.gates.pacer.book_step, bookings))
    control = PacerControl(limiter.store, limiter.settings)
    assert [control.view(model).window_tokens for model in "mn"] == [300, 700]


@pytest.mark.parametrize("order", [1, -1])
def test_quotas_are_apart_for_each_endpoint_and_learned_sizes_for_each_server(make_limiter, order):
    standin = {"base_url": "http://127.0.0.1:1"}
    us, eu = ({"backend": "vertex", "project": "p", "location": location} for location in ("us", "eu"))
    places = {"us": us, "standin": standin}
    text, context, prefix = "one two three four " * 50, {"model": "m", "input": 100}, make_limiter().settings.prefix
    for tokens, name in list(zip((500, 900), places, strict=True))[::order]:
        limiter = make_limiter(10**9, prefix=prefix, gemini=places[name])
        for _ in range(10):
            limiter.observe_input("m", text, tokens)
            limiter.settle(limiter.reserve("ada", context=context), tokens)
        limiter.pace("m", tokens).correct(tokens)
    seen = []
    for place in (us, standin, eu):
        limiter = make_limiter(10**9, prefix=prefix, gemini=place)
        in_window = PacerControl(limiter.store, limiter.settings).view("m").window_tokens
        seen.append(
            (in_window, round(limiter.estimate_input("m", text), -2), limiter.estimate("ada", context=context).value)
        )
    assert seen == [(500, 500, 500), (900, 900, 900), (0, 500, 500)]
    assert limiter.value("ada") == 14_000


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ({}, "developer"),
        ({"base_url": "https://generativelanguage.googleapis.com/", "api_version": "v1beta"}, "developer"),
        ({"backend": "vertex", "project": "p", "location": "us"}, "vertex/p/us"),
        ({"base_url": "HTTP://user:secret@LocalHost:80/gate/?key=secret"}, "developer@http://localhost/gate"),
    ],
)
def test_an_endpoint_has_one_name_however_it_is_spelt(place, name):
    assert parse_settings({"gemini": place}).gemini.name == name


def test_the_sdks_own_variable_is_part_of_the_endpoint(monkeypatch):
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", "http://127.0.0.1:1")
    assert parse_settings({}).gemini.name == "developer@http://127.0.0.1:1"
    assert parse_settings({"gemini": {"backend": "vertex"}}).gemini.name == "vertex"


class Unprintable:
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("fault", ["window", "context"])
def test_an_error_in_learning_does_not_fail_the_charge(limiter, fault):
    if fault == "window":
        limiter.store.redis.set(learned_key(limiter, "hold-estimate:calls:chat\tinput\tm"), "damaged")
    with limiter.call("ada", "chat", 50, context={"model": "m", "input": 5}) as block:
        block.hold.context["odd"] = Unprintable() if fault == "context" else 1
        assert limiter.settle(block.hold, 40).state == "open"
    assert (limiter.value("ada"), limiter.held("ada")) == (40, 0)


def test_async_callers_wait_without_a_thread_each(make_settings):
    limiter, most = Limiter(make_settings(models={"m": {"tpm": 1_200_000}})), []

    async def one():
        async with limiter.call(model="m", input_tokens=100) as block:
            most.append(threading.active_count())
            block.record(Usage(100))

    async def main():
        await asyncio.gather(*(one() for _ in range(300)))

    before = threading.active_count()
    asyncio.run(main())
    assert (limiter.value(None), limiter.held(None)) == (30_000, 0)
    assert max(most) - before < 40
