"""The rate controller and the circuit breaker, over many seeded providers."""

import itertools
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.pacer.pure import Run, lua
from tokenpace.standin import Phase, Pool, Quota

M = 1_000_000
# Calls of one size or of many, and refusals that come at once or take a while.
VARIANTS = [{"seed": n, "spread": 0.4 * (n % 2), "refusal_s": 0.2 if n // 2 else 0.02} for n in range(4)]


def pool(window_s, *phases):
    return Quota(window_s=window_s, pool=Pool(phases=[Phase(**{"seconds": 1000} | phase) for phase in phases]))


def runs(*args, **more):
    return [Run(*args, **more, **variant) for variant in VARIANTS]


@pytest.mark.parametrize("size", [1000, 4000])
@pytest.mark.parametrize("share", [0.002, 0.02, 0.1, 0.3])
def test_refusals_at_random_leave_the_quota_full(share, size):
    for run in runs(pool(60, {"tpm": M, "refused_share": share}), M, 170, size=size):
        assert run.used(50, 170) >= 0.95


def test_cuts_that_leave_the_refused_share_as_it_was_are_undone():
    for run in runs(pool(60, {"seconds": 60, "tpm": M}, {"tpm": M, "refused_share": 0.3}), M, 170):
        assert run.used(60, 75) < 0.95 <= run.used(90, 170)


@pytest.mark.parametrize(("provider_s", "stated_s"), [(60, 60), (10, 10), (10, 60)])
@pytest.mark.parametrize("true_share", [0.4, 0.7])
def test_a_true_quota_under_the_stated_one_is_found(true_share, provider_s, stated_s):
    for run in runs(pool(provider_s, {"tpm": M}), M / true_share * stated_s / 60, 240, window_s=stated_s):
        assert run.used(60, 240) >= 0.95
        assert run.refused_beyond_chance(0, 240) <= 0.03


@pytest.mark.parametrize("error", ["bare", "unavailable"])
@pytest.mark.parametrize("begins", [30, 70])
def test_an_outage_gets_only_probes_and_teaches_nothing(begins, error):
    phases = {"seconds": begins, "tpm": M}, {"seconds": 40, "tpm": 0, "error": error}, {"tpm": M}
    for run in runs(pool(60, *phases), M, begins + 90):
        assert run.calls(begins + 2, begins + 40) <= 15
        assert run.used(begins + 60, begins + 90) >= 0.95


@pytest.mark.parametrize("share", [0, 0.1])
@pytest.mark.parametrize("tpm", [M, 2 * M])
def test_auto_follows_a_capacity_that_halves_and_triples(tpm, share):
    phases = [{"seconds": 90, "tpm": round(tpm * times), "refused_share": share} for times in (1, 0.5, 1.5)]
    played = runs(pool(10, *phases), None, 270)
    for start in (50, 140, 230):
        assert statistics.mean(run.used(start, start + 40) for run in played) >= 0.9
    assert max(run.refused_beyond_chance(0, 270) for run in played) <= 0.05


def test_auto_finds_a_capacity_far_below_its_first_rate():
    for run in runs(pool(10, {"tpm": M // 10}), None, 170, size=100):
        assert run.used(50, 170) >= 0.9


@given(st.permutations(range(1, 30)), st.integers(1, 29))
def test_a_run_of_failures_is_the_same_in_whatever_order_they_come(numbers, count):
    marks, failed = lua.marks_new(), numbers[:count]
    for number in failed:
        lua.marks_add(marks, number)
    sides = (itertools.count(failed[0], -1), itertools.count(failed[0] + 1))
    assert lua.marks_run(marks, 0, failed[0]) == sum(len([*itertools.takewhile(failed.__contains__, s)]) for s in sides)
