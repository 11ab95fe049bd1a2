"""A process that has used everything forks while its threads are still using it, as under `gunicorn --preload`."""

import subprocess
import sys

from tests.fleets import ROOMY, sent

PROGRAM = """
import asyncio, os, sys, threading, time, traceback
from tokenpace.standin import answer_for
from tokenpace.tasks import ProviderError, app, infer

async def held(name):
    async with app.limiter.call(name, "chat", 5, model="m", input_tokens=5) as call:
        call.record(3)
    return await app.limiter.aio.value(name)

def use_everything(name):
    text = f"{name} [[latency=0.05]]"
    assert infer(text)["text"] == answer_for(text)
    assert infer.delay(text).get(timeout=30)["text"] == answer_for(text)
    assert "".join(infer.delay(text, stream=True).stream(timeout=30)) == answer_for(text)
    assert asyncio.run(held(name)) == 3

def keep_busy(name):
    for turn in range(8):
        use_everything(f"{name} {turn}")

use_everything("parent")
inherited = infer.delay("inherited [[latency=1]]")
threads = [threading.Thread(target=keep_busy, args=[f"thread {n}"]) for n in range(4)]
for thread in threads:
    thread.start()
failures = []
threading.excepthook = failures.append
for child in range(4):
    time.sleep(0.07)
    if not os.fork():
        try:
            keep_busy(f"child {child}")
            assert inherited.get(timeout=30)["text"] == answer_for("inherited [[latency=1]]")
            try:
                infer("drips")
            except ProviderError as error:
                # One write, since an unbuffered print makes two, and another child's can come between them.
                sys.stdout.write(error.kind + os.linesep)
        except BaseException:
            traceback.print_exc()
        sys.stdout.flush()
        os._exit(0)
for thread in threads:
    thread.join()
for child in range(4):
    os.wait()
print(inherited.get(timeout=30)["finish_reason"], failures)
"""


def test_each_child_gets_its_own_answers_and_keeps_its_deadlines(open_fleet):
    with open_fleet(models={"m": ROOMY}, call_timeout="3s", max_attempts=1) as fleet:
        fleet.standin.fault("drip", marker="drips", drip_s=0.5)
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM], env=fleet.env, capture_output=True, text=True, timeout=120, check=False
        )
        assert done.stdout.splitlines() == [*["timeout"] * 4, "STOP []"], done.stderr
        assert (len(sent(fleet, "latency")), fleet.limiter.ledger.totals().holds) == (3 * 65 + 1, 0)
