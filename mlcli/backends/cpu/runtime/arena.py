"""Memory allocation: aligned buffers, arenas for the temporaries of captured functions, and a pool for results."""

import collections
import functools
import itertools
import math
from typing import Any

import numpy as np

from mlcli.backends.allocator import FirstFitAllocator, Lease
from mlcli.backends.cpu.jit.target import CACHE_LINE_BYTES
from mlcli.utils import memory

_PAGE_BYTES = 4096
_MIN_CHUNK_BYTES = 64 << 20  # NumPy requests huge pages for large arrays, and untouched pages use no memory

# Cache coloring: large buffers start at different lines of a page, so that they do not map to the same cache sets.
_COLORING_THRESHOLD_BYTES = 64 << 10
_color_offsets = itertools.cycle(range(0, _PAGE_BYTES, 5 * CACHE_LINE_BYTES))


def allocate_aligned(byte_count: int) -> np.ndarray:
    """Return an uninitialized uint8 array that starts on a cache line."""
    memory.require_memory(byte_count, "One step", "Lower the batch size, the kernel size or the padding.")
    color_offset = next(_color_offsets) if byte_count > _COLORING_THRESHOLD_BYTES else 0
    allocation = np.empty(byte_count + color_offset + CACHE_LINE_BYTES, np.uint8)
    start = -allocation.ctypes.data % CACHE_LINE_BYTES + color_offset
    return allocation[start : start + byte_count]


class Arena:
    """Allocates temporaries during a capture. A buffer's memory is reused as soon as its last view is dropped."""

    def __init__(self) -> None:
        self._allocator = FirstFitAllocator(allocate_aligned, _MIN_CHUNK_BYTES, growth=1)

    def allocate(self, byte_count: int) -> np.ndarray:
        reserved_bytes = math.ceil(byte_count / CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        color_offset = 0
        if byte_count > _COLORING_THRESHOLD_BYTES:
            color_offset = next(_color_offsets)
            reserved_bytes += _PAGE_BYTES
        chunk, offset, release = self._allocator.allocate(reserved_bytes)
        start = offset + color_offset
        return np.asarray(_ArrayLease(chunk[start : start + byte_count], release))

    def release_all(self) -> None:
        """Make all memory available again, including that of buffers that still have views."""
        self._allocator.release_all()


class BufferPool:
    """Allocates large results. The last two that callers dropped are reused, which avoids the cost of page faults."""

    def __init__(self) -> None:
        self._free_buffers: collections.deque[np.ndarray] = collections.deque(maxlen=2)

    def allocate(self, byte_count: int) -> np.ndarray:
        # The deque is drained rather than iterated, because a lease can end and append to it at any time.
        candidates = []
        for _ in range(len(self._free_buffers)):
            candidates.append(self._free_buffers.pop())
        buffer = next((candidate for candidate in candidates if len(candidate) == byte_count), None)
        self._free_buffers.extend(candidate for candidate in candidates if candidate is not buffer)
        if buffer is None:
            buffer = allocate_aligned(byte_count)
        return np.asarray(_ArrayLease(buffer, functools.partial(self._free_buffers.append, buffer)))


class _ArrayLease(Lease[np.ndarray]):
    """A lease that `np.asarray` can wrap."""

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self.memory.__array_interface__


def get_memory_owner(array: np.ndarray) -> object:
    """Return the object that keeps `array`'s addresses valid. A reference to it does not prevent reuse by an arena."""
    owner: Any = array
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    return get_memory_owner(owner.memory) if isinstance(owner, _ArrayLease) else owner
