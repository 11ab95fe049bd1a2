"""Reading Parquet a few rows at a time, however large its row groups are."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenpace.tasks.bulk.fields import KEY_FIELDS, folded, missing_fix, roots
from tokenpace.tasks.bulk.job import BulkError, from_extra
from tokenpace.tasks.bulk.reading.records import Reading, Record

_BATCH_ROWS, _BATCH_BYTES, _BUFFER_BYTES = 256, 4_000_000, 1 << 18


def parquet_records(path: Path, reading: Reading) -> Iterator[Record]:
    with _opened(path) as file:
        columns = None if reading.is_whole else _columns(path, file.schema_arrow.names, reading)
        line = 0
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            rows = min(max(group.num_rows * _BATCH_BYTES // (group.total_byte_size or 1), 1), _BATCH_ROWS)
            for batch in file.iter_batches(rows, row_groups=[index], columns=columns, use_threads=False):
                for fields in batch.to_pylist(maps_as_pydicts="lossy"):
                    line += 1
                    yield Record(line, fields)


def column_types(path: Path) -> dict[str, Any]:
    with _opened(path) as file:
        return {field.name: field.type for field in file.schema_arrow}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    arrow, parquet = (from_extra(name, f"reading the Parquet file {path}") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        # Without a buffer, each column of a row group is read whole.
        with parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise BulkError(f"{path}: the Parquet file is damaged or cannot be read ({error})") from None


def _columns(path: Path, names: list[str], reading: Reading) -> list[str]:
    """The columns that a run looks at. The others may be far larger."""
    present = set(map(folded, names))
    for name in reading.needed:
        if present.isdisjoint(roots(folded(name))) and not (name == "prompt" and "request" in names):
            raise BulkError(f"{path}: no column {name!r}; {missing_fix(name, names)}")
    used = (*reading.needed, *reading.optional, *KEY_FIELDS, "request", "fingerprint", "task_id")
    wanted = {root for name in used for root in roots(folded(name))}
    return [name for name in names if folded(name) in wanted or name.startswith("error")]
