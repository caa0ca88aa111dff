"""The default and the limits of the thread count."""

import collections
import os
from collections.abc import Collection, Sequence
from fractions import Fraction
from pathlib import Path

import psutil

from mlcli.errors import InputError
from mlcli.utils import cgroups

MAX_THREADS = 256
CPU_DIRECTORY = Path("/sys/devices/system/cpu")
_MAX_DEFAULT_THREADS = 16  # small networks gain nothing from more


def resolve_thread_count(requested_count: int | None) -> int:
    """Validate `requested_count`. None means one thread for each available core, within the CPU quota."""
    if requested_count is None:
        return compute_default_thread_count([list_available_cores()])
    if not 1 <= requested_count <= MAX_THREADS:
        raise InputError(f"threads must be from 1 to {MAX_THREADS}, not {requested_count}.")
    return requested_count


def compute_default_thread_count(cores_by_process: Sequence[Collection[str]]) -> int:
    """Return this process's share of its cores and of the CPU quota.

    Args:
        cores_by_process: The `list_available_cores()` of each cooperating process on this host, including this one.
    """
    process_counts = collections.Counter(core for cores in cores_by_process for core in cores)
    core_share = sum(Fraction(1, process_counts[core]) for core in list_available_cores())
    quota_share = cgroups.read_cpu_quota() / len(cores_by_process)
    # Round down: threads spin, so one too many exhausts the quota, and the kernel then suspends all of them.
    return max(1, int(min(core_share, quota_share, _MAX_DEFAULT_THREADS)))


def list_available_cores() -> list[str]:
    """Return an identifier for each physical core within this process's CPU affinity."""
    try:
        # The hardware threads of a core all have the same list of siblings.
        sibling_files = [CPU_DIRECTORY / f"cpu{cpu}/topology/thread_siblings_list" for cpu in os.sched_getaffinity(0)]
        return sorted({path.read_text(encoding="ascii").strip() for path in sibling_files})
    except AttributeError, OSError:  # only Linux has the affinity call, and a sandbox may hide the topology
        logical_count = os.process_cpu_count() or 1
        physical_count = psutil.cpu_count(logical=False) or logical_count
        return [str(index) for index in range(min(logical_count, physical_count))]
