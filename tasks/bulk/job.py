"""What a bulk run is asked to do."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tokenpace.config import TokenpaceError


class BulkError(TokenpaceError):
    """The run cannot start or go on. What the output holds is kept."""


@dataclass(frozen=True, repr=False)
class Job:
    """docs/bulk.md describes each field."""

    input: str | os.PathLike[str]
    output: str | os.PathLike[str]
    template: str | None = None
    key: str | None = None
    model: str | None = None
    config: Any = None
    customer: str | None = None
    entitlement: str | None = None
    max_cost: float | None = None
    retry_failed: bool = False
    changed: Literal["stop", "redo", "keep"] = "stop"

    def __post_init__(self) -> None:
        if self.max_cost is not None and not (isinstance(self.max_cost, int | float) and 0 < self.max_cost < math.inf):
            raise BulkError("the maximum cost must be a number of US dollars above zero")
        if self.changed not in ("stop", "redo", "keep"):
            raise BulkError("changed must be stop, redo or keep")
        if self.input_path == self.output_path:
            raise BulkError(f"{self.output} is the input; name another file for the output")

    @property
    def input_path(self) -> Path:
        return Path(self.input).resolve()

    @property
    def output_path(self) -> Path:
        return Path(self.output).resolve()

    @property
    def journal_path(self) -> Path:
        return self.output_path.with_name(f"{self.output_path.name}.tokenpace")


def read_text(path: Path) -> str:
    """A whole text file, with its line ends as newlines."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: OSError | UnicodeDecodeError) -> BulkError:
    if isinstance(error, OSError):
        return BulkError(f"{path}: {error.strerror}")
    return BulkError(f'{path}: not UTF-8 text; save it as UTF-8 (in a spreadsheet, as "CSV UTF-8")')
