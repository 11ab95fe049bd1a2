"""Seeded calls with a trace's sizes and a corpus's text.

A prompt is one language's documents, joined until their real token counts reach the trace's input size. The last is
cut in proportion. The stand-in is told the sum and the product is not, so its estimates are as uncertain as on real
text. The few characters that number each prompt, to make it unique, are not counted.
"""

import csv
import itertools
import json
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenpace.standin import StandIn, count_text
from tokenpace.standin.samples import LANGUAGES, sample_size, sample_text

_COLUMNS = ("input_tokens", "output_tokens")
_MAX_TOKENS = 10_000_000
_BATCH = 1000


@dataclass(frozen=True)
class Document:
    text: str
    tokens: int


@dataclass(frozen=True)
class Call:
    prompt: str
    language: str
    input_tokens: int
    output_tokens: int


def read_trace(path: Path) -> list[tuple[int, int]]:
    """Each row's input and output tokens. Arrival times are not used: the pacer sets them."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = csv.DictReader(file)
        if missing := [name for name in _COLUMNS if name not in (rows.fieldnames or [])]:
            raise ValueError(f"{path}: no column {missing[0]}; the header must be arrival_s,input_tokens,output_tokens")
        sizes = []
        for row in rows:
            where = f"{path}, line {rows.line_num}"
            sizes.append((_count(row, "input_tokens", 1, where), _count(row, "output_tokens", 0, where)))
    if not sizes:
        raise ValueError(f"{path}: the trace has no rows")
    return sizes


def read_texts(path: Path) -> dict[str, list[Document]]:
    """Documents by language."""
    corpus: dict[str, list[Document]] = {}
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                language, document = _document(line, f"{path}, line {number}")
                corpus.setdefault(language, []).append(document)
    if not corpus:
        raise ValueError(f"{path}: the file has no documents")
    return corpus


def calls(trace: Path | None = None, texts: Path | None = None, *, seed: int = 0) -> Iterator[Call]:
    """Calls without end, in the trace's order and round again. Sizes or text that are not given are made up."""
    rng = random.Random(seed)
    sizes = itertools.cycle(read_trace(trace)) if trace else (sample_size(rng) for _ in itertools.count())
    corpus = read_texts(texts) if texts else _made_up_corpus(rng)
    return (_call(rng, corpus, f"#{seed}.{index}", *size) for index, size in enumerate(sizes))


def take_tokens(source: Iterable[Call], input_tokens: float) -> list[Call]:
    """The first calls whose inputs reach this sum."""
    taken = []
    for call in source:
        taken.append(call)
        input_tokens -= call.input_tokens
        if input_tokens <= 0:
            break
    return taken


def register(standin: StandIn, source: Iterable[Call]) -> None:
    """Tell the stand-in the true counts of a finite number of calls."""
    counts = ((call.prompt, call.input_tokens, call.output_tokens) for call in source)
    while batch := list(itertools.islice(counts, _BATCH)):
        standin.replay(batch)


def _count(row: dict[str, str | None], column: str, least: int, where: str) -> int:
    value = (row[column] or "").strip()
    if not (value.isdecimal() and least <= int(value) <= _MAX_TOKENS):
        raise ValueError(f"{where}: {column} must be a whole number from {least} to {_MAX_TOKENS:,}, not {value!r}")
    return int(value)


def _document(line: bytes, where: str) -> tuple[str, Document]:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise ValueError(f"{where}: not JSON ({error})") from error
    match record:
        case {"lang": str(language), "text": str(text), "tokens": int(tokens)} if text and tokens > 0:
            return language, Document(text, tokens)
    raise ValueError(f"{where}: expected an object with lang, text and a positive whole number of tokens")


def _made_up_corpus(rng: random.Random) -> dict[str, list[Document]]:
    texts = {language: [sample_text(rng, language, rng.randint(50, 400)) for _ in range(40)] for language in LANGUAGES}
    return {language: [Document(text, count_text(text)) for text in texts[language]] for language in texts}


def _call(rng: random.Random, corpus: dict[str, list[Document]], tag: str, inputs: int, outputs: int) -> Call:
    language = rng.choice(list(corpus))
    pieces, missing = [tag], inputs
    while missing > 0:
        document = rng.choice(corpus[language])
        pieces.append(document.text[: max(1, round(len(document.text) * missing / document.tokens))])
        missing -= document.tokens
    return Call("\n".join(pieces), language, inputs, outputs)
