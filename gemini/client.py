"""`Client`: the SDK's own client, with each call to a model passing the gates in the caller's process."""

import functools
import os
from typing import Any

import google.auth.credentials
from google.genai import types

from tokenpace.config import Settings, load_settings
from tokenpace.gemini.gated import GatedRequest, RawAttempt
from tokenpace.gemini.options import configured_name
from tokenpace.gemini.passage import Gated
from tokenpace.gemini.provider import api_keys
from tokenpace.gemini.request import Json
from tokenpace.gemini.routing.deadline import from_now
from tokenpace.gemini.routing.itinerary import Itinerary
from tokenpace.gemini.routing.services import Services
from tokenpace.gemini.scopes import Keywords, checked_keywords, options_in_scope
from tokenpace.gemini.sdk import checked_http_options, converted_to_wire
from tokenpace.gemini.sdk_client import GatedSdkClient
from tokenpace.limiter.admission import Gates
from tokenpace.limiter.errors import InvalidRequest
from tokenpace.limiter.pacer.quota import check_model
from tokenpace.limiter.pricing import bare_name
from tokenpace.limiter.store import Store

_ENDPOINT_KEYWORDS = {"vertexai", "enterprise", "project", "location"}


class Client(GatedSdkClient):
    """A `google.genai.Client` for the endpoint in the settings. `options` are defaults for those of `scope`."""

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        api_key: str | None = None,
        credentials: google.auth.credentials.Credentials | None = None,
        http_options: types.HttpOptionsOrDict | None = None,
        **options: Any,
    ) -> None:
        if misplaced := sorted(options.keys() & _ENDPOINT_KEYWORDS):
            raise InvalidRequest(f"Client has no keyword {misplaced[0]!r}; the endpoint is set under [gemini]")
        defaults, settings = checked_keywords("Client", options), settings or load_settings()
        place, own = settings.gemini, checked_http_options(types.HttpOptions.model_validate(http_options or {}))
        if place.needs_key and credentials is None:
            api_key = api_keys(place, api_key)[0]
        gate = _Gate(_Account(settings, api_key, credentials), defaults)
        address = {"base_url": place.base_url, "api_version": own.api_version or place.api_version}
        super().__init__(
            gate.request,
            gate.close_idle,
            own,
            enterprise=place.backend == "vertex",
            api_key=api_key,
            credentials=credentials,
            project=place.project,
            location=place.location,
            http_options=own.model_copy(update=address, deep=True),
        )


class _Account:
    """Clients with equal ones share their connections, and their place in the queue for the quota."""

    def __init__(
        self, settings: Settings, api_key: str | None, credentials: google.auth.credentials.Credentials | None
    ) -> None:
        self.settings, self.api_key, self.credentials = settings, api_key, credentials
        self._identity = (settings.redis_address, repr(settings), api_key, credentials)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Account) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


@functools.lru_cache(maxsize=64)
def _services(account: _Account) -> Services:
    settings = account.settings
    # The SDK has written the request, and will read the reply, for the first endpoint's backend.
    return Services(Gates(Store(settings), settings), account.credentials, account.api_key, settings.gemini.backend)


os.register_at_fork(after_in_child=_services.cache_clear)


class _Gate:
    def __init__(self, account: _Account, defaults: Keywords) -> None:
        self._account, self._defaults = account, defaults
        # Made now, so that the first call does not hold up an event loop. The prices take a while to load, too.
        pricer = _services(account).gates.pricer
        for model in account.settings.models:
            pricer.tariff(model, 0)

    def request(self, gated: Gated, body: Json, http_options: types.HttpOptions, is_streamed: bool) -> GatedRequest:
        settings = self._account.settings
        model = check_model(settings, configured_name(bare_name(gated.model), settings))
        services, options = _services(self._account), options_in_scope(self._defaults)
        itinerary = Itinerary(
            services,
            model,
            options,
            lambda endpoint, name: converted_to_wire(endpoint, name, gated.verb, body, http_options),
            lambda site, request: RawAttempt(site, request, options),
            deadline=from_now(options.deadline_s),
        )
        return GatedRequest(itinerary, is_streamed=is_streamed)

    async def close_idle(self) -> None:
        for site in _services(self._account).sites.values():
            await site.gemini.async_connections.close_idle()
