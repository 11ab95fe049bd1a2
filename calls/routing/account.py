"""What a provider's adapter supplies for each endpoint: where a request goes, and with which credentials."""

import ssl
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple


class HttpRequest(NamedTuple):
    """A request to one of a model's methods. The endpoint's account adds the address and the credentials."""

    model: str
    method: str
    api_version: str | None
    headers: Mapping[str, str]
    # The body can be read more than once, as a redirect needs.
    body: Iterable[bytes]
    length: int
    verb: str = "POST"
    # The whole address, for a request that is not to one of the model's methods.
    url: str | None = None


class Address(NamedTuple):
    url: Any
    headers: dict[str, str]
    tls: ssl.SSLContext
    proxy: str | None


class CredentialsError(Exception):
    """An account could not get its credentials. The message is fit to show."""


class Account(typing.Protocol):
    """The address of one endpoint, and the credentials with which this process calls it."""

    # Texts that no message may show.
    secrets: Sequence[str]
    # Digests: of the keys in this process's environment, and of any key or credentials that a caller gave in code.
    usual_keys: Sequence[str]
    given_key: str | None
    given_credentials: str | None

    async def address(self, request: HttpRequest) -> Address:
        """Raises `CredentialsError`."""
