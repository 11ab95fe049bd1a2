"""A deterministic token count. It is no real tokenizer, but like one it varies with script and kind of text."""

import base64
import io
import re
import string
import wave

from tokenpace.standin.errors import Json

# Tokens for each character, by the first byte of its UTF-8 form.
_LETTERS = string.ascii_lowercase.encode()
_CLASSES: list[tuple[bytes | range, float]] = [
    (_LETTERS, 0.15),
    (string.ascii_uppercase.encode(), 0.4),
    (string.digits.encode(), 1.0),
    (string.punctuation.encode() + b"\n\t", 0.8),
    (range(0xC2, 0xCE), 0.9),  # accented Latin
    (range(0xCE, 0xD5), 0.3),  # Greek, Cyrillic
    (range(0xD5, 0xE0), 0.38),  # Hebrew, Arabic
    (range(0xE0, 0xE1), 0.33),  # Indic scripts, Thai
    (range(0xE1, 0xE4), 0.55),  # Ethiopic, symbols, kana
    (range(0xE4, 0xF0), 0.7),  # Han, Hangul
    (range(0xF0, 0xF8), 1.5),  # emoji
]
_CLASS_OF_BYTE = bytes(
    next((index for index, (members, _) in enumerate(_CLASSES) if byte in members), len(_CLASSES))
    for byte in range(256)
)
_WORD_END = bytes([0, len(_CLASSES)])
_TOKENS_PER_WORD = 0.5

# The published figures for Gemini 3 and 4.
_IMAGE = {"LOW": 280, "MEDIUM": 560, "HIGH": 1120, "ULTRA_HIGH": 2240}
_DEFAULT_IMAGE, _DEFAULT_PAGE, _FRAME, _HIGH_FRAME, _AUDIO_PER_S = 1120, 560, 70, 280, 25
# Compressed media is not decoded: its length is taken from these bit rates.
_AUDIO_BYTES_PER_S, _VIDEO_BYTES_PER_S = 16_000, 125_000
_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")


def count_text(text: str) -> int:
    if not text:
        return 0
    classes = text.encode(errors="replace").translate(_CLASS_OF_BYTE)
    tokens = sum(classes.count(index) * weight for index, (_, weight) in enumerate(_CLASSES))
    return max(1, round(tokens + classes.count(_WORD_END) * _TOKENS_PER_WORD))


def count_image(resolution: str) -> int:
    return _IMAGE.get(resolution, _DEFAULT_IMAGE)


def count_media(blob: Json, resolution: str) -> tuple[str, int]:
    """The modality and tokens of inline data."""
    mime_type = blob["mimeType"]
    if mime_type.startswith("image/"):
        return "IMAGE", count_image(resolution)
    data = base64.urlsafe_b64decode(blob["data"])
    if mime_type == "application/pdf":
        return "DOCUMENT", max(1, len(_PDF_PAGE.findall(data))) * _IMAGE.get(resolution, _DEFAULT_PAGE)
    if mime_type.startswith("audio/"):
        return "AUDIO", max(1, round(_audio_s(data) * _AUDIO_PER_S))
    if mime_type.startswith("video/"):
        frame = _HIGH_FRAME if resolution == "HIGH" else _FRAME
        return "VIDEO", max(1, round(len(data) / _VIDEO_BYTES_PER_S)) * (frame + _AUDIO_PER_S)
    return "TEXT", count_text(data.decode(errors="replace"))


def _audio_s(data: bytes) -> float:
    try:
        with wave.open(io.BytesIO(data)) as sound:
            return float(sound.getnframes() / sound.getframerate())
    except (wave.Error, EOFError):
        return len(data) / _AUDIO_BYTES_PER_S
