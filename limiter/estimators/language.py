"""Telling, from a small sample, which texts are likely to split into tokens alike."""

import functools
import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

# Multiples of the golden ratio cover a text evenly, yet never fall into step with lines of a fixed length.
_PLACES, _RUN_CHARS = [step * 0.6180339887498949 % 1 for step in range(96)], 4
# A second script with less of the text than this is left to the regression's byte count.
_MIXED_SHARE = 0.1
_SCRIPT_NAMES = {"hiragana": "kana", "katakana": "kana", "ideographic": "cjk", "fullwidth": "cjk", "halfwidth": "kana"}
# Letters that set a group of languages apart within its script, the most telling group first.
_VARIANTS = {
    "latin-vi": "ơưđ" + "".join(chr(code) for code in range(0x1EA1, 0x1EFA, 2) if chr(code) not in "ẹọịụ"),
    "latin-dotted": "ẹọịụṣ\u0300\u0301\u0323\u0329",
    "latin-tr": "ığş",
    "latin-extended": "ąćčďėęěįłľňőřśšťůűųźżžāēīūșț",
    "arabic-fa": "پچژگکی",
}
_VARIANT_OF = {letter: name for name, letters in _VARIANTS.items() for letter in letters}
_VARIANT_SHARE = 0.015


def primary_tag(language: str | None) -> str | None:
    """The "en" of "en-US", "en_GB" or "EN"; None for what cannot be a language's name."""
    match = re.match(r"\s*([^\W\d_]{2,16})(?![^\W_])", language or "")
    return match[1].casefold() if match else None


def detect(texts: Sequence[str]) -> str:
    """A script ("greek"), a group within one ("latin-tr"), two scripts ("cjk+latin"), "code", "json" or "numbers"."""
    sample = _sample(texts)
    scripts: dict[str, int] = {}
    signs: dict[str, int] = {}
    for char, count in Counter(sample).items():
        script, weight, sign = _classify(char)
        if script:
            scripts[script] = scripts.get(script, 0) + count * weight
        if sign:
            signs[sign] = signs.get(sign, 0) + count
    if "kana" in scripts:
        scripts["kana"] += scripts.pop("cjk", 0)
    first, *others = sorted(scripts, key=scripts.__getitem__, reverse=True) or ["latin"]
    if others and scripts[others[0]] >= _MIXED_SHARE * sum(scripts.values()):
        return "+".join(sorted([first, others[0]]))
    return _within_script(first, {sign: count / len(sample) for sign, count in signs.items()})


def _sample(texts: Sequence[str]) -> str:
    """Sample stretches of the texts as if they were joined. Joining them would copy every inline file."""
    starts = [0, *accumulate(map(len, texts))]
    if starts[-1] <= 2 * len(_PLACES) * _RUN_CHARS:
        return "".join(texts)
    firsts = [int(place * (starts[-1] - _RUN_CHARS)) for place in _PLACES]
    if len(texts) == 1:
        return "".join([texts[0][start : start + _RUN_CHARS] for start in firsts])
    runs = []
    for start in firsts:
        index, end = bisect_right(starts, start) - 1, start + _RUN_CHARS
        while starts[index] < end:
            runs.append(texts[index][max(start - starts[index], 0) : end - starts[index]])
            index += 1
    return "".join(runs)


def _within_script(script: str, shares: dict[str, float]) -> str:
    if script == "latin":
        if shares.get("quote", 0) > 0.06 and shares.get("colon", 0) > 0.01:
            return "json"
        if shares.get("digit", 0) > 0.3:
            return "numbers"
        if shares.get("operator", 0) > 0.035:
            return "code"
    variants = (name for name in _VARIANTS if name.startswith(script) and shares.get(name, 0) > _VARIANT_SHARE)
    return next(variants, script)


@functools.lru_cache(maxsize=16384)
def _classify(char: str) -> tuple[str | None, int, str | None]:
    """The character's script, its rough weight in tokens, and what else it is a sign of."""
    weight = 1 + len(char.encode(errors="surrogatepass"))
    if char.isalpha():
        word = re.split("[ -]", unicodedata.name(char, "other"))[0].lower()
        return _SCRIPT_NAMES.get(word, word), weight, _VARIANT_OF.get(char.lower())
    if unicodedata.category(char) == "So":
        return "emoji", weight, None
    if char in "{}[]()<>=;_\\/*#|&":
        return None, 0, "operator"
    return None, 0, "digit" if char.isdigit() else {'"': "quote", ":": "colon"}.get(char, _VARIANT_OF.get(char))
