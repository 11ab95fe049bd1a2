"""The life of a call. `step` makes one try at one request: size, admit, send, finish. `run` repeats it.

The class `Step` is another thing: one operation in a Redis script. Journals and sinks add theirs to a try's scripts.
"""

import asyncio
import logging
import math
import random
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tokenpace.calls import charges, history, tracing
from tokenpace.calls.admission import Admitted, Admitter
from tokenpace.calls.call import Again, Call, Done, Failed, Result, State
from tokenpace.calls.failure import Failure, unknown
from tokenpace.calls.http import Exchange, Timeouts
from tokenpace.calls.journal import Claim, Journal, Orphan, Sink
from tokenpace.calls.protocol import Advance
from tokenpace.calls.retries import Circumstances, RetryDecision, charge_for, concerns_kind, decide, next_after
from tokenpace.calls.routing_policy import Routing
from tokenpace.calls.runtime import Runtime
from tokenpace.calls.try_charge import TryCharge
from tokenpace.limiter.admission import Admission, Gates, Outcome
from tokenpace.limiter.admission.callers import CallStage
from tokenpace.limiter.errors import InvalidRequest, RedisUnavailable, overloaded
from tokenpace.limiter.pacer import Blame, Suspects
from tokenpace.limiter.store import aretry_while_away
from tokenpace.limiter.store.background import see_through, spawn, spawn_before_exit
from tokenpace.limiter.store.blocking import offload
from tokenpace.limiter.store.ids import unique_id
from tokenpace.limiter.store.scripts import Step
from tokenpace.limiter.usage import Usage

logger = logging.getLogger(__name__)

_RECORD_TRIES = 4
# How often a call that waits in its caller's process asks again.
_ASK_AGAIN_S = 1.0
# The longest that a caller waits for its failure to be recorded for `status`.
_NOTE_S = 0.25
_STAGES: dict[str, CallStage] = {"budget": "blocked", "refused": "delayed"}
_STOPPED = unknown("no_answer", "the call was stopped")


async def run(call: Call, journal: Journal, sink: Sink, runtime: Runtime) -> Result:
    """Take steps until the call ends, or until it has a wait that its journal leaves to a queue."""
    try:
        with tracing.traced(call, runtime.settings.gemini.backend) as trace:
            trace.ended(result := await _steps(call, journal, sink, runtime))
    except asyncio.CancelledError:
        await sink.abandon()
        raise
    if isinstance(result, Failed):
        # A Redis that has just outlasted `max_wait` would hold the caller up again.
        is_redis_stuck = result.error.fields.get("reason") == "redis" and not journal.requeues
        await asyncio.wait([spawn(sink.abandon(), is_owed=True)], timeout=0 if is_redis_stuck else None)
        if not journal.requeues:
            await asyncio.wait([spawn(_note_failure(call, result, runtime))], timeout=_NOTE_S)
    return result


async def _steps(call: Call, journal: Journal, sink: Sink, runtime: Runtime) -> Result:
    state, failure = State(), None
    while isinstance(result := await step(call, state, journal, sink, runtime), Again):
        state, failure = result.state, result.failure or failure
        if result.reason == "next":
            continue
        if journal.requeues:
            return result
        # With no other process to take the call, even one that is not at fault must not try again at once.
        delay_s = min(result.delay_s or _ASK_AGAIN_S, result.within_s)
        left_s = call.must_start_by(state) - runtime.now()
        tracing.current().begin("wait to try again")
        with runtime.gates.callers.counting(call.model, _STAGES.get(result.reason, "waiting")):
            await asyncio.sleep(min(delay_s, left_s))
        if left_s <= delay_s:
            # A call that has left the gates, or is to try another route, was waiting for a quota.
            reason = {"kind": "refused", "left": "quota", "next": "quota"}.get(result.reason, result.reason)
            return Failed(overloaded(call.model, reason, result.retry_after_s), failure)
    return result._replace(failure=result.failure or failure) if isinstance(result, Failed) else result


async def step(call: Call, state: State, journal: Journal, sink: Sink, runtime: Runtime) -> Result:
    """Make one try. It raises `RedisUnavailable` only if nothing was sent, and leaves no hold open however it ends."""
    claim = await journal.claim(hold_id := unique_id(), state)
    if claim.orphan is not None:
        return await _take_over(call, claim, claim.orphan, journal, sink, runtime)
    if claim.result is not None:
        return claim.result
    admitted: Admitted | Result | None = None
    try:
        admitted = await Admitter(call, claim.state, journal, sink, runtime).admit(hold_id)
    finally:
        if not isinstance(admitted, Admitted):
            changed = admitted.state if isinstance(admitted, Again) and admitted.state != claim.state else None
            await journal.release(hold_id, changed)
    return await _Try(call, journal, sink, runtime, admitted).run() if isinstance(admitted, Admitted) else admitted


class _Try:
    """One admitted request: sending it, and recording what came of it."""

    def __init__(self, call: Call, journal: Journal, sink: Sink, runtime: Runtime, admitted: Admitted) -> None:
        self._call, self._journal, self._sink, self._runtime = call, journal, sink, runtime
        self._state, self._admission, self._routing, self._sizer, self._size, _ = admitted
        self._route, self._request, self._measure, self._is_flex = self._routing.choice
        # A bound method here would make a cycle, and keep the reply in memory until the next full collection.
        self._note_answering = partial(_note_answering, journal, self._route.gates, self._admission.id)
        self._exchange = Exchange(call.protocol.reader(self._route, self._request), runtime.now, self._note_answering)
        self._charge = TryCharge(call, admitted, self._exchange, sink, runtime.now)
        # Only an ordinary call's first try can show that this process is at fault.
        is_ordinary = self._state == State(progress=self._state.progress) and self._measure.kind.name is None
        self._number = self._route.client.health.number() if is_ordinary else None

    async def run(self) -> Result:
        gates, hold_id, trace = self._route.gates, self._admission.id, tracing.current()
        trace.begin("try")
        try:
            await self._send()
            if (failure := self._exchange.failure) is None:
                outcome, result, steps = await self._answered()
            else:
                outcome, result, steps = await self._failed(failure)
        except (Exception, asyncio.CancelledError):
            trace.tried(self._route, outcome := self._interrupted_charge(), self._exchange.failure or _STOPPED, None)
            await _record(gates, self._admission, outcome, [], waits=False)
            raise
        trace.tried(self._route, outcome, failure, self._exchange.reader.served_model)
        steps = [*self._journal.save_steps(hold_id, result), *steps]
        outcome = outcome._replace(goes_on=isinstance(result, Again) and result.state.progress is not None)
        await _record(gates, self._admission, outcome, steps, waits=self._journal.waits_for_redis)
        return result

    async def _send(self) -> None:
        call, route = self._call, self._route
        self._journal.report("calling")
        if self._measure.terms.service_tier == "flex":
            self._note_answering()
        timeouts = Timeouts(route.settings.call_timeout, first_output_s=self._routing.first_output_s)
        timeouts = timeouts._replace(**{"own_s" if call.times_stream else "idle_s": call.timeout_s or math.inf})
        request = await offload(lambda: call.protocol.encode(route, self._request), when=call.protocol.is_heavy)
        await self._exchange.run(route.client.account, request, timeouts, self._sink)

    async def _answered(self) -> tuple[Outcome, Result, list[Step[Any]]]:
        call, state, measure, size, reader = self._call, self._state, self._measure, self._size, self._exchange.reader
        self._route.client.health.answered(self._exchange.began_at)
        reported = reader.usage(size.tokens)
        outcome = self._charge.of_answer(reported)
        assert self._admission.hold is not None
        fields = charges.charge_fields(outcome, reported, size.estimated, self._admission.hold.amount) | {
            "waited_s": round(self._admission.waited_s, 3),
            "attempts": state.attempts + state.losses + 1,
            **charges.lost_cost(state.lost_nano),
        }
        advance: Advance = await offload(
            lambda: call.protocol.advance(self._route, self._request, reader, state.progress, fields),
            when=reader.is_heavy,
        )
        result = Again(State(progress=advance.progress), "next") if advance.result is None else Done(advance.result)
        notes = [*self._routing.answered(reader), *history.note_steps(reader.kept_as(), measure, reported)]
        return outcome, result, [*self._sink.save_steps(result, advance), *notes]

    async def _failed(self, failure: Failure) -> tuple[Outcome, Result, list[Step[Any]]]:
        call, state, route = self._call, self._state, self._route
        # A 429 that keeps coming, or that names a quota, may be for a call that is larger than its estimate.
        if failure.status == 429 and state.waits >= (1 if failure.kind == "minute_quota" else 3):
            failure = await self._sizer.too_large(self._size) or failure
        try:
            blame = await self._blame(failure)
        except RedisUnavailable:
            # No other try could be admitted, so this failure is the last word.
            return self._interrupted_charge(), Failed(failure.error(state.attempts + 1), failure), []
        decision = decide(failure, state, blame, self._circumstances())
        level = logging.INFO if decision.failure.kind in ("busy", "overload", "reader_left") else logging.WARNING
        logger.log(level, "Task %s on %s: %s: %s", call.task_id, route.model, *decision.failure[:2])
        outcome = self._charge.of_failure(failure, decision.charge)
        outcome = outcome._replace(is_ours=blame.scope == "worker")
        decision = self._routing.failed(failure, decision)
        decision = decision.having_cost(state, 0 if outcome.is_ours else outcome.cost_nano)
        result = await _next(call, decision, self._routing, self._runtime)
        return outcome, result, [*self._sink.save_steps(result, None)]

    async def _blame(self, failure: Failure) -> Blame:
        """Tell the pacer of the failure, and learn whose fault it is."""
        call, gates, health, kind = self._call, self._route.gates, self._route.client.health, self._measure.kind
        pushback, booking, reader = failure.pushback, self._admission.booking, self._exchange.reader
        assert booking is not None
        # A file or a cache that is gone must not send other people's calls elsewhere.
        is_resource = failure.status == 404 and call.protocol.names_resources(self._request)
        if pushback is None or is_resource or reader.has_output or reader.has_counts or self._sink.reader_left:
            return Blame()
        is_kinds = concerns_kind(failure, kind)
        # A caller who limits the tries wants each of them counted, whatever is to blame.
        is_suspect = call.retry_limit.tries == math.inf and not (is_kinds and kind.account)
        worker = health.as_suspect(failure, self._number) if is_suspect else None
        step = gates.pacer.blame_step(booking, pushback, Suspects(worker, self._state.breaker, is_kinds))
        blame = await aretry_while_away(
            lambda: gates.store.arun(step), gives_up=lambda: not self._journal.waits_for_redis
        )
        if worker is not None:
            health.judged(worker, failure, blame)
        return blame

    def _circumstances(self) -> Circumstances:
        reader, settings = self._exchange.reader, self._route.settings
        return Circumstances(
            settings.max_attempts,
            # A call on the flex tier has another tier to turn to, so it never fails for being refused.
            math.inf if self._is_flex else settings.give_up_after,
            has_output=reader.has_output,
            has_counts=reader.has_counts,
            was_accepted=reader.was_accepted,
            is_streamed=self._call.protocol.is_streamed,
            reader_left=self._sink.reader_left,
        )

    def _interrupted_charge(self) -> Outcome:
        """The charge for a try that is stopped before its end. One that had left is of unknown outcome."""
        if self._exchange.sent_at is None:
            return Outcome(was_sent=False)
        failure = self._exchange.failure or _STOPPED
        return self._charge.of_failure(failure, charge_for(failure, self._circumstances()))


def _note_answering(journal: Journal, gates: Gates, hold_id: str) -> None:
    """Keep the dashboard from taking a long stream, or a call in the flex tier's queue, for a hang."""
    journal.report("answering")
    gates.callers.answering(hold_id)


async def _take_over(
    call: Call, claim: Claim, orphan: Orphan, journal: Journal, sink: Sink, runtime: Runtime
) -> Result:
    """End the try of a worker that died. If its request had left, it is charged as unknown."""
    state, sent, steps = claim.state, orphan.sent_tokens, list[Step[Any]]()
    result: Result = claim.result or Again(state, "next")
    outcome = Outcome(None if sent is None else Usage(sent), is_estimate=True, task_id=call.task_id)
    # A request that can no longer be built is charged its input alone, and fails in its next step.
    with suppress(InvalidRequest):
        if sent is not None and claim.result is None:
            resumed = state._replace(progress=await sink.resume(state.progress))
            routing = Routing(call, resumed, runtime, math.inf)
            route, _, measure, _ = await routing.choose()
            routing.leave_queue()
            output = orphan.likely_output or (await aretry_while_away(route.view)).likely_output
            outcome = charges.estimated_charge(route.gates.pricer, measure, sent, output, call.task_id)
            failure = unknown("worker_lost", "the worker died during the call")
            # A reader who has part of an answer would get a different one from another try.
            retry_in_s = None if await sink.has_text() else 0.0
            decision = RetryDecision(failure, "estimate", state._replace(losses=state.losses + 1), retry_in_s)
            paid = await runtime.store.arun(runtime.gates.ledger.take_over_step(orphan.hold_id))
            decision = decision.having_cost(state, outcome.cost_nano if paid is None else paid)
            is_final = retry_in_s is None
            result = await _next(call, decision, routing, runtime) if is_final else Again(decision.state, "next")
            steps += sink.save_steps(result, None)
    steps += journal.save_steps(orphan.hold_id, result)
    await _record(runtime.gates, Admission(orphan.hold_id, None), outcome, steps, waits=True)
    return result


async def _next(call: Call, decision: RetryDecision, routing: Routing, runtime: Runtime) -> Result:
    result = next_after(decision, call, runtime.now(), jitter=random.uniform(0.5, 1))
    return await routing.give_up(result) if isinstance(result, Failed) else result


async def _record(
    gates: Gates, admission: Admission, outcome: Outcome, steps: Sequence[Step[Any]], *, waits: bool
) -> None:
    """Finish the try in Redis, even if the call is cancelled meanwhile.

    Without `waits`, the caller waits for one request to Redis, and any further ones follow in the background.
    """

    async def record(waits: bool) -> None:
        for tries_left in reversed(range(_RECORD_TRIES)):
            try:
                await aretry_while_away(lambda: gates.afinish(admission, outcome, steps), gives_up=lambda: not waits)
            except RedisUnavailable:
                spawn_before_exit(record(waits=True))
            except Exception:
                # Another error, such as a damaged key, must not cost the caller a paid answer.
                if tries_left:
                    await asyncio.sleep(0.25)
                    continue
                logger.exception("Task %s: could not record %s for %s", outcome.task_id, outcome.used, admission.hold)
            return

    await see_through(record(waits))


async def _note_failure(call: Call, failed: Failed, runtime: Runtime) -> None:
    note = runtime.failures.note_step(failed.error, call.model, call.options.customer, began_at=call.began_at)
    with suppress(RedisUnavailable):
        await runtime.store.arun(note)
