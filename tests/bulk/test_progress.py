import os
import pty
import sys
import termios
from dataclasses import fields, replace
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from tokenpace.limiter.pacer.control import PacerView
from tokenpace.tasks import bulk
from tokenpace.tasks.bulk.sending.display import Display, progress_line
from tokenpace.tasks.bulk.sending.progress import WorkRate, with_pauses

LARGE = bulk.Progress(
    20_000_000, 12_345_678, 123_456, 0, 7_530_866, 0, 12_345.67, 9, 29_700_000, 30_000_000, 90_000, None
)
VIEW = PacerView(**dict.fromkeys(field.name for field in fields(PacerView)))
HOUR = 3600


def test_the_line_fits_any_width_and_keeps_each_figure_at_80():
    assert all(len(progress_line(LARGE, columns, with_bar=True)) <= columns for columns in range(200))
    assert progress_line(LARGE, 79) == "62%, 99% of quota, $12,345.67, 123,456 failed, 1d 1h left"


def test_the_line_follows_a_resize(monkeypatch, tmp_path):
    screen, device = pty.openpty()
    with os.fdopen(screen, "rb", buffering=0) as shown, os.fdopen(device, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        monkeypatch.setenv("TERM", "xterm")
        display = Display(bulk.Job("in.csv", tmp_path / "out.jsonl"))
        for columns in (140, 40):
            termios.tcsetwinsize(device, (24, columns))
            display.progress(LARGE)
            assert (
                os.read(shown.fileno(), 1000).decode()
                == f"\r\x1b[J{progress_line(LARGE, columns - 1, with_bar=True)}\r"
            )


def test_a_pause_does_not_slow_the_rate():
    rate = WorkRate()
    for second in range(11):
        rate.left_s(second, 1000 - 10 * second, is_waiting=False)
    for second in range(11, 600):
        rate.left_s(second, 900, is_waiting=True)
    rate.left_s(600, 900, is_waiting=False)
    assert rate.left_s(601, 890, is_waiting=False) == pytest.approx(89)


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ({}, 100),
        ({"rpd": 2000, "calls_today": 0}, 100),
        ({"paused_for": "operator"}, None),
        ({"paused_for": "daily"}, 2 * HOUR + 100),
        ({"rpd": 1000, "calls_today": 500}, 2 * HOUR + 50),
        ({"paused_for": "daily", "rpd": 400, "calls_today": 400}, 50 * HOUR + 20),
    ],
)
def test_the_time_left_waits_for_each_daily_reset(state, expected):
    now = datetime(2027, 1, 5, 22, tzinfo=ZoneInfo("America/Los_Angeles")).timestamp()
    assert with_pauses(100, 1000, replace(VIEW, **state), now) == expected
