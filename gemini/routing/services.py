"""What the calls in one process share. A forked child needs its own."""

import threading

import google.auth.credentials

from tokenpace.gemini.attempt import Site
from tokenpace.gemini.health import ProcessHealth
from tokenpace.gemini.provider import Gemini
from tokenpace.gemini.routing.routes import Route, Router
from tokenpace.limiter.admission import Gates
from tokenpace.limiter.pacer.quota import check_model
from tokenpace.limiter.threads import RedisThreads


class Services:
    def __init__(
        self, gates: Gates, credentials: google.auth.credentials.Credentials | None = None, api_key: str | None = None
    ) -> None:
        """`api_key` stands in for the usual variables, so not at an endpoint that names its own."""
        self.gates, self.settings, self.threads = gates, gates.settings, RedisThreads()
        settings = gates.settings
        self.sites = {}
        for label in dict.fromkeys(label for model in settings.models for label in settings.endpoints_of(model)):
            view = settings.at(label) if settings.endpoints else settings
            gemini = Gemini(view, credentials, None if view.gemini.api_key_env else api_key)
            self.sites[label] = Site(Gates(gates.store, view) if settings.endpoints else gates, gemini)
        self.health = ProcessHealth([site.health for site in self.sites.values()])
        routes = {
            model: [Route(self.sites[label], model) for label in settings.endpoints_of(model)]
            for model in settings.models
        }
        # A route can be one model's own and another's fallback, so one lock guards them all.
        lock = threading.RLock()
        self._routers = {
            model: Router(routes[model], [route for other in table.fallback for route in routes[other]], lock)
            for model, table in settings.models.items()
        }

    def router(self, model: str) -> Router:
        return self._routers.get(model) or self._routers[check_model(self.settings, model)]
