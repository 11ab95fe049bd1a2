import json
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.estimators import replay_text
from tests.fleets import learned_key
from tokenpace.limiter.estimators import InputEstimator, Structure, measure

NEWS = Path(__file__).parents[3] / "shared" / "data" / "text" / "news.jsonl"
ENGLISH = "Please read the report below and say what it finds. "
CHINESE = "这份报告说明了今年各地区的降雨量和粮食产量。"


def teach(limiter, features, tokens, estimated=None):
    limiter.store.run(limiter.inputs.observe_step("m", features, tokens, estimated))


def teach_rate(limiter, text, tokens, **options):
    for times in (3, 20, 8, 40, 12):
        teach(limiter, measure([text * times], **options), tokens * times)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (ENGLISH, "latin"),
        ("", "latin"),
        (CHINESE, "cjk"),
        ("今年の各地域の降水量について報告します。", "kana"),
        ("Báo cáo này cho biết lượng mưa của từng vùng.", "latin-vi"),
        ("Ìròyìn yìí sọ bí òjò ṣe rọ̀ tó ní ọdún yìí.", "latin-dotted"),
        ("Bu rapor yağış miktarını açıklıyor.", "latin-tr"),
        ("def area(r):\n    return pi * r[0] ** 2\n" * 90, "code"),
        (json.dumps([{"id": n, "name": "Ada"} for n in range(300)]), "json"),
        ("2024,17.5,903\n" * 50, "numbers"),
        (ENGLISH * 5 + CHINESE * 20, "cjk+latin"),
    ],
    ids=lambda value: value[:12],
)
def test_kinds_of_text(text, kind):
    assert measure([text]).kind == kind


def test_spellings_of_a_language_share_a_key_but_another_script_does_not():
    assert {measure([ENGLISH], language=tag).language for tag in ("en", "EN", "en-US", " en_GB")} == {"en:latin"}
    assert measure([CHINESE], language="en").language == "en:cjk"
    assert measure([ENGLISH], language="4f1c-77").language is None


@given(st.lists(st.text(st.characters(exclude_categories=()))), st.none() | st.text())
def test_any_text_can_be_measured(texts, language):
    features = measure(texts, language=language)
    assert features.marks <= features.chars == sum(map(len, texts)) <= features.bytes
    assert features.kind.isascii()


@pytest.mark.parametrize("tokens", [6, 12, 50])
def test_one_call_teaches_the_whole_fleet_whatever_the_tokenizer(limiter, tokens):
    features = measure([ENGLISH * 100], language="en")
    cold = limiter.inputs.estimate("m", features)
    assert not cold.known
    assert cold.cautious > 1.4 * cold.tokens
    teach(limiter, measure([ENGLISH * 40], language="en"), tokens * 40)
    other_process = InputEstimator(limiter.store, limiter.settings)
    for estimator in (limiter.inputs, other_process):
        warm = estimator.estimate("m", features)
        assert warm.known
        assert warm.tokens == pytest.approx(tokens * 100, rel=0.03)
        assert warm.tokens < warm.cautious
    assert not other_process.estimate("another model", features).known
    assert not other_process.estimate("m", measure([ENGLISH], language="yo")).known


def test_mixed_scripts_are_estimated_from_each(limiter):
    teach_rate(limiter, ENGLISH, 11)
    teach_rate(limiter, CHINESE, 20)
    for english, chinese in ((10, 50), (50, 20), (200, 30)):
        estimate = limiter.inputs.estimate("m", measure([ENGLISH * english, CHINESE * chinese], language="en"))
        assert estimate.tokens == pytest.approx(11 * english + 20 * chinese, rel=0.03)


def test_a_fixed_overhead_is_learned(limiter):
    rng = random.Random(1)
    for _ in range(96):
        times = rng.randint(1, 30)
        teach(limiter, measure([ENGLISH * times]), 11 * times + 40)
    for times in (1, 100):
        assert limiter.inputs.estimate("m", measure([ENGLISH * times])).tokens == pytest.approx(
            11 * times + 40, rel=0.1
        )


def test_the_window_rolls(limiter):
    features = measure([ENGLISH * 10])
    for tokens in [100] * 96 + [300] * 104:
        teach(limiter, features, tokens)
    assert limiter.inputs.estimate("m", features).tokens == pytest.approx(300, abs=1)


@pytest.mark.parametrize("wild", [1, 400, 10**8])
@pytest.mark.parametrize("place", [0, 1, 20])
def test_one_wild_count_does_not_skew_the_window(limiter, wild, place):
    features = measure([ENGLISH * 10])
    for tokens in [110] * place + [wild] + [110] * 8:
        teach(limiter, features, tokens, limiter.inputs.estimate("m", features).tokens)
    fresh = InputEstimator(limiter.store, limiter.settings)
    assert fresh.estimate("m", features).tokens == pytest.approx(110, rel=0.02)


def test_declarations_and_signatures_are_learned_apart_from_text(limiter):
    teach_rate(limiter, ENGLISH, 11)
    prose, rng = measure([ENGLISH * 10]), random.Random(1)
    before = limiter.inputs.estimate("m", prose)
    for _ in range(40):
        declared, signed = rng.randint(100, 3000), rng.randint(0, 8000)
        features = prose._replace(structure=Structure(function_bytes=declared, open_signature_bytes=signed))
        teach(limiter, features, 110 + declared // 3 + signed // 8)
    unseen = prose._replace(structure=Structure(function_bytes=600, open_signature_bytes=40_000))
    assert limiter.inputs.estimate("m", unseen).tokens == pytest.approx(110 + 200 + 5000, rel=0.05)
    assert limiter.inputs.estimate("m", prose) == before


def test_what_the_providers_own_tools_add_is_learned_apart_from_functions(limiter):
    declared = measure([ENGLISH])._replace(structure=Structure(function_bytes=400))
    before = limiter.inputs.estimate("m", declared)
    teach(limiter, declared._replace(structure=Structure(function_bytes=400, provider_tools=1)), 5000)
    assert limiter.inputs.estimate("m", declared) == before


@given(st.lists(st.tuples(st.sampled_from([ENGLISH, "Привет, мир. ", "12 345,"]), st.integers(0, 300)), max_size=8))
def test_the_kind_of_a_text_does_not_depend_on_how_it_is_split(runs):
    texts = [text * times for text, times in runs]
    assert measure(texts).kind == measure(["".join(texts)]).kind


def test_media_is_corrected_without_distorting_text(limiter):
    teach_rate(limiter, ENGLISH, 11)
    text, with_image = measure([ENGLISH * 10]), measure([ENGLISH * 10], media_tokens=1120)
    before = limiter.inputs.estimate("m", text)
    assert limiter.inputs.estimate("m", with_image).tokens == before.tokens + 1120
    for _ in range(5):
        teach(limiter, with_image, 110 + 1500)
        teach(limiter, measure([ENGLISH], unsized=True, media_tokens=500), 90_000)
    assert limiter.inputs.estimate("m", with_image).tokens == pytest.approx(1610, rel=0.01)
    assert InputEstimator(limiter.store, limiter.settings).estimate("m", text) == before
    unsized = limiter.inputs.estimate("m", measure([ENGLISH * 10], unsized=True, media_tokens=500))
    assert not unsized.known
    assert unsized.tokens == pytest.approx(90_100, rel=0.01)


def test_a_caches_size_is_known_after_one_reply(limiter):
    teach_rate(limiter, ENGLISH, 11)
    assert not limiter.inputs.estimate("m", measure([ENGLISH], cache="caches/a")).known
    teach(limiter, measure([ENGLISH], cache="caches/a"), 50_011)
    estimate = limiter.inputs.estimate("m", measure([ENGLISH * 100], cache="caches/a"))
    assert estimate.known
    assert estimate.tokens == pytest.approx(51_100, rel=0.002)
    assert not limiter.inputs.estimate("m", measure([ENGLISH], cache="caches/b")).known


def test_hidden_input_distorts_neither_text_nor_media(limiter):
    teach_rate(limiter, ENGLISH, 11)
    others = [measure([ENGLISH * 10]), measure([ENGLISH * 10], media_tokens=1120)]
    before = [limiter.inputs.estimate("m", features) for features in others]
    for _ in range(20):
        teach(limiter, measure([ENGLISH * 10], hidden=True), 110 + 8000)
    assert [limiter.inputs.estimate("m", features) for features in others] == before
    longer = limiter.inputs.estimate("m", measure([ENGLISH * 100], hidden=True))
    assert longer.tokens == pytest.approx(1100 + 8000, rel=0.01)


def test_a_cache_serves_each_language_at_its_own_rate(limiter):
    teach_rate(limiter, ENGLISH, 11)
    teach_rate(limiter, CHINESE, 20)
    teach(limiter, measure([ENGLISH], cache="caches/a"), 5011)
    for text, tokens in ((ENGLISH, 11), (CHINESE, 20)):
        estimate = limiter.inputs.estimate("m", measure([text * 500], cache="caches/a"))
        assert estimate.tokens == pytest.approx(5000 + 500 * tokens, rel=0.03)


def test_many_copies_of_one_prompt_give_no_confidence_about_another(limiter):
    other, margins = measure(["An a I to be, or is it so? " * 500]), []
    for calls in (2, 94):
        for _ in range(calls):
            teach(limiter, measure([ENGLISH]), 11)
        estimate = limiter.inputs.estimate("m", other)
        margins.append(estimate.cautious - estimate.tokens)
    assert margins[1] > 0.5 * margins[0]


def test_languages_and_caches_are_capped(make_limiter, caplog):
    limiter = make_limiter(max_languages=2)
    for language in ("aa", "bb", "cc", "dd"):
        teach(limiter, measure([ENGLISH], language=language), 11)
        teach(limiter, measure([ENGLISH], cache=language), 5000)
    assert limiter.inputs.health("m")["languages"] == ["aa:latin", "bb:latin", "latin"]
    assert len(limiter.store.redis.keys(learned_key(limiter, "input:sums:*"))) == 5
    assert caplog.text.count("raise max_languages") == 1


def test_live_error_counts_a_repeated_step_once(limiter):
    assert limiter.inputs.health("m") == {"error": None, "bias": None, "samples": 0, "languages": []}
    step = limiter.inputs.observe_step("m", measure([ENGLISH]), 100, 90)
    limiter.store.run(step)
    limiter.store.run(step)
    health = limiter.inputs.health("m")
    assert (health["samples"], health["error"], health["bias"]) == pytest.approx((1, 0.1, -0.1))


@pytest.mark.skipif(not NEWS.exists(), reason="needs news.jsonl")
@pytest.mark.parametrize(("tagged", "limit"), [(True, 0.07), (False, 0.09)])
def test_error_on_news_in_24_languages(redis_server, tagged, limit):
    with NEWS.open(encoding="utf-8") as file:
        estimate, _, count = replay_text(redis_server.url, [json.loads(line) for line in file], tagged=tagged).T
    assert (abs(estimate - count) / count).mean() <= limit
    assert estimate.sum() == pytest.approx(count.sum(), rel=0.02)
