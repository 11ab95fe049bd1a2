"""Remembering which route gave a signature, since a request that hands it back is valid only at that account."""

from collections.abc import Sequence

from tokenpace.calls.routing.routes import Route, same_account
from tokenpace.limiter.store.scripts import Script, Step, ignore

_NOTE, _FIND = Script(__file__, "note_signatures"), Script(__file__, "find_signature")


def is_remembered(route: Route, home: Route) -> bool:
    """Only signatures from elsewhere are kept, since any other is taken to come from the model's first route."""
    return (route.model, route.endpoint.account) != (home.model, home.endpoint.account)


def note_step(digests: list[str], route: Route, *, is_bulk: bool) -> Step[None]:
    return Step(_NOTE, {"digests": digests, "route": route.name, "is_bulk": is_bulk}, ignore)


async def signers_routes(
    digest: str, routes: Sequence[Route], valid: Sequence[Route], *, is_continuation: bool
) -> Sequence[Route]:
    """Those of the `valid` routes that accept the signature. `routes` are all of the model's."""
    home, args = routes[0], {"digest": digest, "routes": [route.name for route in routes]}
    name = (await home.gates.store.arun(Step(_FIND, args, dict))).get("route")
    signer = next((route for route in routes if route.name == name), home)
    models = {signer.model} if is_continuation else {signer.model, home.model}
    return same_account([route for route in valid if route.model in models] or valid, signer)
