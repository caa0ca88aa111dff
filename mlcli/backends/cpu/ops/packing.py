"""Cache blocking and packing of the operands of a GEMM.

B (k, n) is split into blocks of about KC × NC that fit L2. Each block is stored as panels of shape
(⌈NC / NR⌉, KC, NR), which the micro-kernel reads row by row. KC is at most `MAX_KC`, and KC · NC is about
`L2_BLOCK_FLOATS`. A batched B has one more leading axis.

A is read in place, unless its strides use the caches badly and it is reused often enough to pay for a row-major copy.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlcli.backends.cpu.jit.kernel import KernelCall
from mlcli.backends.cpu.jit.target import CACHE_LINE_BYTES, HAS_AVX512, L2_BLOCK_FLOATS, LANES
from mlcli.backends.cpu.kernels.gemm import MAX_NR_VECTORS, MicroTile, pack_panels
from mlcli.backends.cpu.ops.elementwise import plan_copy
from mlcli.backends.cpu.ops.strides import has_contiguous_rows
from mlcli.backends.cpu.runtime.partition import get_length, partition_range, split_into_blocks
from mlcli.backends.cpu.runtime.runtime import Allocator, CpuRuntime
from mlcli.utils.shapes import get_element_strides

MAX_KC = 512
MAX_PACKED_A_ROWS = 512  # B is packed again for each block of so many rows

_CACHE_LINE_FLOATS = CACHE_LINE_BYTES // 4
_SMALL_KC = 8  # the associativity of L1: this many rows stay in it whatever their stride, so they need no packing
_STRIDED_A_KC = 96
_MIN_SIZE_FOR_PACKING_A = 33
_L1_ALIASING_STRIDE = 256  # in floats; rows so far apart use at most 4 of the 64 sets of L1
_L2_ALIASING_STRIDE = 2048  # rows of KC floats so far apart use a quarter of the sets of L2
MIN_M_FOR_PACKING = 16  # with fewer rows of A, packing B costs more than it saves
_PACKED_FLOATS_PER_CYCLE = 4


class CacheBlock(NamedTuple):
    """The block B[k_range, n_range], whose panels are NR = nr_vectors · LANES columns wide."""

    k_range: slice
    n_range: slice
    nr_vectors: int


class PackedBlock(NamedTuple):
    block: CacheBlock
    panels: np.ndarray  # ([batch,] panel count, KC, NR)


PackedMatrix = list[PackedBlock]


@functools.lru_cache(maxsize=1024)
def choose_cache_blocks(
    k: int, n: int, use_bf16: bool = False, skinny_m: int | None = None, has_strided_a: bool = False
) -> list[CacheBlock]:
    """Split a (k, n) matrix into cache blocks, ordered by n and then by k.

    Args:
        use_bf16: If True, the blocks will be converted to bf16, so they can hold twice as many values.
        skinny_m: The row count of A, if it is too low to pay for packing. Blocks are then short enough to be read in
            place.
        has_strided_a: Whether each step of k reads another cache line of A. Blocks are then short enough for those
            lines to stay in L1 for the next strip.
    """
    values_per_element = 2 if use_bf16 else 1

    vector_count = math.ceil(n / LANES)
    max_nr_vectors = 4 if skinny_m in (1, 2) else MAX_NR_VECTORS  # so few rows leave registers for a wider tile
    panel_count = math.ceil(vector_count / max_nr_vectors)
    nr_vectors = math.ceil(vector_count / panel_count)  # balanced: 5 vectors are split 3 + 2, not 4 + 1
    nr = nr_vectors * LANES

    if skinny_m:
        max_kc = _SMALL_KC
    elif has_strided_a and not HAS_AVX512:
        max_kc = _STRIDED_A_KC
    else:
        max_kc = MAX_KC * values_per_element
    k_ranges = split_into_blocks(slice(0, k), max_kc)
    kc = get_length(k_ranges[0])
    nc = max(1, L2_BLOCK_FLOATS * values_per_element // (kc * nr)) * nr

    # The columns from `edge_start` do not fill a panel, so they get a micro-tile of another width.
    edge_vectors = vector_count % nr_vectors
    if nr_vectors == 2 and edge_vectors == 1:  # a tile of 1 vector is bound by loads, and one of 3 fits 16 registers
        edge_vectors = 3
    edge_start = min(n, (vector_count - edge_vectors) * LANES)
    blocks = []
    if edge_start > 0:
        for n_range in split_into_blocks(slice(0, edge_start), nc, alignment=nr):
            blocks += [CacheBlock(k_range, n_range, nr_vectors) for k_range in k_ranges]
    if edge_start < n:
        blocks += [CacheBlock(k_range, slice(edge_start, n), edge_vectors) for k_range in k_ranges]
    return blocks


def view_as_packed(b: np.ndarray, n: int, has_strided_a: bool = False) -> PackedMatrix:
    """View the first `n` columns of `b` as panels, without a copy. Its rows must be contiguous and vector-padded."""
    packed = []
    for block in choose_cache_blocks(b.shape[-2], n, has_strided_a=has_strided_a):
        source = b[..., block.k_range, block.n_range.start :]
        packed.append(PackedBlock(block, _view_as_panels(source, get_length(block.n_range), block.nr_vectors)))
    return packed


def plan_pack_block(
    allocate: Allocator, source: np.ndarray, nr_vectors: int, m: int = MIN_M_FOR_PACKING
) -> tuple[np.ndarray, list[KernelCall]]:
    """Return the panels of one block ([batch,] KC, NC) for a GEMM with `m` rows, and the calls that fill them.

    The panels are a view of `source` if a copy would not be faster. In a copy, the columns beyond NC are uninitialized;
    the kernel never stores their results.
    """
    *batch_shape, kc, nc = source.shape
    nr = nr_vectors * LANES
    can_view = has_contiguous_rows(source) and nc % LANES == 0
    is_compact = source.strides[-2] <= 2 * nr * source.itemsize or kc <= _SMALL_KC
    if can_view and (m < MIN_M_FOR_PACKING or is_compact):
        return _view_as_panels(source, nc, nr_vectors), []

    panels = allocate((*batch_shape, math.ceil(nc / nr), kc, nr), range(source.ndim + 1)).view(source.dtype)
    full_panel_count, edge_width = divmod(nc, nr)
    edge_start = full_panel_count * nr
    calls = []
    if full_panel_count:
        calls += _plan_pack_panels(source[..., :edge_start], panels[..., :full_panel_count, :, :])
    if edge_width:
        calls += plan_copy(source[..., edge_start:], panels[..., full_panel_count, :, :edge_width])
    return panels, calls


def _plan_pack_panels(source: np.ndarray, panels: np.ndarray) -> list[KernelCall]:
    """Plan the copy of `source` ([batch,] KC, panel count · NR) into `panels`."""
    *batch_shape, panel_count, kc, nr = panels.shape
    nr_vectors = nr // LANES
    # A general copy fills one panel after another, which is slow if a panel's row is only a cache line of the source.
    if HAS_AVX512 or math.prod(batch_shape) > 1 or not has_contiguous_rows(source):
        return plan_copy(_view_as_panels(source, panel_count * nr, nr_vectors), panels)
    tile = MicroTile(mr=1, nr_vectors=nr_vectors)
    return [pack_panels(tile, source, get_element_strides(source)[-2], panels, panel_count, kc)]


def is_strided_along_k(a: np.ndarray) -> bool:
    return abs(get_element_strides(a)[-1]) > _CACHE_LINE_FLOATS


def should_pack_a(a: np.ndarray, n: int) -> bool:
    """Return whether to pack `a` (batch, m, k) for a GEMM with `n` columns.

    If each step of k reads another cache line, a strip of A does not stay in L1 between panels of B. A stride that is
    a multiple of a large power of two is worse, because it uses only a few cache sets. With AVX-512, panels are four
    times as wide, so A is reread a quarter as often.
    """
    batch_size, m, k = a.shape[-3:]
    if HAS_AVX512 or batch_size > 1 or min(m, k) < _MIN_SIZE_FOR_PACKING_A:
        return False
    row_stride, k_stride = get_element_strides(a)[-2:]
    if is_strided_along_k(a):
        is_aliased = k_stride % _L1_ALIASING_STRIDE == 0
        return n >= (32 if is_aliased else 96)
    return row_stride % _L2_ALIASING_STRIDE == 0 and n >= 512


def plan_pack_a(allocate: Allocator, source: np.ndarray) -> tuple[np.ndarray, list[KernelCall]]:
    """Return a row-major copy of `source` (batch, MC, KC), and the calls that fill it."""
    batch_size, mc, kc = source.shape
    line_count = math.ceil(kc / _CACHE_LINE_FLOATS) | 1  # odd, so that the rows map to different cache sets
    packed = allocate((batch_size, mc, line_count * _CACHE_LINE_FLOATS), range(3))[..., :kc]
    return packed, plan_copy(source, packed)


def plan_pack_matrix(
    runtime: CpuRuntime, b: np.ndarray, thread_index: int | None = None
) -> tuple[PackedMatrix, list[KernelCall]]:
    """Return all blocks of `b` (k, n), each packed into its own buffer, and the calls that fill them."""
    allocate = functools.partial(runtime.empty, thread_index=thread_index)
    packed = []
    calls = []
    for block in choose_cache_blocks(*b.shape):
        panels, block_calls = plan_pack_block(allocate, b[block.k_range, block.n_range], block.nr_vectors)
        packed.append(PackedBlock(block, panels))
        calls += block_calls
    return packed, calls


def run_pack_constant_block(runtime: CpuRuntime, source: np.ndarray, nr_vectors: int) -> np.ndarray:
    """Return the panels of one block of weights, from the runtime's weight cache if they are in it."""

    def pack_block() -> np.ndarray:
        panels, calls = plan_pack_block(runtime.empty, source, nr_vectors)
        runtime.run(calls)
        return panels

    return runtime.memoize(("panels", nr_vectors), source, pack_block)


def run_pack_matrices(runtime: CpuRuntime, matrices: Sequence[np.ndarray]) -> list[PackedMatrix]:
    """Pack matrices that all threads will read, in one parallel phase."""
    packed_matrices = []
    calls = []
    for matrix in matrices:
        packed, matrix_calls = plan_pack_matrix(runtime, matrix)
        packed_matrices.append(packed)
        calls += matrix_calls
    cycles = sum(matrix.size for matrix in matrices) / _PACKED_FLOATS_PER_CYCLE
    thread_count = runtime.choose_thread_count(cycles, len(calls))
    runtime.run(*(calls[chunk] for chunk in partition_range(len(calls), thread_count)))
    return packed_matrices


def _view_as_panels(source: np.ndarray, n: int, nr_vectors: int) -> np.ndarray:
    """View (..., k, at least n) as (..., ⌈n / NR⌉, k, NR)."""
    nr = nr_vectors * LANES
    panel_count = math.ceil(n / nr)
    return source[..., : panel_count * nr].reshape(*source.shape[:-1], panel_count, nr).swapaxes(-2, -3)
