"""The client's errors are of the classes that the SDK's users catch, and its callers' own limits hold."""

import asyncio
import os
import pickle
import signal
import time

import httpx2
import pytest
from celery.exceptions import SoftTimeLimitExceeded
from google.genai import errors

from bench.servers import RedisServer, wait_for
from tests.client.conftest import EMBEDDER
from tests.fleets import ROOMY, sent
from tokenpace.calls import transport
from tokenpace.calls.try_charge import TryCharge
from tokenpace.gemini import BudgetExceeded, Client, Overloaded, ProviderError, scope
from tokenpace.limiter import Limiter, Usage
from tokenpace.tasks import App

LONG = "[[input=50 latency=60]]"


def stream(client, text="[[output=100]]", **more):
    return list(client.models.generate_content_stream(model="m", contents=text, **more))


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [("stream_error", [errors.ServerError]), ("stream_cut", [ProviderError, httpx2.RemoteProtocolError])],
)
def test_a_stream_breaks_as_it_does_with_the_sdk(fleet, client, fault, kinds):
    fleet.standin.fault(fault)
    with pytest.raises(kinds[0]) as caught:
        stream(client)
    assert isinstance(caught.value, kinds[-1])


def test_a_stream_that_stalls_is_a_timeout(fleet, client):
    fleet.standin.configure(latency_per_token_s=0.1, chunk_tokens=1)
    with pytest.raises(httpx2.ReadTimeout) as caught:
        stream(client, "[[output=1000]]", config={"http_options": {"timeout": 2000}})
    assert caught.value.kind == "stream_broken"


def test_a_call_that_cannot_start_looks_like_an_outage_and_a_spent_budget_does_not(fleet, client, customer):
    fleet.limiter.set_plan(customer, "spent")
    with scope(customer=customer), pytest.raises(BudgetExceeded) as spent:
        stream(client)
    assert not isinstance(spent.value, errors.APIError | httpx2.HTTPError)
    fleet.control.pause("m")
    with scope(max_wait="0.1s"), pytest.raises(errors.ServerError) as paused:
        stream(client)
    copy = pickle.loads(pickle.dumps(paused.value))
    assert (isinstance(copy, Overloaded), copy.code, copy.reason) == (True, 503, "paused")


def test_the_callers_timeout_bounds_the_wait_too(fleet, client):
    fleet.control.pause("m")
    with pytest.raises(httpx2.TimeoutException):
        stream(client, config={"http_options": {"timeout": 200}})
    assert sent(fleet) == []


@pytest.mark.parametrize("attempts", [1, 2])
def test_the_callers_retry_limit_counts_every_try(fleet, attempts):
    fleet.standin.fault("unavailable", times=None)
    client = Client(fleet.settings, customer=None, http_options={"retry_options": {"attempts": attempts}})
    with pytest.raises(errors.ServerError):
        client.models.generate_content(model="m", contents="hi")
    assert len(sent(fleet)) == attempts


def test_an_error_shows_neither_the_prompt_nor_the_key(fleet):
    prompt, key = "the-patient-has-a-rare-illness", "a-key-of-the-callers-own"
    fleet.standin.fault("bad_request_quoting")
    with pytest.raises(errors.ClientError) as caught:
        Client(fleet.settings, api_key=key, customer=None).models.generate_content(
            model="m", contents=f"{prompt} {key}"
        )
    error = caught.value
    shown = f"{error} {error.details} {error.response.text} {error.__cause__!r}"
    assert (prompt in shown, key in shown, error.code) == (False, False, 400)


@pytest.mark.parametrize("interruption", [SoftTimeLimitExceeded, KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("way", ["client", "stream", "infer"])
def test_an_interruption_reaches_the_caller_and_the_call_is_charged_once(fleet, client, customer, interruption, way):
    def interrupt(*_):
        if sent(fleet):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise interruption

    ask = {
        "client": lambda: client.models.generate_content(model="m", contents=LONG),
        "stream": lambda: stream(client, LONG),
        "infer": lambda: fleet.infer(LONG, model="m", customer=customer),
    }[way]
    before = signal.signal(signal.SIGALRM, interrupt), signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    try:
        with scope(customer=customer), pytest.raises(interruption):
            ask()
    finally:
        signal.signal(signal.SIGALRM, before[0])
        signal.setitimer(signal.ITIMER_REAL, *before[1])
    wait_for(lambda: fleet.limiter.held(customer) == 0)
    assert (len(sent(fleet)), fleet.limiter.value(customer) > 0) == (1, True)


def test_max_wait_holds_while_redis_is_frozen(fleet, make_settings, tmp_path):
    models = {"m": ROOMY, EMBEDDER: ROOMY}
    with RedisServer(tmp_path, persist=False) as redis:
        settings = make_settings(redis_url=redis.url, models=models, gemini={"base_url": fleet.standin.url})
        with App(settings) as app:
            client = Client(settings, max_wait="0.2s")
            os.kill(redis.process.pid, signal.SIGSTOP)
            try:
                for ask in (
                    lambda: stream(client),
                    lambda: app.infer("hi", max_wait="0.2s"),
                    lambda: app.embed("hi", max_wait="0.2s"),
                ):
                    with pytest.raises(Overloaded) as caught:
                        ask()
                    assert caught.value.reason == "redis"
            finally:
                os.kill(redis.process.pid, signal.SIGCONT)
            assert stream(Client(settings))
            wait_for(lambda: app.limiter.ledger.totals().holds == 0)
    assert len(sent(fleet)) == 1


def test_what_came_before_a_cut_is_delivered_however_slowly_it_is_read(fleet, client, monkeypatch):
    write = transport._RelayedStream.write

    async def slowly(*args):
        await write(*args)
        await asyncio.sleep(0.5)

    monkeypatch.setattr(transport._RelayedStream, "write", slowly)
    fleet.standin.configure(latency_per_token_s=0.02, chunk_tokens=1)
    fleet.standin.fault("stream_cut", after_chunks=3)
    chunks = []
    with pytest.raises(ProviderError):
        chunks.extend(client.models.generate_content_stream(model="m", contents="[[output=100]]"))
    assert len(chunks) == 3


@pytest.mark.parametrize(
    ("is_own", "most", "took_s", "ran_s", "output"),
    [
        (True, 9000, 2, 30, 3000),
        (True, 700, 2, 30, 700),
        (True, 9000, 2, 0.5, 200),
        (True, 9000, 0.01, 3, 3000),
        (False, 9000, 2, 30, 200),
    ],
)
def test_an_answer_that_its_caller_cuts_is_charged_for_the_time_that_it_ran(
    fleet, make_settings, clock, monkeypatch, is_own, most, took_s, ran_s, output
):
    """The answers so far had 200 tokens and took `took_s`."""
    place, models = {"base_url": fleet.standin.url}, {"m": {"tpm": 10**9, "count": "estimate"}}
    settings = make_settings(models=models, gemini=place, max_attempts=1, **({} if is_own else {"call_timeout": 1}))
    clock.now = time.time() - 10
    limiter = Limiter(settings, clock=clock)
    with limiter.call(model="m", input_tokens=5) as call:
        clock.advance(took_s)
        call.record(Usage(5, output=200))
    monkeypatch.setattr(TryCharge, "_ran_s", ran_s)
    fleet.standin.fault("silent")
    config = {"max_output_tokens": most, "http_options": {"timeout": 1000} if is_own else None}
    with pytest.raises(ProviderError, match="timeout"):
        Client(settings, customer="ada").models.generate_content(model="m", contents="hi", config=config)
    [row] = limiter.export("ada")
    assert (row.estimated_calls, row.output_tokens) == (1, output)
