import pytest

from tests.ledger.conftest import events
from tokenpace.limiter import EventsLost


def charge(limiter, count):
    for _ in range(count):
        limiter.allow(None, None, 1)


@pytest.fixture
def small(make_limiter):
    return make_limiter(retention={"events": 100, "unread_events": 600})


def test_a_consumer_resumes_after_what_it_acknowledged(limiter):
    charge(limiter, 5)
    first = limiter.events.consumer("billing").read(3)
    limiter.events.consumer("billing").ack(first[1])
    limiter.events.consumer("billing").ack(first[0])
    assert [event.seq for event in limiter.events.consumer("billing").read()] == [3, 4, 5]
    assert len(limiter.events.consumer("audit").read()) == 5
    assert limiter.events.unread() == {"audit": 5, "billing": 3}


def test_events_that_nobody_waits_for_are_bounded(small):
    charge(small, 600)
    kept = events(small)
    assert 100 <= len(kept) < 300
    assert kept[-1].seq == 600


def test_unread_events_are_kept_and_then_dropped_loudly(small, caplog):
    consumer = small.events.consumer("billing")
    charge(small, 600)
    assert [event.seq for event in consumer.read(1000)] == list(range(1, 601))
    assert "'billing' has 400 unread events" in caplog.text

    charge(small, 400)
    for _ in range(2):
        with pytest.raises(EventsLost) as raised:
            consumer.read()
    consumer.skip_lost()
    assert raised.value.lost + len(consumer.read(1000)) == 1000
    assert 200 < raised.value.lost <= 400
    assert [row.used for row in small.export()] == [1000]

    assert small.events.remove("billing")
    charge(small, 100)
    assert small.store.redis.xlen(small.store.key("events")) < 300


def test_a_client_that_retries_a_denied_call_cannot_flood_the_stream(limiter, clock):
    for _ in range(2):
        assert not any(limiter.reserve("ada", "chat", 5000) for _ in range(20))
        clock.advance(60)
    assert [event.data["needed"] for event in events(limiter, "meter-limit")] == [5000, 5000]
