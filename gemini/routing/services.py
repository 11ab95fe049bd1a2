"""What the calls in one process share. A forked child needs its own."""

import threading

import google.auth.credentials

from tokenpace.gemini.attempt import Site
from tokenpace.gemini.health import ProcessHealth
from tokenpace.gemini.provider import Gemini
from tokenpace.gemini.routing.routes import Route, Router
from tokenpace.limiter.admission import Gates
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.pacer.quota import check_model
from tokenpace.limiter.threads import RedisThreads


class Services:
    def __init__(
        self,
        gates: Gates,
        credentials: google.auth.credentials.Credentials | None = None,
        api_key: str | None = None,
        backend: str | None = None,
    ) -> None:
        """`api_key` and `credentials` stand in for the usual ones. With a `backend`, other endpoints are left out."""
        self.gates, self.settings, self.threads = gates, gates.settings, RedisThreads()
        settings = gates.settings
        self.sites = {}
        for label in dict.fromkeys(label for model in settings.models for label in settings.endpoints_of(model)):
            view = settings.at(label) if settings.endpoints else settings
            if backend not in (None, view.gemini.backend):
                continue
            # A key that was given is the first endpoint's. It serves another only where the usual variables would.
            is_first = label == settings.label
            key = api_key if is_first or not (view.gemini.api_key_env or view.gemini.project) else None
            gemini = Gemini(view, credentials if is_first or not view.gemini.api_key_env else None, key)
            self.sites[label] = Site(Gates(gates.store, view) if settings.endpoints else gates, gemini)
        self.health = ProcessHealth([site.health for site in self.sites.values()])
        routes = {
            model: [Route(self.sites[label], model) for label in settings.endpoints_of(model) if label in self.sites]
            for model in settings.models
        }
        # A route can be one model's own and another's fallback, so one lock guards them all.
        lock = threading.RLock()
        self._routers = {
            model: Router(routes[model], [route for other in table.fallback for route in routes[other]], lock)
            for model, table in settings.models.items()
            if routes[model]
        }

    def router(self, model: str) -> Router:
        if (router := self._routers.get(model)) is None:
            name, backend = check_model(self.settings, model), self.settings.gemini.backend
            raise InvalidRequest(f"model {name!r} is at no endpoint with the client's backend, {backend}; use infer")
        return router
