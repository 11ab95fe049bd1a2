"""The pacer's rules, one at a time, on a clock that the test moves."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from tokenpace.limiter import Limiter, Slot
from tokenpace.limiter.admission import Admission
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.pacer import Booking, EarlierRefusal, PacerControl, Pushback, QuotaId
from tokenpace.limiter.usage import Usage

QUOTA = QuotaId("m", "developer")


class Rig:
    def __init__(self, settings, clock):
        self.clock, self.limiter, self.bookings = clock, Limiter(settings, clock=clock), {}
        self.store = self.limiter.store
        self.pacer, self.control = self.limiter.gates.pacer, PacerControl(self.store, settings)

    def ask(self, booking):
        return self.store.run(self.pacer.book_step(booking))

    def start(self, tokens, cautious=None, **more):
        """Wait on the test's clock until the call may go."""
        booking, began = Booking(QUOTA, tokens, cautious or tokens, **more), self.clock.now
        while (answer := self.ask(booking)).verdict != "go":
            self.clock.advance(min(answer.wait_s + 1e-5, 1 if answer.verdict == "full" else 1e9))
        self.bookings[booking.id] = booking
        return Slot(self.limiter.gates, Admission(booking.id, None, booking, self.clock.now - began))

    def refuse(self, slot, *pushback, **more):
        self.store.run(self.pacer.refused_step(self.bookings[slot.id], Pushback(*pushback, **more)))

    @property
    def view(self):
        return self.control.view("m")


@pytest.fixture
def rig(make_settings, clock):
    return lambda **model: Rig(make_settings(models={"m": {"tpm": 60_000, **model}}), clock)


def test_a_call_moves_the_timestamp_by_its_tokens(rig):
    r = rig()
    r.start(1000)
    r.start(2000)
    assert r.start(500).waited_s == pytest.approx(2 / 0.99, abs=0.001)


def test_nanoseconds_are_not_rounded_away(rig):
    r = rig(tpm=60 * 10**9)
    r.start(3 * 10**8)
    before = r.ask(Booking(QUOTA, 0, 0)).wait_s
    for _ in range(200):
        r.ask(Booking(QUOTA, 400, 400))
    assert r.ask(Booking(QUOTA, 0, 0)).wait_s - before == pytest.approx(200 * 400e-9 / 0.99, abs=2e-6)


def test_requests_and_tokens_are_paced_together(rig):
    r = rig(rpm=30)
    r.start(1)
    r.start(1)
    assert r.start(5000).waited_s == pytest.approx(2 / 0.99, abs=0.001)
    assert r.start(1).waited_s > 4.5


def test_a_correction_moves_the_timestamp_once(rig):
    r = rig()
    r.start(1000)
    slot = r.start(1000)
    slot.correct(3000)
    slot.correct(3000)
    assert r.view.window_tokens == 4000
    assert r.start(1).waited_s == pytest.approx(3 / 0.99, abs=0.001)


def test_the_guard_counts_the_cautious_size_until_the_truth_is_known(rig):
    r = rig()
    slot = r.start(1000, cautious=59_500)
    r.clock.advance(5)
    assert r.ask(Booking(QUOTA, 1000, 1000)).verdict == "full"
    slot.correct(1000)
    assert r.start(1000).waited_s == 0


def test_without_a_cautious_size_the_guard_learns_the_callers_error(rig):
    r = rig()
    r.limiter.pace("m", 1000).correct(1100)
    r.clock.advance(5)
    r.limiter.pace("m", 1000)
    assert r.view.window_tokens == 1100 + 1200


def test_a_late_request_leaves_the_window_late(rig):
    r = rig()
    slot = r.start(100)
    r.clock.advance(5)
    r.store.run(r.pacer.correct_step(r.bookings[slot.id], Usage(100), late_s=4))
    r.clock.advance(58)
    assert r.view.window_tokens == 100
    r.clock.advance(4)
    assert r.view.window_tokens == 0


def test_slots_are_booked_only_a_moment_ahead_and_urgent_lanes_further(rig):
    r = rig(tpm=1000, window=1)
    granted = {}
    # These are too large to borrow from the pace.
    for lane in ("bulk", "default", "interactive"):
        answers = [r.ask(Booking(QUOTA, 100, 100, lane)) for _ in range(30)]
        granted[lane] = [answer.wait_s for answer in answers if answer.verdict == "booked"]
    assert 0 < max(granted["bulk"]) < min(granted["default"]) < min(granted["interactive"]) < 0.8


def test_a_repeated_booking_takes_one_slot_and_a_cancelled_one_none(rig):
    r = rig()
    booking = Booking(QUOTA, 700, 700)
    assert [r.ask(booking).verdict for _ in range(3)] == ["go"] * 3
    assert (r.view.window_tokens, r.view.calls_today) == (700, 1)
    for _ in range(2):
        r.store.run(r.pacer.cancel_step(booking))
    assert (r.view.window_tokens, r.view.calls_today) == (0, 0)


def test_slots_missed_in_an_outage_are_not_made_up_in_a_burst(rig):
    r = rig()
    bookings = [Booking(QUOTA, 100, 100) for _ in range(10)]
    for booking in bookings:
        r.ask(booking)
    r.clock.advance(30)
    assert [r.ask(booking).verdict for booking in bookings].count("go") == 3


def test_a_call_that_can_never_fit_fails_and_books_nothing(rig):
    r = rig()
    with pytest.raises(InvalidRequest, match=r"60,001 .* 60,000"):
        r.limiter.pace("m", 60_001)
    assert r.view.window_tokens == 0
    assert r.start(60_000, cautious=70_000).waited_s == 0


@pytest.mark.parametrize("tokens", [-1, float("nan"), "5", True, 10**14])
def test_a_bad_count_is_refused(rig, tokens):
    with pytest.raises(InvalidRequest, match="token count"):
        rig().limiter.pace("m", tokens)


def test_output_is_weighed_at_its_mean_and_corrected(rig):
    r = rig(weights={"input": 1, "output": 5})
    r.start(100, output_max=200).correct(100, output=30, thinking=10)
    assert r.view.window_tokens == 300
    r.clock.advance(5)
    r.start(100)
    assert r.start(1).waited_s == pytest.approx(0.3 / 0.99 - 0.25, abs=0.001)


def test_spend_is_paced_over_ten_minutes(rig):
    r = rig(spend_per_10m=6.0)
    for _ in range(2):
        r.start(1, input_nano=10**8, nano_per_output=0)
    assert r.start(1, input_nano=10**8, nano_per_output=0).waited_s == pytest.approx(10 / 0.99, abs=0.001)


@pytest.mark.parametrize("met_as_429", [False, True])
def test_a_daily_quota_parks_the_model_until_pacific_midnight(rig, met_as_429):
    r = rig() if met_as_429 else rig(rpd=2)
    r.clock.advance(7200)
    r.start(1)
    slot = r.start(1)
    if met_as_429:
        r.refuse(slot, "daily", "daily", delay_s=5)
    assert r.view.paused_for == "daily"
    assert 5 < r.start(1).waited_s <= 86400
    assert datetime.fromtimestamp(r.clock.now, ZoneInfo("America/Los_Angeles")).strftime("%H:%M:%S") == "00:00:00"


def test_a_daily_429_just_after_midnight_does_not_cost_the_day(rig):
    r = rig()
    r.clock.advance(86400 - 0.1)
    slot = r.start(1)
    r.clock.advance(0.2)
    r.refuse(slot, "daily", "daily")
    assert r.start(1).waited_s == pytest.approx(60, abs=0.01)


def test_a_probe_that_is_not_refused_ends_the_pause_before_its_answer(rig):
    r = rig()
    r.refuse(r.start(1), "probe", "unreachable", delay_s=0.5)
    assert [round(r.start(1).waited_s, 1) for _ in range(4)] == [0.5, 3, 0, 0]


def test_a_retry_delay_stops_booked_calls_too_and_the_named_quota_is_learned(rig):
    r = rig()
    slot, booked = r.start(500), Booking(QUOTA, 100, 100)
    assert (r.ask(booked).verdict, r.view.window_tokens) == ("booked", 500)
    r.refuse(slot, "window", "minute_quota", delay_s=20, meter="tpm", limit=30_000)
    assert r.ask(booked).verdict == "parked"
    assert r.start(1000).waited_s == pytest.approx(20, abs=0.01)
    assert r.start(1000).waited_s > 1.7
    assert (r.view.tpm, r.view.source, r.view.factor) == (30_000, "provider", 1)
    r.clock.advance(3600)
    assert r.view.tpm == 60_000


def test_one_episode_cuts_the_rate_once_and_it_climbs_back(rig):
    r = rig()
    for slot in [r.start(100) for _ in range(20)]:
        r.refuse(slot, "overload", "overload")
    assert (r.view.factor, r.view.slowed_by) == (0.8, "overload")
    r.clock.advance(90)
    assert (r.view.factor, r.view.slowed_by) == (1, None)


def test_a_stray_429_counts_once_its_call_gets_through_and_is_not_taken_for_a_full_window(rig):
    r = rig()
    refusal = EarlierRefusal("window", "busy", False, r.clock.now)
    r.refuse(r.start(1000), "window", "busy")
    assert r.view.factor == 1
    r.store.run(r.pacer.correct_step(r.bookings[r.start(1000).id], Usage(1000), refusal=refusal))
    assert r.view.factor == 0.8


def test_a_slow_down_is_lifted_once_a_worker_is_blamed_for_its_cause(rig):
    r = rig()
    earlier = EarlierRefusal("overload", "no_answer", True, r.clock.now)
    for slot in [r.start(100) for _ in range(20)]:
        r.refuse(slot, "overload", "no_answer", counted=True)
    r.refuse(r.start(100), "probe", "unreachable", delay_s=2, blame="worker")
    assert (r.view.factor, r.view.paused_for) == (pytest.approx(0.8), None)
    r.refuse(r.start(100), "overload", "no_answer", counted=True, blame="worker")
    for _ in range(10):
        r.store.run(r.pacer.correct_step(r.bookings[r.start(100).id], Usage(100), refusal=earlier))
    assert r.view.factor == 1


def test_a_task_that_is_refused_again_puts_its_customer_far_back(rig):
    r = rig()
    for customer, blame in [("bad", "task"), ("unlucky", "quota")]:
        booking = Booking(QUOTA, 100, 100, customer=customer)
        r.clock.advance(1)
        r.store.chain(r.pacer.turn_step(booking), r.pacer.book_step(booking))
        r.store.run(r.pacer.refused_step(booking, Pushback("window", "busy", blame=blame)))
    [(turns, _)] = r.store.kept_apart("pacer-turns")
    assert r.store.redis.zmscore(turns, ["cbad", "cunlucky"]) == [1600, 100]


def test_tasks_that_are_refused_among_answered_ones_slow_nothing(rig):
    r = rig()
    for _ in range(100):
        r.refuse(r.start(100), "window", "busy")
        r.start(100).correct(100)
    assert r.view.factor == 1


def test_a_small_interactive_call_borrows_from_the_pace_and_the_guard_keeps_it_room(rig):
    r = rig()
    assert r.start(100, lane="interactive").waited_s == 0
    for _ in range(6):
        r.start(19_950, lane="bulk")
        assert r.start(200, lane="interactive").waited_s == 0
        assert r.view.window_tokens <= 60_000


def test_a_booking_for_a_moment_later_does_not_take_the_room_that_is_kept_for_chat(rig):
    r = rig()
    r.start(100, lane="interactive")
    r.start(20_000, lane="bulk")
    r.start(39_500, lane="bulk")
    waiting = Booking(QUOTA, 15_000, 15_000, "bulk")
    while r.ask(waiting).verdict != "booked":
        r.clock.advance(0.05)
    assert r.ask(Booking(QUOTA, 200, 200, "interactive")).verdict == "go"
    assert r.view.window_tokens <= 60_000


def test_endless_refusals_reach_a_floor(rig):
    r = rig()
    for _ in range(60):
        r.refuse(r.start(200), "window", "busy")
    assert r.view.factor == pytest.approx(0.05, rel=0.05)


def test_a_pause_sends_single_probes_ever_more_slowly_until_one_succeeds(rig):
    r = rig()
    slot, gaps = r.start(1), []
    for _ in range(7):
        r.refuse(slot, "probe", "credentials", "bad key", delay_s=2)
        slot = r.start(1)
        gaps.append(round(slot.waited_s))
        assert r.ask(Booking(QUOTA, 1, 1)).verdict == "parked"
    assert gaps == [2, 4, 8, 16, 32, 60, 60]
    assert (r.view.paused_for, r.view.pause_detail) == ("credentials", "bad key")
    slot.correct(1)
    assert (r.view.paused_for, r.start(1).waited_s) == (None, 0)


def test_an_operator_steers_every_process(rig):
    r = rig()
    r.control.pause("m", "maintenance")
    assert (r.ask(Booking(QUOTA, 1, 1)).reason, r.view.pause_detail) == ("operator", "maintenance")
    r.control.resume("m")
    r.control.set_quota("m", tpm=120_000)
    assert r.start(100_000).waited_s == 0
    r.control.reset_quota("m")
    assert (r.view.tpm, r.view.source) == (60_000, "file")


def test_files_that_disagree_give_one_quota_the_newest_in_use(make_settings, clock):
    first = make_settings()
    old, new = Rig(first, clock), Rig(make_settings(prefix=first.prefix, models={"m": {"tpm": 6000}}), clock)
    assert [r.control.offer_file("m") for r in (old, new, old)] == [True, True, False]
    old.start(100)
    old.start(100)
    assert old.start(100).waited_s == pytest.approx(1 / 0.99, abs=0.001)
    clock.advance(61)
    assert old.control.offer_file("m")


def test_history_has_true_tokens_refusals_and_cost(rig):
    r = rig()
    r.store.run(r.pacer.correct_step(r.bookings[r.start(100).id], Usage(130), cost_nano=2 * 10**9))
    r.clock.advance(700)
    r.refuse(r.start(100), "window", "busy", status=429)
    points = [(p.tokens, p.calls, p.refused, p.cost_usd) for p in r.control.history("m") if p.calls or p.refused]
    assert points == [(130, 1, 0, 2.0), (0, 0, 1, 0)]
