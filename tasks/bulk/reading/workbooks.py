"""Reading a sheet of an Excel or OpenDocument workbook."""

import itertools
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenpace.config.fields import suggest
from tokenpace.tasks.bulk.fields import as_text, folded
from tokenpace.tasks.bulk.job import BulkError, from_extra
from tokenpace.tasks.bulk.reading.decoding import head, what_it_is
from tokenpace.tasks.bulk.reading.header import SEARCH_ROWS, Header, below, likeliest
from tokenpace.tasks.bulk.reading.records import Reading, Record

WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# A sheet cannot be streamed, and a small zip file can hold a very large one.
_MOST_UNPACKED_MB = 500


def sheet_records(path: Path, reading: Reading) -> Iterator[Record]:
    calamine = from_extra("python_calamine", f"reading {path} as a workbook")
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if (
            sum(part.file_size for part in archive.infolist() if "/media/" not in part.filename)
            > _MOST_UNPACKED_MB * 1e6
        ):
            raise BulkError(f"{path}: over {_MOST_UNPACKED_MB} MB when unpacked; save the rows as CSV or Parquet")
    try:
        with path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
        shown = [
            each.name
            for each in book.sheets_metadata
            if each.visible == calamine.SheetVisibleEnum.Visible and each.typ == calamine.SheetTypeEnum.WorkSheet
        ]
        names = shown if reading.sheet is None else [_sheet_named(path, reading.sheet, book.sheet_names)]
        found = _only_fitting_sheet(path, book, names, reading)
    except calamine.CalamineError as error:
        cause = f"the workbook is damaged or has a password ({error})"
        if path.suffix.lower() not in WORKBOOK_SUFFIXES:
            cause = f"{what_it_is(head(path)) or 'this is binary data'}, and no workbook"
        raise BulkError(f"{path}: {cause}") from None
    if found:
        header, sheet = found
        header.check(reading, f"{path}, sheet {header.origin!r}")
        yield from below(header, _rows(sheet), reading, "give each column a name")


def _sheet_named(path: Path, name: str, names: list[str]) -> str:
    for other in names:
        if folded(other) == folded(str(name)):
            return other
    raise BulkError(f"{path}: no sheet {name!r}; {suggest(str(name), names)}")


def _only_fitting_sheet(path: Path, book: Any, names: list[str], reading: Reading) -> tuple[Header, Any] | None:
    best: tuple[Header, Any] | None = None
    rivals: list[str] = []
    for name in names:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        top = itertools.islice((row for row in _rows(sheet) if any(cell is not None for cell in row.data)), SEARCH_ROWS)
        header = likeliest((Header(row.line, list(map(as_text, row.data)), name) for row in top), reading)
        if header and (best is None or header.matches(reading) > best[0].matches(reading)):
            best, rivals = (header, sheet), [name]
        elif header and best and header.matches(reading) == best[0].matches(reading):
            rivals.append(name)
    if best and len(rivals) > 1 and (reading.is_whole or best[0].matches(reading) >= len(reading.needed)):
        raise BulkError(f"{path}: the rows could be in any of {', '.join(map(repr, rivals))}; name one with --sheet")
    return best


def _rows(sheet: Any) -> Iterator[Record]:
    if sheet.height:
        for line, cells in enumerate(sheet.iter_rows(), 1):
            yield Record(line, list(map(_cell, cells)))


def _cell(value: Any) -> Any:
    """A cell's value.

    A workbook has only floats, and shows 3.0 as 3. A cell with an error such as #N/A arrives as empty.
    """
    if isinstance(value, str):
        return value.replace("\r\n", "\n") or None
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value
