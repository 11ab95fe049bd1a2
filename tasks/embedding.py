"""Running `embed`: one request after another, each through both gates. Importing this loads the SDK."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from tokenpace.gemini.attempt import Attempt, Site
from tokenpace.gemini.direct import DirectCall, finish, send
from tokenpace.gemini.embed_limits import request_end
from tokenpace.gemini.embedding import EmbedAttempt
from tokenpace.gemini.request import Json, WireRequest
from tokenpace.gemini.routing.itinerary import Itinerary
from tokenpace.gemini.routing.services import Services
from tokenpace.gemini.sdk import embedding_to_wire
from tokenpace.limiter.admission import Admission
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.pacer import PacerControl
from tokenpace.limiter.pacer.quota import check_model
from tokenpace.limiter.store import retry_while_away
from tokenpace.tasks.arguments import InferArguments
from tokenpace.tasks.broker.erasure import customer_mark
from tokenpace.tasks.broker.record import HopsFound
from tokenpace.tasks.errors import BudgetExceeded, InvalidRequest, Overloaded, ProviderError
from tokenpace.tasks.execution import DeliveredTry, deliver, ending_of
from tokenpace.tasks.vectors import PaidVectors, read_vectors, vectors_key

# A result with more numbers than this, about 50 MB of JSON, leaves them where they are for `get()` to fetch.
_MOST_IN_RESULT = 4_000_000


class Purchase:
    """The requests of one `embed` call."""

    def __init__(self, services: Services, arguments: InferArguments, task: str) -> None:
        self._services, self._arguments, self._settings = services, arguments, services.gates.settings
        self._store, self._inputs = services.gates.store, arguments.contents
        check_model(self._settings, arguments.model)
        fingerprint = arguments.fingerprint(self._settings.gemini.name)
        mark = arguments.customer and customer_mark(self._settings, arguments.customer)
        self.paid = PaidVectors(self._store, task, fingerprint, self._settings.result_ttl, mark)
        self._span, self._endpoint = range(0), self._settings.endpoints_of(arguments.model)[0]

    @property
    def is_complete(self) -> bool:
        return self.paid.done >= len(self._inputs)

    def next_itinerary(self) -> Itinerary:
        given, count = self._arguments, len(self._inputs)
        # A delivery that finds every vector paid for still needs a try, with which to claim the task.
        first = min(self.paid.done, count - 1)
        quota = PacerControl(self._store, self._settings).view(given.model, kinds=0)
        end = request_end(self._inputs, first, quota)
        self._span = range(first, end)
        # The caller's figures are for all the inputs.
        shares = {name: getattr(given, name) for name in ("input_tokens", "hold")}
        shares = {name: whole and -(-whole * (end - first) // count) for name, whole in shares.items()}
        options = replace(given, contents=self._inputs[first:end], **shares)
        return Itinerary(
            self._services,
            given.model,
            options,
            lambda endpoint, model: embedding_to_wire(endpoint, model, options.contents, given.config),
            self._attempt_for(options),
        )

    def _attempt_for(self, options: InferArguments) -> Callable[[Site, WireRequest], Attempt]:
        def make(site: Site, request: WireRequest) -> Attempt:
            self._endpoint = site.settings.label
            return EmbedAttempt(site, request, options, self.paid.task)

        return make

    def summary(self) -> Json:
        where = {"model": self._arguments.model, "endpoint": self._endpoint}
        return {"embeddings": None, "count": len(self._inputs), **where, **self.paid.totals}

    def with_vectors(self, summary: Json) -> Json:
        return summary | {
            "embeddings": retry_while_away(lambda: read_vectors(self._store, self.paid.task, summary["count"]))
        }

    @contextmanager
    def keeping_what_is_paid(self) -> Iterator[None]:
        self.paid.resume()
        try:
            yield
        except (BudgetExceeded, InvalidRequest, Overloaded, ProviderError, KeyboardInterrupt) as error:
            with suppress(RedisUnavailable):
                self.paid.set_aside()
            if isinstance(error, InvalidRequest) and error.fields.get("status") and len(self._inputs) > 1:
                raise InvalidRequest(f"inputs {self._span[0]} to {self._span[-1]}: {error}", error.fields) from None
            raise


def embed_directly(services: Services, arguments: InferArguments) -> Json:
    purchase, store = Purchase(services, arguments, uuid.uuid4().hex), services.gates.store
    max_wait_s, began_at = arguments.max_wait_s, time.monotonic()
    with purchase.keeping_what_is_paid():
        while not purchase.is_complete:
            call = DirectCall(services, arguments.model, purchase.next_itinerary, max_wait_s, began_at)
            ending = ending_of(call.run(), call.attempt)
            assert ending is not None
            keep, max_wait_s = purchase.paid.add(deliver(ending)), None
            retry_while_away(lambda: store.run(keep))  # noqa: B023 - it is called at once
    result = purchase.with_vectors(purchase.summary())
    with suppress(RedisUnavailable), store.reachable():
        store.redis.unlink(vectors_key(store, purchase.paid.task))
    return result


class DeliveredEmbed(DeliveredTry):
    """It keeps the task from one request to the next, since the message with all the inputs may be large."""

    def _run(self, arguments: InferArguments) -> Json:
        purchase = Purchase(self._services, arguments, self._record.task)
        with purchase.keeping_what_is_paid():
            summary = None if arguments.contents else purchase.summary()
            while summary is None:
                try:
                    summary = self._buy_next(purchase)
                except HopsFound:
                    purchase.paid.resume()
        if self._record.is_erased or summary["count"] * summary["dimensions"] > _MOST_IN_RESULT:
            return summary
        result = purchase.with_vectors(summary)
        self._delivery.on_ack = self._record.close_step(vectors_key(self._gates.store, self._record.task))
        return result

    def _buy_next(self, purchase: Purchase) -> Json | None:
        """The result without its vectors, once there are no more to buy."""
        attempt = self._attempt(purchase.next_itinerary())
        caller, admission = self._enter(attempt)
        if not isinstance(admission, Admission):
            return deliver(admission)
        conclusion = send(attempt, admission, self._tries, None)
        if conclusion.result is None:
            return self._end_try(attempt, admission, conclusion, caller)
        steps = [] if purchase.is_complete else [purchase.paid.add(conclusion.result)]
        if purchase.is_complete:
            steps.append(self._record.conclude_step(admission.id, outcome={"result": purchase.summary()}))
        else:
            # A delivery that has read an older count is refused its claim.
            self._record.hops = {"done": purchase.paid.done}
            steps.append(self._record.conclude_step(admission.id, tries={}))
        finish(attempt.gates, admission, conclusion.outcome, caller, steps)
        return purchase.summary() if purchase.is_complete else None
