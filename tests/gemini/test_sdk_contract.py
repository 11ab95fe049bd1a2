"""A request that is converted, addressed and sent in steps is the one that the SDK's own method sends."""

import pytest
from google import genai
from google.oauth2.credentials import Credentials

from tests.gemini.conftest import sender
from tokenpace.gemini.sdk.convert import to_wire

PLACES = [{}, {"backend": "vertex"}, {"backend": "vertex", "project": "p", "location": "us"}]
TURNS = [
    {"role": "user", "parts": [{"text": "a"}, {"inline_data": {"data": "_-8=", "mime_type": "image/png"}}]},
    {"role": "model", "parts": [{"function_call": {"name": "f", "args": {"a_b": 1}}, "thought_signature": "c2ln"}]},
]
CONFIG = {
    "system_instruction": "Be brief",
    "cached_content": "cachedContents/a",
    "response_mime_type": "application/json",
    "response_schema": {"type": "OBJECT", "properties": {"a_b": {"type": "STRING"}, "c": {"type": "INTEGER"}}},
    "thinking_config": {"thinking_level": "LOW"},
    "tools": [{"google_search": {}}],
    "http_options": {"headers": {"x-own": "1"}},
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("contents", "config"), [("hi", None), (["a", "b"], {"temperature": 0}), (TURNS, CONFIG)])
def test_the_same_request_leaves(provider, make_settings, place, contents, config):
    address = {"base_url": provider.url, "api_version": "v1beta1" if place else "v1beta"}
    settings = make_settings(gemini={**place, **address})
    credentials = Credentials(token="dummy") if "project" in place else None
    options = {name: place.get(name) for name in ("project", "location")} | {"credentials": credentials}
    with genai.Client(enterprise=bool(place), http_options=address, **options) as sdk:
        sdk.models.generate_content(model="m", contents=contents, config=config)
    assert sender(settings, credentials)(to_wire(settings.gemini, "m", contents, config)).failure is None
    theirs, ours = provider.seen
    assert ours == theirs
    for name in ("x-own", "x-goog-api-key", "authorization"):
        assert provider.headers[1][name] == provider.headers[0][name]
