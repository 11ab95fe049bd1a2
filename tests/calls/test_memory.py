"""A full collection is rare in a busy process, so a reply that only the collector can free stays for a long time."""

import gc

import pytest

from bench.servers import wait_for
from tokenpace.calls.http import Exchange


def exchanges():
    return {id(each) for each in gc.get_objects() if type(each) is Exchange}


@pytest.mark.parametrize("stream", [False, True])
def test_an_answered_try_is_freed_without_the_collector(open_fleet, stream):
    with open_fleet(0) as fleet:
        gc.collect()
        gc.disable()
        try:
            before = exchanges()
            for _ in range(3):
                assert fleet.infer("Hello", stream=stream)["text"]
            wait_for(lambda: exchanges() <= before, timeout_s=5, what="the replies to be freed")
        finally:
            gc.enable()
