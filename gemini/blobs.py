"""Keeping large inline media out of the SDK's hands, since it would decode, encode and serialise a copy of each.

A short marker takes the place of each blob while the SDK works. The blob is written to the socket a slice at a time.
"""

import base64
import io
import re
import secrets
import string
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx2

# The base64 text of each blob, by its marker.
Blobs = dict[str, str]

_SLICE = 65_536
_ALPHABET = f"{string.ascii_letters}{string.digits}+/-_".encode()
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_INLINE = ("inline_data", "inlineData")
# Below these the names are the user's own.
_FREE_FORM = ("args", "response")


def lift(value: Any, blobs: Blobs, field: object = None) -> Any:
    """A copy with markers, which are valid base64 themselves. The blobs are added to `blobs`."""
    if isinstance(value, list):
        return [lift(item, blobs) for item in value]
    if not isinstance(value, dict) or field in _FREE_FORM:
        return value
    if field in _INLINE and _is_large_base64(value.get("data")):
        marker = base64.urlsafe_b64encode(secrets.token_bytes(18)).decode()
        blobs[marker] = value["data"]
        return value | {"data": marker}
    return {name: lift(item, blobs, name) for name, item in value.items()}


def restore(value: Any, blobs: Blobs) -> Any:
    if not blobs:
        return value
    if isinstance(value, list):
        return [restore(item, blobs) for item in value]
    if isinstance(value, dict):
        return {name: restore(item, blobs) for name, item in value.items()}
    return blobs.get(value, value) if isinstance(value, str) else value


def decoded_slices(data: str) -> Iterator[bytes]:
    """Decoding it whole would make three copies. It ends early at bad base64, which is the provider's to judge."""
    with suppress(ValueError):
        for start in range(0, len(data), _SLICE):
            yield base64.urlsafe_b64decode(data[start : start + _SLICE])


def decoded(data: str) -> bytes:
    file = io.BytesIO()
    file.writelines(decoded_slices(data))
    return file.getvalue()


class BodyWithBlobs(httpx2.SyncByteStream):
    """A JSON body with its markers filled in. It can be read again, as a redirect needs."""

    def __init__(self, body: bytes, blobs: Blobs) -> None:
        pieces = re.split(f"({'|'.join(map(re.escape, blobs))})".encode(), body)
        self._pieces: list[bytes | str] = [
            blobs[piece.decode()] if index % 2 else piece for index, piece in enumerate(pieces)
        ]
        self.length = sum(map(len, self._pieces))

    def __iter__(self) -> Iterator[bytes]:
        for piece in self._pieces:
            if isinstance(piece, bytes):
                yield piece
            else:
                for start in range(0, len(piece), _SLICE):
                    yield piece[start : start + _SLICE].encode().translate(_URL_SAFE)


def _is_large_base64(data: object) -> bool:
    """Anything else is left for the SDK to convert or refuse."""
    if not isinstance(data, str) or len(data) < _SLICE or len(data) % 4 or not data.isascii():
        return False
    end = len(data) - data.endswith("=") - data.endswith("==")
    slices = (data[start : min(start + _SLICE, end)] for start in range(0, end, _SLICE))
    return not any(piece.encode().translate(None, _ALPHABET) for piece in slices)
