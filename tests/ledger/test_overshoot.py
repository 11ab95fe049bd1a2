"""The bound on how far calls can pass a hard limit or a cap, whatever size their answers turn out to have."""

import math
import random

import pytest

from tokenpace.limiter import BudgetExceeded, Denial, InvalidRequest, Usage

LIMIT, INPUT = 200_000, 100
CONTEXT = {"model": "m", "input": INPUT}
# The price of output, which is nearly all that these calls cost.
USD_PER_TOKEN = 1e-5


def teach_short_answers(limiter):
    for _ in range(8):
        limiter.settle(limiter.reserve("other", "chat", context=CONTEXT), Usage(INPUT, output=10))


def limited_by(gate, make_limiter, **settings):
    limiter = make_limiter({"limit": LIMIT, "grant": LIMIT // 2}.get(gate, 10**9), **settings)
    teach_short_answers(limiter)
    if gate == "grant":
        limiter.grant("ada", "chat", LIMIT // 2)
    elif gate == "cap":
        limiter.set_cap("ada", LIMIT * USD_PER_TOKEN)
    elif gate == "deployment_cap":
        limiter.set_deployment_cap(LIMIT * USD_PER_TOKEN + limiter.spend().used_usd)
    return limiter


@pytest.mark.parametrize("gate", ["limit", "grant", "cap", "deployment_cap"])
@pytest.mark.parametrize("seed", range(8))
def test_hostile_answer_sizes_never_pass_the_bound(make_limiter, gate, seed):
    rng = random.Random(seed)
    overshoot = rng.choice([0, 0.02, 0.1])
    limiter, sizes = (
        limited_by(gate, make_limiter, overshoot=overshoot),
        rng.choice([[4000], [300, 9000], [500, 60_000]]),
    )
    # Short answers teach small holds. Then every open call uses all that it may.
    turn_after, open_calls, worst, waited, is_refused = rng.randrange(30), [], 0, False, False

    # Under a cap, the input counts for a tenth.
    discount = 0 if gate in ("limit", "grant") else 0.9 * INPUT

    def used():
        return limiter.value("ada") if gate in ("limit", "grant") else limiter.spend("ada").used_usd / USD_PER_TOKEN

    whole = limiter.spend().cap_usd / USD_PER_TOKEN if gate == "deployment_cap" else LIMIT
    while open_calls or not is_refused:
        for _ in range(rng.randrange(40)):
            largest = rng.choice(sizes)
            if isinstance(hold := limiter.admit("ada", "chat", context=CONTEXT, largest=largest), Denial):
                waited, is_refused = waited or hold.could_overshoot, not hold.blocked
                break
            open_calls.append((hold, largest))
        worst = max(worst, used() + sum(largest - discount for _, largest in open_calls))
        if open_calls:
            hold, largest = open_calls.pop(rng.randrange(len(open_calls)))
            turn_after -= 1
            limiter.settle(hold, Usage(INPUT, output=largest - INPUT if turn_after < 0 else 10))
    assert waited and LIMIT - max(sizes) <= used() <= worst + 1e-6 <= LIMIT + max(overshoot * whole, *sizes)


@pytest.mark.parametrize(
    ("overshoot", "largest", "admitted"), [(0.1, 5000, 44), (0, 5000, 41), (0.1, 10**6, 1), (math.inf, 5000, 100)]
)
def test_how_many_run_at_once(make_limiter, overshoot, largest, admitted):
    limiter = limited_by("limit", make_limiter, overshoot=overshoot)
    holds = [limiter.reserve("ada", "chat", context=CONTEXT, largest=largest) for _ in range(100)]
    assert [hold.amount for hold in holds if hold] == [INPUT + 10] * admitted


def test_the_bound_makes_a_call_wait_and_refuses_nobody(make_limiter, clock):
    limiter = limited_by("limit", make_limiter)
    first = limiter.reserve("ada", "chat", context=CONTEXT, largest=10**6)
    with (
        pytest.raises(BudgetExceeded, match="must wait") as raised,
        limiter.call("ada", context=CONTEXT, largest=10**6),
    ):
        pass
    assert (raised.value.blocked, raised.value.could_overshoot, raised.value.reason) == (True, True, "limit")
    assert limiter.ledger.overshoot_waits(since=clock.now) == [("ada", "m")]
    # One huge call is the one call by which the limit may be passed, so small ones still have the room.
    assert limiter.allow("ada", "chat", 1000)
    limiter.release(first)
    assert limiter.check("ada", "chat", context=CONTEXT, largest=10**6) is True


def test_an_expired_hold_leaves_the_bound(make_limiter, clock):
    limiter = limited_by("limit", make_limiter)
    limiter.reserve("ada", "chat", context=CONTEXT, largest=10**6)
    clock.advance(500)
    limiter.reserve("ada", "chat", 1)
    clock.advance(101)
    assert limiter.reserve("ada", "chat", context=CONTEXT, largest=10**6)


def test_the_largest_size_is_the_hold_of_a_strict_limit_and_no_hold_is_larger(make_limiter):
    strict = make_limiter(limit={"strict": True})
    assert strict.reserve("ada", "chat", 10, largest=700).amount == 700
    assert make_limiter().reserve("ada", "chat", largest=7).amount == 7
    with pytest.raises(InvalidRequest, match="more than largest"):
        strict.reserve("ada", "chat", 10, largest=9)


def test_a_call_that_states_no_largest_size_meets_only_the_first_test(make_limiter):
    limiter = make_limiter(LIMIT)
    while limiter.reserve("ada", "chat", 1000, largest=65_000):
        pass
    assert limiter.allow("ada", "chat", 1000) is True
    assert all(limiter.reserve("ada", "chat", 1000) for _ in range(20))
