"""The manual's examples of the client, alone and under pydantic-ai and LangChain, run as written."""

import pytest

from tests.fleets import billed, sent
from tests.test_docs import ROOT, blocks


@pytest.mark.parametrize("page", ["client.md", "frameworks.md"])
def test_every_call_of_the_examples_is_charged(fleet, monkeypatch, page):
    monkeypatch.setenv("TOKENPACE_CONFIG", str(fleet.config))
    # If a framework kept its own client, that too would reach only the stand-in.
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", fleet.standin.url)
    before, names = fleet.limiter.value("acme"), {}
    for block in blocks(ROOT / "docs" / page, "python"):
        calls = len(sent(fleet))
        exec(block, names)
        assert len(sent(fleet)) > calls
    assert fleet.limiter.value("acme") - before == billed(sent(fleet))
