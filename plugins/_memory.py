"""The memory limits of a container or a cluster's worker."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from harness import get_physical_memory

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
_process_memory_limit = math.inf


def set_memory_limit(byte_count: float) -> None:
    """Declare a limit that the operating system does not report, such as a scheduler's."""
    global _process_memory_limit
    _process_memory_limit = byte_count


def _read_cgroup_memory_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroup and its ancestors, for cgroup v1 and v2."""
    if not CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount_point = CGROUP_ROOT
            file_name = "memory.max"
        elif "memory" in controllers.split(","):
            mount_point = CGROUP_ROOT / "memory"
            file_name = "memory.limit_in_bytes"
        else:
            continue
        group_path = Path(group.lstrip("/"))
        for directory in (group_path, *group_path.parents):
            with suppress(OSError, ValueError):  # the file is absent, or contains "max"
                yield int((mount_point / directory / file_name).read_text())


def find_lowest_limit() -> float:
    """Return the lowest of the machine's, the cgroup's and the declared limit, in bytes."""
    return min(get_physical_memory(), _process_memory_limit, *_read_cgroup_memory_limits())
