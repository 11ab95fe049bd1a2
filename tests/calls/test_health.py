"""When a process takes the blame for failed calls."""

import time

import pytest

from tokenpace.calls.failure import unknown
from tokenpace.calls.routing.health import Health
from tokenpace.gemini.protocols.replies.refusals import classify


def blamed(health, failure, count):
    health.has_healthy_peer = True
    return [health.is_to_blame(failure, health.number(), 600) for _ in range(count)]


@pytest.mark.parametrize("status", [403, 500, 503, 504])
def test_a_backlog_of_bad_tasks_does_not_take_out_a_worker_that_answers_the_others(status):
    health, failure = Health(time.monotonic), classify(status, {}, "No.", "No.")
    for _ in range(10):
        health.number()
        health.answered(time.monotonic())
        assert not any(blamed(health, failure, 20))
    assert blamed(health, failure, 64)[-1] and health.fault


@pytest.mark.parametrize(
    ("failure", "fails_slowly"), [(classify(502, {}, "No.", "No."), False), (unknown("no_answer", "cut"), True)]
)
def test_a_worker_with_no_answer_is_soon_out_and_spares_urgent_calls_a_slow_probe(failure, fails_slowly):
    health = Health(time.monotonic)
    assert blamed(health, failure, 8)[-1]
    assert (health.fault, health.fails_slowly) == (failure.message, fails_slowly)
