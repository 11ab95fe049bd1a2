"""How much a worker may hold: calls in flight, by its open files and its memory, and bytes of messages."""

import ctypes
import logging
import resource
from contextlib import suppress
from pathlib import Path

from tokenpace.config.machine import container_limits

logger = logging.getLogger(__name__)

# A worker with this many calls in flight and scikit-learn loaded, and room to take in one large message.
_OWN_BYTES, _OWN_CALLS = 550_000_000, 500
# What each further call takes with its TLS connection, and the share of a container's spare memory that they may have.
_CALL_BYTES, _CALLS_SHARE = 100_000, 1 / 3
# A request is in memory as text, and again as the bytes that are sent. The third time is a margin.
_COPIES = 3
# Each call has a socket. These are left for Redis, logs, and connections that are idle or closing.
_SPARE_FILES, _MOST_FILES = 128, 1_048_576
_M_MMAP_THRESHOLD = -3


def calls_in_flight(wanted: int, root: Path = Path("/")) -> int:
    """`concurrency`, lowered to fit the limit on open files and a container's memory."""
    files = _raised_file_limit(2 * wanted + _SPARE_FILES)
    limits = {"the limit on open files (ulimit -n)": max(files - _SPARE_FILES, files // 2)}
    if container := container_limits(root):
        spare_bytes = max(min(container) - _OWN_BYTES, 0)
        limits["the container's memory"] = _OWN_CALLS + int(spare_bytes * _CALLS_SHARE / _CALL_BYTES)
    cause = min(limits, key=limits.__getitem__)
    if limits[cause] < wanted:
        logger.warning("This worker takes %d calls at once, not %d, because of %s", limits[cause], wanted, cause)
    return min(wanted, limits[cause])


def message_bytes(request_memory_mb: int, calls: int = _OWN_CALLS, root: Path = Path("/")) -> int:
    """However little that is, a worker that holds nothing takes one large request."""
    own_bytes = _OWN_BYTES + max(calls - _OWN_CALLS, 0) * _CALL_BYTES
    allowed = [request_memory_mb * 10**6, *(limit - own_bytes for limit in container_limits(root))]
    return max(min(allowed) // _COPIES, 10)


def return_large_blocks() -> None:
    """Have glibc map each large block by itself.

    Otherwise it keeps the ones that are freed, which can double what the worker holds. Each TLS connection also has a
    buffer of 256 KB, of which a mapped block keeps in memory only the part that is used.
    """
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 192 * 1024)


def _raised_file_limit(wanted: int) -> int:
    """Raise the soft limit, which is usually 256 or 1,024, as far as it will go, and give the limit in force."""
    soft, hard = (
        _MOST_FILES if each == resource.RLIM_INFINITY else each for each in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    # macOS has a ceiling of its own below the hard limit.
    for files in (min(wanted, hard), 10_240):
        if soft < files <= hard:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (files, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
                return files
        elif files <= soft:
            break
    return soft
