"""Erasing a customer from the pacer, which knows them only by their turns."""

from tokenpace.limiter.store import Store
from tokenpace.limiter.store.scripts import Script, Step, ignore

_ERASE_TURNS = Script(__file__, "erase_turns")


def erase_turns(store: Store, customer: str) -> None:
    for keys in store.key_pages(store.key("pacer-slot", "*")):
        store.run(Step(_ERASE_TURNS, {"customer": customer, "keys": keys}, ignore))
    for key, _ in store.kept_apart("pacer-turns"):
        with store.reachable():
            store.redis.zrem(key, f"c{customer}")
