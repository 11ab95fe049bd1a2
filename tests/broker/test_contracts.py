"""What tasks/broker/ relies on in Celery and kombu, one part at a time. A new version of either must pass these."""

import inspect
import json
import uuid

import pytest
from celery import Celery
from celery.app.task import Context
from celery.backends.redis import RedisBackend, ResultConsumer
from celery.result import AsyncResult
from celery.worker.consumer import Consumer
from celery.worker.request import Request
from kombu import Connection
from kombu.transport import redis as kombu_redis
from kombu.transport import virtual

from tokenpace.tasks import App, InvalidRequest, ProviderError
from tokenpace.tasks.broker import app, backend, headers, results, transport, worker
from tokenpace.tasks.broker.flows import stock_lists
from tokenpace.tasks.broker.record import ClaimRefused, TaskRecord, result_key


@pytest.fixture
def ours(make_settings):
    with App(make_settings()) as app:
        yield app


@pytest.mark.parametrize(
    ("own", "stock", "added"),
    [
        (transport.Message, virtual.Message, {"blanked", "take_arguments"}),
        (transport.Channel, kombu_redis.Channel, {"_deliver"}),
        (transport.OwnConnection, Connection, set()),
        (
            backend.Backend,
            RedisBackend,
            {
                "fail_queued",
                "final_results",
                "forget_all",
                "free_ids",
                "note_read",
                "long_dropped",
                "_insist",
                "_listen_afresh",
            },
        ),
        (results.CheckedResult, AsyncResult, {"is_foreign", "note_read"}),
        (backend.Backend.ResultConsumer, ResultConsumer, {"_warn_if_held_up", "catch_up"}),
        (worker.InboxConsumer, Consumer, {"_send_events"}),
        (worker.DiscreetRequest, Request, set()),
        (app.OwnRedisApp, Celery, {"_publish_afresh"}),
    ],
)
def test_every_method_that_is_overridden_still_exists(own, stock, added):
    methods = {name for name, value in vars(own).items() if inspect.isfunction(value)}
    assert {name for name in methods if not hasattr(stock, name)} == added


def test_transport_a_messages_id_is_found_without_decoding_it(ours):
    decoy = '"correlation_id": "decoy"'
    job = ours.infer.apply_async([decoy], {"customer": decoy}, ignore_result=True)
    [flow] = [
        key.partition(":queue:")[2] for key in ours.limiter.store.redis.keys(ours.limiter.store.key("queue", "*"))
    ]
    assert ours.flows.task_ids([flow]) == {job.id}


def test_transport_a_stock_app_puts_its_messages_in_the_lists_that_workers_look_at(ours, redis_server):
    queue = ours.settings.prefix
    with Celery(broker=redis_server.url, set_as_current=False) as theirs:
        for priority in range(10):
            theirs.send_task("tokenpace.infer", ["hi"], queue=queue, priority=priority)
    assert [redis_server.client.llen(name) for name in stock_lists(queue)] == [3, 3, 3, 1]


@pytest.mark.parametrize("state", ["SUCCESS", "FAILURE", "REVOKED", "STARTED"])
@pytest.mark.parametrize("fingerprint", ["a" * 32, "b" * 32])
def test_backend_a_results_state_and_request_are_found_without_decoding_it(ours, state, fingerprint):
    task = uuid.uuid4().hex * 9
    request = Context(id=task, group="g", parent_id="p", headers={headers.REQUEST: "a" * 32})
    result = ValueError("x") if state in ("FAILURE", "REVOKED") else {"status": "SUCCESS", headers.REQUEST: "b" * 32}
    ours.backend.store_result(task, result, state, request=request)
    assert json.loads(ours.limiter.store.redis.get(result_key(task)))["status"] == state
    claim = TaskRecord(task, "owner", "publication", fingerprint).claim_step("hold")
    if state == "STARTED":
        assert ours.limiter.store.run(claim) is None
    else:
        with pytest.raises(ClaimRefused) as refused:
            ours.limiter.store.run(claim)
        assert (refused.value.claim.finished, refused.value.claim.taken) == (
            fingerprint[0] == "a",
            fingerprint[0] == "b",
        )


@pytest.mark.parametrize("error", [InvalidRequest("no", kind="a"), ProviderError("no", kind="a")])
def test_backend_an_error_is_stored_with_its_fields(ours, error):
    ours.backend.mark_as_failure(task := uuid.uuid4().hex, error)
    assert backend.stored_error(ours.backend.final_results([task, "unknown"])[task]) == (
        type(error).__name__,
        "no",
        {"kind": "a"},
    )


def test_worker_a_request_hides_its_arguments_and_leaves_revocation_to_the_task(ours):
    inbox = ours.make_inbox(threads=10)
    job = ours.infer.apply_async(["secret"], {"customer": "ada"}, ignore_result=True, expires=-1)
    [(delivery, raw)] = inbox.fetch([ours.settings.prefix])
    with ours.connection() as connection:
        received = []
        connection.default_channel.basic_consume(ours.settings.prefix, False, received.append, "tag")
        connection.default_channel._deliver(inbox, delivery, raw)
        request = worker.DiscreetRequest(received[0], app=ours, task=ours.infer)
        assert "secret" not in repr([request.info(), request.argsrepr, request.kwargsrepr])
        assert (request.id, request.revoked(), delivery.is_cancelled()) == (job.id, False, True)
        received[0].ack()
    assert ours.flows.census().leased == 0
