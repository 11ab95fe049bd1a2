"""Where requests go: the `[gemini]` table, and those under `[endpoints]`."""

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
    # The environment variable that has its API key, in place of the usual two.
    api_key_env: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] | None = None
    # On Vertex: only Provisioned Throughput, or only pay-as-you-go. Unset, Vertex spills from the first to the second.
    request_type: Literal["dedicated", "shared"] | None = None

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
        if self.request_type and self.backend != "vertex":
            raise ValueError('request_type is for Vertex; add backend = "vertex", or remove it')
        return self

    @property
    def needs_key(self) -> bool:
        """Whether the endpoint needs an API key.

        A Vertex project uses Google's default credentials, unless it names a key.
        """
        return bool(self.api_key_env or not self.project)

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
    def account(self) -> str:
        """The account that the endpoint belongs to.

        Uploaded files, caches and thought signatures are valid at every endpoint of one account.
        """
        place = "/".join(filter(None, [self.backend, self.project, self.location, self.api_key_env]))
        return place if self.server == GOOGLE else f"{place}@{self.server}"

    @cached_property
    def name(self) -> str:
        """The endpoint's name, such as "developer", "vertex/my-project/us" or "developer@http://127.0.0.1:8089"."""
        return f"{self.account}+{self.request_type}" if self.request_type else self.account
