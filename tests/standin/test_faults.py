import json
from typing import get_args

import httpx2
import pytest
from google.genai import errors

from bench.servers import wait_for
from tokenpace.standin import answer_for
from tokenpace.standin.options import ErrorKind

SIGNS = {
    "per_minute": (429, "InputTokensPerModelPerMinute"),
    "per_minute_requests": (429, "RequestsPerMinute"),
    "daily": (429, "RequestsPerDay"),
    "zero_quota": (429, "limit: 0"),
    "zero_quota_old": (429, '"quota_limit_value": "0"'),
    "spend_rate": (429, "spend-based"),
    "monthly_cap": (429, "monthly spending cap"),
    "prepay_empty": (402, "prepayment credits"),
    "bare": (429, "exhausted"),
    "provisioned": (429, "Provisioned Throughput"),
    "vertex_quota": (429, "aiplatform"),
    "bad_key": (400, "API_KEY_INVALID"),
    "bad_request": (400, "INVALID_ARGUMENT"),
    "bad_request_quoting": (400, "a secret"),
    "precondition": (400, "FAILED_PRECONDITION"),
    "service_agents": (400, "FAILED_PRECONDITION"),
    "unauthenticated": (401, "UNAUTHENTICATED"),
    "forbidden": (403, "PERMISSION_DENIED"),
    "not_found": (404, "NOT_FOUND"),
    "cancelled": (499, "CANCELLED"),
    "internal": (500, "INTERNAL"),
    "unavailable": (503, "UNAVAILABLE"),
    "deadline": (504, "DEADLINE_EXCEEDED"),
    "url_throttled": (400, "THROTTLED"),
    "search_quota": (429, "current quota"),
    "flex_full": (503, "flex"),
}


def ask(models, prompt="a secret", model="m", **config):
    return models.generate_content(model=model, contents=prompt, config=config)


@pytest.mark.parametrize("kind", get_args(ErrorKind))
def test_each_error_strikes_once_and_is_free(standin, models, kind):
    standin.fault(kind)
    with pytest.raises(errors.APIError) as caught:
        ask(models)
    code, sign = SIGNS[kind]
    assert caught.value.code == code
    assert sign in json.dumps(caught.value.details)
    ask(models)
    assert [(call.status, call.fault, call.billed) for call in standin.log()] == [
        (code, kind, False),
        (200, None, True),
    ]


def test_odd_answers(standin, models):
    for kind in ("blocked", "safety", "no_usage", "empty", "continuation", "not_json", "drop"):
        standin.fault(kind)
    assert ask(models).prompt_feedback.block_reason == "SAFETY"
    assert ask(models).candidates[0].finish_reason == "SAFETY"
    assert ask(models).usage_metadata is None
    assert ask(models).candidates is None
    assert ask(models, automatic_continuation=False).candidates[0].continuation_token
    with pytest.raises(json.JSONDecodeError):
        ask(models)
    with pytest.raises(httpx2.RemoteProtocolError):
        ask(models)


def test_a_silent_socket_and_a_dripping_one(standin, developer):
    standin.fault("drip", drip_s=0.0001)
    assert ask(developer).text == answer_for("a secret")
    standin.fault("silent")
    with pytest.raises(httpx2.TimeoutException):
        ask(developer, http_options={"timeout": 300})
    wait_for(lambda: [call.hung_up for call in standin.log()] == [False, True])


@pytest.mark.parametrize(
    ("kind", "error"),
    [
        ("stream_cut", httpx2.RemoteProtocolError),
        ("stream_error", errors.ServerError),
        ("stream_unfinished", StopIteration),
    ],
)
def test_streams_break_part_way(standin, models, kind, error):
    standin.fault(kind)
    ask(models)
    stream = models.generate_content_stream(model="m", contents="[[output=100]]")
    assert [next(stream).candidates[0].finish_reason for _ in range(2)] == [None, None]
    with pytest.raises(error):
        next(stream)
    assert standin.log()[1].generated_tokens == 20


def test_a_reader_who_leaves_stops_the_stream(standin):
    body = {"contents": [{"parts": [{"text": "[[output=1000 latency=20]]"}]}]}
    url = f"{standin.url}/v1/models/m:streamGenerateContent?alt=sse"
    with httpx2.stream("POST", url, json=body, headers={"x-goog-api-key": "k"}, timeout=60) as response:
        next(response.iter_lines())
    wait_for(lambda: standin.log()[0].hung_up)
    assert 10 <= standin.log()[0].generated_tokens < 1000


def test_faults_choose_their_calls(standin, developer):
    standin.fault("blocked", marker="bad", model="m")
    standin.fault("unavailable", count_tokens=True)
    for prompt, model in [("bad", "m"), ("good", "m"), ("bad", "other"), ("so bad", "m")]:
        ask(developer, prompt, model)
    with pytest.raises(errors.ServerError):
        developer.count_tokens(model="m", contents="bad")
    assert [call.fault for call in standin.log()] == ["blocked", None, None, "blocked", "unavailable"]


def test_a_random_rate_repeats_with_its_seed(standin, developer):
    runs = []
    for _ in range(2):
        standin.clear_faults()
        standin.fault("no_usage", rate=0.5, seed=3)
        runs.append([ask(developer).usage_metadata is None for _ in range(20)])
    assert runs[0] == runs[1]
    assert 4 < sum(runs[0]) < 16
