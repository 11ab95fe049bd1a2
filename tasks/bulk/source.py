"""Turning an input's records into keyed requests."""

import base64
import hashlib
import json
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tokenpace.config import Settings
from tokenpace.gemini.batch import from_rest, snake_keys
from tokenpace.limiter.pacer.quota import check_model
from tokenpace.tasks.arguments import InferArguments, configured_name, default_model
from tokenpace.tasks.bulk import records
from tokenpace.tasks.bulk.job import BulkError, Job, read_text, unreadable
from tokenpace.tasks.bulk.records import KEY_FIELDS, Record, missing_fix
from tokenpace.tasks.bulk.template import Template, as_text
from tokenpace.tasks.json_data import Flattener

_LONGEST_KEY = 1000
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class Row(NamedTuple):
    line: int
    # None for a bad row whose key cannot be read.
    key: str | None
    # Of the model, contents and config.
    fingerprint: str
    # About what the request takes in the broker.
    size_bytes: int = 0
    contents: Any = None
    config: dict[str, Any] | None = None
    # The row had no key, so one was made from its values.
    keyless: bool = False
    problem: str | None = None


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


class Source:
    """An input that can be read several times. Skipping a record is cheap; making its `row` is not."""

    def __init__(self, job: Job, settings: Settings) -> None:
        self._job, self._path = job, job.input_path
        self._max_bytes = round(settings.max_request_mb * 1e6)
        self.model = check_model(settings, configured_name(job.model, settings) or default_model(settings))
        self.config = snake_keys(Flattener(self._max_bytes).config(job.config or {}))
        self._config_text = _canonical(self.config)
        # What every row's request has in common.
        common = {"model": self.model, "customer": job.customer, "entitlement": job.entitlement, "lane": "bulk"}
        self.common = InferArguments.build(["-"], common, settings)
        if self.config:
            # The SDK is slow to load, so only a run with a config to check pays for it.
            from tokenpace.gemini.sdk import to_wire

            to_wire(settings.gemini, self.model, "-", self.config)
        self.is_folder = self._path.is_dir()
        bare = "{text}" if self.is_folder else "{prompt}"
        self._template = Template(bare if job.template is None else job.template)
        self.records = self._folder() if self.is_folder else self._file()

    def row(self, record: Record) -> Row:
        key = None
        try:
            if record.problem:
                raise ValueError(record.problem)
            if self.is_folder:
                key = _checked_key(record.data.relative_to(self._path).as_posix())
                return self._keyed(record.line, key, self._document(record.data, key), {})
            fields = _parse(record.data) if isinstance(record.data, str) else record.data
            key = self._key(fields)
            if "request" in fields and self._job.template is None:
                contents, config = from_rest(fields["request"], self.model)
                return self._keyed(record.line, key, contents, config, [contents, config])
            values = self._values(fields)
            return self._keyed(record.line, key, self._template.render(values), {}, values)
        except (ValueError, BulkError) as error:
            return Row(record.line, key, digest(str(error)), problem=str(error))
        except RecursionError:
            return Row(record.line, key, "", problem="the row is nested too deeply")

    def _keyed(self, line: int, key: str | None, contents: Any, own: dict[str, Any], identity: Any = None) -> Row:
        config = self.config | own
        if "response_schema" in own and "response_json_schema" not in own:
            # The provider takes one schema, and the row's own wins.
            config.pop("response_json_schema", None)
        text = f"{self.model}\n{_canonical(config) if own else self._config_text}\n{_canonical(contents)}"
        made_key = key or digest(_canonical(identity))
        return Row(line, made_key, digest(text), len(text), contents, config, keyless=key is None)

    def _key(self, fields: dict[str, Any]) -> str | None:
        name = self._job.key or next((name for name in KEY_FIELDS if name in fields), None)
        if name is None:
            return None
        if name not in fields:
            raise ValueError(f"no field {name!r} for the key")
        if type(fields[name]) not in (str, int):
            raise ValueError(f"the key in {name!r} must be text or a whole number")
        return _checked_key(str(fields[name]).strip())

    def _values(self, fields: dict[str, Any]) -> dict[str, str]:
        for name in self._template.fields:
            if name not in fields:
                raise ValueError(f"no field {name!r}; {missing_fix(name, [known[:40] for known in fields][:30])}")
        if self._job.template is None and not isinstance(fields["prompt"], str | None):
            raise ValueError('"prompt" must be text; for parts or turns, use a Batch "request"')
        values = {name: as_text(fields[name]) for name in self._template.fields}
        if not any(value and not value.isspace() for value in values.values()):
            raise ValueError(f"nothing in {' or '.join(map(repr, values))}")
        return values

    def _document(self, path: Path, key: str) -> Any:
        try:
            if not path.is_file():
                raise ValueError("not an ordinary file")
            if path.stat().st_size > self._max_bytes:
                raise ValueError("the file is over max_request_mb; split it")
            document = _pdf(path) if path.suffix.lower() == ".pdf" else read_text(path)
        except OSError as error:
            raise unreadable(path, error) from None
        if isinstance(document, str) and (not document or document.isspace() or "\0" in document):
            raise ValueError("the file is empty, or neither UTF-8 text nor a PDF")
        pieces = self._template.fill({"text": document, "name": key})
        if "text" not in self._template.fields:
            pieces = [document, "\n\n", *pieces]
        parts: list[Any] = [""]
        for piece in pieces:
            if isinstance(piece, str):
                parts[-1] += piece
            else:
                parts += [piece, ""]
        if len(parts) == 1:
            return parts[0]
        kept = [{"text": part} if isinstance(part, str) else part for part in parts if part not in ("", "\n\n")]
        return [{"role": "user", "parts": kept}]

    def _folder(self) -> Callable[[], Iterable[Record]]:
        if self._job.key:
            raise BulkError("a file's key is its path in the folder; leave out --key")
        for name in set(self._template.fields) - {"text", "name"}:
            raise BulkError(f"a folder's template has no field {name!r}; {missing_fix(name, ['text', 'name'])}")
        return lambda: records.files(self._path, self._job.output_path)

    def _file(self) -> Callable[[], Iterable[Record]]:
        path, job = self._path, self._job
        if not self._template.fields:
            fix = "write one like {text}, in single braces; a template in a file goes with --template-file"
            raise BulkError(f"the template has no field, so every row would send the same prompt; {fix}")
        if not path.is_file():
            cause = "is read more than once, so save it to a file" if Path(job.input).exists() else "does not exist"
            raise BulkError(f"the input {job.input} {cause}")
        if path.suffix.lower() == ".pdf":
            raise BulkError(f"{job.input} is one document; name the folder that holds it")
        with records.open_text(path) as file:
            start = file.read(4096).lstrip()[:1]
        # JSON's escapes can make a line longer than its request.
        longest = 2 * self._max_bytes
        suffix = path.suffix.lower()
        if suffix not in (".csv", ".tsv") and start == "[":
            raise BulkError(f"{job.input} is a JSON array; write one object on each line, as `jq -c '.[]'` does")
        if suffix in (".jsonl", ".ndjson") or (suffix not in (".csv", ".tsv") and start == "{"):
            return lambda: records.lines(path, longest)
        table = records.Table(path, [*self._template.fields, *filter(None, [job.key])], longest)
        return lambda: table


def _parse(text: str) -> dict[str, Any]:
    try:
        # Files that were joined have a byte-order mark at the start of each.
        fields = json.loads(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.pos + 1}); write one UTF-8 object a line") from None
    if not isinstance(fields, dict):
        raise ValueError("not a JSON object")
    return fields


def _checked_key(key: str) -> str:
    if not 0 < len(key) <= _LONGEST_KEY:
        raise ValueError(f"the key is empty, or over {_LONGEST_KEY} characters")
    if not key.isascii() and any(unicodedata.category(character) == "Cs" for character in key):
        raise ValueError("the key is not valid Unicode")
    return key


def _pdf(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    if b"%PDF" not in data[:1024]:
        raise ValueError("the file is not a PDF")
    return {"inline_data": {"mime_type": "application/pdf", "data": base64.urlsafe_b64encode(data).decode()}}
