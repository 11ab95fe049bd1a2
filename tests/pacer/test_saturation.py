"""Minutes of a full quota, simulated."""

import random

import pytest

from tests.pacer.simulation import Simulation
from tokenpace.limiter.pacer import PacerControl, Pushback


def calls(seed, median, spread):
    rng = random.Random(seed)
    while True:
        true = min(round(median * rng.lognormvariate(0, spread)) + 1, 125_000)
        estimate = round(true * rng.gauss(0.98, 0.05))
        yield estimate, round(estimate * 1.2), true


@pytest.fixture
def simulate(make_settings, clock):
    def run(source, true_tpm=10**6, workers=2, **options):
        settings = make_settings(models={"m": {"tpm": 10**6}})
        return Simulation(settings, clock, true_tpm, **options).run(source, 180, workers)

    return run


def test_even_traffic_fills_the_quota_smoothly_with_no_refusal(simulate):
    run = simulate(calls(0, 2000, 0.6))
    assert run.refused == []
    assert run.used(0, 180) >= 0.97
    assert run.roughness(180) <= 0.06


def test_a_stall_does_not_echo_through_later_minutes(make_settings, clock):
    settings = make_settings(models={"m": {"tpm": 10**6}})
    run, source = Simulation(settings, clock, 2 * 10**6), calls(0, 2000, 0.6)
    control = PacerControl(run.store, settings)
    control.set_quota("m", tpm=1_150_000)
    run.run(source, 60)
    control.reset_quota("m")
    run.run(source, 240, workers=0)
    assert run.roughness(240, start=130) <= 0.06


@pytest.mark.parametrize("seed", range(5))
def test_large_calls_neither_cross_the_quota_nor_starve(simulate, seed):
    run = simulate(calls(seed, 7000, 1.1), workers=4)
    assert run.refused == []
    assert run.used(0, 180) >= 0.9
    assert max(run.waits) < 30


@pytest.mark.parametrize("refusal", [None, Pushback("delay", "minute_quota", delay_s=30, meter="tpm", limit=400_000)])
def test_a_true_quota_of_40_percent_is_found(simulate, refusal):
    run = simulate(calls(0, 1200, 0.6), true_tpm=400_000, refusal=refusal)
    assert run.used(60, 180) >= 0.95
    assert 0 < len(run.refused) <= 0.03 * len(run.accepted)


@pytest.mark.parametrize("median", [2000, 15_000])
def test_two_seconds_of_jitter_before_the_provider_counts_bring_no_refusal(simulate, median):
    run = simulate(calls(1, median, 0.8), jitter_s=2)
    assert run.refused == []
    assert run.used(0, 180) >= 0.92
