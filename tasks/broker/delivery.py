"""One message that a worker has leased."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from tokenpace.calls.json_fields import HEAVY_CHARACTERS
from tokenpace.limiter.store.scripts import LuaTable, Step, ignore
from tokenpace.tasks.broker.flow import Flow
from tokenpace.tasks.broker.operations import operation

_RESCORE = operation("rescore")

Stage = Literal["waiting", "calling", "other"]


# Celery logs a message's properties, of which this is one, so its fields must not be shown.
@dataclass(slots=True, repr=False)
class Delivery:
    """One message in this worker. The lease is its proof of ownership in Redis."""

    lease: str
    flow: Flow | None
    # None for a stock message, which has yet to be read.
    task: str | None
    # Its bytes with those that its answer will take here, and whether it is too large to be decoded on the event loop.
    size: int
    is_heavy: bool
    taken_at: float
    renewed_at: float
    # When its `max_wait` ends.
    wait_until: float | None
    # It tries out a worker that has taken itself out.
    is_probe: bool = False
    # Set if it must fail, since its chord's answers have reached this many bytes.
    chord_limit: float | None = None
    # It had been revoked when it was taken, so it does not wait out its countdown.
    is_revoked: bool = False
    stage: Stage = "other"
    called_at: float | None = None
    # Its request is on the flex tier, or part of its answer has come.
    is_answering: bool = False
    # Its lease has ended: another worker took it over, or its customer was erased.
    is_lost: bool = False
    # It is being acknowledged or handed back.
    is_closing: bool = False
    # A call's arguments until it begins, and what came of it until Celery takes that.
    arguments: tuple[Sequence[Any], dict[str, Any]] = ((), {})
    outcome: Any = None
    # Set once Celery has made a request of the message.
    is_cancelled: Callable[[], bool] = lambda: False
    announce_cancelled: Callable[[], object] = lambda: None
    announce_retry: Callable[[], object] = lambda: None
    # The script that acknowledges it stores its result, and may drop the vectors that were kept apart.
    result_step: Step[None] | None = None
    frees_vectors: bool = False
    # What events show in place of the result, and how long the call took here.
    summary: str = ""
    runtime_s: float = 0.0

    @classmethod
    def of(cls, fetched: LuaTable, now: float, *, renewed_at: float, is_probe: bool) -> Self:
        """The delivery of a message as `lua/fetch.lua` gives it."""
        lease, is_heavy = fetched["lease"], len(fetched["text"]) > HEAVY_CHARACTERS
        wait_until = now + fetched["wait_us"] / 1e6 if "wait_us" in fetched else None
        flow = Flow.parse(lease.partition(" ")[2])
        times, limit = (now, renewed_at, wait_until), fetched.get("chord_limit")
        is_revoked = "is_revoked" in fetched
        return cls(lease, flow, fetched.get("task"), fetched["size"], is_heavy, *times, is_probe, limit, is_revoked)

    @property
    def tag(self) -> str:
        return self.lease.partition(" ")[0]

    @property
    def queue(self) -> str:
        return self.flow.queue if self.flow else self.lease.partition(" =")[2].partition("\x06")[0]

    def rescore_step(self) -> Step[None]:
        assert self.flow is not None
        return Step(_RESCORE, {"flow": self.flow.name, "bytes": self.size}, ignore)
