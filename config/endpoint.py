"""Where requests go: the `[gemini]` table."""

import os
import re
from functools import cached_property
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tokenpace.config.fields import Section, split_url

GOOGLE = "google"

_SDK_URL_VARIABLES = {"developer": "GOOGLE_GEMINI_BASE_URL", "vertex": "GOOGLE_VERTEX_BASE_URL"}
_GOOGLE_URL = re.compile(r"https://(generativelanguage|([\w-]+-)?aiplatform(\.\w+\.rep)?)\.googleapis\.com")
_Word = Annotated[str, Field(pattern=r"^\S*$")]


class Endpoint(Section):
    backend: Literal["developer", "vertex"] = "developer"
    base_url: str | None = Field(default=None, validate_default=True)
    api_version: str | None = None
    project: _Word | None = None
    location: _Word | None = None

    @field_validator("base_url")
    @classmethod
    def _http_url(cls, url: str | None, info: ValidationInfo) -> str | None:
        # The SDK would follow its own variable unseen, so it has to count as part of the endpoint.
        url = url or os.environ.get(_SDK_URL_VARIABLES[info.data.get("backend", "developer")]) or None
        if url is not None:
            split_url(url, "http", "https")
        return url

    @model_validator(mode="after")
    def _vertex_has_a_place(self) -> Self:
        if bool(self.project) != bool(self.location):
            raise ValueError('project and location go together; add the other, such as location = "global"')
        if self.project and self.backend != "vertex":
            raise ValueError('project and location are for Vertex; add backend = "vertex", or remove them')
        return self

    @cached_property
    def server(self) -> str:
        """Who answers, and so whose tokenizer counts: `GOOGLE`, or the base URL without any password or query."""
        if self.base_url is None:
            return GOOGLE
        url = urlsplit(self.base_url)
        host = url.netloc.rpartition("@")[2].lower().removesuffix(":443" if url.scheme == "https" else ":80")
        address = f"{url.scheme}://{host}{url.path.rstrip('/')}"
        return GOOGLE if _GOOGLE_URL.fullmatch(address) else address

    @cached_property
    def name(self) -> str:
        """Such as "developer", "vertex/my-project/us" or "developer@http://127.0.0.1:8089"."""
        place = "/".join(filter(None, [self.backend, self.project, self.location]))
        return place if self.server == GOOGLE else f"{place}@{self.server}"
