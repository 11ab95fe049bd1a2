"""When countTokens is asked. The calls run in the test's own process, through the same code as a worker's."""

import pytest
from google.oauth2.credentials import Credentials

from tests.fleets import sent
from tests.gemini.conftest import sender
from tokenpace.gemini.sdk.convert import to_wire

ENGLISH = "The tide ran out far off the old bay, and the boats lay on the sand. " * 5
TOOL = {"function_declarations": [{"name": "weather", "description": "Tells the weather in a city today"}]}


@pytest.fixture(scope="module", params=["developer", "vertex"])
def running(request, open_fleet):
    models = {mode: {"tpm": 10**6, "count": mode} for mode in ("api", "auto", "estimate")}
    models["seldom"] = {"tpm": 10**6, "count": "api", "count_rpm": 1}
    models["lowered"] = {"tpm": 10**6}
    models["narrow"] = {"tpm": 1000}
    models["sampled"] = {"tpm": 100_000, "window": "1s"}
    models["failing"] = {"tpm": 10**6, "count": "api"}
    with open_fleet(0, models=models, gemini={"backend": request.param}) as fleet:
        yield fleet


def verbs(fleet):
    return [call.verb for call in fleet.standin.log()]


def test_api_counts_the_whole_request_before_each_call(fleet):
    config = {"system_instruction": ENGLISH, "tools": [TOOL], "response_schema": {"type": "STRING"}}
    results = [fleet.infer(ENGLISH, model="api", config=config), fleet.infer(ENGLISH, model="api")]
    assert verbs(fleet) == ["count", "generate"] * 2
    assert [call.input_tokens for call in fleet.standin.log()[::2]] == [r["usage"]["input"] for r in results]
    assert results[0]["usage"]["input"] > 2 * results[1]["usage"]["input"]


def test_estimate_and_a_callers_own_count_never_ask(fleet):
    fleet.infer(ENGLISH, model="estimate")
    fleet.infer(ENGLISH, model="api", input_tokens=80)
    assert verbs(fleet) == ["generate"] * 2


def test_a_continuation_is_not_counted_since_its_earlier_output_would_be_missed(fleet):
    fleet.infer(ENGLISH, model="api", config={"continuation_token": "dG9rZW4="})
    assert verbs(fleet) == ["generate"]


def test_auto_asks_only_where_an_estimate_is_risky(fleet):
    file = {"file_data": {"file_uri": "gs://bucket/a.pdf", "mime_type": "application/pdf"}}
    asked = []
    for contents in (
        ENGLISH,
        ENGLISH * 2,
        "潮が引いた。" * 30,
        "船は砂の上にある。" * 30,
        [ENGLISH, file],
        ENGLISH * 300,
    ):
        fleet.standin.reset()
        fleet.infer(contents, model="auto")
        asked.append("count" in verbs(fleet))
    assert asked == [True, False, True, False, True, True]


def test_auto_judges_a_large_call_by_the_quota_in_force(fleet):
    fleet.control.set_quota("lowered", tpm=3000)
    fleet.infer(ENGLISH, model="lowered")
    fleet.standin.reset()
    fleet.infer(ENGLISH, model="lowered")
    assert verbs(fleet) == ["count", "generate"]


def test_counts_have_their_own_pace_and_the_estimate_serves_meanwhile(fleet):
    for _ in range(3):
        fleet.infer(ENGLISH, model="seldom")
    assert verbs(fleet) == ["count", "generate", "generate", "generate"]


def test_the_estimate_serves_when_the_count_fails(fleet):
    fleet.standin.fault("internal", count_tokens=True)
    assert fleet.infer(ENGLISH, model="failing")["attempts"] == 1
    assert [(call.verb, call.status) for call in fleet.standin.log()] == [("count", 500), ("generate", 200)]


def test_a_failed_count_does_not_condemn_a_call_that_only_seems_too_large(fleet):
    fleet.standin.fault("unavailable", count_tokens=True)
    assert fleet.infer(f"{ENGLISH * 20}[[input=900]]", model="narrow")["usage"]["input"] == 900


def test_vertex_with_a_project_uses_its_credentials(fleet, make_settings):
    place = {"backend": "vertex", "project": "p", "location": "global", "base_url": fleet.standin.url}
    send = sender(settings := make_settings(gemini=place), credentials=Credentials(token="dummy"))
    request = to_wire(settings.gemini, "m", ENGLISH, None)
    assert send(request).reader.reply.prompt_tokens == send(request, count=True).reader.reply.prompt_tokens
    assert [call.backend for call in sent(fleet)] == ["vertex"]


def test_a_sample_is_counted_and_a_wrong_estimate_has_the_next_calls_counted_too(fleet):
    def counted(calls, tokens):
        fleet.standin.reset()
        fleet.standin.replay([(ENGLISH, tokens, 1)])
        for _ in range(calls):
            fleet.infer(ENGLISH, model="sampled")
        return verbs(fleet).count("count")

    counted(5, 100)
    # A fiftieth of this quota is about twenty such calls.
    assert counted(42, 100) == 2
    assert counted(21, 150) >= 6
