"""`infer` as an ordinary Celery task, beside the user's own app."""

import json
import subprocess
import sys
import threading

import pytest
from celery import Celery, chain, chord, group
from celery.exceptions import NotRegistered, TaskRevokedError

from bench.servers import RedisServer, wait_for
from tests.fleets import ROOMY, answers, sent, stage_count, wait_until_idle
from tokenpace.standin import answer_for
from tokenpace.tasks import InvalidRequest
from tokenpace.tasks.broker import Flows

PASSWORD = "s3cret-of-redis"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), persist=False, password=PASSWORD) as server:
        yield server


@pytest.fixture(scope="module")
def running(open_fleet, server):
    models = {"m": ROOMY, "slow": {**ROOMY, "tpm": 60_000}}
    with open_fleet(1, "-l", "DEBUG", redis_url=server.url, models=models, default_model="m") as fleet:
        yield fleet


@pytest.fixture
def users_app(server):
    with Celery("theirs", broker=server.url, backend=server.url, set_as_current=False) as app:
        yield app


def test_importing_is_light_and_leaves_the_users_app_current(tmp_path):
    program = """
import socket, sys, celery
mine = celery.Celery("mine")
socket.socket.connect = None
from tokenpace.tasks import infer
assert celery.current_app.main == "mine" and "tokenpace.infer" not in mine.tasks
print([name for name in ("sklearn", "google.genai", "numpy") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "[]\n"


def test_the_users_celery_variables_do_not_redirect_it(fleet):
    env = fleet.env | {"CELERY_BROKER_URL": "memory://", "CELERY_RESULT_BACKEND": "cache+memory://"}
    program = "from tokenpace.tasks import infer; print(infer.delay('hi').get(timeout=60)['text'])"
    output = subprocess.check_output(
        [sys.executable, "-c", program], env=env | {"CELERY_CONFIG_MODULE": "x"}, text=True
    )
    assert output.strip() == answer_for("hi")


def test_groups_chains_and_chords(fleet):
    infer = fleet.infer
    texts = [result["text"] for result in group(infer.s(word) for word in "abc")().get(timeout=60)]
    assert texts == [answer_for(word) for word in "abc"]
    assert chain(infer.s("a"), infer.s())().get(timeout=60)["text"] == answer_for(answer_for("a"))
    joined = chord([infer.s("a"), infer.s("b")], infer.s())().get(timeout=60)
    assert joined["text"] == answer_for("\n".join(texts[:2]))


def test_a_bad_link_of_a_chain_fails_by_itself(fleet):
    job = chain(fleet.infer.s("a"), fleet.infer.s(lane="fast"))()
    with pytest.raises(InvalidRequest, match="lane"):
        job.get(timeout=60)
    assert job.parent.successful()


def test_send_task_works_from_a_stock_app(fleet, users_app):
    queue = fleet.settings.prefix
    job = users_app.send_task("tokenpace.infer", ["hi"], {"customer": "ada"}, queue=queue, priority=6)
    assert job.get(timeout=60)["text"] == fleet.app.send_task("tokenpace.infer", ["hi"]).get(timeout=60)["text"]
    with pytest.raises(InvalidRequest, match="lane"):
        users_app.send_task("tokenpace.infer", ["hi"], {"lane": 3}, queue=queue).get(timeout=60)


def test_the_users_own_task_gets_the_answer_on_its_own_queue(fleet, users_app, server):
    fleet.infer.apply_async(["hi"], link=users_app.signature("theirs.save")).get(timeout=60)
    message = json.loads(server.client.rpop("celery"))
    assert (message["headers"]["task"], message["headers"]["argsrepr"]) == ("theirs.save", "(hidden)")


def test_it_runs_in_the_callers_thread_too(fleet, customer):
    fleet.standin.fault("internal")
    assert fleet.infer("hi", customer=customer)["usage"]["total"] == fleet.limiter.value(customer)
    assert [call.status for call in sent(fleet)] == [500, 200]


def test_a_countdown_waits_in_redis(fleet):
    later, never = (fleet.infer.apply_async([text], countdown=s) for text, s in [("later", 2), ("never", 3600)])
    answers([fleet.infer.delay("now"), later])
    assert [call.prompt_start for call in sent(fleet)] == ["now", "later"]
    wait_for(lambda: fleet.app.flows.census().leased == 0)
    assert (fleet.app.flows.census().delayed, never.state) == (1, "PENDING")
    assert fleet.app.control.purge() == 1


def test_another_queue_waits_for_a_worker_that_serves_it(fleet):
    job = fleet.infer.apply_async(["routed"], queue="elsewhere")
    fleet.infer.delay("hi").get(timeout=60)
    assert fleet.app.flows.census("elsewhere").queued == {"m": 1}
    fleet.app.control.add_consumer("elsewhere")
    assert job.get(timeout=60)["text"] == answer_for("routed")


def test_a_message_that_is_no_task_does_not_stop_the_worker(fleet, server):
    server.client.lpush(fleet.settings.prefix, "not json", "{}")
    wait_until_idle(fleet)
    assert fleet.infer.delay("hi").get(timeout=60)["text"] == answer_for("hi")


@pytest.mark.parametrize("ignore_result", [False, True])
def test_a_message_that_arrives_twice_makes_one_call(fleet, server, customer, ignore_result):
    fleet.control.pause("m")
    options = {"task_id": f"twice-{customer}", "ignore_result": ignore_result, "queue": fleet.settings.prefix}
    with Celery(broker=server.url, set_as_current=False) as stock:
        for _ in range(2):
            job = stock.send_task("tokenpace.infer", ["[[latency=1]]"], {"customer": customer}, **options)
    fleet.control.resume("m")
    wait_until_idle(fleet)
    [call] = sent(fleet)
    assert fleet.limiter.value(customer) == call.billed_tokens
    assert fleet.infer.AsyncResult(job.id).state == ("PENDING" if ignore_result else "SUCCESS")


def test_revoked_and_expired_tasks_are_not_sent_and_free_their_holds(fleet, customer):
    fleet.limiter.pace("slow", 50_000)
    options = {"model": "slow", "customer": customer, "hold": 10}
    revoked, killed = fleet.infer.delay("a", **options), fleet.infer.delay("b", **options)
    wait_for(lambda: fleet.limiter.held(customer) == 20 and stage_count(fleet, "waiting", "slow") == 2)
    expired = fleet.infer.apply_async(["c"], options, expires=1)
    revoked.revoke()
    killed.revoke(terminate=True)
    assert [type(error) for error in answers([revoked, killed, expired])] == [TaskRevokedError] * 3
    assert (sent(fleet), fleet.limiter.held(customer)) == ([], 0)


@pytest.mark.parametrize("is_delayed_yet", [True, False])
def test_a_revoked_task_does_not_wait_out_its_countdown(fleet, is_delayed_yet):
    def counts():
        census = Flows(fleet.limiter.store, fleet.settings).census()
        return sum(census.queued.values()), census.leased, census.delayed

    if not is_delayed_yet:
        fleet.control.pause("m")
    revoked, kept = (fleet.infer.apply_async([text], {"model": "m"}, countdown=3600) for text in "ab")
    wait_for(lambda: counts() == ((0, 0, 2) if is_delayed_yet else (2, 0, 0)))
    revoked.revoke()
    fleet.control.resume("m")
    wait_for(lambda: counts() == (0, 0, 1))
    assert (revoked.state, kept.state) == ("REVOKED", "PENDING")
    kept.revoke()
    wait_for(lambda: counts() == (0, 0, 0))
    assert sent(fleet) == []


def test_results_outlast_a_weeks_backlog(fleet, server):
    job = fleet.infer.delay("hi")
    job.get(timeout=60)
    assert server.client.ttl(f"celery-task-meta-{job.id}") > 7 * 86400


def test_no_prompt_answer_key_or_password_is_shown(fleet, users_app):
    events, secret = [], "the patient is called Quillfeather"
    with fleet.app.connection() as connection:
        receiver = fleet.app.events.Receiver(connection, handlers={"*": events.append})
        listener = threading.Thread(target=receiver.capture, kwargs={"wakeup": False})
        listener.start()
        wait_for(lambda: events, what="a heartbeat")
        fleet.standin.fault("bad_request_quoting", marker="quote")
        jobs = [
            fleet.infer.delay(f"{secret} [[latency=2]]", config={"system_instruction": secret}),
            fleet.infer.delay(f"quote {secret}"),
            fleet.infer.delay([{"text": secret, "txet": secret}]),
            fleet.infer.delay("x", config={"temperature": secret}),
            users_app.send_task("tokenpace.infer", [secret], queue=fleet.settings.prefix),
            fleet.infer.apply_async([secret], serializer="pickle"),
        ]
        pickled = users_app.send_task("tokenpace.infer", [secret], queue=fleet.settings.prefix, serializer="pickle")
        misspelt = users_app.send_task("tokenpace.infre", [secret], queue=fleet.settings.prefix)
        wait_for(lambda: sent(fleet, "latency"))
        inspect = fleet.app.control.inspect(limit=1, timeout=30)
        inspected = [inspect.active(), inspect.conf(), inspect.stats()]
        assert all(inspected)
        results = answers(jobs)
        assert [type(error) for error in answers([pickled, misspelt])] == [InvalidRequest, NotRegistered]
        wait_for(lambda: sum(event["type"] in ("task-succeeded", "task-failed") for event in events) >= len(jobs))
        receiver.should_stop = True
        listener.join()
    assert [type(result) for result in results] == [dict, InvalidRequest, InvalidRequest, InvalidRequest, dict, dict]
    shown = repr([events, inspected, results[1:4], [job.traceback for job in jobs]]) + fleet.logs()
    assert "task-started" in shown and jobs[0].id in fleet.logs()
    hidden = ["Quillfeather", results[0]["text"][:16], results[4]["text"][:16], PASSWORD, fleet.env["GEMINI_API_KEY"]]
    assert [text for text in hidden if text in shown] == []
