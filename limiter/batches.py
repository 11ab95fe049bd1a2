"""Chains that are ready at the same moment share one call to Redis.

Much of a script's cost is the same for one chain as for fifty: the round trip, setting up its functions, and reading
and writing the records that all calls share. A thread that finds no call under way makes one at once, and
those that arrive meanwhile go together in the next. In a busy worker, a chain that can wait gives others a moment
to come.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.forks import reset_after_fork
from tokenpace.limiter.scripts import Common

# A batch keeps Redis from all other clients, so it must stay short.
_MOST_CHAINS, _MOST_BYTES = 64, 1_000_000
# Chains that can wait go at most this often while they are many.
_GATHER_S = 0.025


@dataclass(eq=False, slots=True)
class PackedChain:
    packed: bytes
    commons: list[Common]
    can_wait: bool = False
    # What became of it. With neither, it has yet to run.
    replies: list[Any] | None = None
    error: Exception | None = None
    # Held until it has run, or until its thread is to make the next call.
    turn: threading.Lock = field(default_factory=threading.Lock)


# Runs chains of one script. It sets the replies of at least the first, or raises.
Evaluate = Callable[[Sequence[PackedChain]], None]


class Batcher:
    def __init__(self) -> None:
        # Whether so many threads are at work that a chain which waits will have company.
        self.is_busy: Callable[[], bool] = lambda: False
        self._went_at: dict[str, float] = {}
        self._reset()
        reset_after_fork(self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        # For each script with a call under way, the chains that have yet to run. The first is that of the caller.
        self._queues: dict[str, list[PackedChain]] = {}
        self._thread = threading.local()

    def run(self, digest: str, chain: PackedChain, evaluate: Evaluate) -> list[Any]:
        # A signal handler or the garbage collector can start a chain in a thread that is in the middle of one.
        if len(chain.packed) > _MOST_BYTES or getattr(self._thread, "is_inside", False):
            evaluate([chain])
        else:
            self._thread.is_inside = True
            try:
                self._run_in_turn(digest, chain, evaluate)
            finally:
                self._thread.is_inside = False
        if chain.error is not None:
            raise type(chain.error)(*chain.error.args)
        assert chain.replies is not None
        return chain.replies

    def _run_in_turn(self, digest: str, chain: PackedChain, evaluate: Evaluate) -> None:
        chain.turn.acquire()
        batch = [chain]
        try:
            with self._lock:
                queue = self._queues.setdefault(digest, [])
                queue.append(chain)
                is_first = len(queue) == 1
            if not is_first:
                chain.turn.acquire()
            if chain.replies is None and chain.error is None:
                if chain.can_wait and self.is_busy():
                    time.sleep(max(self._went_at.get(digest, 0) + _GATHER_S - time.monotonic(), 0))
                    self._went_at[digest] = time.monotonic()
                batch = _first_of(queue)
                evaluate(batch)
        except Exception as error:
            # An outage concerns all that wait, and each batch of them would only meet the same timeout.
            if isinstance(error, RedisUnavailable):
                batch = list(queue)
                for other in batch[1:]:
                    other.error = error
            raise
        finally:
            self._leave(digest, chain, batch)

    def _leave(self, digest: str, own: PackedChain, batch: list[PackedChain]) -> None:
        """Wake the threads whose chains have run, and that of the next batch's first."""
        with self._lock:
            queue = self._queues.get(digest, [])
            if own not in queue:
                return
            was_first = queue[0] is own
            ended = {chain for chain in batch if chain is not own and (chain.replies is not None or chain.error)}
            ended.intersection_update(queue)
            queue[:] = [chain for chain in queue if chain is not own and chain not in ended]
            if not queue:
                del self._queues[digest]
            elif was_first:
                queue[0].turn.release()
        for chain in ended:
            chain.turn.release()


def _first_of(queue: list[PackedChain]) -> list[PackedChain]:
    batch, size = [], 0
    for chain in queue[:_MOST_CHAINS]:
        if (size := size + len(chain.packed)) > _MOST_BYTES:
            break
        batch.append(chain)
    return batch
