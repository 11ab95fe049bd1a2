from datetime import UTC, datetime

import pytest
from google.genai import errors
from hypothesis import given
from hypothesis import strategies as st

from tokenpace.standin import Arrival, Phase, Pool, Quota, summarize
from tokenpace.standin.quota import Meter


@given(st.sampled_from(["sliding", "fixed"]), st.lists(st.tuples(st.integers(0, 30), st.integers(1, 110)), max_size=60))
def test_the_meter_agrees_with_adding_up(window, steps):
    meter, quota, now, accepted = Meter(), Quota(tpm=100, rpm=4, window=window), 0, []

    def fits(moment, tokens):
        start = moment - 59 if window == "sliding" else moment // 60 * 60
        inside = [size for at, size in accepted if at >= start]
        return sum(inside) + tokens <= 100 and len(inside) < 4

    for gap, tokens in steps:
        now += gap
        excess = meter.admit(quota, now, tokens, 0)
        assert (excess is None) == fits(now, tokens)
        if excess is None:
            accepted.append((now, tokens))
        else:
            assert not fits(now + excess.delay_s - 1, tokens)


def test_the_day_ends_at_pacific_midnight():
    midnight = datetime(2027, 1, 5, 8, tzinfo=UTC).timestamp()
    meter, quota = Meter(), Quota(rpd=1)
    assert [meter.admit(quota, midnight + at, 1, 0) is None for at in (-80_000, -1, 0)] == [True, False, True]


def test_spend_is_limited_over_ten_minutes():
    meter, quota = Meter(), Quota(spend_usd=10)
    assert [meter.admit(quota, at, 1, 6) is None for at in (0, 599, 600)] == [True, False, True]


def test_a_full_quota_refuses_in_each_backends_shape(standin, models, backend):
    standin.configure(models={"m": {"tpm": 1000, "output_weight": 5}})
    prompt = "[[input=100 output=100]]"
    for model in ("m", "other", "other"):
        models.generate_content(model=model, contents=prompt)
    with pytest.raises(errors.ClientError, match="429") as caught:
        models.generate_content(model="m", contents=prompt)
    assert ("'quotaValue': '1000'" in str(caught.value.details)) == (backend == "developer")
    assert [(call.quota_tokens, call.exceeded) for call in standin.log()[::3]] == [(600, None), (0, "per_minute")]


def test_the_summary_starts_at_the_first_generate_call():
    log = [
        Arrival(0, 50, "m", "count", "developer"),
        Arrival(1, 100, "m", "generate", "developer", quota_tokens=30),
        Arrival(2, 101, "m", "generate", "developer", status=429),
        Arrival(3, 106, "m", "stream", "developer", quota_tokens=10),
        Arrival(4, 110, "m", "generate", "developer", quota_tokens=999),
    ]
    summary = summarize(log, 50, 10, window_s=5)
    assert (summary.used, summary.refused, summary.variation, summary.fullest_window) == (0.4, 1, 0.5, 0.6)


def test_a_short_window_admits_the_whole_limit():
    meter, quota = Meter(), Quota(tpm=100, window_s=2)
    assert [meter.admit(quota, at, 100, 0) is None for at in (0, 1, 2)] == [True, False, True]


def test_a_pool_refuses_at_random_then_by_its_capacity_then_wholly():
    phases = [
        Phase(seconds=100, tpm=10**6, refused_share=0.3),
        Phase(seconds=100, tpm=300),
        Phase(seconds=100, tpm=0, error="unavailable"),
    ]
    meter, quota = Meter(), Quota(window_s=10, pool=Pool(phases=phases, longest_call_s=120))
    refusals = [meter.admit(quota, 5000 + tenth / 10, 1, 0) for tenth in range(4000)]
    counts = [sum(map(bool, refusals[start : start + 1000])) for start in range(0, 4000, 1000)]
    assert counts == [pytest.approx(each, abs=40) for each in (300, 500, 1000, 300)]
    assert {each.kind for each in refusals[2000:3000]} == {"unavailable"}
    assert 100 < max(meter.extra_latency_s(quota) for _ in range(200)) <= 120
