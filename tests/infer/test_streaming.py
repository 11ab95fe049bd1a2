import itertools

import pytest

from bench.servers import wait_for
from tests.fleets import ROOMY, answers, billed, sent
from tokenpace.standin import answer_for
from tokenpace.tasks import ProviderError


@pytest.fixture(scope="module", params=["developer", "vertex"])
def running(request, open_fleet):
    with open_fleet(models={"m": ROOMY}, gemini={"backend": request.param}) as fleet:
        yield fleet


def test_chunks_come_during_the_call_and_the_last_usage_is_settled(fleet, customer):
    fleet.standin.configure(latency_per_token_s=0.02)
    job = fleet.infer.delay("[[output=100]]", customer=customer, stream=True)
    chunks = job.stream(timeout=60)
    first = next(chunks)
    assert (sent(fleet)[0].ended_at, fleet.limiter.held(customer) > 0) == (None, True)
    rest = list(chunks)
    assert (len(rest), first + "".join(rest)) == (9, answer_for("[[output=100]]"))
    assert job.get()["usage"]["total"] == fleet.limiter.value(customer) == billed(sent(fleet))


def test_a_late_reader_and_an_unstreamed_task_give_the_whole_text(fleet):
    for stream in (True, False):
        job = fleet.infer.delay("hi", stream=stream)
        job.get(timeout=60)
        assert "".join(fleet.infer.AsyncResult(job.id).stream(timeout=60)) == answer_for("hi")


def test_a_reader_who_leaves_stops_the_call_and_pays_for_what_came(fleet, customer):
    fleet.standin.configure(latency_per_token_s=0.02)
    job = fleet.infer.delay("[[output=5000]]", customer=customer, stream=True)
    assert len(list(itertools.islice(job.stream(timeout=60), 2))) == 2
    [error] = answers([job])
    [call] = wait_for(lambda: sent(fleet, hung_up=True))
    assert (type(error), error.kind, fleet.limiter.held(customer)) == (ProviderError, "reader_left", 0)
    assert 10 < fleet.limiter.value(customer) < 1.5 * call.billed_tokens < 5000


def test_a_reader_who_falls_silent_is_given_a_moment_and_then_counts_as_gone(fleet):
    fleet.standin.configure(latency_per_token_s=0.02)
    store = fleet.limiter.store
    for task_id, output in (("short", 20), ("long", 5000)):
        fleet.control.pause("m")
        job = fleet.infer.apply_async([f"[[output={output}]]"], {"stream": True}, task_id=f"{store.prefix}{task_id}")
        store.redis.set(store.key("stream-reader", job.id), "here")
        fleet.control.resume("m")
        assert isinstance(answers([job])[0], dict if task_id == "short" else ProviderError)


def test_a_reader_who_leaves_before_any_text_pays_an_estimate(fleet, customer):
    fleet.standin.fault("silent")
    job = fleet.infer.delay("hi", customer=customer, stream=True)
    wait_for(lambda: sent(fleet))
    with pytest.raises(TimeoutError):
        next(job.stream(timeout=0.1))
    assert answers([job])[0].kind == "reader_left"
    [row] = fleet.limiter.export(customer)
    assert (row.calls, row.estimated_calls, fleet.limiter.held(customer), len(sent(fleet))) == (1, 1, 0, 1)


@pytest.mark.parametrize("fault", ["stream_cut", "stream_error", "stream_unfinished"])
def test_a_broken_stream_is_an_error_and_is_settled_so_far(fleet, customer, fault):
    fleet.standin.fault(fault, after_chunks=3)
    chunks = []
    with pytest.raises(ProviderError) as caught:
        for chunk in fleet.infer.delay("[[output=100]]", customer=customer, stream=True).stream(timeout=60):
            chunks.append(chunk)
    [call] = sent(fleet)
    assert (caught.value.kind, len(chunks), fleet.limiter.held(customer)) == ("stream_broken", 3, 0)
    # Vertex gives no counts before the end, so there the charge is an estimate.
    tolerance = 0.5 if fleet.settings.gemini.backend == "vertex" else 0
    assert fleet.limiter.value(customer) == pytest.approx(call.billed_tokens, rel=tolerance)


def test_a_stream_that_breaks_before_any_text_is_estimated_and_tried_again(fleet, customer):
    fleet.standin.fault("stream_cut", after_chunks=0)
    job = fleet.infer.delay("hi", customer=customer, stream=True)
    assert "".join(job.stream(timeout=60)) == answer_for("hi")
    [row] = fleet.limiter.export(customer)
    assert (len(sent(fleet)), row.estimated_calls, row.used - row.estimated_used) == (2, 1, job.get()["usage"]["total"])
