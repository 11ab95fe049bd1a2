"""Splitting an input into records, one at a time: a file's lines, a table's rows or a folder's files."""

import csv
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tokenpace.config.fields import suggest
from tokenpace.tasks.bulk.job import BulkError, unreadable

# Without a named key column, the first of these that a row has.
KEY_FIELDS = ("key", "id")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 30
_SYSTEM_FILES = {"thumbs.db", "desktop.ini"}


class Record(NamedTuple):
    # Where it starts. In a folder, the file's position.
    line: int
    data: Any
    problem: str | None = None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Every line end reads as a newline, also inside a quoted cell, so a file from Windows gives the same prompts."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except (OSError, UnicodeDecodeError) as error:
        raise unreadable(path, error) from None


def lines(path: Path, longest: int) -> Iterator[Record]:
    with open_text(path) as file:
        for number, text in enumerate(iter(lambda: file.readline(longest), ""), 1):
            if len(text) == longest and not text.endswith("\n"):
                while (text := file.readline(1 << 20)) and not text.endswith("\n"):
                    pass
                yield Record(number, None, "the line is over max_request_mb; split the text")
            elif not text.isspace():
                yield Record(number, text)


def files(folder: Path, output: Path) -> Iterator[Record]:
    """Every file below the folder but hidden ones, and the output with the files that are named after it."""

    def refuse(error: OSError) -> None:
        raise unreadable(Path(error.filename), error)

    position = itertools.count(1)
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__MACOSX")
        names.sort()
        for name in names:
            is_ours = parent == str(output.parent) and name.partition(".tokenpace")[0] == output.name
            if not (is_ours or name.startswith((".", "~$")) or name.lower() in _SYSTEM_FILES):
                yield Record(next(position), Path(parent, name))


class _Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str


class Table:
    """A CSV file. Its header is the first row that names the wanted columns, which also settles the delimiter."""

    def __init__(self, path: Path, wanted: list[str], longest: int) -> None:
        self._path, self._longest = path, longest
        # The limit belongs to the process, so it is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), longest))
        self._header = self._find_header(wanted)
        names = _folded(self._header.cells)
        self._wanted = wanted
        self._columns = {name: names.index(name.casefold()) for name in (*wanted, *KEY_FIELDS) if _has(names, name)}
        for name in self._columns:
            if names.count(name.casefold()) > 1:
                raise BulkError(f"{path}, line {self._header.line}: two columns are named {name!r}; rename one")

    def __iter__(self) -> Iterator[Record]:
        header = self._header
        is_spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
        names, needed = _folded(header.cells), max(self._columns[name] for name in self._wanted) + 1
        for record in self._rows(header.delimiter, skipinitialspace=is_spaced, after=header.line):
            cells = record.data
            if record.problem:
                yield record
            elif len(cells) < needed:
                yield Record(record.line, None, f"only {len(cells)} of the header's {len(names)} cells")
            elif any(map(str.strip, cells[len(names) :])):
                fix = f"put quotes around a value that contains {header.delimiter!r}"
                yield Record(record.line, None, f"{len(cells)} cells, but the header has {len(names)}; {fix}")
            elif len(names) == 1 or _folded(cells) != names:
                yield Record(record.line, {name: cells[at] for name, at in self._columns.items() if at < len(cells)})

    def _rows(self, delimiter: str, *, skipinitialspace: bool = False, after: int = 0) -> Iterator[Record]:
        with open_text(self._path) as file:
            reader = csv.reader(self._lines(file), delimiter=delimiter, skipinitialspace=skipinitialspace, strict=True)
            while True:
                line = reader.line_num + 1
                try:
                    cells = next(reader)
                except StopIteration:
                    return
                except csv.Error as error:
                    problem = f'a quote is not closed, or one inside a value is not doubled as "" ({error})'
                    # Past a broken cell of several lines, nobody can tell where the next row starts.
                    if reader.line_num > line:
                        raise BulkError(f"{self._path}, lines {line} to {reader.line_num}: {problem}") from None
                    if line > after:
                        yield Record(line, [], problem)
                    continue
                if line > after and any(map(str.strip, cells)):
                    yield Record(line, cells)

    def _lines(self, file: TextIO) -> Iterator[str]:
        for number, text in enumerate(iter(lambda: file.readline(self._longest), ""), 1):
            if len(text) == self._longest:
                raise BulkError(f"{self._path}, line {number}: the line is over max_request_mb; split the text")
            yield text

    def _find_header(self, wanted: list[str]) -> _Header:
        with open_text(self._path) as file:
            top = file.read(1 << 20).split("\n")
        seen: list[_Header] = []
        for delimiter in _DELIMITERS:
            reader, line = csv.reader(top, delimiter=delimiter), 1
            with suppress(csv.Error):
                for cells in itertools.islice(reader, _HEADER_SEARCH_ROWS):
                    seen.append(_Header(line, cells, delimiter))
                    line = reader.line_num + 1

        def likeness(row: _Header) -> tuple[int, bool, int]:
            # A title may be the name of a column, so a row of several cells goes first.
            names = _folded(row.cells)
            return sum(_has(names, name) for name in wanted), sum(map(bool, names)) > 1, -row.line

        if not any(any(_folded(row.cells)) for row in seen):
            raise BulkError(f"{self._path}: no rows")
        best = max(seen, key=likeness)
        for name in wanted:
            if not _has(_folded(best.cells), name):
                names = [cell.strip()[:40] for cell in best.cells[:30] if cell.strip()]
                if "\0" in top[0]:
                    raise BulkError(f'{self._path}: not UTF-8 text; save it as "CSV UTF-8"')
                raise BulkError(f"{self._path}, line {best.line}: no column {name!r}; {missing_fix(name, names)}")
        return best


def missing_fix(name: str, known: list[str]) -> str:
    if name == "prompt":
        return f"add one, or give a --template with fields from: {', '.join(known) or '(none)'}"
    return f"{suggest(name, known)} (in a template, {{{{{name}}}}} is literal text)"


def _folded(cells: list[str]) -> list[str]:
    return [cell.strip(' \t\n\xa0"').casefold() for cell in cells]


def _has(names: list[str], name: str) -> bool:
    return name.casefold() in names
