"""Everything that relies on Flower's internals. It has no plugin interface, so `pyproject.toml` bounds its version."""

import logging
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from flower import command, urls
from flower.api.tasks import BaseTaskHandler, GetQueueLengths
from flower.app import Flower
from flower.events import EventsState
from flower.views import BaseHandler
from flower.views.monitor import Metrics
from flower.views.tasks import TASK_COLUMNS
from tornado import template, web
from tornado.options import Error as OptionError
from tornado.options import options

from tokenpace.config import ConfigError
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.tasks import App
from tokenpace.workers.dashboard import access, chart, figures, metrics, task_list
from tokenpace.workers.dashboard.feed import Feed
from tokenpace.workers.dashboard.monitor import ROWS, Monitor

_HERE = Path(__file__).parent
_DEFAULTS = {
    "max_tasks": 10_000,
    "max_workers": 1000,
    "purge_offline_workers": 3600,
    # Workers always send events, and asking them to would pile up threads while Redis is away.
    "enable_events": False,
    "task_runtime_metric_buckets": [0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 60.0, 120.0, 300.0, 600.0, 1800.0],
    "tasks_columns": "uuid,name,state,kwargs,result,received,runtime,worker",
    "format_task": task_list.readable,
}
_MOST_PENDING_EVENTS = 10_000

_TAB = """<li class="nav-item"><a class="nav-link{% if active_tab == 'tokenpace' %} active{% end %}"
  href="{{ reverse_url('tokenpace') }}">Quota</a></li>"""
_FILTERS = "".join(
    f'<button class="task-state-filter" type="button" data-task-state="{state.upper()}">{state}</button>'
    for state in ("Queued", "Waiting", "Calling")
)
_BROKER_NOTE = """<p class="page-description">Counts leave out tasks that are in workers or waiting out a countdown.
  <a href="{{ reverse_url('tokenpace') }}">Quota</a> has those, and each model's backlog.</p>"""
# For each of Flower's templates: a piece of it, and what goes in its place.
_EDITS = {
    "navbar.html": {"</ul>": f"{_TAB}</ul>"},
    "tasks.html": {">Started</button>": f">Started</button>{_FILTERS}"},
    "task.html": {'task.state == "RECEIVED"': 'task.state in ("RECEIVED", "WAITING", "QUEUED")'},
    "broker.html": {"No queue data is available.": "{{ problem }}", "</section>": f"</section>{_BROKER_NOTE}"},
}


def configure(arguments: list[str], *, behind_loopback: bool) -> None:
    """Take options as Flower does: its variables, then its file, then `arguments`. Refuse an unsafe outcome."""
    for name, value in {**_DEFAULTS, "address": "0.0.0.0" if behind_loopback else "127.0.0.1"}.items():
        setattr(options, name, value)
    for argument in arguments:
        # The value is not repeated, as it may be a password.
        if not argument.startswith("-"):
            raise ConfigError("Flower's own options take their value after an equals sign, as in --max-tasks=50000")
        if not (argument.startswith("--") and command.is_flower_option(argument)):
            raise ConfigError(f"Flower has no option {argument.partition('=')[0]}; write its options as --NAME=VALUE")
    try:
        command.apply_env_options()
        command.apply_options("tokenpace flower", arguments)
    except (OptionError, OSError, ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"Flower cannot use its options or FLOWER_* variables: {error}") from None
    # An empty variable, as a compose file passes on, means no login.
    options.basic_auth = [login for login in options.basic_auth or () if login]
    options.url_prefix = (options.url_prefix or "").strip("/")
    access.check_logins(options.basic_auth)
    if min(options.max_tasks, options.max_workers) < 1:
        raise ConfigError("--max-tasks and --max-workers must be at least 1, or Flower's memory has no bound")
    if not (options.basic_auth or options.auth or behind_loopback):
        access.require_loopback(options.address)


def serve(app: App, announce: Callable[[str], None]) -> None:
    """Run until SIGTERM or Ctrl-C. `announce` is given the page's address."""
    command.extract_settings()
    command.setup_logging()
    # Flower's API looks results up in the current app.
    app.set_current()
    app.set_default()
    _extend()
    flower = Flower(capp=app, options=options, feed=Feed(Monitor(app.settings)), **urls.settings)
    flower.broker_uri = app.conf["broker_url"]
    _bound_memory(flower)
    try:
        port = flower.start_http_server()
    except OSError as error:
        place = options.unix_socket or f"{options.address}:{options.port}"
        raise ConfigError(f"Flower cannot listen on {place}: {error.strerror}; check --port and --address") from None
    announce(_page_url(port) if port else f"{options.unix_socket}, at {flower.reverse_url('tokenpace')}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        flower.start()
    flower.stop()


def _page_url(port: int) -> str:
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.address, options.address)
    path = "/".join(filter(None, [options.url_prefix, "tokenpace"]))
    return f"{'https' if options.certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}/{path}"


def _extend() -> None:
    ours = [
        web.url(r"/tokenpace", _Page, name="tokenpace"),
        web.url(r"/tokenpace/live", _Live, name="tokenpace-live"),
        web.url(r"/tokenpace/static/(.*)", web.StaticFileHandler, {"path": _HERE / "static"}, name="tokenpace-static"),
        web.url(r"/broker", _Broker, name="broker"),
        web.url(r"/api/queues/length", _QueueLengths),
        web.url(r"/metrics", _Metrics),
    ]
    urls.handlers[:] = ours + [route for route in urls.handlers if getattr(route, "name", None) != "broker"]
    urls.settings["template_loader"] = _templates()
    TASK_COLUMNS.update(kwargs="Model and customer", result="Tokens and cost")
    EventsState.Task = task_list.ListedTask
    # The API would otherwise hand out answers.
    BaseTaskHandler.safe_result = lambda _self, _result: "(hidden)"


def _templates() -> template.DictLoader:
    folders = (Path(urls.settings["template_path"]), _HERE / "templates")
    sources = {path.name: path.read_text(encoding="utf-8") for folder in folders for path in folder.glob("*.html")}
    for name, edits in _EDITS.items():
        for old, new in edits.items():
            if old not in sources[name]:
                logging.getLogger(__name__).warning("This Flower's %s differs from the one that tokenpace knows", name)
            sources[name] = sources[name].replace(old, new, 1)
    return template.DictLoader(sources)


def _bound_memory(flower: Flower) -> None:
    """Three things that `max_tasks` leaves without a bound."""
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


class _Page(BaseHandler):  # type: ignore[misc]
    @web.authenticated
    def get(self) -> None:
        self.render("tokenpace.html")


class _Live(BaseHandler):  # type: ignore[misc]
    """The parts of the page that change."""

    @web.authenticated
    async def get(self) -> None:
        feed: Feed = self.settings["feed"]
        # The template escapes it.
        search = self.get_argument("search", "", escape=False)
        self.set_header("Cache-Control", "no-store")
        try:
            snapshot = await feed.snapshot()
            customers = await feed.customers(search) if search else snapshot.customers
        except RedisUnavailable as error:
            self.set_status(503)
            self.write({"problem": str(error)})
            return
        values = {"snapshot": snapshot, "customers": customers, "search": search, "rows": ROWS}
        self.write(
            {
                part: self.render_string(f"tokenpace-{part}.html", figures=figures, draw=chart.draw, **values).decode()
                for part in ("models", "customers", "unknown")
            }
        )


class _Metrics(Metrics):  # type: ignore[misc]
    async def get(self) -> None:
        snapshot = None
        with suppress(RedisUnavailable):
            snapshot = await self.settings["feed"].snapshot()
        await super().get()
        self.write(metrics.exposition(snapshot))
        self.set_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")


async def _queues(handler: BaseHandler) -> list[dict[str, Any]]:
    """Flower would count one stock list, over a connection of its own that has no password."""
    names = sorted({handler.capp.conf.task_default_queue, *handler.get_active_queue_names()})
    lengths = await handler.settings["feed"].queue_lengths(names)
    return [{"name": name, "messages": length, "messages_ready": length} for name, length in lengths.items()]


class _Broker(BaseHandler):  # type: ignore[misc]
    @web.authenticated
    async def get(self) -> None:
        try:
            queues, problem = await _queues(self), ""
        except RedisUnavailable as error:
            queues, problem = [], str(error)
        self.render("broker.html", broker_url=self.application.broker_uri, queues=queues, problem=problem)


class _QueueLengths(GetQueueLengths):  # type: ignore[misc]
    @web.authenticated
    async def get(self) -> None:
        try:
            self.write({"active_queues": await _queues(self)})
        except RedisUnavailable as error:
            raise web.HTTPError(503, "%s", error) from None
