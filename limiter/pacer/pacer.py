"""Spaces calls evenly by tokens, across every process that shares the Redis."""

import math
from typing import Any

from tokenpace.config import Settings
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.pacer.booking import Answer, Blame, Booking, KindWait, Outlook, Pushback, Suspects, lane_rank
from tokenpace.limiter.pacer.quota import QuotaId, file_limits, pacific_midnights_us, quota_of
from tokenpace.limiter.store import Store
from tokenpace.limiter.store.scripts import LuaTable, Script, Step, ignore
from tokenpace.limiter.usage import Usage

_FITS, _BOOK, _CORRECT, _CANCEL, _BLAME = (
    Script(__file__, name) for name in ("fits", "book", "correct", "cancel", "blame")
)
_TURN, _KIND_TURN, _OUTLOOK = (Script(__file__, name) for name in ("turn", "kind_turn", "outlook"))


class Pacer:
    """The pacer's steps. `Gates` runs them, and does the waiting."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        views = {model: settings.at(settings.endpoints_of(model)[0]) for model in settings.models}
        quotas = {quota_of(view, model): view for model, view in views.items()}
        self._files = {quota: file_limits(view, quota) for quota, view in quotas.items()}
        # The token limit in force when this process last asked.
        self.tpm_seen: dict[QuotaId, float] = {quota: file["tpm"] or math.inf for quota, file in self._files.items()}

    def fits_step(self, quota: QuotaId, tokens: int, account: str | None = None) -> Step[None]:
        """A step that raises `InvalidRequest` if such a call can never be sent."""
        weighted = round(tokens * self._settings.weights(quota.model).input)
        args = {"quota": quota, "account": account, "file": self._files[quota], "tokens": weighted}

        def parse(reply: LuaTable) -> None:
            self.tpm_seen[quota] = reply["in_force"]
            _check_size(reply, quota.model, weighted)

        return Step(_FITS, args, parse)

    def outlook_step(self, quota: QuotaId, kind: str | None = None, account: str | None = None) -> Step[Outlook]:
        args = {"quota": quota, "file": self._files[quota], "kind": kind, "account": account}
        return Step(_OUTLOOK, args, lambda reply: Outlook(**reply))

    def kind_step(self, booking: Booking) -> Step[KindWait | None]:
        """The step that gives the wait for a kind of call which is backing off. A wait stops the chain."""

        def parse(reply: LuaTable) -> KindWait | None:
            if not reply:
                return None
            has_turn, is_hopeless = "has_turn" in reply, bool(reply.get("is_hopeless"))
            return KindWait(reply["wait_us"] / 1e6, has_turn, is_hopeless, reply.get("detail", ""), reply.get("status"))

        args = {
            **_named(booking),
            "file": self._files[booking.quota],
            "kind": booking.kind,
            "tokens": booking.tokens * self._settings.weights(booking.quota.model).input,
            "give_up_us": self._settings.give_up_after * 1e6,
        }
        return Step(_KIND_TURN, args, parse)

    def turn_step(self, booking: Booking) -> Step[None]:
        """The step that sets the booking's `turn`.

        After the ledger's account step, it goes by the share of the customer's plan.
        """

        def parse(reply: LuaTable) -> None:
            booking.turn = reply

        tokens = round(booking.tokens * self._settings.weights(booking.quota.model).input)
        args = {
            "quota": booking.turns_of or booking.quota,
            "rank": lane_rank(booking.lane),
            "customer": booking.customer,
            "tokens": tokens,
        }
        return Step(_TURN, args, parse)

    def book_step(self, booking: Booking, *, only_borrows: bool = False, overtakes: bool = False) -> Step[Answer]:
        model = booking.quota.model
        weights = self._settings.weights(model)
        tokens = round(booking.tokens * weights.input)
        args = {
            **_named(booking),
            "file": self._files[booking.quota],
            "rank": lane_rank(booking.lane),
            "waited_us": 0 if booking.since is None else round((self._store.monotonic() - booking.since) * 1e6),
            "ttl_ms": round((self._settings.call_timeout + 120) * 1000),
            "midnights_us": self._midnights_us(),
            "tokens": tokens,
            "cautious": booking.cautious and max(round(booking.cautious * weights.input), tokens),
            "output_weight": max(weights.output, weights.thinking or 0),
            "requests": booking.requests,
            "output_max": booking.output_max,
            "input_nano": booking.input_nano,
            "nano_per_output": booking.nano_per_output,
            "customer": booking.customer,
            "kind": booking.kind,
            "turn": booking.turn,
            "only_borrows": only_borrows,
            "overtakes": overtakes,
        }

        def parse(reply: LuaTable) -> Answer:
            _check_size(reply, model, tokens)
            if not reply.get("stop"):
                booking.likely_output, booking.output_per_s = reply["output"], reply["speed"]
                return Answer("go", more=reply.get("more", 0) / weights.input)
            if reply.get("booked"):
                return Answer("booked", reply["wait_us"] / 1e6, more=reply.get("more", 0) / weights.input)
            gap = int(reply.get("gap", 0) / weights.input)
            return Answer("parked" if reply.get("parked") else "full", reply["wait_us"] / 1e6, reply["reason"], gap)

        return Step(_BOOK, args, parse)

    def correct_step(
        self,
        booking: Booking,
        usage: Usage | None,
        *,
        cost_nano: int | None = None,
        late_s: float = 0.0,
        waited_s: float = 0.0,
        is_output_known: bool = True,
        is_unanswered: bool = False,
    ) -> Step[None]:
        """The step that corrects a slot to the call's true size.

        `usage` is None when the call was sent but its size is unknown. It left `late_s` after its slot.
        A call that `is_unanswered` was given up before its answer came.
        """
        args: dict[str, Any] = {**_named(booking), "late_us": round(late_s * 1e6), "waited_us": round(waited_s * 1e6)}
        if is_unanswered:
            args["is_unanswered"] = True
        if usage is not None:
            weights = self._settings.weights(booking.quota.model)
            args |= {
                "tokens": weights.weigh(*usage),
                "input": round(usage.input * weights.input),
                "output": usage.output + usage.thinking,
                "cost_nano": cost_nano,
                "is_output_known": is_output_known,
            }
        return Step(_CORRECT, args, ignore)

    def cancel_step(self, booking: Booking) -> Step[None]:
        return Step(_CANCEL, _named(booking), ignore)

    def blame_step(self, booking: Booking, pushback: Pushback, suspects: Suspects | None = None) -> Step[Blame]:
        """The step that ends the slot of a call that failed, and slows or stops whatever is to blame."""
        suspects = suspects or Suspects()
        args = {
            **pushback._asdict(),
            **suspects._asdict(),
            **_named(booking),
            "worker": suspects.worker and suspects.worker._asdict(),
            "midnights_us": self._midnights_us(),
            "delay_us": None if pushback.delay_s is None else round(pushback.delay_s * 1e6),
            "gap_us": round(pushback.gap_s * 1e6),
        }
        return Step(_BLAME, args, _parse_blame)

    def _midnights_us(self) -> tuple[int, ...]:
        return pacific_midnights_us(int(self._store.local_now() // 86400))


def _named(booking: Booking) -> dict[str, Any]:
    return {"quota": booking.quota, "account": booking.account, "id": booking.id}


def _parse_blame(reply: LuaTable) -> Blame:
    waits = {name.replace("_us", "_s"): value / 1e6 for name, value in reply.items() if name.endswith("_us")}
    return Blame(reply["scope"], reply.get("task"), **waits)


def _check_size(reply: LuaTable, model: str, tokens: int) -> None:
    if "tpm" in reply:
        raise InvalidRequest(
            f"a call of about {tokens:,} tokens can never fit the quota of {reply['tpm']:,} for model {model!r}; "
            "split the input or raise tpm",
            kind="too_large",
        )
