"""What follows a failed try."""

import pytest

from tokenpace.calls.call import State
from tokenpace.calls.failure import unknown
from tokenpace.calls.retries import Circumstances, decide
from tokenpace.gemini.protocols.replies.refusals import classify


def refusal(status):
    return classify(status, {}, "No.", "No.")


CUT = unknown("no_answer", "cut")


@pytest.mark.parametrize(
    ("failure", "tries", "known", "expected"),
    [
        (refusal(429), State(1, 70), {}, ("busy", "nothing", (1, 71), True)),
        (refusal(400), State(), {}, ("rejected", "nothing", (1, 0), False)),
        (refusal(500), State(1), {}, ("server", "nothing", (2, 0), True)),
        (refusal(500), State(2), {}, ("server", "nothing", (3, 0), False)),
        (CUT, State(), {}, ("no_answer", "estimate", (1, 0), True)),
        (CUT, State(), {"has_counts": True}, ("no_answer", "arrived", (1, 0), True)),
        (CUT, State(), {"is_streamed": True}, ("no_answer", "nothing", (1, 0), True)),
        (unknown("timeout", ""), State(), {"is_streamed": True}, ("timeout", "estimate", (1, 0), True)),
        (CUT, State(), {"is_streamed": True, "has_output": True}, ("stream_broken", "arrived", (1, 0), False)),
        (CUT, State(), {"is_streamed": True, "reader_left": True}, ("reader_left", "nothing", (1, 0), False)),
    ],
)
def test_the_charge_and_the_next_try(failure, tries, known, expected):
    decision = decide(failure, tries, Circumstances(3, **known))
    assert (decision.failure.kind, decision.charge, decision.state[:2], decision.retry_in_s is not None) == expected


@pytest.mark.parametrize(
    ("denied_at", "answered_at", "pauses", "attempts"),
    [(None, 0, True, 0), (None, 995, False, 0), (990, 995, False, 1)],
)
def test_a_denial_pauses_the_model_only_if_nothing_gets_through(denied_at, answered_at, pauses, attempts):
    decision = decide(
        refusal(403), State(denied_at=denied_at), Circumstances(3, now=1000, last_answer_began_at=answered_at)
    )
    assert (decision.failure.pushback is not None, decision.state.attempts) == (pauses, attempts)


@pytest.mark.parametrize("failure", [CUT, refusal(502), refusal(401)])
def test_a_workers_fault_costs_the_task_nothing_and_is_told_to_the_pacer(failure):
    decision = decide(failure, State(), Circumstances(3, is_process_to_blame=True))
    assert (decision.charge, decision.state, decision.failure.pushback.blame) == ("nothing", State(), "worker")
