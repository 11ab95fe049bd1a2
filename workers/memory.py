"""How many bytes of messages a worker may hold."""

import ctypes
from contextlib import suppress
from pathlib import Path

from tokenpace.config.machine import container_limits

# A worker with 500 calls in flight and scikit-learn loaded, and room to take in one large message.
_OWN_BYTES = 550_000_000
# A request is in memory as text, and again as the bytes that are sent. The third time is a margin.
_COPIES = 3
_M_MMAP_THRESHOLD = -3


def message_bytes(request_memory_mb: int, root: Path = Path("/")) -> int:
    """However little that is, a worker that holds nothing takes one large request."""
    allowed = [request_memory_mb * 10**6, *(limit - _OWN_BYTES for limit in container_limits(root))]
    return max(min(allowed) // _COPIES, 10)


def return_large_blocks() -> None:
    """Left alone, glibc keeps the large blocks that each thread has freed, which can double what the worker holds."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 512 * 1024)
