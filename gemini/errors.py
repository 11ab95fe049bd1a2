"""The error of a call that the provider did not answer."""

from tokenpace.config import TokenpaceError


class ProviderError(TokenpaceError):
    """The provider gave no usable answer, and another try would not help or none is left."""

    # What went wrong, such as "zero_quota", "timeout" or "stream_broken"; docs/api.md lists them.
    kind: str
    status: int | None
    attempts: int
