import json
from itertools import islice

import pytest
from google import genai

from bench import workload
from tokenpace.standin import StandIn, count_text

HEADER = "arrival_s,input_tokens,output_tokens\n"


def test_text_is_joined_and_cut_to_the_traces_sizes(tmp_path):
    trace, texts = tmp_path / "t.csv", tmp_path / "t.jsonl"
    trace.write_text(HEADER + "0,25,7\n,4,0\n")
    texts.write_text(json.dumps({"lang": "xx", "text": "a" * 40, "tokens": 10}))
    calls = list(islice(workload.calls(trace, texts), 3))
    sizes = [(call.prompt.count("a"), call.input_tokens, call.output_tokens) for call in calls]
    assert sizes == [(100, 25, 7), (16, 4, 0), (100, 25, 7)]
    assert len({call.prompt for call in calls}) == 3


def test_made_up_calls_are_seeded_and_multilingual():
    calls = workload.take_tokens(workload.calls(seed=1), 150_000)
    assert calls == workload.take_tokens(workload.calls(seed=1), 150_000)
    assert calls[0] != next(workload.calls(seed=2))
    assert len({call.language for call in calls}) == 10
    assert sum(count_text(call.prompt) for call in calls) == pytest.approx(150_000, rel=0.05)


def test_the_stand_in_reports_registered_counts():
    calls = list(islice(workload.calls(), 1001))
    with StandIn.launch() as standin, genai.Client(api_key="k", http_options={"base_url": standin.url}) as client:
        workload.register(standin, calls)
        for call in (calls[0], calls[-1]):
            usage = client.models.generate_content(model="m", contents=call.prompt).usage_metadata
            assert (usage.prompt_token_count, usage.candidates_token_count) == (call.input_tokens, call.output_tokens)


@pytest.mark.parametrize(
    ("argument", "content", "message"),
    [
        ("trace", "a,b\n1,2\n", "no column input_tokens"),
        ("trace", HEADER, "no rows"),
        ("trace", HEADER + "0,5,5\n0,-3,5\n", "line 3: input_tokens"),
        ("trace", HEADER + "0,5\n", "line 2: output_tokens"),
        ("texts", "", "no documents"),
        ("texts", "{", "line 1: not JSON"),
        ("texts", '{"lang": "en", "text": "a", "tokens": 0}', "line 1: expected"),
    ],
)
def test_a_bad_file_is_named_at_once(tmp_path, argument, content, message):
    (tmp_path / "bad").write_text(content)
    with pytest.raises(ValueError, match=message):
        workload.calls(**{argument: tmp_path / "bad"})
