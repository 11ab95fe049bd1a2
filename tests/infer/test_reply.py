"""Usage from replies that leave counts out, or that carry media."""

import genai_prices
import pytest

from tokenpace.gemini.protocols.replies.reply import Reply
from tokenpace.limiter.pricing import Pricer, Terms
from tokenpace.limiter.usage import Usage


def reply(text, **counts):
    parts = [{"text": text}] if text else []
    gathered = Reply()
    gathered.add({"candidates": [{"content": {"parts": parts}}], "usageMetadata": counts}, {})
    return gathered


@pytest.mark.parametrize(
    ("text", "counts", "expected"),
    [
        ("x" * 40, {"prompt_token_count": 5, "total_token_count": 12}, (Usage(5, output=7), False)),
        ("x" * 40, {"candidates_token_count": 7, "total_token_count": 12}, (Usage(5, output=7), False)),
        ("", {"prompt_token_count": 5, "thoughts_token_count": 9}, (Usage(5, thinking=9), False)),
        ("", {"prompt_token_count": 5, "tool_use_prompt_token_count": 30}, (Usage(35), False)),
        ("x" * 40, {"prompt_token_count": 5, "total_token_count": 5}, (Usage(5, output=11), True)),
        ("x" * 40, {}, (Usage(99, output=11), True)),
    ],
)
def test_gaps_are_filled_from_the_total_or_marked_as_estimates(text, counts, expected):
    assert reply(text, **counts).usage(99) == expected


@pytest.mark.parametrize("said", [{"service_tier": "standard"}, {"traffic_type": "PROVISIONED_THROUGHPUT"}])
def test_the_tier_in_the_usage_outranks_the_one_asked_for(said):
    assert reply("x", **said).terms(Terms("priority")) == Terms("standard")


def test_distinct_queries_count_and_a_cut_answer_is_taken_to_have_searched():
    answer, asked = reply("x"), Terms("flex", 1)
    assert answer.terms(asked) == asked
    for queries in (["a", ""], ["a", "b"]):
        chunk = {"grounding_metadata": {"web_search_queries": queries}}
        answer.add({"candidates": [chunk]}, {})
    assert answer.terms(asked) == Terms("flex", 2)


@pytest.mark.parametrize("model", ["gemini-2.5-flash-image", "gemini-3.1-flash-lite"])
def test_pictures_and_sound_cost_what_the_price_table_says(make_settings, model):
    counts = {
        "promptTokenCount": 100,
        "candidatesTokenCount": 1300,
        "promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 50}],
        "candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": 1290}],
    }
    listed = genai_prices.extract_usage({"modelVersion": model, "usageMetadata": counts}, provider_id="google")
    pricer, answer = Pricer(make_settings()), reply("x", **counts)
    usage, _ = answer.usage(0)
    cost = pricer.cost_nano(model, usage, answer.media)
    assert cost == round(listed.calc_price().total_price * 10**9) > pricer.cost_nano(model, usage)
