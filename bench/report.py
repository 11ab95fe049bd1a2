"""What the benchmarks share: their data arguments, and putting a table into the manual."""

import argparse
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish(name: str, markdown: str) -> None:
    """Print the result, and replace the block that carries `name`."""
    print(markdown)
    opening, closing = f"<!-- bench:{name} -->", f"<!-- /bench:{name} -->"
    pages = (page for page in DOCS.glob("*.md") if opening in page.read_text(encoding="utf-8"))
    page = next(pages, DOCS / "benchmarks.md")
    block = f"{opening}\n{markdown.strip()}\n{closing}"
    text, found = re.subn(f"{opening}.*{closing}", lambda _: block, page.read_text(encoding="utf-8"), flags=re.DOTALL)
    page.write_text(text if found else f"{text}\n{block}\n", encoding="utf-8")


def data_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--traces", type=Path, nargs="+", default=[None], help="CSV files of call sizes")
    parser.add_argument("--text", type=Path, help="JSONL of lang, text and tokens; made up if left out")
    return parser


def trace_name(trace: Path | None) -> str:
    return trace.stem if trace else "made up"
