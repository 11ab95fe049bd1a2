from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tokenpace.limiter import Limiter
from tokenpace.limiter.pacer import Answer
from tokenpace.limiter.pacer.waiting_room import WaitingRoom


def served_order(joins):
    room, order = WaitingRoom(), []
    room.refused(Answer("full"))
    waiting = {}
    for name, *place in joins:
        stack = ExitStack()
        waiting[name] = stack, stack.enter_context(room.join(*place))
    while waiting:
        [name] = [name for name, (_, place) in waiting.items() if room.is_turn(place)]
        order.append(name)
        waiting.pop(name)[0].close()
    return order


def test_lanes_go_in_order_and_calls_by_their_virtual_time():
    order = served_order([("late", 2, 250, 100), ("early", 2, 0, 100), ("tie", 2, 0, 100), ("urgent", 0, 900, 100)])
    assert order == ["urgent", "early", "tie", "late"]


def test_a_crowd_asks_redis_about_twice_a_call(make_settings):
    settings = make_settings(models={"m": {"tpm": 600_000}})
    limiter = Limiter(settings)
    store, asked = limiter.store, []
    chain = store.achain

    def counted(*steps, **options):
        asked.append(steps)
        return chain(*steps, **options)

    store.achain = counted
    with ThreadPoolExecutor(300) as pool:
        slots = list(pool.map(lambda _: limiter.pace("m", 100), range(300)))
    assert len({slot.id for slot in slots}) == 300
    assert 300 <= len(asked) <= 4 * 300


def test_a_caller_can_give_up(make_settings):
    limiter = Limiter(make_settings())
    limiter.pace("m", 50_000, timeout=0)
    with pytest.raises(TimeoutError):
        limiter.pace("m", 50_000, timeout=0.01)
