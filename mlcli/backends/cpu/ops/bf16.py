"""Conversion of GEMM operands to bf16 pairs, each stored in a uint32.

The micro-kernel multiplies two pairs elementwise and adds both products in float32, which halves k. Any pairing along
k is valid if both operands use it. Pairing element i with element i + ⌈k / 2⌉ needs no shuffles.
"""

import math

import numpy as np

from mlcli.backends.codegen.tracer import trace_function
from mlcli.backends.cpu.jit.kernel import KernelCall
from mlcli.backends.cpu.ops.elementwise import plan_map
from mlcli.backends.cpu.runtime.runtime import Allocator
from mlcli.utils.shapes import Array, get_memory_order, index_along


def _round_to_bf16(x: Array) -> Array:
    """Return a uint32 whose upper half is `x` rounded to the nearest bf16, with ties away from zero."""
    return x.view(np.uint32) + 0x8000


_PACK_PAIR = trace_function(
    lambda low, high: (_round_to_bf16(low) >> 16) | (_round_to_bf16(high) & 0xFFFF0000), ["float32"] * 2
)
_PACK_WITH_ZERO = trace_function(lambda low: _round_to_bf16(low) >> 16, ["float32"])


def plan_to_bf16(allocate: Allocator, x: np.ndarray, axis: int) -> tuple[np.ndarray, list[KernelCall]]:
    """Pair the first half of `axis` with the second. Return the pairs and the calls that compute them."""
    half_size = math.ceil(x.shape[axis] / 2)
    return plan_bf16_pairs(allocate, x, axis, pair_count=half_size, distance=half_size)


def plan_bf16_pairs(
    allocate: Allocator, x: np.ndarray, axis: int, pair_count: int, distance: int
) -> tuple[np.ndarray, list[KernelCall]]:
    """Pair x[i] with x[i + distance] along `axis`, for i < `pair_count`. Elements out of bounds are zero."""
    axis %= x.ndim
    low = x[index_along(axis, slice(pair_count))]
    high = x[index_along(axis, slice(distance, distance + pair_count))]
    pairs = allocate(low.shape, get_memory_order(x)).view(np.uint32)
    paired = index_along(axis, slice(high.shape[axis]))
    unpaired = index_along(axis, slice(high.shape[axis], None))
    calls = plan_map(_PACK_PAIR, [low[paired], high], [pairs[paired]])
    calls += plan_map(_PACK_WITH_ZERO, [low[unpaired]], [pairs[unpaired]])
    return pairs, calls
