"""Software prefetching: while the GEMMs of one block compute, they load the operands of the next block into L2."""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from mlcli.backends.cpu.jit.kernel import KernelCall
from mlcli.backends.cpu.jit.target import L2_BLOCK_FLOATS
from mlcli.backends.cpu.kernels.prefetcher import PREFETCH_SPAN_BYTES
from mlcli.utils.shapes import Shape

_MAX_SPAN_COUNT = 2 * 4 * L2_BLOCK_FLOATS // PREFETCH_SPAN_BYTES  # more than half of L2 would evict data in use


def attach_prefetches(calls: Sequence[KernelCall], arrays: Iterable[np.ndarray]) -> None:
    """Distribute the prefetching of `arrays` over those `calls` that can prefetch, in proportion to their duration."""
    prefetching_calls = [call for call in calls if call.prefetch_cycles]
    address_tables = [
        array.ctypes.data + _compute_span_offsets(array.shape, array.strides, array.itemsize) for array in arrays
    ]
    if not (prefetching_calls and address_tables):
        return
    addresses = np.concatenate(address_tables)[:_MAX_SPAN_COUNT]
    total_cycles = sum(call.prefetch_cycles for call in prefetching_calls)
    elapsed_cycles = 0
    start = 0
    for call in prefetching_calls:
        elapsed_cycles += call.prefetch_cycles
        stop = len(addresses) * elapsed_cycles // total_cycles
        call.set_prefetch_addresses(addresses[start:stop])
        start = stop


@functools.lru_cache(maxsize=1024)
def _compute_span_offsets(shape: Shape, byte_strides: Shape, itemsize: int) -> np.ndarray:
    """Return the byte offsets of the prefetch spans that cover a view, or none if its contiguous runs are too short."""
    axes = sorted((stride, size) for size, stride in zip(shape, byte_strides, strict=True) if size > 1 and stride)
    # Merge the innermost axes into one contiguous run.
    run_bytes = itemsize
    while axes and axes[0][0] <= run_bytes:
        stride, size = axes.pop(0)
        run_bytes += stride * (size - 1)
    if axes and run_bytes < PREFETCH_SPAN_BYTES // 2:
        return np.zeros(0, np.int64)
    offsets = np.arange(0, run_bytes, PREFETCH_SPAN_BYTES, dtype=np.int64)
    for stride, size in axes:
        covered_size = min(size, math.ceil(_MAX_SPAN_COUNT / len(offsets)))
        offsets = np.add.outer(np.arange(covered_size, dtype=np.int64) * stride, offsets).ravel()
    return offsets
