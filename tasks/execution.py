"""Making a call of `infer` or `embed`, in the caller's own process or for a worker's delivery.

Importing this loads the SDK, so a process that only sends tasks never does.
"""

import math
import uuid
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tokenpace.calls.call import Again, Call, Done, Dropped, Failed, Result, State
from tokenpace.calls.journal import Journal, Sink
from tokenpace.calls.json_fields import HEAVY_CHARACTERS
from tokenpace.calls.protocol import Json, Protocol
from tokenpace.calls.routing.deadline import Deadline
from tokenpace.calls.sdk_errors import providers_error
from tokenpace.calls.step import run
from tokenpace.gemini.protocols.embed import Embed
from tokenpace.gemini.protocols.generate import Generate
from tokenpace.gemini.protocols.replies.answer import answer_of
from tokenpace.gemini.protocols.replies.reply import Reply
from tokenpace.gemini.protocols.requests.blobs import characters, has_inline_file
from tokenpace.gemini.protocols.requests.request import AnswerFormat
from tokenpace.gemini.sdk.convert import embedding_to_wire, forget_configs, to_wire
from tokenpace.limiter.errors import InvalidRequest, RedisUnavailable
from tokenpace.limiter.store import background, blocking
from tokenpace.tasks.arguments import EmbedArguments, InferArguments
from tokenpace.tasks.broker import Delivery, Inbox, answers, headers
from tokenpace.tasks.broker.erasure import erased
from tokenpace.tasks.broker.flow import customer_mark
from tokenpace.tasks.broker.memory import chord_too_large
from tokenpace.tasks.broker.record import TaskRecord
from tokenpace.tasks.broker.results import IN_FULL
from tokenpace.tasks.journal import TaskJournal
from tokenpace.tasks.streaming import StreamWriter
from tokenpace.tasks.vectors import VectorSink

if TYPE_CHECKING:
    from tokenpace.tasks.application import App


def warm_up(app: "App") -> None:
    """Have the SDK build its types, which it does at their first use."""
    contents, config = [{"text": "x"}], {"temperature": 0, "tools": [{"function_declarations": [{"name": "f"}]}]}
    to_wire(app.runtime.settings.gemini, "m", contents, config)
    answer_of(Reply({0: [{"functionCall": {"name": "f"}}]}), AnswerFormat())


def call_directly(app: "App", arguments: InferArguments) -> Json:
    task_id, runtime = uuid.uuid4().hex, app.runtime
    sink = _vector_sink(app, arguments, task_id, is_queued=False) or Sink()
    call = Call.starting_now(runtime.now(), arguments.model, _protocol(arguments), arguments, task_id=task_id)
    result = background.run(run(call, Journal(), sink, runtime))
    if isinstance(result, Failed):
        raise result.error
    assert isinstance(result, Done)
    if not isinstance(sink, VectorSink):
        return result.result
    whole = sink.with_vectors(result.result)
    with suppress(RedisUnavailable):
        runtime.store.run(answers.forget([task_id]))
    return whole


class DeliveredCall:
    """The call of a task that a worker has taken. `sent` are its message's headers, to which Celery adds its own."""

    def __init__(self, app: "App", inbox: Inbox, delivery: Delivery, sent: dict[str, Any]) -> None:
        self._app, self._inbox, self._delivery, self._sent = app, inbox, delivery, sent
        self._store, self._task_id = app.limiter.store, sent["id"]

    async def run(self, arguments: InferArguments, *, has_next: bool) -> Result:
        """`Again` means that the task is back in the broker. With `has_next`, another task will get the result."""
        app, delivery, sent = self._app, self._delivery, self._sent
        if sent.get(headers.ERASED):
            return Failed(erased())
        if delivery.chord_limit is not None:
            return Failed(chord_too_large(delivery.chord_limit))
        if (began_at := sent.get(headers.BEGAN)) is not None:
            delivery.taken_at = self._store.monotonic() - (self._store.clock.steady() - began_at)
        if headers.REQUEST not in sent:
            sent[headers.REQUEST] = sent.get(headers.LINK) or arguments.fingerprint(app.settings.gemini.name)
        if arguments.max_cost is not None and arguments.run is None:
            # The call is its own run, whichever worker makes each of its requests.
            arguments = replace(arguments, run=f"task:{sent.get(headers.PUBLICATION, '')}:{self._task_id:.200}")
        sent[headers.CUSTOMER] = customer_mark(app.settings, arguments.customer)
        record = TaskRecord(self._task_id, delivery.lease, sent[headers.REQUEST])
        protocol, vectors = await blocking.offload(
            lambda: (_protocol(arguments), _vector_sink(app, arguments, self._task_id, is_queued=True)),
            when=delivery.is_heavy,
        )
        stream = StreamWriter(app.readers, self._task_id, sent.get(headers.CUSTOMER)) if arguments.stream else None
        try:
            call = await self._call(arguments, protocol)
            journal = TaskJournal(self._store, self._inbox, delivery, record)
            result = await run(call, journal, vectors or stream or Sink(), app.runtime)
        except RedisUnavailable:
            # Nothing was sent, and its hold may have expired meanwhile, so the task starts afresh.
            result = Again(State(), "left")
        if isinstance(result, Failed) and result.error.fields.get("kind") == "unknown_plan":
            # No process has offered the plan yet, but a worker with another file may.
            self._inbox.leave_to_others(delivery, str(result.error))
            result = Again(State(), "left")
        if record.is_erased or (isinstance(result, Failed) and result.error.fields.get("kind") == "erased"):
            forget_configs()
        if record.is_erased or (record.is_lost and not isinstance(result, Again)):
            # Celery would store the answer, and hand it to the next link of a chain.
            return Dropped()
        if isinstance(result, Failed) and result.failure and providers_error(result) and headers.SHARE in sent:
            setattr(result.error, IN_FULL, result.failure.in_full)
        if isinstance(result, Again):
            await self._hand_back(result)
        elif isinstance(result, Done) and vectors is not None:
            return await self._with_vectors(result, vectors, has_next=has_next)
        return result

    async def _call(self, arguments: InferArguments, protocol: Protocol) -> Call:
        sent, wait_until = self._sent, self._delivery.wait_until
        return Call(
            model=arguments.model,
            protocol=protocol,
            options=arguments,
            began_at=self._delivery.taken_at,
            task_id=self._task_id,
            wait_until=self._store.monotonic() + (arguments.max_wait_s or math.inf)
            if wait_until is None
            else wait_until,
            deadline=await self._deadline(arguments.deadline_s) if arguments.deadline_s else None,
            # A stock Celery app has no settings, so it names no endpoint and rules out none.
            endpoints=sent.get(headers.ENDPOINTS, () if headers.PUBLICATION in sent else None),
            message_headers=sent,
        )

    async def _deadline(self, whole_s: float) -> Deadline:
        store, flow = self._store, self._delivery.flow
        at = self._sent.get(headers.DEADLINE) or store.clock.steady() + whole_s
        ahead = await store.arun(self._app.flows.ahead_step(flow)) if flow else 0
        return Deadline(store.monotonic() + float(at) - store.clock.steady(), whole_s, ahead + 1)

    async def _hand_back(self, again: Again) -> None:
        """Put the task back in the broker.

        Where the reason holds for the task's whole flow, the flow sleeps. Otherwise the task waits alone.
        """
        inbox, delivery = self._inbox, self._delivery
        delivery.announce_retry()
        if again.reason not in ("budget", "kind", "paused"):
            await inbox.hand_back(delivery, delay_s=again.delay_s)
            return
        snooze_s = again.delay_s
        if again.reason != "paused":
            backoff_s = inbox.hold_back(delivery, for_budget=again.reason == "budget")
            snooze_s = backoff_s if again.reason == "budget" else snooze_s
        await inbox.hand_back(delivery, snooze_s=min(snooze_s, again.within_s))

    async def _with_vectors(self, done: Done, vectors: VectorSink, *, has_next: bool) -> Result:
        sent = self._sent

        def whole() -> Json | None:
            is_whole = vectors.belong_in(done.result, is_passed_on=has_next, is_stock=headers.PUBLICATION not in sent)
            return vectors.with_vectors(dict(done.result)) if is_whole else None

        try:
            result = await blocking.in_redis_thread(whole)
        except InvalidRequest as error:
            await vectors.abandon()
            return Failed(error)
        self._delivery.frees_vectors = result is not None or bool(sent.get("ignore_result"))
        return done if result is None else Done(result)


def _protocol(given: InferArguments) -> Protocol:
    contents, config = given.contents, given.config
    if isinstance(given, EmbedArguments):
        return Embed(contents, lambda endpoint, model, inputs: embedding_to_wire(endpoint, model, inputs, config))
    return Generate(
        lambda endpoint, model: to_wire(endpoint, model, contents, config),
        is_streamed=given.stream,
        is_heavy=characters([contents, config]) > HEAVY_CHARACTERS or has_inline_file([contents, config]),
    )


def _vector_sink(app: "App", arguments: InferArguments, task_id: str, *, is_queued: bool) -> VectorSink | None:
    if not isinstance(arguments, EmbedArguments):
        return None
    return VectorSink(app.limiter.store, task_id, arguments, is_queued=is_queued)
