"""The address of a Gemini endpoint and this process's credentials for it."""

import asyncio
import functools
import logging
import math
import os
import re
import ssl
from collections.abc import Callable, Sequence

import google.auth
import google.auth.credentials
import yarl
from google.auth.transport import mtls

from tokenpace.calls.replies.redact import redact
from tokenpace.calls.routing.account import Address, CredentialsError, HttpRequest, default_tls, proxy_for
from tokenpace.calls.routing.keys import key_digest
from tokenpace.calls.runtime import Runtime
from tokenpace.config import ConfigError, Settings
from tokenpace.config.endpoint import Endpoint
from tokenpace.gemini.protocols.requests.request import COUNT, INTERACTIONS
from tokenpace.gemini.sdk.capture import Captured, captured
from tokenpace.limiter.admission import Gates
from tokenpace.limiter.store.blocking import in_thread

logger = logging.getLogger(__name__)

Credentials = google.auth.credentials.Credentials

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_KEY_VARIABLES = ("GOOGLE_API_KEY", "GEMINI_API_KEY")
_CREDENTIAL_HEADERS = ("x-goog-api-key", "authorization")
_MODELS_PATH = re.compile(rf"/(publishers/[^/]+/)?(tunedM|m)odels/[^/]+:{COUNT}$")
# Google's hosts that have a twin for clients with a certificate. Those of a multi-region have none.
_HAS_MTLS_TWIN = re.compile(r"^(https://[\w-]+)(\.googleapis\.com)(?=[/:])")


def _environments_keys(place: Endpoint) -> list[str]:
    names = (place.api_key_env,) if place.api_key_env else _KEY_VARIABLES
    return [key for name in names if (key := os.environ.get(name, "").strip())]


def api_keys(place: Endpoint, own: str | None = None) -> list[str]:
    """The keys that this process knows, with the one to use first."""
    keys = [key for key in ((own or "").strip(), *_environments_keys(place)) if key]
    if not keys and place.needs_key:
        other = (
            ", or give the endpoint a project and location" if place.backend == "vertex" and not place.project else ""
        )
        raise ConfigError(f"no API key: set {place.api_key_env or _KEY_VARIABLES[-1]}{other}")
    if place.needs_key and not (keys[0].isascii() and keys[0].isprintable()):
        raise ConfigError("the API key has a character that no key has, such as a curly quote; copy it again")
    return keys


def make_runtime(
    settings: Settings,
    gates_at: Callable[[str], Gates],
    credentials: Credentials | None = None,
    api_key: str | None = None,
    backend: str | None = None,
) -> Runtime:
    """`api_key` and `credentials` stand in for the usual ones. With a `backend`, other endpoints are left out."""
    accounts = {}
    for label in dict.fromkeys(label for model in settings.models for label in settings.endpoints_of(model)):
        view, is_first = gates_at(label).settings, label == settings.label
        if backend in (None, view.gemini.backend):
            # What was given is the first endpoint's. It serves another only where the usual variables would.
            key = api_key if is_first or not (view.gemini.api_key_env or view.gemini.project) else None
            accounts[label] = GeminiAccount(view, credentials if is_first or not view.gemini.api_key_env else None, key)
            # The prices take a while to load, and the first call would do that on the event loop.
            for model in view.models:
                gates_at(label).pricer.tariff(model, 0)
    return Runtime(settings, gates_at, accounts)


class GeminiAccount:
    """See `calls.routing.account.Account`."""

    def __init__(self, settings: Settings, credentials: Credentials | None = None, api_key: str | None = None) -> None:
        self._endpoint = place = settings.gemini
        self.issuer = place.name
        self.secrets: Sequence[str] = api_keys(place, api_key)
        self._uses_key = bool(api_key) or place.backend == "developer" or (place.needs_key and credentials is None)
        self._credentials = credentials
        # A project's default credentials stand where a key from the environment would.
        self.usual_keys: Sequence[str] = (
            [*map(key_digest, _environments_keys(place))] if place.needs_key else ["default"]
        )
        self.given_key = key_digest(api_key.strip()) if api_key else None
        holder = getattr(credentials, "service_account_email", None) or id(credentials)
        self.given_credentials = None if self._uses_key or credentials is None else key_digest(str(holder))
        self._refreshing: asyncio.Future[Credentials] | None = None
        self._tls, self._has_certificate = tls_for(place)
        self._headers = {"x-server-timeout": str(math.ceil(settings.call_timeout))}
        if place.request_type:
            self._headers["x-vertex-ai-llm-request-type"] = place.request_type
        if self._uses_key:
            self._headers["x-goog-api-key"] = self.secrets[0]
        self._addresses: dict[tuple[str, str, str | None], Address] = {}
        # The SDK builds its types at first use, which would otherwise delay a call that the pacer has let go.
        for model in settings.models:
            _sdks_request(place, self._uses_key, model, None)

    async def address(self, request: HttpRequest) -> Address:
        key = (request.model, request.method, request.api_version)
        if (address := self._addresses.get(key)) is None:
            address = self._addresses[key] = self._address(*key)
        if request.url is not None:
            address = address._replace(url=yarl.URL(mtls_url(request.url) if self._has_certificate else request.url))
        token = {} if self._uses_key else await self._token_headers()
        own = {name.lower(): value for name, value in request.headers.items()}
        return address._replace(headers=address.headers | token | own) if token or own else address

    def _address(self, model: str, method: str, api_version: str | None) -> Address:
        sdks = _sdks_request(self._endpoint, self._uses_key, model, api_version)
        if method.startswith(INTERACTIONS):
            url = f"{_MODELS_PATH.sub('', sdks.url)}/{method}"
        else:
            url = sdks.url.replace(f":{COUNT}", f":{method}")
        url = mtls_url(url) if self._has_certificate else url
        headers = {
            name.lower(): value for name, value in sdks.headers.items() if name.lower() not in _CREDENTIAL_HEADERS
        }
        return Address(yarl.URL(url), headers | self._headers, self._tls, proxy_for(url))

    async def _token_headers(self) -> dict[str, str]:
        """One refresh runs at a time, in a thread, and each call waits for it only as long as its own time allows."""
        credentials = self._credentials
        if credentials is None or credentials.expired or not credentials.token:
            if self._refreshing is None or self._refreshing.done():
                self._refreshing = in_thread(self._refreshed)
            credentials = await asyncio.shield(self._refreshing)
        project = {"x-goog-user-project": credentials.quota_project_id} if credentials.quota_project_id else {}
        return {"authorization": f"Bearer {credentials.token}", **project}

    def _refreshed(self) -> Credentials:
        from google.auth.transport.requests import Request

        try:
            self._credentials = credentials = self._credentials or google.auth.default(_SCOPES)[0]
            credentials.refresh(Request())  # type: ignore[no-untyped-call]
        except Exception as error:  # noqa: BLE001 - credentials of the user's own can raise anything
            raise CredentialsError(redact(str(error), [], self.secrets)) from None
        return credentials


@functools.lru_cache(maxsize=4096)
def _sdks_request(endpoint: Endpoint, uses_key: bool, model: str, api_version: str | None) -> Captured:
    """A request of the SDK's to the model. All of a model's methods differ only in the end of the address."""
    config = {"http_options": {"api_version": api_version}} if api_version else None
    return captured(
        endpoint,
        lambda client: client.models.count_tokens(model=model, contents="x", config=config),  # type: ignore[arg-type]
        uses_key=uses_key,
    )


def tls_for(endpoint: Endpoint) -> tuple[ssl.SSLContext, bool]:
    """The TLS context, and whether it has the machine's client certificate, which the SDK would show to Vertex."""
    own = _certificate_tls() if endpoint.backend == "vertex" else None
    return own or default_tls(), own is not None


@functools.cache
def _certificate_tls() -> ssl.SSLContext | None:
    try:
        context: ssl.SSLContext | None = mtls.get_default_ssl_context()
    except google.auth.exceptions.GoogleAuthError as error:
        logger.warning("Going on without a client certificate: %s", error)
        return None
    return context


def mtls_url(url: str) -> str:
    """The address for a client that has a certificate."""
    is_wanted = mtls.should_use_mtls_endpoint(client_cert_available=True)
    return _HAS_MTLS_TWIN.sub(r"\1.mtls\2", url) if is_wanted else url
