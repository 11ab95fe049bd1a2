"""Writing rows as Parquet, CSV or JSONL, a few at a time."""

import csv
import datetime
import functools
import io
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

from tokenpace.tasks.bulk.fields import as_text, is_vector, json_line, plain
from tokenpace.tasks.bulk.job import BulkError, from_extra
from tokenpace.tasks.bulk.reading.delimited import shielded

Fields = dict[str, Any]

# A row group ends at either. Its rows are held as Python objects only a batch at a time.
_GROUP_ROWS, _GROUP_BYTES = 100_000, 16_000_000
_BATCH_CELLS, _BATCH_BYTES = 20_000, 2_000_000
_FLOAT_BYTES = 32
_KINDS = {str: "text", bool: "bool", float: "float", datetime.date: "date", bytes: "bytes"}


class Column:
    """What a column holds, which Parquet must be told before the first row."""

    def __init__(self) -> None:
        self.kinds: set[str] = set()
        # Its type in the source, if that is Parquet.
        self.arrow_type: Any = None

    def see(self, value: Any) -> Self:
        if kind := _kind(value):
            self.kinds.add(kind)
        return self


def _kind(value: Any) -> str | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if kind := _KINDS.get(type(value)):
        return kind
    if type(value) is int:
        # A float could not hold the second kind exactly.
        return "int" if abs(value) < 2**53 else "long" if abs(value) < 2**63 else "other"
    if type(value) is datetime.datetime and value.tzinfo is None:
        return "time"
    if isinstance(value, dict):
        return "other"
    if is_vector(value):
        return "[float]"
    if isinstance(value, list):
        inner = {"other" if isinstance(item, list) else _kind(item) for item in value} - {None}
        inner = {"float"} if inner == {"int", "float"} else inner
        return "[]" if not inner else f"[{inner.pop()}]" if len(inner) == 1 else "other"
    return _kind(plain(value))


Writer = Callable[[BinaryIO, dict[str, Column], Iterable[Fields]], None]


def writer_for(path: Path) -> Writer:
    match path.suffix.lower():
        case ".parquet":
            from_extra("pyarrow.parquet", f"writing {path}")
            return _write_parquet
        case ".csv" | ".tsv" as suffix:
            return functools.partial(_write_csv, delimiter="," if suffix == ".csv" else "\t")
        case ".jsonl" | ".ndjson":
            return _write_jsonl
    raise BulkError(f"{path}: a table's name must end in .parquet, .csv, .tsv or .jsonl; Excel opens the .csv")


def _write_jsonl(file: BinaryIO, columns: dict[str, Column], rows: Iterable[Fields]) -> None:
    file.writelines(json_line({name: row.get(name) for name in columns}) for row in rows)


def _write_csv(file: BinaryIO, columns: dict[str, Column], rows: Iterable[Fields], delimiter: str) -> None:
    # Excel reads UTF-8 only after a byte-order mark. Quotes keep a cell whole where it expects another delimiter.
    with io.TextIOWrapper(file, "utf-8-sig", errors="backslashreplace", newline="") as text:
        writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(shielded, columns))
        writer.writerows([_csv_cell(row.get(name)) for name in columns] for row in rows)


def _csv_cell(value: Any) -> Any:
    data = plain(value)
    return data if type(data) in (int, float) else shielded(as_text(data))


def _write_parquet(file: BinaryIO, columns: dict[str, Column], rows: Iterable[Fields]) -> None:
    arrow, parquet = (from_extra(name, "writing Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    forms = {name: _arrow_form(arrow, column) for name, column in columns.items()}
    schema = arrow.schema([(_encodable(name), kind) for name, (kind, _) in forms.items()])
    group: list[Any] = []
    group_rows = group_bytes = 0
    with parquet.ParquetWriter(file, schema) as writer:
        for batch in _batches(rows, len(columns)):
            arrays = []
            for name, (kind, convert) in forms.items():
                try:
                    arrays.append(arrow.array([convert(row.get(name)) for row in batch], kind))
                except (arrow.ArrowException, ValueError, OverflowError) as error:
                    raise BulkError(f"Parquet cannot hold the column {name!r} ({error}); write JSONL") from None
            group.append(arrow.record_batch(arrays, schema=schema))
            group_rows, group_bytes = group_rows + len(batch), group_bytes + group[-1].nbytes
            if group_rows >= _GROUP_ROWS or group_bytes >= _GROUP_BYTES:
                writer.write_table(arrow.Table.from_batches(group))
                group, group_rows, group_bytes = [], 0, 0
        if group:
            writer.write_table(arrow.Table.from_batches(group))


def _batches(rows: Iterable[Fields], width: int) -> Iterator[list[Fields]]:
    batch: list[Fields] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += sum(map(_rough_bytes, row.values()))
        if len(batch) * width >= _BATCH_CELLS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _rough_bytes(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if is_vector(value):
        return _FLOAT_BYTES * len(value)
    return len(str(value)) if isinstance(value, list | dict) else 0


def _arrow_form(arrow: Any, column: Column) -> tuple[Any, Callable[[Any], Any]]:
    """The column's type, and what makes a value fit it. Objects, and columns of mixed kinds, become text."""
    if column.arrow_type is not None:
        return column.arrow_type, lambda value: value
    scalars = {"bool": arrow.bool_(), "int": arrow.int64(), "long": arrow.int64(), "float": arrow.float64()}
    kinds = set(column.kinds)
    for narrow, wide in (("int", "long"), ("int", "float"), ("[int]", "[float]"), ("date", "time")):
        kinds -= {narrow} if wide in kinds else set()
    kinds -= {"[]"} if any(kind != "[]" and kind[0] == "[" for kind in kinds) else set()
    kind = kinds.pop() if len(kinds) == 1 else "other"
    if kind in scalars:
        return scalars[kind], plain
    if kind[1:-1] in scalars:
        return arrow.list_(scalars[kind[1:-1]]), plain
    if kind in ("[text]", "[]"):
        return arrow.list_(arrow.string()), lambda value: (items := plain(value)) and list(map(_text_or_none, items))
    if kind == "time":
        return arrow.timestamp("us"), lambda value: (text := plain(value)) and datetime.datetime.fromisoformat(text)
    if kind in ("date", "bytes"):
        return arrow.date32() if kind == "date" else arrow.binary(), lambda value: value if _kind(value) else None
    return arrow.string(), _text_or_none


def _text_or_none(value: Any) -> str | None:
    return None if (data := plain(value)) is None else _encodable(as_text(data))


def _encodable(text: str) -> str:
    """The text as UTF-8 can hold it: half of a surrogate pair becomes its escape."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
