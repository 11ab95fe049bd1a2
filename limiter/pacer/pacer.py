"""Spaces calls evenly by tokens, across every process that shares the Redis."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tokenpace.config import Settings
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.pacer.booking import Answer, Booking, Pushback, lane_rank
from tokenpace.limiter.pacer.line import Line
from tokenpace.limiter.pacer.quota import check_model, file_quota, pacific_midnights_us
from tokenpace.limiter.store import Reply, Script, Step, Store, ignore
from tokenpace.limiter.usage import Usage

_FITS, _BOOK, _CORRECT, _CANCEL, _REFUSED = (
    Script(__file__, name) for name in ("fits", "book", "correct", "cancel", "refused")
)
# A waiter looks up this often, since a correction or an operator can bring its turn forward.
_LOOK_UP_S = 0.5


@dataclass(frozen=True)
class Slot:
    """Leave to start one call now."""

    model: str
    id: str
    waited_s: float
    pacer: "Pacer" = field(repr=False, compare=False)

    def correct(self, input: int, *, cached: int = 0, output: int = 0, thinking: int = 0) -> None:
        """Tell the pacer the call's true counts."""
        usage = Usage(*map(_whole, (input, cached, output, thinking)))
        self.pacer.store.run(self.pacer.correct_step(self, usage))

    def cancel(self) -> None:
        """Give the slot back: the call was never sent."""
        self.pacer.store.run(self.pacer.cancel_step(self))


class Pacer:
    def __init__(self, store: Store, settings: Settings) -> None:
        self.store = store
        self._settings = settings
        self._files = {model: file_quota(settings, model) for model in settings.models}
        # The quota in force when this process last asked.
        self.tpm_seen = {model: table.tpm for model, table in settings.models.items()}
        self._lines = {model: Line() for model in settings.models}

    def pace(self, model: str, tokens: int, *, lane: str = "default", timeout: float | None = None) -> Slot:
        """Block until a call of `tokens` input tokens may start."""
        booking = Booking(check_model(self._settings, model), _whole(tokens), lane=lane)

        def give_up_if_late(answer: Answer | None) -> None:
            if timeout is not None and time.monotonic() + (answer.wait_s if answer else 0) - booking.since > timeout:
                self.store.run(self.cancel_step(booking))
                raise TimeoutError(f"no slot for model {model!r} within {timeout} s")

        return self.wait(booking, lambda: self.store.run(self.book_step(booking)), give_up_if_late)

    def check(self, model: str, tokens: int) -> None:
        """Raise `InvalidRequest` if such a call can never be sent."""
        self.store.run(self.fits_step(check_model(self._settings, model), _whole(tokens)))

    def is_open(self, model: str) -> bool:
        """Whether a caller may run `book_step` at once, without passing others in this process."""
        return self._lines[model].is_open()

    def wait(
        self,
        booking: Booking,
        ask: Callable[[], Answer],
        while_waiting: Callable[[Answer | None], None],
        answer: Answer | None = None,
    ) -> Slot:
        """Wait in line, then for the slot.

        `ask` runs `book_step`, and `answer` is its reply if the caller has already asked. `while_waiting` is called
        with each answer that means a wait, and with None twice a second in line; it may raise to leave.
        """
        while answer is None or answer.verdict != "go":
            if answer is not None and answer.verdict == "booked":
                while_waiting(answer)
                time.sleep(answer.wait_s)
                answer = ask()
            else:
                answer = self._wait_in_line(booking, ask, while_waiting, answer)
        return Slot(booking.model, booking.id, time.monotonic() - booking.since, self)

    def _wait_in_line(
        self,
        booking: Booking,
        ask: Callable[[], Answer],
        while_waiting: Callable[[Answer | None], None],
        refusal: Answer | None,
    ) -> Answer:
        line = self._lines[booking.model]
        with line.join(lane_rank(booking.lane), booking.flow, booking.tokens) as place:
            while True:
                if refusal is not None:
                    line.refused()
                    while_waiting(refusal)
                    # The jitter keeps workers from waking in a fixed order.
                    time.sleep(min(refusal.wait_s, _LOOK_UP_S) + random.uniform(0.002, 0.03))
                while not line.wait_turn(place, _LOOK_UP_S):
                    while_waiting(None)
                refusal = ask()
                if refusal.verdict in ("go", "booked"):
                    line.granted()
                    return refusal

    def fits_step(self, model: str, tokens: int) -> Step[None]:
        weighted = round(tokens * self._settings.weights(model).input)
        args = {"model": model, "file": self._files[model], "tokens": weighted}

        def parse(reply: Reply) -> None:
            self.tpm_seen[model] = reply["in_force"]
            _check_size(reply, model, weighted)

        return Step(_FITS, args, parse)

    def book_step(self, booking: Booking) -> Step[Answer]:
        model = booking.model
        weights = self._settings.weights(model)
        tokens = round(booking.tokens * weights.input)
        args = {
            "model": model,
            "file": self._files[model],
            "id": booking.id,
            "rank": lane_rank(booking.lane),
            "waited_us": round((time.monotonic() - booking.since) * 1e6),
            "ttl_ms": round((self._settings.call_timeout + 120) * 1000),
            "midnights_us": self._midnights_us(),
            "tokens": tokens,
            "cautious": booking.cautious and max(round(booking.cautious * weights.input), tokens),
            "output_weight": max(weights.output, weights.thinking or 0),
            "output_max": booking.output_max,
            "input_nano": booking.input_nano,
            "nano_per_output": booking.nano_per_output,
        }

        def parse(reply: Reply) -> Answer:
            _check_size(reply, model, tokens)
            if not reply.get("stop"):
                return Answer("go")
            if reply.get("booked"):
                return Answer("booked", reply["wait_us"] / 1e6)
            return Answer("parked" if reply.get("parked") else "full", reply["wait_us"] / 1e6, reply["reason"])

        return Step(_BOOK, args, parse)

    def correct_step(
        self, slot: Slot, usage: Usage | None, *, cost_nano: int | None = None, late_s: float = 0.0
    ) -> Step[None]:
        """`usage` is None when the call was sent but its size is unknown. It left `late_s` after its slot."""
        args: dict[str, Any] = {"model": slot.model, "id": slot.id, "late_us": round(late_s * 1e6)}
        if usage is not None:
            weights = self._settings.weights(slot.model)
            args |= {
                "tokens": weights.weigh(*usage),
                "input": round(usage.input * weights.input),
                "output": usage.output + usage.thinking,
                "cost_nano": cost_nano,
            }
        return Step(_CORRECT, args, ignore)

    def cancel_step(self, slot: Slot | Booking) -> Step[None]:
        return Step(_CANCEL, {"model": slot.model, "id": slot.id}, ignore)

    def refused_step(self, slot: Slot, pushback: Pushback) -> Step[None]:
        args = {
            **pushback._asdict(),
            "model": slot.model,
            "id": slot.id,
            "midnights_us": self._midnights_us(),
            "delay_us": None if pushback.delay_s is None else round(pushback.delay_s * 1e6),
        }
        return Step(_REFUSED, args, ignore)

    def _midnights_us(self) -> tuple[int, ...]:
        return pacific_midnights_us(int(self.store.local_now() // 86400))


def _check_size(reply: Reply, model: str, tokens: int) -> None:
    if "tpm" in reply:
        raise InvalidRequest(
            f"a call of about {tokens:,} tokens can never fit the quota of {reply['tpm']:,} for model {model!r}; "
            "split the input or raise tpm",
            kind="too_large",
        )


def _whole(tokens: object) -> int:
    if isinstance(tokens, bool) or not isinstance(tokens, int | float) or not 0 <= tokens <= 10**13:
        raise InvalidRequest("a token count must be a number from 0 to 10^13")
    return round(tokens)
