"""What the input estimator needs to know about a request."""

import string
from collections.abc import Sequence
from typing import NamedTuple

from tokenpace.limiter.estimators.language import detect, primary_tag

_MARKS = (string.digits + string.punctuation + string.ascii_uppercase).encode()
# Tokens that the provider may put round one call.
_LARGEST_FRAME = 64


class Structure(NamedTuple):
    """What a request holds beside text and media. The provider counts each in a way of its own."""

    # Of the declarations, as JSON.
    function_bytes: int = 0
    schema_bytes: int = 0
    # Calls and their results in the history. Their values count as text.
    calls: int = 0
    # Signatures stand for earlier thinking. The open ones are those since the user last spoke.
    open_signature_bytes: int = 0
    past_signature_bytes: int = 0
    provider_tools: int = 0

    @property
    def largest(self) -> int:
        """The most tokens that all this can add."""
        signatures = self.open_signature_bytes + self.past_signature_bytes
        return self.function_bytes + self.schema_bytes + _LARGEST_FRAME * self.calls + signatures


class Features(NamedTuple):
    bytes: int
    chars: int
    words: int
    # Digits, punctuation and capitals, each of which tends to start a token.
    marks: int
    # The kind of text, as detected.
    kind: str
    # The caller's language with its script, such as "en:latin". Code and mixed scripts go by their kind alone.
    language: str | None
    media_tokens: int
    hidden: bool
    # How many files are of unknown size.
    unsized: int
    # The name of content that the provider keeps and adds to the request.
    cache: str | None = None
    structure: Structure = Structure()

    @property
    def has_extras(self) -> bool:
        return bool(self.media_tokens or self.hidden or self.unsized or self.cache)

    @property
    def is_text_only(self) -> bool:
        return not (self.has_extras or any(self.structure))


def measure(
    texts: Sequence[str],
    *,
    language: str | None = None,
    media_tokens: int = 0,
    hidden: bool = False,
    unsized: int = 0,
    cache: str | None = None,
) -> Features:
    """Measure a request's features.

    `hidden` says that the provider counts earlier output too; `unsized`, how many files' sizes are guesses.
    """
    size = chars = words = marks = 0
    for text in filter(None, texts):
        data = text.encode(errors="surrogatepass")
        size += len(data)
        chars += len(text)
        words += data.count(b" ") + data.count(b"\n") + 1
        marks += len(data) - len(data.translate(None, _MARKS))
    kind = detect(texts)
    tag = primary_tag(language)
    is_prose = "+" not in kind and kind not in ("code", "json", "numbers")
    key = f"{tag}:{kind.partition('-')[0]}" if tag and is_prose else None
    return Features(size, chars, words, marks, kind, key, media_tokens, hidden, unsized, cache)
