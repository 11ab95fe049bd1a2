"""How many bytes of messages a worker may hold."""

import ctypes
from contextlib import suppress
from pathlib import Path

# A worker with 500 calls in flight and scikit-learn loaded, and room to take in one large message.
_OWN_BYTES = 550_000_000
# A request is in memory as text, and again as the bytes that are sent. The third time is a margin.
_COPIES = 3
_M_MMAP_THRESHOLD = -3


def message_bytes(request_memory_mb: int, root: Path = Path("/")) -> int:
    """However little that is, a worker that holds nothing takes one large request."""
    allowed = [request_memory_mb * 10**6, *(limit - _OWN_BYTES for limit in _container_limits(root))]
    return max(min(allowed) // _COPIES, 10)


def return_large_blocks() -> None:
    """Left alone, glibc keeps the large blocks that each thread has freed, which can double what the worker holds."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 512 * 1024)


def _container_limits(root: Path) -> list[int]:
    """The memory limits of this process's control group and of those above it, in either version of cgroups."""
    limits = []
    with suppress(OSError):
        for entry in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = entry.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                folder, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
                for group in (Path(path), *Path(path).parents):
                    with suppress(OSError, ValueError):
                        limits.append(
                            int((root / "sys/fs/cgroup" / folder / group.relative_to("/") / name).read_text())
                        )
    return limits
