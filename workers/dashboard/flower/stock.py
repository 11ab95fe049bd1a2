"""The few of Flower's own addresses that lead to tokenpace's pages, or that gain its figures."""

from contextlib import suppress
from urllib.parse import urlencode

from flower.api.tasks import GetQueueLengths
from flower.views import BaseHandler
from flower.views.monitor import Metrics
from flower.views.tasks import TaskView
from tornado import web
from tornado.routing import URLSpec

from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.tasks.arguments import ARGUMENTS
from tokenpace.workers.dashboard.display import metrics
from tokenpace.workers.dashboard.flower.controls import PageWithButtons


def routes() -> list[URLSpec]:
    return [
        # The second is the bare URL prefix.
        web.url(r"/tokenpace/", _Redirect, {"to": "tokenpace"}),
        web.url(r"", _Redirect, {"to": "tokenpace"}),
        # Flower would count one stock list, over a connection of its own that has no password.
        web.url(r"/broker", _Redirect, {"to": "tokenpace-tasks"}, name="broker"),
        web.url(r"/api/queues/length", _QueueLengths),
        web.url(r"/task/(.+)", _Task, name="task"),
        web.url(r"/metrics", _Metrics),
    ]


class _Redirect(BaseHandler):  # type: ignore[misc]
    def initialize(self, to: str) -> None:
        self._to = to

    def get(self) -> None:
        self.redirect(self.reverse_url(self._to))


class _Task(PageWithButtons, TaskView):  # type: ignore[misc]
    """Flower's page is for the user's own tasks, and for those that have ended and that Redis has forgotten."""

    @web.authenticated
    async def get(self, task_id: str) -> None:
        heard = self.application.events.state.tasks.get(task_id)
        is_ours = heard is None or heard.name in (None, *ARGUMENTS)
        if is_ours and heard is not None and heard.ready:
            with suppress(RedisUnavailable):
                is_ours = await self.settings["feed"].look_up(lambda monitor: monitor.task(task_id).is_known)
        if is_ours:
            self.redirect(f"{self.reverse_url('tokenpace-task')}?{urlencode({'id': task_id})}")
        else:
            super().get(task_id)


class _Metrics(Metrics):  # type: ignore[misc]
    """Flower serves its own metrics with no login, but these show what is spent."""

    async def get(self) -> None:
        if not (self.application.options.open_metrics or self.current_user):
            raise web.HTTPError(401)
        snapshot = totals = None
        with suppress(RedisUnavailable):
            snapshot = await self.settings["feed"].snapshot()
            totals = await self.settings["feed"].totals()
        await super().get()
        self.write(metrics.exposition(snapshot, totals))
        self.set_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")


class _QueueLengths(GetQueueLengths):  # type: ignore[misc]
    @web.authenticated
    async def get(self) -> None:
        names = sorted({self.capp.conf.task_default_queue, *self.get_active_queue_names()})
        try:
            lengths = await self.settings["feed"].look_up(lambda monitor: monitor.queue_lengths(names))
        except RedisUnavailable as error:
            raise web.HTTPError(503, "%s", error) from None
        queues = [{"name": name, "messages": length, "messages_ready": length} for name, length in lengths.items()]
        self.write({"active_queues": queues})
