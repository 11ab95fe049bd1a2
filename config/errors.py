"""The root of every error that tokenpace raises."""

from typing import Any


class TokenpaceError(Exception):
    """An error whose fields are plain data, readable as attributes.

    Celery rebuilds an exception from its class and `args` alone, so the fields travel in `args`.
    """

    def __init__(self, message: str, fields: dict[str, Any] | None = None, /, **more: Any) -> None:
        self.fields = {**(fields or {}), **more}
        # A subclass may also be one of a library's errors, whose constructor takes other arguments.
        self.args = (message, self.fields)
        vars(self).update(self.fields)

    def __str__(self) -> str:
        return str(self.args[0])


class ConfigError(TokenpaceError):
    """The configuration cannot be used. The message names the file, the key and the fix."""
