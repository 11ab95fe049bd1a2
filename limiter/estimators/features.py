"""What the input estimator needs to know about a request."""

import string
from collections.abc import Sequence
from typing import NamedTuple

from tokenpace.limiter.estimators.language import detect, primary_tag

_MARKS = (string.digits + string.punctuation + string.ascii_uppercase).encode()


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
    unsized: bool
    # The name of content that the provider keeps and adds to the request.
    cache: str | None = None
    # The length of the signatures that stand for hidden input.
    signature_bytes: int = 0

    @property
    def is_text_only(self) -> bool:
        return not (self.media_tokens or self.hidden or self.unsized or self.cache)


def measure(
    texts: Sequence[str],
    *,
    language: str | None = None,
    media_tokens: int = 0,
    hidden: bool = False,
    unsized: bool = False,
    cache: str | None = None,
) -> Features:
    """`hidden` says that the provider counts earlier output too; `unsized`, that `media_tokens` is a guess."""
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
