"""What the gated client does with each of the SDK's requests: gate it, let it pass, or refuse it."""

import re
from typing import Any, NamedTuple

from tokenpace.config.models import is_embedding_model
from tokenpace.gemini.request import GENERATE
from tokenpace.limiter.errors import InvalidRequest

_STREAM = "streamGenerateContent"
_GATED = {GENERATE, _STREAM, "embedContent", "batchEmbedContents"}
# These run no model. Any other POST may, so one that a later SDK adds is refused until it is known.
_FREE_POST = re.compile(
    r"(:(countTokens|computeTokens|cancel|fetchPredictOperation)"
    r"|/(files|files:register|cachedContents|fileSearchStores|cancel))/?$"
)


class Gated(NamedTuple):
    model: str
    verb: str


def gated_as(method: str, path: str) -> Gated | None:
    model, _, verb = path.partition("?")[0].rpartition(":")
    if method.upper() == "POST" and (verb in _GATED or (verb == "predict" and is_embedding_model(model))):
        return Gated(model, GENERATE if verb == _STREAM else verb)
    return None


def check_free(method: str, path: str) -> None:
    """For each request that has not been through the gates."""
    if method.upper() == "POST" and not _FREE_POST.search("/" + (path := path.partition("?")[0])):
        raise unmetered(f"POST {path[-120:]}")


def check_request(request: Any) -> None:
    check_free(request.method, request.url.path)


async def check_async_request(request: Any) -> None:
    check_request(request)


def unmetered(what: str) -> InvalidRequest:
    return InvalidRequest(
        f"{what} may spend money that tokenpace cannot meter, so it was not sent; "
        "use google.genai.Client for it, inside limiter.call(...) if a customer is to pay",
        kind="unmetered",
    )
