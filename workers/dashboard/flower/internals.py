"""Running Flower with tokenpace's pages in it.

This file holds all use of Flower's private names. It has no plugin interface, so the tests run on
both its oldest and its newest version.
"""

import logging
import re
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from celery.events import EventReceiver
from celery.events.state import State
from flower import command, urls
from flower.api import BaseApiHandler
from flower.api.tasks import BaseTaskHandler
from flower.app import Flower
from flower.events import EventsState
from flower.views import BaseHandler
from flower.views import tasks as task_views
from tornado import httpserver, ioloop, netutil, template, web
from tornado.options import options

from tokenpace.config import ConfigError
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.tasks import App
from tokenpace.workers.dashboard.feed import Feed
from tokenpace.workers.dashboard.flower import controls, pages, task_list
from tokenpace.workers.dashboard.flower.options import page_url
from tokenpace.workers.dashboard.flower.version import HAS_NEW_PAGES, is_api_open
from tokenpace.workers.dashboard.monitor import Monitor

_DASHBOARD = Path(__file__).parent.parent
_MOST_PENDING_EVENTS = 10_000
_RECONCILE_EVERY_MS = 2000
_LISTEN_AGAIN_S = 2.0

_TAB = """<li class="nav-item"><a class="nav-link{% if active_tab == 'tokenpace' %} active{% end %}"
  href="{{ reverse_url('tokenpace') }}">Quota</a></li>"""
_FILTERS = "".join(
    f'<button class="task-state-filter" type="button" data-task-state="{state.upper()}">{state}</button>'
    for state in ("Queued", "Waiting", "Calling")
)
_BROKER_NOTE = """<p class="page-description">Counts leave out tasks that are in workers or waiting out a countdown.
  <a href="{{ reverse_url('tokenpace') }}">Quota</a> has those, and each model's backlog.</p>"""
# For each of Flower's templates: a pattern, and what goes in its place. The buttons that go would have no effect.
_EDITS = {
    "tasks.html": {">Started</button>": f">Started</button>{_FILTERS}"},
    "task.html": {
        r'{% if task.state == "STARTED" %}.*?"RETRY" %}': "{% if report and report.may_be_revoked %}",
        # Flower's script puts this in a URL as it is.
        r'(?<=class="d-none">){{ task.uuid }}': "{{ url_escape(task.uuid, plus=False) }}",
        "</header>": '</header>{% include "tokenpace-task.html" %}',
        r'<div class="detail-row detail-row-code.*?(?={% for name in task._fields)': (
            r"{% if task.name %}\g<0>{% end %}"
        ),
    },
    "worker.html": {
        r'<li>\s*<button id="worker-pool-restart".*?</li>': "",
        r'<section class="worker-panel worker-controls-panel".*?</section>': "",
        r'<li [^>]*><a [^>]*id="worker-tab-limits".*?</li>': "",
        r'<div [^>]*id="tab-limits".*?<!-- end limits tab -->': "",
    },
    "broker.html": {r"No queue data is available\.": "{{ problem }}", "</section>": f"</section>{_BROKER_NOTE}"},
}
_OLDER_EDITS = {
    "task.html": {'<div class="row-fluid">(?=\\s*<div class="col-lg-6">)': r'{% include "tokenpace-task.html" %}\g<0>'}
}


def serve(app: App, announce: Callable[[str], None]) -> None:
    """Run until SIGTERM or Ctrl-C. `announce` is given the page's address."""
    command.extract_settings()
    command.setup_logging()
    # Flower's API looks results up in the current app.
    app.set_current()
    app.set_default()
    _extend()
    monitor = Monitor(app.settings)
    flower = Flower(capp=app, options=options, feed=Feed(monitor), **urls.settings)
    reconciler = task_list.Reconciler(monitor.store, app.settings)
    ioloop.PeriodicCallback(lambda: _reconcile_list(flower, reconciler), _RECONCILE_EVERY_MS).start()
    flower.broker_uri = app.conf["broker_url"]
    _bound_memory(flower)
    flower.events.run = lambda: _listen(flower)
    try:
        port = _bind(flower)
    except OSError as error:
        place = options.unix_socket or f"{options.address}:{options.port}"
        raise ConfigError(f"Flower cannot listen on {place}: {error.strerror}; check --port and --address") from None
    announce(page_url(port) if port else f"{options.unix_socket}, at {flower.reverse_url('tokenpace')}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Before 2.2, `Flower.start` also binds the port, too late to report a failure or to announce the address.
    flower.events.start()
    flower.started = True
    flower.update_workers()
    with suppress(KeyboardInterrupt):
        flower.io_loop.start()
    flower.stop()


def _bind(flower: Flower) -> int | None:
    """Start listening, and return the port unless it is a Unix socket."""
    if options.unix_socket:
        httpserver.HTTPServer(flower).add_socket(netutil.bind_unix_socket(options.unix_socket, mode=0o777))
        return None
    sockets = netutil.bind_sockets(options.port, address=options.address)
    httpserver.HTTPServer(flower, ssl_options=flower.ssl_options, xheaders=options.xheaders).add_sockets(sockets)
    return int(sockets[0].getsockname()[1])


def _extend() -> None:
    static = {"path": _DASHBOARD / "static"}
    ours = [
        web.url(r"/tokenpace/static/(.*)", web.StaticFileHandler, static, name="tokenpace-static"),
        *pages.routes(),
        *controls.routes(),
    ]
    replaced = {route.name for route in ours if route.name}
    urls.handlers[:] = ours + [route for route in urls.handlers if getattr(route, "name", None) not in replaced]
    BaseApiHandler.prepare = controls.prepare_api
    urls.settings["template_loader"] = _templates()
    if HAS_NEW_PAGES:
        task_views.TASK_COLUMNS.update(kwargs="Model and customer", result="Tokens and cost")
    elif not is_api_open():
        # With no login, an older Flower lets any site's script read its pages.
        BaseHandler.set_default_headers = web.RequestHandler.set_default_headers
    EventsState.Task = task_list.ListedTask
    # The API would otherwise hand out answers.
    BaseTaskHandler.safe_result = lambda _self, _result: "(hidden)"


def _templates() -> template.DictLoader:
    folders = (Path(urls.settings["template_path"]), _DASHBOARD / "templates")
    sources = {path.name: path.read_text(encoding="utf-8") for folder in folders for path in folder.glob("*.html")}
    tab = {"navbar.html": {"</ul>": f"{_TAB}</ul>"}}
    for name, edits in (tab | (_EDITS if HAS_NEW_PAGES else _OLDER_EDITS)).items():
        for old, new in edits.items():
            sources[name], found = re.subn(old, new, sources[name], count=1, flags=re.DOTALL)
            if not found:
                logging.getLogger(__name__).warning("This Flower's %s differs from the one that tokenpace knows", name)
    return template.DictLoader(sources)


def _bound_memory(flower: Flower) -> None:
    """Bound the three things that `max_tasks` does not: pending events, unresolved children, and workers' counters."""
    state, pending = flower.events.state, threading.Semaphore(_MOST_PENDING_EVENTS)

    def apply(event: dict[str, Any]) -> None:
        pending.release()
        state.event(event)
        for table, most in ((state._tasks_to_resolve, options.max_tasks), (state.counter, options.max_workers)):
            if len(table) > most:
                del table[next(iter(table))]

    def on_event(event: dict[str, Any]) -> None:
        pending.acquire()
        flower.io_loop.add_callback(apply, event)

    flower.events.on_event = on_event


def _listen(flower: Flower) -> None:
    """Receive events for ever.

    Flower's own loop doubles its wait without end, so it would stay deaf for as long again as Redis was away.
    """
    while True:
        try:
            with flower.capp.connection() as connection:
                receiver = EventReceiver(connection, handlers={"*": flower.events.on_event}, app=flower.capp)
                receiver.capture(limit=None, timeout=None, wakeup=True)
        except Exception as error:  # noqa: BLE001 - whatever it was, this thread must go on
            logging.getLogger(__name__).warning("Flower hears no events, and will try again: %s", error)
            time.sleep(_LISTEN_AGAIN_S)


async def _reconcile_list(flower: Flower, reconciler: task_list.Reconciler) -> None:
    """Correct Flower's list from Redis. Redis is read in a thread, while Flower's state belongs to the event loop."""
    state = flower.events.state
    # Looking a task up in `state.tasks` would count as using it, and keep it from being dropped.
    listed = state.tasks.data
    with suppress(RedisUnavailable):
        seen = await flower.io_loop.run_in_executor(None, reconciler.sightings)
        doubts = {name: task.timestamp for name, task in listed.items() if task_list.is_doubtful(task)}
        missed = [name for name in seen if name not in listed or listed[name].name is None]
        names = [*doubts, *(name for name in missed if name not in doubts)]
        found = await flower.io_loop.run_in_executor(None, reconciler.finder.glance, names)
        reconciler.move_on()
        for name, whereabouts in zip(names, found, strict=True):
            task = listed.get(name)
            # An event that came meanwhile may be newer than what was read.
            if name in doubts and (task is None or task.timestamp != doubts[name]):
                continue
            if fields := task_list.corrections(task, whereabouts, seen.get(name)):
                _correct(state, name, fields)
        for name in await flower.io_loop.run_in_executor(None, reconciler.erased, list(listed.values())):
            listed.pop(name, None)
            if HAS_NEW_PAGES:
                state.search_engine.remove(name)


def _correct(state: EventsState, task_id: str, fields: dict[str, Any]) -> None:
    """Set a task's fields, and list it if it is new."""
    if HAS_NEW_PAGES:
        evicted = state._eviction_candidate(task_id)
        task, _ = state.get_or_create_task(task_id)
        vars(task).update(fields)
        state._index_task(task, evicted)
        return
    if task_id not in state.tasks.data:
        # An older Flower lists only tasks that an event has named. Its own `event` would count this in its metrics.
        at = fields.get("received", time.time())
        sent = {"type": "task-sent", "uuid": task_id, "hostname": "", "clock": 0, "timestamp": at, "local_received": at}
        State.event(state, sent)
    vars(state.tasks.data[task_id]).update(fields)
