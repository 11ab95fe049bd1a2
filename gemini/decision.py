"""What to do after a try has failed. It is a pure function of the failure and of what else is known."""

from typing import Literal, NamedTuple

from tokenpace.gemini.refusals import Failure

# A model that began an answered call this recently, plus twice its latency, is taken to be working.
_RECENT_S = 10.0
_LONGEST_BACKOFF_S = 60.0


class Tries(NamedTuple):
    """What a call has been through so far."""

    attempts: int = 0
    # Refusals waited out, which use no attempt.
    waits: int = 0
    # When the provider last denied access, by Redis's clock.
    denied_at: float | None = None


class Circumstances(NamedTuple):
    max_attempts: int
    # What had arrived when the try failed.
    has_output: bool = False
    has_counts: bool = False
    is_streamed: bool = False
    reader_left: bool = False
    # Of the model's other calls, by Redis's clock.
    now: float = 0.0
    last_answer_began_at: float = 0.0
    mean_latency_s: float = 0.0


class Decision(NamedTuple):
    failure: Failure
    # "arrived": what the provider had generated. "guess": the outcome is unknown.
    charge: Literal["arrived", "guess", "nothing"]
    tries: Tries
    # None if the call fails for good.
    retry_in_s: float | None


def decide(failure: Failure, tries: Tries, known: Circumstances) -> Decision:
    if failure.kind == "access":
        failure, tries = _blame_denial(failure, tries, known)
    if known.is_streamed:
        failure = _as_streamed(failure, known)
    charge: Literal["arrived", "guess", "nothing"] = "guess" if failure.cost == "unknown" else "nothing"
    if known.has_output or (known.has_counts and charge == "guess"):
        charge = "arrived"
    if failure.then == "wait":
        tries = tries._replace(waits=tries.waits + 1)
    else:
        tries = tries._replace(attempts=tries.attempts + 1)
    goes_on = failure.then == "wait" or (failure.then == "retry" and tries.attempts < known.max_attempts)
    # The fleet's own slow-down does most of the waiting. This keeps one bad call from being tried without a break.
    backoff_s = min(0.25 * 2.0 ** min(2 * tries.attempts + tries.waits - 1, 10), _LONGEST_BACKOFF_S)
    return Decision(failure, charge, tries, backoff_s if goes_on else None)


def _blame_denial(failure: Failure, tries: Tries, known: Circumstances) -> tuple[Failure, Tries]:
    """A denial pauses the model only if nothing gets through. It is this call's own if a later call did."""
    if tries.denied_at is not None and known.last_answer_began_at > tries.denied_at:
        return failure._replace(then="retry", pushback=None), tries
    if known.now - known.last_answer_began_at < _RECENT_S + 2 * known.mean_latency_s:
        failure = failure._replace(pushback=None)
    return failure, tries._replace(denied_at=known.now)


def _as_streamed(failure: Failure, known: Circumstances) -> Failure:
    if known.reader_left:
        return Failure("reader_left", "the reader left, so the call was stopped", "fail", "free")
    if known.has_output:
        # The reader has part of an answer, and another try would give them a different one.
        return failure._replace(kind="stream_broken", then="fail")
    if failure.kind != "timeout" and failure.cost == "unknown":
        # A stream shows what it generated, and this one showed nothing.
        return failure._replace(cost="free")
    return failure
