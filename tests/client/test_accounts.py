"""Another key is another account, with its own quota and state, however it is given."""

import os

import pytest

from tests.fleets import ROOMY, sent
from tokenpace.gemini import Client, Overloaded, scope


def ask(client, text="hi", **config):
    with scope(customer=None, max_wait="0.5s"):
        return client.models.generate_content(model="m", contents=text, config=config)


def in_client(fleet, key, text):
    return ask(Client(fleet.settings, api_key=key), text)


def in_clients_headers(fleet, key, text):
    return ask(Client(fleet.settings, http_options={"headers": {"x-goog-api-key": key}}), text)


def in_calls_headers(fleet, key, text):
    return ask(Client(fleet.settings), text, http_options={"headers": {"X-Goog-Api-Key": key}})


WAYS = [in_client, in_clients_headers, in_calls_headers]


@pytest.mark.parametrize("way", WAYS)
def test_a_tenants_spent_day_stops_that_key_alone(fleet, client, customer, way):
    fleet.standin.fault("daily", marker="spent", retry_delay_s=3600)
    for each in (way, *WAYS):
        with pytest.raises(Overloaded):
            each(fleet, f"key-of-{customer}", "spent")
    assert len(sent(fleet, "spent")) == 1
    assert ask(client).text and way(fleet, "another-tenants-key", "hi").text


@pytest.mark.parametrize("way", WAYS)
def test_the_deployments_key_draws_on_its_quota_however_it_is_given(fleet, client, way):
    before = fleet.control.view("m").calls_today
    way(fleet, os.environ["GEMINI_API_KEY"], "hi")
    way(fleet, "a-tenants-key", "hi")
    assert fleet.control.view("m").calls_today == before + 1


def test_with_no_key_in_the_environment_the_first_is_the_deployments(open_fleet, monkeypatch):
    monkeypatch.delenv("GEMINI_API_KEY")
    with open_fleet(0, models={"m": ROOMY}) as fleet:
        for key in ("first", "second", "first"):
            in_client(fleet, key, "hi")
        assert fleet.control.view("m").calls_today == 2
