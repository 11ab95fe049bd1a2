"""Explicit caches: making one, reading it, changing its life and deleting it."""

import json
import time
from datetime import UTC, datetime

from tornado.web import RequestHandler

from tokenpace.standin.errors import Json, refusal

PATH = r"/(v1(?:beta|alpha)?)/cachedContents"
ONE_PATH = r"/v1(?:beta|alpha)?/(cachedContents/[^/]+)"
_CONTENT_FIELDS = ("contents", "systemInstruction", "tools", "toolConfig")


def content_of(body: Json) -> Json:
    """What a new cache is to hold, as the body of a request for an answer."""
    return {name: body[name] for name in _CONTENT_FIELDS if name in body}


def life_of(body: Json) -> Json:
    ends_at = datetime.fromtimestamp(time.time() + float(body.get("ttl", "3600s").removesuffix("s")), UTC)
    return {"expireTime": body.get("expireTime") or ends_at.isoformat()}


class CacheHandler(RequestHandler):
    """One cache that exists. Making one is billed, so that goes the way of other calls."""

    def initialize(self, caches: dict[str, Json]) -> None:
        self._caches = caches

    def get(self, name: str) -> None:
        if name not in self._caches:
            refused = refusal("not_found", "developer", name)
            self.set_status(refused.code)
            self.write(refused.body)
            return
        if self.request.method == "PATCH":
            self._caches[name] |= life_of(json.loads(self.request.body))
        if self.request.method == "DELETE":
            del self._caches[name]
        self.write(self._caches.get(name, {}))

    patch = delete = get
