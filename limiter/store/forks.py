"""Resetting objects in a forked child, which inherits its parent's sockets and held locks but none of its threads."""

import os
from collections.abc import Callable
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

_resets: WeakKeyDictionary[object, list[Callable[[Any], None]]] = WeakKeyDictionary()


def reset_after_fork(reset: Callable[[], None]) -> None:
    """Call this method in every forked child, for as long as its object lives.

    It must drop what the parent uses and close none of it: a socket that is shut down ends for the parent too.
    """
    assert isinstance(reset, MethodType)
    _resets.setdefault(reset.__self__, []).append(reset.__func__)


def reset_all() -> None:
    """Make every such call now."""
    for owner, resets in list(_resets.items()):
        for reset in resets:
            reset(owner)


os.register_at_fork(after_in_child=reset_all)
