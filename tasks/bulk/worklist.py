"""The input set against the output: which rows are done, which are bad, and which are left to send.

Both are indexed in a temporary database on disk, so memory does not grow with their length.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tokenpace.tasks.bulk.job import BulkError, Job
from tokenpace.tasks.bulk.journal import Note
from tokenpace.tasks.bulk.output import Entry, Output
from tokenpace.tasks.bulk.source import Row, Source

_TABLES = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -24000;
    CREATE TABLE rows (line INTEGER PRIMARY KEY, key TEXT, fingerprint, size_bytes, keyless, problem, todo DEFAULT 0);
    CREATE TABLE lines (
        key TEXT PRIMARY KEY, offset, fingerprint, task_id, failed, cost_usd, generated, input_tokens
    ) WITHOUT ROWID;
"""
# Equal rows without keys are numbered. Of rows with one key, the one that the output answers keeps it, else the first.
_REPEATS = """
    CREATE INDEX by_key ON rows (key);
    CREATE TABLE repeats AS SELECT * FROM (
        SELECT line, row_number() OVER same AS turn, first_value(line) OVER same AS first
        FROM rows LEFT JOIN lines USING (key)
        WHERE key IN (SELECT key FROM rows GROUP BY key HAVING count(*) > 1)
        WINDOW same AS (PARTITION BY key ORDER BY problem NOTNULL, rows.fingerprint IS NOT lines.fingerprint, line)
    ) WHERE turn > 1;
    UPDATE rows SET
        key = iif(keyless, key || '-' || turn, NULL),
        problem = iif(keyless, NULL, 'duplicate key ' || quote(key) || ', also on line ' || first)
    FROM repeats WHERE repeats.line = rows.line;
"""
_REPLACE = "REPLACE INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_NEXT = """
    SELECT line, key, fingerprint FROM rows WHERE line > ? AND todo AND problem ISNULL ORDER BY line LIMIT 1 OFFSET ?
"""
_ANSWERED = "FROM rows JOIN lines USING (key) WHERE problem ISNULL"
_MARK = """
    UPDATE rows SET todo = 1 WHERE key NOTNULL AND NOT EXISTS (
        SELECT 1 FROM lines WHERE lines.key = rows.key AND CASE
            WHEN lines.fingerprint = rows.fingerprint THEN NOT (failed AND :retry AND problem ISNULL)
            ELSE NOT failed AND (problem NOTNULL OR NOT :redo)
        END
    )
"""


class Problem(NamedTuple):
    """A row that could not be sent, or that failed."""

    # None for a file in a folder, which its key names.
    line: int | None
    key: str | None
    message: str

    def __str__(self) -> str:
        place = [f"line {self.line}"] * (self.line is not None) + [f"key {self.key!r}"] * (self.key is not None)
        return f"{', '.join(place)}: {self.message}"


class Worklist:
    """Raises `BulkError` if the run should not start. The counts are of the input's rows, and stay current."""

    def __init__(self, job: Job, source: Source, output: Output) -> None:
        self._job, self._source = job, source
        self._db = db = sqlite3.connect("")
        try:
            db.executescript(_TABLES)
            self._lines_written = db.executemany(_REPLACE, output.read()).rowcount
            rows = map(source.row, source.records())
            columns = ((r.line, r.key, r.fingerprint, r.size_bytes, r.keyless, _storable(r.problem)) for r in rows)
            self.rows = db.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, 0)", columns).rowcount
            db.executescript(_REPEATS)
            self._count()
        except BaseException:
            db.close()
            raise

    def _count(self) -> None:
        job, one = self._job, self._one
        (self.bad,) = one("SELECT count(problem) FROM rows")
        if self.rows == self.bad:
            cause = next((f"no row can be sent; {problem}" for problem in self.problems()), "no rows")
            raise BulkError(f"{job.input}: {cause}")
        lines, self.cost_usd = one("SELECT count(*), total(cost_usd) FROM lines")
        (self.extra,) = one("SELECT count(*) FROM lines WHERE NOT EXISTS (SELECT 1 FROM rows WHERE key = lines.key)")
        if lines and self.extra == lines:
            fix = "name another output, or use the same --key and template fields as before"
            raise BulkError(f"{job.output} holds results for other keys than those of {job.input}; {fix}")
        changed, line, key = one(
            f"SELECT count(*), min(line), key {_ANSWERED} AND NOT failed AND rows.fingerprint != lines.fingerprint"
        )
        if changed and job.changed == "stop":
            raise BulkError(
                f"the prompt, model or config has changed for {changed:,} of the rows that {job.output} answers, "
                f"first for key {key!r}{'' if self._source.is_folder else f' on line {line}'}; "
                "pass --changed redo to pay for them again, or --changed keep to keep their answers"
            )
        self._db.execute(_MARK, {"retry": job.retry_failed, "redo": job.changed == "redo"})
        self.left, self.left_bytes = one("SELECT count(*), total(size_bytes) FROM rows WHERE todo AND problem ISNULL")
        (self.failed,) = one(f"SELECT count(*) {_ANSWERED} AND failed AND NOT todo")

    @property
    def succeeded(self) -> int:
        return int(self.rows - self.bad - self.failed - self.left)

    def problem(self, line: int, key: str | None, message: str) -> Problem:
        return Problem(None if self._source.is_folder else line, key, message)

    def problems(self) -> Iterator[Problem]:
        for line, key, problem in self._db.execute("SELECT line, key, problem FROM rows WHERE problem NOTNULL"):
            yield self.problem(line, key, problem)

    def unwritten_bad_rows(self) -> Iterator[tuple[Note, str]]:
        """Those that have a key, and no line yet that says what is wrong with them."""
        query = "SELECT line, key, fingerprint, problem FROM rows WHERE todo AND problem NOTNULL"
        for line, key, fingerprint, problem in self._db.execute(query):
            yield Note("", key, fingerprint, line, 0, ""), problem

    def rows_to_send(self, every: int = 1) -> Iterator[Row | None]:
        """One pass over the input. It gives None now and then while skipping, so that the caller is not held up."""
        records, line = iter(self._source.records()), 0
        while found := self._one(_NEXT, line, every - 1):
            line, key, fingerprint = found
            for skipped, record in enumerate(records, 1):
                if record.line >= line:
                    row = self._source.row(record)
                    break
                if skipped % 5000 == 0:
                    yield None
            else:
                raise self._input_changed()
            if row.fingerprint != fingerprint or not (row.keyless or row.key == key):
                raise self._input_changed()
            yield row._replace(key=key)

    def is_todo(self, line: int) -> bool:
        return bool(self._one("SELECT todo FROM rows WHERE line = ?", line)[0])

    def entry(self, key: str) -> Entry | None:
        found = self._one("SELECT * FROM lines WHERE key = ?", key)
        return Entry(*found) if found else None

    def record(self, entries: Iterable[Entry]) -> None:
        """Take in lines that were just written. One for an earlier form of its row leaves the row to be sent."""
        for entry in entries:
            earlier = self.entry(entry.key)
            self.cost_usd += entry.cost_usd - (earlier.cost_usd if earlier else 0)
            self._lines_written += self._db.execute(_REPLACE, entry).rowcount
            row = self._one("SELECT line, fingerprint, todo, problem, size_bytes FROM rows WHERE key = ?", entry.key)
            if row is None:
                self.extra += earlier is None
                continue
            line, fingerprint, todo, problem, size_bytes = row
            if problem is None:
                is_done = fingerprint == entry.fingerprint or (self._job.changed == "keep" and not entry.failed)
                self._db.execute("UPDATE rows SET todo = ? WHERE line = ?", (not is_done, line))
                self.left += (not is_done) - todo
                self.left_bytes += ((not is_done) - todo) * size_bytes
                self.failed += (is_done and entry.failed) - bool(not todo and earlier and earlier.failed)

    def generated(self) -> tuple[int, int]:
        """How many answers the output holds, and the most output and thinking tokens of any."""
        count, most = self._one("SELECT count(generated), max(generated) FROM lines")
        return count, most or 0

    def latest_answers(self, most: int) -> list[tuple[int, int]]:
        """Input and generated tokens. An answer to a request that has since changed says nothing of the new one."""
        query = f"""
            SELECT input_tokens, generated {_ANSWERED} AND generated NOTNULL AND rows.fingerprint = lines.fingerprint
            ORDER BY offset DESC LIMIT ?
        """
        return self._db.execute(query, [most]).fetchall()

    def offsets_to_keep(self) -> Iterator[int] | None:
        """None if no line of the output has been replaced."""
        if self._one("SELECT count(*) FROM lines")[0] == self._lines_written:
            return None
        return (offset for (offset,) in self._db.execute("SELECT offset FROM lines ORDER BY offset"))

    def close(self) -> None:
        self._db.close()

    def _one(self, query: str, *values: object) -> Any:
        return self._db.execute(query, values).fetchone()

    def _input_changed(self) -> BulkError:
        return BulkError(f"{self._job.input} changed during the run; run the command again to go on with it as it is")


def _storable(text: str | None) -> str | None:
    return text and text.encode(errors="backslashreplace").decode()
