"""What Gemini refuses, the stand-in refuses; and its tools and flex tier have limits."""

import pytest
from google.genai import errors, types
from pydantic.alias_generators import to_camel

from tokenpace.standin import Quota
from tokenpace.standin.fields import FIELDS

SEARCH = {"tools": [{"google_search": {}}]}


def status(models, prompt="a", model="m", **config):
    try:
        models.generate_content(model=model, contents=prompt, config=config)
    except errors.APIError as error:
        return error.code
    return 200


@pytest.mark.parametrize(
    "extra",
    [
        {"max_tokens": 5},
        {"generationConfig": {"systemInstruction": "a"}},
        {"contents": [{"parts": [{"txt": "a"}]}]},
        {"generationConfig": {"responseSchema": {"properties": {"a": {"const": 1}}}}},
        {"tools": [{"functionDeclarations": [{"name": "f", "strict": True}]}]},
    ],
)
def test_a_field_that_is_not_in_the_api(models, extra):
    with pytest.raises(errors.ClientError, match="Unknown name"):
        models.generate_content(model="m", contents="a", config={"http_options": {"extra_body": extra}})


@pytest.mark.parametrize("kind", ["Part", "Tool", "Schema", "ThinkingConfig", "ToolConfig", "FunctionResponse"])
def test_every_field_that_the_sdk_knows_is_taken(kind):
    known = FIELDS["developer"][kind].keys() | FIELDS["vertex"][kind].keys()
    assert known == set(map(to_camel, getattr(types, kind).model_fields))


def test_vertex_refuses_a_tier_in_the_body(models, backend):
    assert status(models, service_tier="flex") == (400 if backend == "vertex" else 200)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"model": "gemini-flash-latest"}, 404),
        ({"cached_content": "cachedContents/a"}, 400),
        ({"speech_config": "Kore"}, 400),
    ],
)
def test_what_only_v1beta_has(developer, options, code):
    assert [status(developer, **options, http_options={"api_version": v}) for v in ("v1", "v1beta")] == [code, 200]


def test_tool_use_tokens_are_reported_and_those_of_search_are_free(standin, models):
    for config in (SEARCH, {"tools": [{"url_context": {}}]}):
        usage = models.generate_content(
            model="m", contents="[[input=10 output=5 tool_use=700]]", config=config
        ).usage_metadata
        assert (usage.tool_use_prompt_token_count, usage.total_token_count) == (700, usage.prompt_token_count + 705)
    assert [call.billed_tokens - call.input_tokens for call in standin.log()] == [5, 705]


def test_the_search_quota_runs_out_for_searches_alone(standin, models):
    standin.configure(quota=Quota(searches=3))
    assert [status(models, "[[searches=2]]", **SEARCH) for _ in range(2)] + [status(models)] == [200, 429, 200]


def test_the_flex_tier_runs_out_for_flex_alone(standin, models, backend):
    standin.configure(quota=Quota(flex_tpm=150))
    header = {"http_options": {"headers": {"X-Vertex-AI-LLM-Shared-Request-Type": "flex"}}}
    flex, shed = (header, 429) if backend == "vertex" else ({"service_tier": "flex"}, 503)
    assert [status(models, "[[input=100]]", **config) for config in (flex, flex, {})] == [200, shed, 200]
