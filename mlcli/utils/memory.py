"""Rejecting work that cannot fit in memory, before anything is allocated."""

import functools

import psutil

from mlcli.errors import InputError, Location
from mlcli.utils import cgroups


@functools.cache
def get_total_memory() -> int:
    """Return the physical memory in bytes, or the container's memory quota if that is smaller."""
    return int(min(psutil.virtual_memory().total, cgroups.read_memory_quota()))


def require_memory(byte_count: int, subject: str, hint: str, location: Location | None = None) -> None:
    """Raise an InputError that starts with `subject` and ends with `hint` if `byte_count` exceeds the total memory."""
    if byte_count <= get_total_memory():
        return
    required = f"{byte_count / 1e9:,.1f} GB" if byte_count < 10**18 else "over a billion GB"
    available = f"{get_total_memory() / 1e9:,.1f} GB"
    raise InputError(f"{subject} needs {required} of memory, and this machine has {available}. {hint}", location)
