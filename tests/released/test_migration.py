"""Quotas and learned sizes that earlier releases kept under no endpoint's name go to the right endpoints."""

import pytest

from tokenpace.limiter import Limiter
from tokenpace.limiter.pacer import PacerControl

TEXT = "one two three four " * 20


@pytest.fixture
def open_at(make_settings):
    prefix = make_settings().prefix
    return lambda port: Limiter(make_settings(prefix=prefix, gemini={"base_url": f"http://127.0.0.1:{port}"}))


def readings(limiter):
    return PacerControl(limiter.store, limiter.settings).view("m").tpm, limiter.estimate_input("m", TEXT)


def store_unnamed(limiter, *, is_claimed):
    """Leave an operator's quota and a learned size as an earlier release did, and give what they read as."""
    PacerControl(limiter.store, limiter.settings).set_quota("m", tpm=123)
    for _ in range(20):
        limiter.observe_input("m", TEXT, 300)
    redis, prefix, endpoint = limiter.store.redis, limiter.store.prefix, limiter.settings.gemini
    before = readings(Limiter(limiter.settings))
    for key in redis.keys(f"{prefix}at:*"):
        redis.rename(key, prefix + key.partition("\t")[2])
    redis.delete(f"{prefix}first:endpoint", f"{prefix}first:server")
    if is_claimed:
        redis.mset({f"{prefix}first:endpoint": endpoint.name, f"{prefix}first:server": endpoint.server})
    return before


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
@pytest.mark.parametrize("is_claimed", [True, False])
def test_the_order_of_starting_does_not_matter(open_at, order, is_claimed):
    fresh = readings(open_at(3))
    stored = store_unnamed(open_at(1), is_claimed=is_claimed)
    assert [one != other for one, other in zip(fresh, stored, strict=True)] == [True, True]
    assert {port: readings(open_at(port)) for port in order} == {1: stored, 2: fresh if is_claimed else stored}


def test_a_later_start_does_not_undo_a_change(open_at):
    store_unnamed(open_at(1), is_claimed=False)
    first = open_at(1)
    PacerControl(first.store, first.settings).set_quota("m", tpm=456)
    assert [readings(open_at(port))[0] for port in (2, 1)] == [123, 456]
