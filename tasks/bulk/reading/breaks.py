"""Finding the rows of a CSV that a line break outside quotes has cut in pieces.

Short lines prove nothing, since many files leave out a row's last empty cells. So a line is taken for the rest of the
row above only if its cells fit there, and it starts as no row so far has.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tokenpace.tasks.bulk.fields import KEY_FIELDS, folded
from tokenpace.tasks.bulk.reading.header import Header
from tokenpace.tasks.bulk.reading.records import Reading, Record

_DIGIT, _SPACE = re.compile(r"\d"), re.compile(r"\s")


class _Start(NamedTuple):
    """What a line's first cell looks like."""

    is_id: bool
    is_phrase: bool
    is_lower: bool

    @classmethod
    def of(cls, row: Record) -> "_Start":
        cell = row.data[0].strip()[:100] if row.data else ""
        is_phrase = bool(_SPACE.search(cell))
        is_id = not is_phrase and bool(_DIGIT.search(cell))
        return cls(is_id, is_phrase, not is_id and cell[:1].islower())


def with_breaks_marked(header: Header, rows: Iterable[Record], reading: Reading) -> Iterator[Record]:
    """Gives a problem to each later piece of a row, and to the first if the cell that was cut is used."""
    used = {header.column(name) for name in (*reading.needed, *reading.optional)}
    fewest = max((header.column(name) or 0 for name in reading.needed), default=0) + 1
    has_key_first = folded(header.cells[0]) in KEY_FIELDS
    filled = (row for row in rows if row.line > header.line and (row.problem or any(map(str.strip, row.data))))
    starts: set[_Start] = set()
    first: Record | None = None
    is_held, width, end = False, 0, 0
    for row, following in itertools.pairwise(itertools.chain(filled, [None])):
        assert row is not None
        start, cells = _Start.of(row), row.data
        is_footnote = following is None and row.line > end + 1
        end = row.line + sum(cell.count("\n") for cell in cells)
        fits = bool(cells and cells[0].strip()) and width + len(cells) - 1 <= len(header.cells) > 1
        if first and fits and not (is_footnote or start.is_id or start in starts):
            # A first column of free text may start in any way.
            lacks_key = has_key_first or all(seen.is_id for seen in starts)
            if lacks_key or len(cells) < fewest:
                fix = "put quotes around a value that has a line break, or give each row all its cells"
                if is_held:
                    problem = f"the row seems to go on in line {row.line}; {fix}" if width - 1 in used else None
                    yield first._replace(problem=problem)
                is_held, width = False, width + len(cells) - 1
                yield row._replace(problem=f"this seems to be the rest of line {first.line}; {fix}")
                continue
        if first and is_held:
            yield first
        if row.problem:
            first = None
            yield row
        else:
            first, is_held, width = row, True, len(cells)
            starts.add(start)
    if first and is_held:
        yield first
