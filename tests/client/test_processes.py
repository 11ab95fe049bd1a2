"""The client beside others in its process: slow calls, many clients, forks and gevent."""

import asyncio
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bench.servers import RedisServer, wait_for
from tests.fleets import ROOMY, billed, sent
from tokenpace.gemini import Client


def run_program(fleet, customer, program):
    source = f"CUSTOMER = {customer!r}\n{textwrap.dedent(program)}"
    subprocess.run([sys.executable, "-c", source], cwd=fleet.folder, env=fleet.env, check=True, timeout=100)


def test_slow_counts_hold_up_no_other_call(fleet, make_settings):
    models = {"m": ROOMY, "counted": ROOMY | {"count": "api"}}
    client = Client(make_settings(models=models, gemini={"base_url": fleet.standin.url})).aio.models
    fleet.standin.configure(count_latency_s=600)

    async def ask():
        slow = [asyncio.create_task(client.generate_content(model="counted", contents=str(n))) for n in range(40)]
        while len(fleet.standin.log()) < 4:
            await asyncio.sleep(0.05)
        await client.generate_content(model="m", contents="hi")
        return [task.done() for task in slow]

    assert not any(asyncio.run(ask()))
    assert [call.model for call in sent(fleet)] == ["m"]


def test_closed_clients_leave_no_threads_or_files(fleet):
    def use(keys):
        for key in keys:
            with Client(fleet.settings, api_key=f"dummy-{key}", customer=None) as client:
                client.models.generate_content(model="m", contents="hi")
                client.models.count_tokens(model="m", contents="hi")
        return [len(list(Path(f"/proc/{os.getpid()}/{kind}").iterdir())) for kind in ("task", "fd")]

    before, after = use(range(2)), use(range(2, 40))
    assert [later - earlier < 5 for earlier, later in zip(before, after, strict=True)] == [True, True]


def test_a_forked_child_makes_its_own_calls_and_leaves_its_parents_stream_alone(fleet, customer):
    run_program(
        fleet,
        customer,
        """
        import os, sys
        from tokenpace.gemini import Client

        models = Client(customer=CUSTOMER).models
        stream = models.generate_content_stream(model="m", contents="[[output=400 latency=2]]")
        next(stream)
        if not (child := os.fork()):
            assert models.generate_content(model="m", contents="child").text
            stream.close()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        assert list(stream)[-1].usage_metadata.candidates_token_count == 400
        """,
    )
    assert (len(sent(fleet)), fleet.limiter.value(customer), fleet.limiter.held(customer)) == (
        2,
        billed(sent(fleet)),
        0,
    )


def test_a_child_of_multiprocessing_outlasts_an_outage_to_record_its_charge(open_fleet, tmp_path, customer):
    program = """
        import multiprocessing
        from tokenpace.gemini import Client

        def ask():
            Client(customer=CUSTOMER).models.generate_content(model="m", contents="[[latency=2]]")
            open(CUSTOMER, "w").close()

        multiprocessing.get_context("fork").Process(target=ask).start()
        """
    with RedisServer(tmp_path) as redis, open_fleet(0, redis_url=redis.url) as fleet, ThreadPoolExecutor() as pool:
        running = pool.submit(run_program, fleet, customer, program)
        wait_for(lambda: sent(fleet))
        redis.stop()
        wait_for((fleet.folder / customer).exists, what="the answer")
        redis.start()
        running.result()
        assert (fleet.limiter.value(customer), fleet.limiter.held(customer)) == (billed(sent(fleet)), 0)


@pytest.mark.parametrize(
    "patching", ["monkey.patch_all()", "monkey.patch_all(thread=False)", "import tokenpace.tasks; monkey.patch_all()"]
)
def test_greenlets_call_side_by_side_under_gevent(fleet, customer, patching):
    if not fleet.workers:
        fleet.add_workers()
    run_program(
        fleet,
        customer,
        f"""
        from gevent import monkey
        {patching}
        import gevent
        from tokenpace.gemini import Client
        from tokenpace.standin import answer_for
        from tokenpace.tasks import infer

        client = Client(customer=CUSTOMER)
        ways = [
            lambda text: client.models.generate_content(model="m", contents=text).text,
            lambda text: "".join(c.text or "" for c in client.models.generate_content_stream(model="m", contents=text)),
            lambda text: infer(text, model="m", customer=CUSTOMER)["text"],
            lambda text: infer.delay(text, model="m", customer=CUSTOMER).get(timeout=60)["text"],
        ]
        texts = [str(n) + " [[latency=2]]" for n in range(20)]
        greenlets = [gevent.spawn(ways[n % 4], text) for n, text in enumerate(texts)]
        assert [each.get() for each in greenlets] == list(map(answer_for, texts))
        """,
    )
    assert (len(sent(fleet)), fleet.limiter.value(customer)) == (20, billed(sent(fleet)))
    assert fleet.standin.stats().peak_in_flight > 6
