"""The GEMM kernel behind every matmul and all three passes of a convolution. In BLIS terms, it is the macro-kernel.

    C[c_row_offsets[i] + j]  (+)=  bias[j] + Σₚ A[a_row_offsets[i] + a_k_offsets[p]] · B[p, j]

for i < m, j < n and p < k. Loop order, from the outside in:

    batch       independent GEMMs, a constant stride apart
    i, by MR    rows of C; the MR × k strip of A is reused from L1 for every panel
    j, by NR    panels of B; the k × n block of B is reused from L2 for every strip
    p           the micro-kernel: a rank-1 update of an MR × NR tile of C that stays in vector registers

MR × NR is at most 6 × 64 for full-width panels with AVX-512, and 6 × 16 or 4 × 24 with AVX2.
Narrower panels allow a larger MR. The cache blocking around this kernel is in `ops/matmul.py` and `ops/packing.py`.

Operand layouts:

    A   Any layout. It is addressed through two offset tables, so it can be a matrix, its transpose, or the patches
        of an image (implicit im2col).
    B   Panels of shape (⌈n / NR⌉, k, NR) with contiguous rows. Full vectors are always read, even beyond column n.
    C   Contiguous rows, addressed through an offset table. With `accumulate`, rows may overlap.

If A and B are uint32, each element is a pair of bf16 values and k counts pairs.
"""

import functools
import math
from dataclasses import dataclass, replace

from llvmlite import ir

from mlcli.backends.codegen.llvm_emitter import I64, Value
from mlcli.backends.cpu.jit import vectors
from mlcli.backends.cpu.jit.control_flow import Variable, loop_until
from mlcli.backends.cpu.jit.kernel import Kernel
from mlcli.backends.cpu.jit.language import Pointer, Specialization, intrinsic
from mlcli.backends.cpu.jit.target import HAS_FMA, LANES, VECTOR_REGISTER_COUNT
from mlcli.backends.cpu.jit.vectors import I8, ZERO_VECTOR, offset_pointer
from mlcli.backends.cpu.kernels import simd
from mlcli.backends.cpu.kernels.prefetcher import create_prefetcher, emit_prefetch_point

_MAX_MR = 8  # each row of A needs a general-purpose register for its address
MAX_NR_VECTORS = VECTOR_REGISTER_COUNT // 8

_ELEMENT_BYTES = 4
_PACKING_ROW_COUNT = 8
_UNROLL = 4  # steps of p in one iteration of the micro-kernel; a power of two
_PREFETCH_INTERVAL = 64  # iterations of p between prefetch points; large bursts of prefetches stall the core


@dataclass(frozen=True)
class MicroTile(Specialization):
    """The register blocking of the micro-kernel.

    Attributes:
        mr: Rows of the tile. The last strips of a GEMM have one row less, so that no row is computed in vain.
        nr_vectors: Vectors per row of the tile, so NR = nr_vectors · LANES.
    """

    mr: int
    nr_vectors: int


@functools.cache
def choose_micro_tile(m: int, nr_vectors: int) -> MicroTile:
    """Return the tile with the largest MR for which strips of MR and MR - 1 rows add up to `m`."""
    # Besides the accumulators, registers hold a row of B, a broadcast element of A and, without FMA, their product.
    operand_registers = nr_vectors + (1 if HAS_FMA else 2)
    mr = min(_MAX_MR, (VECTOR_REGISTER_COUNT - operand_registers) // nr_vectors)
    while math.ceil(m / mr) * (mr - 1) > m:
        mr -= 1
    return MicroTile(mr, nr_vectors)


@Kernel
def gemm(
    tile: MicroTile,
    a: Pointer, a_batch_stride: int, a_row_offsets: Pointer, a_k_offsets: Pointer,
    b: Pointer, b_batch_stride: int, b_panel_stride: int, b_k_stride: int,
    c: Pointer, c_batch_stride: int, c_row_offsets: Pointer, bias: Pointer,
    batch_size: int, m: int, k: int, n: int,
    has_bias: int, accumulate: int,
    prefetch_addresses: Pointer, prefetch_count: int,
) -> None:  # fmt: skip
    """Compute `batch_size` GEMMs, and prefetch `prefetch_addresses` at an even rate for the next call.

    Only the last vector of the last panel may be partial: n must not leave a whole vector of a panel unused.
    """
    nr = tile.nr_vectors * LANES
    strip_count = (m + tile.mr - 1) // tile.mr
    short_strips_start = (m - strip_count * (tile.mr - 1)) * tile.mr
    tile_count = batch_size * strip_count * ((n + nr - 1) // nr)
    prefetch_point_count = tile_count * ((k + _PREFETCH_INTERVAL - 1) // _PREFETCH_INTERVAL)
    prefetcher = create_prefetcher(prefetch_addresses, prefetch_count, prefetch_point_count)
    for batch in range(batch_size):
        i = 0
        while i < m:
            is_short = i >= short_strips_start
            b_panel = b + batch * b_batch_stride
            j = 0
            while j < n:
                _compute_tile(
                    tile, is_short, k, n - j,
                    a + batch * a_batch_stride, a_row_offsets + i, a_k_offsets,
                    b_panel, b_k_stride,
                    c + (batch * c_batch_stride + j), c_row_offsets + i,
                    bias + j, has_bias, accumulate, prefetcher,
                )  # fmt: skip
                b_panel = b_panel + b_panel_stride
                j += nr
            i += tile.mr - is_short


@intrinsic
def _compute_tile(
    builder: ir.IRBuilder, tile: MicroTile, is_short: bool, k: int, n: int,
    a: Pointer, a_row_offsets: Pointer, a_k_offsets: Pointer,
    b: Pointer, b_k_stride: int,
    c: Pointer, c_row_offsets: Pointer,
    bias: Pointer, has_bias: int, accumulate: int, prefetcher: Pointer,
) -> None:  # fmt: skip
    """Compute one tile of C, clipped to `n` columns. It has MR - 1 rows if `is_short`."""

    def emit_tile(mr: int) -> None:
        emitter = _TileEmitter(builder, replace(tile, mr=mr), n)
        emitter.initialize(bias, has_bias)
        emitter.multiply(a, a_row_offsets, a_k_offsets, b, b_k_stride, k, prefetcher)
        with builder.if_else(builder.icmp_signed("!=", accumulate, I64(0))) as branches:
            for branch, should_accumulate in zip(branches, (True, False), strict=True):
                with branch:
                    emitter.write_back(c, c_row_offsets, should_accumulate)

    with builder.if_else(is_short) as (short_branch, full_branch):
        with short_branch:
            emit_tile(tile.mr - 1)
        with full_branch:
            emit_tile(tile.mr)


class _TileEmitter:
    """Emits the micro-kernel: the operations on one tile of (mr, nr_vectors) accumulators, clipped to `n` columns."""

    def __init__(self, builder: ir.IRBuilder, tile: MicroTile, n: Value) -> None:
        self._builder = builder
        self._tile = tile
        self._rows = [[vectors.allocate_vectors(builder, 1) for _ in range(tile.nr_vectors)] for _ in range(tile.mr)]
        # Only the last vector of a row can be partial.
        last_lane_count = builder.sub(n, I64((tile.nr_vectors - 1) * LANES))
        self._lane_counts = [None] * (tile.nr_vectors - 1) + [last_lane_count]

    def initialize(self, bias: Value, has_bias: Value) -> None:
        """Set each row to the bias, or to zero."""
        self._fill_rows([ZERO_VECTOR] * self._tile.nr_vectors)
        with self._builder.if_then(self._builder.icmp_signed("!=", has_bias, I64(0))):
            self._fill_rows(self._load_row(bias))

    def multiply(
        self,
        a: Value,
        a_row_offsets: Value,
        a_k_offsets: Value,
        b: Value,
        b_k_stride: Value,
        k: Value,
        prefetcher: Value,
    ) -> None:
        """accumulators += A · B, as an unrolled loop over p between prefetch points, and a loop for the remainder.

        A step is one load of a k offset, `nr_vectors` loads of B, `mr` broadcasts of A, the FMAs, and one addition.
        """
        builder = self._builder
        a_rows = []
        for i in range(self._tile.mr):
            a_row = offset_pointer(builder, a, vectors.load_invariant(builder, a_row_offsets, i))
            a_rows.append(vectors.pin_to_register(builder, a_row))
        # In bytes, so that B advances by an ADD: on Intel cores, a scaled LEA competes with the FMAs for a port.
        b_byte_stride = vectors.pin_to_register(builder, builder.mul(b_k_stride, I64(_ELEMENT_BYTES)))
        next_k_offset = Variable(builder, a_k_offsets)
        next_b_row = Variable(builder, b)

        def emit_steps(step_count: int) -> None:
            k_offsets = next_k_offset.get()
            for step in range(step_count):
                a_k_offset = builder.load(offset_pointer(builder, k_offsets, step))
                b_row = next_b_row.get()
                self._emit_rank_1_update([offset_pointer(builder, a_row, a_k_offset) for a_row in a_rows], b_row)
                b_row = offset_pointer(builder, builder.bitcast(b_row, I8.as_pointer()), b_byte_stride)
                next_b_row.set(vectors.pin_to_register(builder, builder.bitcast(b_row, b.type)))
            next_k_offset.set(offset_pointer(builder, k_offsets, step_count))

        unrolled_end = offset_pointer(builder, a_k_offsets, builder.and_(k, I64(-_UNROLL)))
        with loop_until(builder, next_k_offset, unrolled_end):
            emit_prefetch_point(builder, prefetcher)
            interval_end = offset_pointer(builder, next_k_offset.get(), _PREFETCH_INTERVAL)
            is_last = builder.icmp_unsigned("<", unrolled_end, interval_end)
            interval_end = builder.select(is_last, unrolled_end, interval_end)
            with loop_until(builder, next_k_offset, interval_end, is_nonempty=True):
                emit_steps(_UNROLL)
        with loop_until(builder, next_k_offset, offset_pointer(builder, a_k_offsets, k)):
            emit_steps(1)

    def write_back(self, c: Value, c_row_offsets: Value, accumulate: bool) -> None:
        """C = accumulators, or with `accumulate` C += accumulators."""
        builder = self._builder
        # Each row is stored before the next is loaded, because rows of C may overlap when accumulating.
        for i, accumulators in enumerate(self._rows):
            c_row = offset_pointer(builder, c, vectors.load_invariant(builder, c_row_offsets, i))
            results = [vectors.load(builder, accumulator) for accumulator in accumulators]
            if accumulate:
                results = list(map(builder.fadd, results, self._load_row(c_row), strict=True))
            for j, result in enumerate(results):
                vectors.store(builder, offset_pointer(builder, c_row, j * LANES), result, self._lane_counts[j])

    def _emit_rank_1_update(self, a_column: list[Value], b_row: Value) -> None:
        """accumulators += A[:, p] ⊗ B[p, :], from pointers to both."""
        builder = self._builder
        nr_vectors = self._tile.nr_vectors
        b_vectors = [vectors.load(builder, offset_pointer(builder, b_row, j * LANES)) for j in range(nr_vectors)]
        for accumulators, a_element in zip(self._rows, a_column, strict=True):
            a_vector = vectors.splat(builder, builder.load(a_element))
            for accumulator, b_vector in zip(accumulators, b_vectors, strict=True):
                updated = vectors.multiply_add(builder, a_vector, b_vector, vectors.load(builder, accumulator))
                vectors.store(builder, accumulator, updated)
            vectors.emit_scheduling_barrier(builder)

    def _fill_rows(self, row_vectors: list[Value]) -> None:
        for accumulators in self._rows:
            for accumulator, vector in zip(accumulators, row_vectors, strict=True):
                vectors.store(self._builder, accumulator, vector)

    def _load_row(self, row: Value) -> list[Value]:
        return [
            vectors.load(self._builder, offset_pointer(self._builder, row, j * LANES), lane_count)
            for j, lane_count in enumerate(self._lane_counts)
        ]


@Kernel
def pack_panels(tile: MicroTile, b: Pointer, b_k_stride: int, panels: Pointer, panel_count: int, k: int) -> None:
    """panels[panel, p, j] = b[p, panel · NR + j]. B is read a few rows at a time, which hardware prefetchers follow."""
    nr = tile.nr_vectors * LANES
    for p_start in range(0, k, _PACKING_ROW_COUNT):
        for panel in range(panel_count):
            for p in range(p_start, min(p_start + _PACKING_ROW_COUNT, k)):
                for j in range(0, nr, LANES):
                    vector = simd.load(b + (p * b_k_stride + panel * nr + j), LANES)
                    simd.store(panels + ((panel * k + p) * nr + j), vector, LANES)


@Kernel
def naive_gemm(
    a: Pointer, a_row_stride: int, a_column_stride: int,
    b: Pointer, b_row_stride: int, b_column_stride: int,
    c: Pointer, m: int, k: int, n: int,
) -> None:  # fmt: skip
    """Compute a contiguous C = A · B with three scalar loops: the baseline of `mlcli bench matmul`."""
    for i in range(m):
        for j in range(n):
            total = a[i * a_row_stride] * b[j * b_column_stride]
            for p in range(1, k):
                total += a[i * a_row_stride + p * a_column_stride] * b[p * b_row_stride + j * b_column_stride]
            c[i * n + j] = total
