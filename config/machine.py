"""How much memory this process may use."""

import os
from contextlib import suppress
from pathlib import Path


def memory_bytes() -> int:
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *container_limits(Path("/"))])


def container_limits(root: Path) -> list[int]:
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
