"""The product's processes in the simulation: workers, and the web processes that make calls."""

import asyncio
import itertools
import sys
from functools import cached_property, partial
from types import SimpleNamespace

import anthropic
import openai
import redis
import redis.retry
from celery.app.trace import build_tracer

from tests.simulation.redis_link import AsyncConnections
from tests.simulation.world import Process
from tokenpace.calls import async_http_client, http_client
from tokenpace.calls.providers import gate as providers_gate
from tokenpace.calls.runtime import shared_limiter
from tokenpace.config import parse_settings
from tokenpace.gemini import Client
from tokenpace.gemini.sdk import gate
from tokenpace.limiter.estimators import Refitter
from tokenpace.limiter.store import Store, background, blocking, ids, scripts, store
from tokenpace.tasks import App
from tokenpace.tasks.arguments import ARGUMENTS
from tokenpace.tasks.broker import inbox
from tokenpace.workers.lifecycle import start_loops
from tokenpace.workers.pool import AsyncioPool

_REAL = SimpleNamespace(
    store=Store.__init__,
    send=redis.Connection.send_packed_command,
    read=redis.Connection.read_response,
    info=redis.Redis.info,
)


def connect(world, link, memory):
    """Put the product on the world's loop and clock, and on its link to Redis."""
    background._background, blocking.start_thread = world, world.start_thread
    for name, module in list(sys.modules.items()):
        if name.startswith("tokenpace.") and "wait_for_future" in vars(module):
            module.wait_for_future = world.wait_for_future
    ids._rename_process()
    ids._numbers = itertools.count()
    shared_limiter.cache_clear()
    providers_gate._runtime.cache_clear()
    gate._runtime.cache_clear()
    store.link = lambda operations: link.loaded(scripts.link(operations))
    store.AsyncConnections = partial(AsyncConnections, link)
    Store.__init__ = lambda *args, **options: _REAL.store(*args, **options | {"clock": lambda: world.epoch + world.now})
    # An idle worker's polls would take most of the simulation's time.
    inbox._POLL_S = 0.4
    # The regression runs on a real thread, and changes only the size of holds.
    Refitter.run_while_unattended = lambda _: None

    def send(connection, packed, *args, **options):
        _REAL.send(connection, link.before_send(connection, packed), *args, **options)

    def read(connection, *args, **options):
        reply = _REAL.read(connection, *args, **options)
        link.after_reply(connection)
        return reply

    redis.Connection.send_packed_command, redis.Connection.read_response = send, read
    redis.Redis.info = lambda client, *part: memory.info() if part == ("memory",) else _REAL.info(client, *part)
    # A thread that holds a lock must not give way, and the package's pause before its one retry is brief.
    redis.retry.sleep = lambda _: None


class Member(Process):
    """A process of the fleet."""

    def __init__(self, number, settings, network):
        super().__init__(f"process-{number}")
        # Clients share their limiter if their settings are equal, so each process has one of its own that differs.
        self.app = App(parse_settings(settings | {"result_ttl": 1000 + number}))
        self.shared["http"], self.on_resume = SimpleNamespace(client=network), self.app.set_current

    @cached_property
    def client(self):
        return Client(self.app.settings)

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self._url}/v1", http_client=http_client(self.app.settings))

    @cached_property
    def anthropic(self):
        sdk = anthropic.AsyncAnthropic(base_url=self._url, http_client=async_http_client(self.app.settings))
        # It would look this up in a real thread.
        sdk._platform = "Linux"
        return sdk

    @property
    def _url(self):
        return self.app.settings.gemini.base_url

    def start_task(self, coroutine):
        return asyncio.get_running_loop().create_task(coroutine, context=self.context())


class Worker(Member):
    """All of a worker but Celery's consumer, which only answers commands."""

    event_dispatcher = None

    def start(self):
        app, self.hostname = self.app, self.name
        app.conf.task_publish_retry_policy = {"max_retries": 100_000, "interval_step": 0.2, "interval_max": 2}
        app.inbox = app.make_inbox(100, health=app.runtime.health)
        app.task_events = SimpleNamespace(add=lambda *_args, **_fields: None)
        self._pool = AsyncioPool(100, app=app)
        self._pool.start()
        for name in ARGUMENTS:
            app.tasks[name].__trace__ = build_tracer(name, app.tasks[name], app.loader, self.name, app=app)
        self.strategies = {name: app.tasks[name].start_strategy(app, self) for name in ARGUMENTS}
        self.context().run(start_loops, app, app.inbox, self)

    def on_task_request(self, request):
        request.execute_using_pool(self._pool)

    def stop(self):
        """As on TERM: waiting tasks go back, and calls in flight finish."""
        self.app.inbox.is_closing = True
