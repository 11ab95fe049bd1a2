"""What one worker takes from the broker, and in which order."""

from collections import Counter

import pytest

from tests.inboxes import HandInbox
from tokenpace.limiter.pacer import Booking, quota_of
from tokenpace.tasks import App
from tokenpace.tasks.broker import capacity
from tokenpace.workers.limits import message_bytes

PLANS = {"one": {"default": True, "entitlements": {"chat": {}}}, "three": {"share": 3, "entitlements": {"chat": {}}}}


@pytest.fixture
def app(make_settings):
    with App(make_settings(models={"m": {"tpm": 10**12}}, plans=PLANS)) as app:
        yield app


def queue(app, count, text="hi", headers=None, **options):
    for _ in range(count):
        app.infer.apply_async([text], options, headers=headers, ignore_result=True)


def start_calls(app, inbox):
    """Take all that the worker will, as calls that never end."""
    started = []
    while fetched := inbox.fetch([app.settings.prefix]):
        for delivery, _ in fetched:
            inbox.move(delivery, "calling")
            started.append(delivery)
    return started


def test_slots_are_kept_for_urgent_lanes_and_for_another_customer(app):
    inbox = HandInbox(app, 100)
    queue(app, 120, customer="archive", lane="bulk")
    assert len(start_calls(app, inbox)) == 80
    queue(app, 1, customer="newcomer", lane="bulk")
    assert len(start_calls(app, inbox)) == 1
    queue(app, 30, customer="archive")
    assert 0 < len(start_calls(app, inbox)) < 15
    queue(app, 3, customer="chat", lane="interactive")
    assert len(start_calls(app, inbox)) == 3


def test_a_crowd_of_customers_leaves_slots_for_one_more(app):
    inbox = HandInbox(app, 40)
    for number in range(80):
        queue(app, 1, customer=f"small{number}")
    assert len(start_calls(app, inbox)) == 34
    queue(app, 1, customer="paying")
    assert [delivery.flow.whose for delivery in start_calls(app, inbox)] == ["paying\n"]


def test_large_requests_are_taken_by_bytes_and_leave_room_for_others(app):
    inbox = HandInbox(app, 100, message_bytes=40_000_000)
    queue(app, 40, "x" * 1_000_000, customer="photos")
    started = start_calls(app, inbox)
    assert 25_000_000 < sum(delivery.size for delivery in started) <= 40_000_000
    queue(app, 5, customer="photos")
    assert len(start_calls(app, inbox)) == 5
    for delivery in started:
        inbox.ack(delivery)
    assert len(start_calls(app, inbox)) == 40 - len(started)


@pytest.mark.parametrize(
    ("groups", "limit_file"), [("0::/pod/one", "pod/memory.max"), ("4:memory:/", "memory/memory.limit_in_bytes")]
)
def test_a_containers_limit_lowers_the_memory_for_requests(tmp_path, groups, limit_file):
    unlimited = message_bytes(800, root=tmp_path)
    for name, text in {"proc/self/cgroup": groups, f"sys/fs/cgroup/{limit_file}": str(10**9)}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert (unlimited, message_bytes(800, root=tmp_path)) == (266_666_666, 150_000_000)


def serve_tokens(app, inboxes, total):
    """Each worker holds what it fetched, and the call that is first in virtual time goes, as at the pacer."""
    gates, quota, waiting, served = app.limiter.gates, quota_of(app.settings, "m"), [], Counter()
    while served.total() < total:
        for inbox in inboxes:
            for delivery, _ in inbox.fetch([app.settings.prefix]):
                customer = delivery.flow.whose.partition("\n")[0]
                booking = Booking(quota, 4000 if customer.startswith("large") else 1000, customer=customer)
                steps = gates.ledger.account_step(customer, None), gates.pacer.turn_step(booking)
                gates.store.chain(*steps, delivery.rescore_step())
                waiting.append((booking, inbox, delivery))
        waiting.remove(first := min(waiting, key=lambda each: each[0].turn["at"]))
        booking, inbox, delivery = first
        gates.store.run(gates.pacer.book_step(booking))
        inbox.ack(delivery)
        served[booking.customer.rstrip("0123456789")] += booking.tokens
    return served


@pytest.mark.parametrize(("customers", "workers", "runs", "share"), [(1, 4, 1, 3), (1, 1, 8, 1), (20, 4, 1, 1)])
def test_tokens_follow_shares_whatever_the_sizes_and_the_number_of_runs(app, customers, workers, runs, share):
    for number in range(customers):
        app.limiter.set_plan(f"small{number}", "three" if share == 3 else "one")
        queue(app, 380 // customers, "x" * 4000, customer=f"small{number}")
        for run in range(runs):
            headers = {"tokenpace_share": f"run{run}"}
            queue(app, 100 // customers // runs, "x" * 16_000, headers, customer=f"large{number}")
    served = serve_tokens(app, [HandInbox(app, 60) for _ in range(workers)], 450_000)
    assert served["small"] / served["large"] == pytest.approx(share, rel=0.1)


def test_a_customer_with_a_flow_for_each_of_many_members_gets_one_share(app):
    for number in range(600):
        queue(app, 1, "x" * 4000, customer="crowd", member=f"m{number}")
    queue(app, 250, "x" * 4000, customer="single")
    served = serve_tokens(app, [HandInbox(app, 60)], 400_000)
    assert served["crowd"] / served["single"] == pytest.approx(1, rel=0.1)


def test_being_idle_earns_no_credit(app):
    inboxes = [HandInbox(app, 6)]
    queue(app, 200, customer="busy")
    serve_tokens(app, inboxes, 100_000)
    queue(app, 100, customer="idle")
    assert serve_tokens(app, [HandInbox(app, 6)], 80_000)["idle"] == pytest.approx(40_000, rel=0.1)


def test_one_customers_runs_take_turns_message_by_message(app):
    for run in "ab":
        queue(app, 20, headers={"tokenpace_share": run}, customer="ada")
    taken = "".join(delivery.flow.whose[-1] for delivery, _ in HandInbox(app, 60).fetch([app.settings.prefix]))
    assert taken == "ab" * 10


def test_small_messages_too_are_taken_only_while_they_fit_in_memory(app, monkeypatch):
    monkeypatch.setattr(capacity, "_LEAST_SMALL_BYTES", 0)
    queue(app, 300, "word " * 2000)
    assert 50 < len(start_calls(app, HandInbox(app, 10_000, message_bytes=1_000_000))) < 200
