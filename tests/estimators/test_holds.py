import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.estimators.calls import estimate, settle
from tests.fleets import learned_key
from tokenpace.limiter.errors import InvalidRequest

INPUTS = (200, 900, 400, 1200, 600)


def test_five_exact_calls_give_the_exact_line_at_once(limiter):
    assert estimate(limiter, 800) is None
    for basis in INPUTS:
        settle(limiter, basis, basis + 380)
    assert estimate(limiter, 800).value == 1180
    holds = [limiter.reserve("ada", "chat", context={"model": "m", "input": basis}) for basis in (50, 800, 120_000)]
    assert [hold.amount for hold in holds] == [430, 1180, 120_380]
    assert estimate(limiter, 800, model="other") is None


def test_a_customers_own_calls_take_over_after_five(limiter):
    for basis in INPUTS * 6:
        settle(limiter, basis, basis + 380, "bob")
    for basis in INPUTS:
        assert estimate(limiter, 800).source == "segment"
        settle(limiter, basis, 3 * basis + 100)
    assert estimate(limiter, 800)[:3] == (2500, "customer", 5)
    assert estimate(limiter, 800, "bob").value == 1180


def test_caution_with_few_calls_follows_their_scatter(limiter):
    margins = []
    for scatter in (10, 100):
        for output in (500 - scatter, 500, 500 + scatter):
            settle(limiter, 1000, 1000 + output, model=str(scatter))
        margins.append(estimate(limiter, 1000, model=str(scatter)).value - (1500 + scatter))
    assert margins[0] > 0
    assert margins[1] == pytest.approx(10 * margins[0], abs=10)


@pytest.mark.parametrize("spread", [0, 5])
@pytest.mark.parametrize("count", [5, 60])
def test_inputs_of_one_size_say_little_of_one_100_times_larger(limiter, spread, count):
    rng = random.Random(count)
    for _ in range(count):
        basis = 1000 + rng.randint(0, spread)
        settle(limiter, basis, basis + rng.randint(100, 900))
    limiter.refit()
    for customer in ("ada", "new"):
        assert 100_100 <= estimate(limiter, 100_000, customer).value <= 102_000


def test_a_steep_slope_among_short_prompts_is_not_carried_to_a_long_one(limiter):
    for basis, output in [(20, 10), (40, 1500)] * 20:
        settle(limiter, basis, basis + output)
    limiter.refit()
    for customer in ("ada", "new"):
        assert estimate(limiter, 40, customer).value == 1540
        assert 8010 <= estimate(limiter, 8000, customer).value <= 14_000


def test_a_rate_that_every_call_shows_is_carried_to_a_long_one(limiter):
    for basis in INPUTS:
        settle(limiter, basis, 3 * basis + 100)
    assert estimate(limiter, 100_000).value == 300_100


def test_a_falling_output_does_not_put_the_hold_below_the_input(limiter):
    for basis in range(500, 4000, 100):
        settle(limiter, basis, 4000)
    assert estimate(limiter, 2000).value == 4000
    assert estimate(limiter, 100_000).value >= 100_000


@pytest.mark.parametrize(
    ("field", "calls", "basis", "expected"),
    [
        ("pages", [(3, 1500)], 30, 15_000),
        ("pages", [(pages, 560 * pages + 200) for pages in (1, 7, 3, 12, 5)], 100, 56_200),
        ("seconds", [(seconds, round(seconds * 2)) for seconds in (1.5, 30.5, 12.0)], 10.5, 21),
        ("input", [(basis, basis // 100) for basis in INPUTS], 50_000, 500),
        ("input", [(basis, 7) for basis in INPUTS], 50_000, 7),
    ],
)
def test_other_bases_and_units(make_limiter, field, calls, basis, expected):
    limiter = make_limiter(entitlement={"estimate_basis": field})
    for size, used in calls:
        settle(limiter, size, used, **{field: size})
    assert estimate(limiter, basis, **{field: basis}).value == expected


def test_coverage_is_near_the_quantile_and_is_recorded(limiter):
    rng, covered = random.Random(3), []
    for _ in range(1000):
        basis = rng.randint(100, 5000)
        used = basis + round(rng.lognormvariate(5, 1))
        covered.append(used <= settle(limiter, basis, used).amount)
    assert 0.88 <= sum(covered) / 1000 <= 0.92
    health = limiter.holds.health("m")
    assert health["samples"] == 1000
    assert health["coverage"] == pytest.approx(sum(covered) / 1000, abs=0.02)


def test_the_quantile_is_a_setting_and_an_argument(make_limiter):
    limiter = make_limiter(quantile=0.5)
    for output in range(1, 20):
        settle(limiter, 100, 100 + 10 * output)
    assert [estimate(limiter, 100, quantile=quantile).value for quantile in (None, 0.1, 0.9)] == [200, 120, 280]
    with pytest.raises(InvalidRequest, match="between 0 and 1"):
        estimate(limiter, 100, quantile=90)


def test_floor_and_ceiling_bound_the_prediction(limiter):
    def predict(**bounds):
        step = limiter.holds.predict_step("ada", {"model": "m", "input": 800}, **bounds)
        return limiter.store.chain(limiter.ledger.account_step("ada", None), step)[step]

    assert predict(floor=800) is None
    settle(limiter, 200, 580)
    assert [predict(), predict(floor=2000), predict(floor=800, ceiling=900)] == [1180, 2000, 900]


def test_a_repeated_settle_teaches_once(limiter):
    hold = settle(limiter, 200, 580)
    limiter.settle(hold, 580, context={"model": "m", "input": 200})
    assert estimate(limiter, 200).samples == 1


@pytest.mark.parametrize("basis", [None, "800", -1, True, float("nan"), float("inf")])
def test_a_call_without_a_basis_is_metered_and_logged_once(limiter, caplog, basis):
    settle(limiter, basis, 500)
    settle(limiter, basis, 500)
    assert limiter.value("ada", "chat") == 1000
    assert estimate(limiter, 800) is None
    assert caplog.text.count("under 'input', the estimate_basis") == 1


def test_segments_are_capped_and_an_idle_one_makes_way(make_limiter, clock, caplog):
    limiter = make_limiter(clock=clock, max_segments=3)
    for request in range(20):
        settle(limiter, 100, 200, model=f"request {request}" * 20)
    assert limiter.value("ada", "chat") == 4000
    assert len(limiter.store.redis.keys(learned_key(limiter, "hold-estimate:line:*"))) == 6
    assert "raise max_segments" in caplog.text
    clock.advance(2 * 86400)
    settle(limiter, 100, 200)
    assert estimate(limiter, 100).value == 200


def test_windows_are_bounded_follow_a_change_and_expire(make_limiter):
    limiter = make_limiter(window=32)
    for output in [5000] * 60 + [100] * 40:
        settle(limiter, 100, 100 + output)
    assert estimate(limiter, 100).value == estimate(limiter, 100, "new").value == 200
    redis = limiter.store.redis
    for kind in ("calls", "line", "segments"):
        assert min(map(redis.ttl, redis.keys(learned_key(limiter, f"hold-estimate:{kind}:*")))) > 0
    lengths = [redis.llen(key) for key in redis.keys(learned_key(limiter, "hold-estimate:calls:*"))]
    assert len(lengths) == 2
    assert max(lengths) <= 36


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 10**5)), min_size=1, max_size=8))
def test_a_hold_covers_the_input_and_never_falls_as_it_grows(make_limiter, calls):
    limiter = make_limiter()
    for basis, output in calls:
        settle(limiter, basis, basis + output)
    bases = (0, 10, 1000, 10**5, 10**8)
    values = [estimate(limiter, basis).value for basis in bases]
    limiter.store.close()
    assert values == sorted(values)
    assert all(value >= basis for value, basis in zip(values, bases, strict=True))
