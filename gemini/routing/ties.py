"""What ties a request to some routes: an uploaded file, a cache, or a signature that one of them gave."""

import base64
import hashlib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from tokenpace.gemini.reply import Reply
from tokenpace.gemini.request import WireRequest, listed, read
from tokenpace.gemini.routing.routes import Route
from tokenpace.limiter.errors import RedisUnavailable
from tokenpace.limiter.scripts import Script, Step, ignore
from tokenpace.limiter.store import Store

_NOTE, _FIND = Script(__file__, "note_signatures"), Script(__file__, "find_signature")
_UPLOADED = re.compile(r"(^|/)files/[\w-]+$")
_VERTEX_CACHE = re.compile(r"projects/([^/]+)/locations/([^/]+)/")
# Google takes these in place of a signature, anywhere.
_PLACEHOLDERS = (b"skip_thought_signature_validator", b"context_engineering_is_the_way_to_go")


def valid_routes(store: Store, request: WireRequest, routes: Sequence[Route]) -> Sequence[Route]:
    """The routes on which all that the request names is valid. The first of `routes` is where things are made."""
    home, valid = routes[0], routes
    if isinstance(cache := read(request.body, "cachedContent"), str):
        valid = _same_account([route for route in routes if route.model == home.model], _caches_home(cache, routes))
    for uri in _file_uris(request):
        if uri.startswith("gs://"):
            valid = [route for route in valid if route.endpoint.backend == "vertex"] or valid
        elif _UPLOADED.search(uri) and (owner := _files_home(uri, routes)):
            valid = _same_account(valid, owner)
    if digests := _digests([*request.parts(), request.body]):
        args = {"digest": digests[-1], "routes": [route.name for route in routes]}
        name = store.run(Step(_FIND, args, dict)).get("route")
        signer = next((route for route in routes if route.name == name), home)
        models = {signer.model} if request.is_continuation else {signer.model, home.model}
        valid = _same_account([route for route in valid if route.model in models] or valid, signer)
    return valid


def names_resources(request: WireRequest) -> bool:
    """Whether something other than its model could be what the provider does not find."""
    return bool(read(request.body, "cachedContent") or _file_uris(request))


def note_signatures(store: Store, reply: Reply, route: Route, home: Route, *, is_bulk: bool) -> None:
    """Only those from elsewhere are kept, since any other is taken to come from the first route."""
    if (route.model, route.endpoint.account) != (home.model, home.endpoint.account):
        parts = [part for parts in reply.parts.values() for part in parts]
        if digests := _digests([*parts, reply.extras]):
            with suppress(RedisUnavailable):
                store.chain(
                    Step(_NOTE, {"digests": digests, "route": route.name, "is_bulk": is_bulk}, ignore).optional()
                )


def _same_account(routes: Sequence[Route], owner: Route) -> Sequence[Route]:
    """If none is left, the request cannot be valid anywhere, and the provider is the one to say so."""
    return [route for route in routes if route.endpoint.account == owner.endpoint.account] or routes


def _caches_home(cache: str, routes: Sequence[Route]) -> Route:
    if (named := _VERTEX_CACHE.match(cache)) is None:
        return routes[0]
    # Vertex names a cache's project by its number, which the settings may not have.
    there = [route for route in routes if route.endpoint.location == named[2]]
    return next((route for route in there if route.endpoint.project == named[1]), (there or routes)[0])


def _files_home(uri: str, routes: Sequence[Route]) -> Route | None:
    """None for a file on the web."""
    uploads = [route for route in routes if route.endpoint.backend == "developer"]
    if own_server := [route for route in uploads if uri.startswith(f"{route.endpoint.server}/")]:
        return own_server[0]
    return uploads[0] if uploads and uri.startswith(("files/", "https://generativelanguage.")) else None


def _file_uris(request: WireRequest) -> set[str]:
    parts = [
        each for part in request.parts() for each in (part, *listed(read(read(part, "functionResponse"), "parts")))
    ]
    return {uri for part in parts if isinstance(uri := read(read(part, "fileData"), "fileUri"), str)}


def _digests(holders: Iterable[object]) -> list[str]:
    texts = (read(holder, name) for holder in holders for name in ("thoughtSignature", "continuationToken"))
    # The SDK writes base64 in another alphabet than the provider does.
    found = (text.replace("+", "-").replace("/", "_").rstrip("=") for text in texts if text and isinstance(text, str))
    return [hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16] for text in found if text not in _ANYWHERE]


_ANYWHERE = {form.decode().rstrip("=") for text in _PLACEHOLDERS for form in (text, base64.urlsafe_b64encode(text))}
