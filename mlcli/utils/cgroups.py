"""The CPU and memory quotas of Linux control groups (v1 and v2), which containers and job schedulers set."""

import math
from pathlib import Path

MEMBERSHIP_FILE = Path("/proc/self/cgroup")  # lines of "hierarchy id:controllers:path"; v2 lists no controllers
CGROUP_ROOT = Path("/sys/fs/cgroup")


def read_cpu_quota() -> float:
    """Return the CPU time that this process may use, in cores. It is infinite if there is no quota."""
    quotas = [math.inf]
    for directory in _list_cgroup_directories("cpu"):
        v1_values = _read_limits(directory / "cpu.cfs_quota_us") + _read_limits(directory / "cpu.cfs_period_us")
        match _read_limits(directory / "cpu.max") or v1_values:
            case [quota, period]:
                quotas.append(quota / period)
    return min(quotas)


def read_memory_quota() -> float:
    """Return the memory that this process may use, in bytes. It is infinite if there is no quota."""
    quotas = [math.inf]
    for directory in _list_cgroup_directories("memory"):
        quotas += _read_limits(directory / "memory.max") + _read_limits(directory / "memory.limit_in_bytes")
    return min(quotas)


def _list_cgroup_directories(controller: str) -> list[Path]:
    """Return the directories of this process's cgroup and of its ancestors, whose quotas all apply.

    Some may not exist, because a container mounts its own cgroup as the root.
    """
    directories = []
    for line in _read_optional_file(MEMBERSHIP_FILE).splitlines():
        _, controllers, absolute_path = line.split(":", maxsplit=2)
        if not controllers or controller in controllers.split(","):
            mount_point = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            path = Path(absolute_path.lstrip("/"))
            directories += [mount_point / ancestor for ancestor in (path, *path.parents)]
    return directories


def _read_limits(path: Path) -> list[float]:
    """Return the numbers in a control file. "max" (v2) and -1 (v1) mean unlimited."""
    return [math.inf if word in ("max", "-1") else int(word) for word in _read_optional_file(path).split()]


def _read_optional_file(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:
        return ""
