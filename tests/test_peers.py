import itertools
import random
import threading

import pytest

from bench.peers import contestants, search, tables
from bench.peers.adapters import Call
from bench.peers.caller import CALLERS, Callers, loopback_only
from bench.peers.contestants import BY_NAME
from bench.peers.results import TPM, Entry, Round, Run, Score, score, scores

OURS, PEER = "tokenpace, exact counts", "Bare timestamp"
MINUTE = 1_800_000_000


def run(arrivals, window=None, limit=TPM):
    arrivals = [(MINUTE + at, tokens, status) for at, tokens, status in arrivals]
    figures = {"waits_s": [1], "errors": [], "round_trips": 6, "commands": 12, "cpu_s": 0, "late_s": 0}
    return Run(entry=Entry(PEER, "t", limit, window), arrivals=arrivals, **figures)


def scored(name, used, refused=0, limit=TPM, round_trips=2):
    return Score(name, "t", "sliding", limit, used, refused, 0.1, 3, round_trips, 9, 1)


def test_one_run_is_judged_for_both_kinds_of_window():
    straddling = run([(50, 600_000, 200), (70, 600_000, 200), (111, 300_000, 200)])
    sliding, fixed = scores([Round(seconds=120, cpu=[0.5], runs=[straddling])])
    assert (sliding.refused, sliding.used, sliding.peak) == (1, 0.45, 1.2)
    assert (fixed.refused, fixed.used, fixed.peak) == (0, 0.75, 0.9)
    assert (fixed.round_trips, fixed.commands) == (2, 4)


def test_a_live_run_keeps_the_stand_ins_verdicts_and_counts_for_one_window():
    [only] = scores([Round(seconds=60, cpu=[0.5], runs=[run([(0, 1000, 200), (1, 1000, 429)], "fixed")])])
    assert (only.window, only.refused, only.used) == ("fixed", 1, 0.001)


def test_only_those_that_react_to_a_429_run_once_for_each_window():
    entries = search.plan([BY_NAME[OURS], BY_NAME[PEER]], ["t"], [])
    assert entries == [Entry(OURS, "t", TPM, "sliding"), Entry(OURS, "t", TPM, "fixed"), Entry(PEER, "t", TPM, None)]


def test_a_limit_that_meets_no_429_at_the_full_quota_is_left_alone():
    assert search.next_limit([scored(PEER, 0.9)]) is None


@pytest.mark.parametrize("burst_share", [0.01, 0.1, 1.0])
def test_four_rounds_come_close_to_the_best_limit_of_a_bucket(burst_share):
    rng = random.Random(1)
    sizes = [rng.randint(1000, 9000) for _ in range(1000)]
    tried = []
    while len(tried) < 4 and (limit := search.next_limit(tried)):
        times = (max(total / limit - burst_share, 0) * 60 for total in itertools.accumulate(sizes))
        arrivals = [(at, size, 200) for at, size in zip(times, sizes, strict=True) if at < 180]
        tried.append(score(run(arrivals, limit=limit), "sliding", 180))
    assert tried[0].refused
    assert search.best_clean(tried).limit == pytest.approx(TPM / (1 + burst_share), rel=0.02)


def test_wins_name_a_peer_only_where_it_is_ahead_without_a_429():
    known = [scored(OURS, 0.95), scored(PEER, 0.99, refused=3), scored(PEER, 0.9, limit=900_000, round_trips=1)]
    text = tables.wins([*known, scored("limits", 0.96)], "t", "sliding")
    assert "Quota used (95.0%): limits 96.0%." in text
    assert "Redis round trips (2.0): Bare timestamp 1.0." in text
    assert "Roughness" not in text
    assert "own estimates, which met a 429 in every run, these win: Bare timestamp, limits." in text


def test_the_table_shows_lowered_and_skipped_peers():
    runs = [run([(0, TPM, 200), (1, 9, 200)]), run([(0, TPM // 2, 200)], limit=TPM // 2)]
    rounds = [Round(seconds=60, cpu=[0.2, 0.6], runs=runs)]
    text = tables.markdown(rounds, scores(rounds), ["t"], [])
    assert "| Bare timestamp | 100.0% | 100.0% | 1 |" in text
    assert "| ↳ lowered | 50.0% | 50.0% | 0 |" in text
    assert "| token-throttle | skipped: no Python 3.12 or newer |" in text
    assert "| 1 | 2 | 40% | 60% |" in text


def test_a_peer_with_no_python_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(contestants, "ENVIRONMENTS", tmp_path)
    assert contestants.interpreter(contestants.Contestant("future", "future", ("unused",), (4, 0))) is None
    assert not list(tmp_path.iterdir())


def test_calls_still_held_at_the_end_count_as_waits():
    release = threading.Event()
    figures = Callers(lambda _: release.wait(), itertools.repeat(Call("", 1, 0))).run(1)
    release.set()
    assert 0 < len(figures["waits_s"]) <= CALLERS


def test_the_network_guard_admits_only_loopback():
    # The hook is called directly: no socket is opened.
    loopback_only("socket.connect", (None, ("127.0.0.1", 1)))
    for event, args in [("socket.getaddrinfo", ("peer.invalid", 1)), ("socket.connect", (None, ("peer.invalid", 1)))]:
        with pytest.raises(PermissionError):
            loopback_only(event, args)
