"""The names of the columns that a join adds, and how a later run tells from them that a row had failed."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tokenpace.tasks.bulk.fields import as_text, find, folded

ANSWER, USAGE, ERROR = _GROUPS = "answer", "usage", "error"
# It takes the place of the answer in a run that embeds.
EMBEDDING = "embedding"
_ANSWER_FIELD = re.compile(rf"{ANSWER}(\d*)(?:\.|$)")
_ERROR_COLUMN = re.compile(rf"{ERROR}\d*\.kind")


def free_suffix(names: Iterable[str], answer: str = ANSWER) -> str:
    """Nothing, or the number that sets `answer2`, `usage2` and `error2` apart from the source's columns."""
    taken = {folded(name).partition(".")[0] for name in names}
    suffixes = itertools.chain([""], map(str, itertools.count(2)))
    return next(suffix for suffix in suffixes if taken.isdisjoint(group + suffix for group in {answer, *_GROUPS}))


def is_joined(names: Iterable[str]) -> bool:
    return any(map(_ERROR_COLUMN.fullmatch, names))


def error_columns(fields: Iterable[str]) -> list[str]:
    """For each join whose answers these fields use, the column that says if there is none."""
    return [f"{ERROR}{match[1]}.kind" for name in fields if (match := _ANSWER_FIELD.match(folded(name)))]


def earlier_failure(fields: Mapping[str, Any], columns: list[str]) -> str | None:
    """The kind of error, if this is a failed line of a run's output, or a joined row that has no answer."""
    if "fingerprint" in fields and "task_id" in fields and as_text(fields.get("error")):
        return kind if isinstance(kind := find(fields["error"], "kind"), str) else "error"
    return next(filter(None, (as_text(fields.get(name)) for name in columns)), None)
