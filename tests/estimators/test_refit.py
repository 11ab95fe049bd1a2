import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from bench.servers import wait_for
from tests.estimators.calls import estimate, settle_fan
from tests.fleets import learned_key
from tokenpace.limiter import Limiter
from tokenpace.limiter.estimators import Refitter

PROGRAM = """
import json, sys, time
from bench.servers import wait_for
from tests.estimators.calls import settle_fan
from tokenpace.config import parse_settings
from tokenpace.limiter import Limiter

limiter = Limiter(parse_settings(json.loads(sys.argv[1])))
settle_fan(limiter, 200)
{then}
print("sklearn" in sys.modules, "numpy" in sys.modules)
"""


def run_program(limiter, then):
    data = limiter.settings.model_dump(mode="json", exclude_unset=True)
    command = [sys.executable, "-c", PROGRAM.format(then=then), json.dumps(data)]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    assert result.stderr == ""
    return result.stdout.strip()


def lease_key(limiter):
    return learned_key(limiter, "hold-estimate:lease")


def test_the_regression_finds_the_quantiles_slope_and_a_new_process_starts_warm(limiter):
    settle_fan(limiter, 400)
    assert estimate(limiter, 1000, "new").slope == pytest.approx(2, abs=0.2)
    refitter = Refitter(limiter.store, limiter.settings)
    assert [refitter.refit(), refitter.refit()] == [1, 0]
    assert estimate(Limiter(limiter.settings), 1000, "new").value == pytest.approx(2800, rel=0.05)


def test_a_program_without_workers_runs_the_regression(make_limiter):
    limiter = make_limiter(refit_every="50ms")
    assert run_program(limiter, 'wait_for(lambda: limiter.holds.health("m")["regressed"])') == "True True"


def test_a_program_leaves_the_regression_to_the_holder_of_the_lease(make_limiter):
    limiter = make_limiter(refit_every="20ms")
    limiter.store.redis.set(lease_key(limiter), "a worker")
    assert run_program(limiter, "time.sleep(0.2)") == "False False"


def test_a_daemon_takes_over_when_the_lease_runs_out_and_gives_it_up_on_stopping(make_limiter):
    limiter, stop = make_limiter(refit_every="20ms"), threading.Event()
    redis = limiter.store.redis
    redis.set(lease_key(limiter), "a worker about to die")
    daemon = threading.Thread(target=Refitter(limiter.store, limiter.settings).run, args=(stop,))
    daemon.start()
    try:
        settle_fan(limiter, 200)
        assert not limiter.holds.health("m")["regressed"]
        redis.pexpire(lease_key(limiter), 1)
        wait_for(lambda: limiter.holds.health("m")["regressed"], what="the regression")
        wait_for(lambda: redis.pttl(lease_key(limiter)) > 0, what="a lease that can run out")
    finally:
        stop.set()
        daemon.join()
    assert not redis.exists(lease_key(limiter))
