"""Batched matrix transposition, in blocks of LANES × LANES that are transposed in registers."""

from llvmlite import ir

from mlcli.backends.codegen.llvm_emitter import I64
from mlcli.backends.cpu.jit import vectors
from mlcli.backends.cpu.jit.kernel import Kernel
from mlcli.backends.cpu.jit.language import Pointer, intrinsic
from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.jit.vectors import offset_pointer


@Kernel
def transpose(
    source: Pointer, source_batch_stride: int, source_row_stride: int,
    out: Pointer, out_batch_stride: int, out_row_stride: int,
    batch_size: int, row_count: int, column_count: int,
) -> None:  # fmt: skip
    """out[batch, j, i] = source[batch, i, j], for a source of shape (batch_size, row_count, column_count).

    The last axis of both arrays is contiguous.
    """
    for batch in range(batch_size):
        for i in range(0, row_count, LANES):
            for j in range(0, column_count, LANES):
                block = source + (batch * source_batch_stride + i * source_row_stride + j)
                out_block = out + (batch * out_batch_stride + j * out_row_stride + i)
                if min(row_count - i, column_count - j) >= LANES:  # constant sizes compile to unmasked code
                    _transpose_block(block, source_row_stride, out_block, out_row_stride, LANES, LANES)
                else:
                    _transpose_block(
                        block, source_row_stride, out_block, out_row_stride, row_count - i, column_count - j
                    )


@intrinsic
def _transpose_block(
    builder: ir.IRBuilder,
    source: Pointer,
    source_row_stride: int,
    out: Pointer,
    out_row_stride: int,
    row_count: int,
    column_count: int,
) -> None:
    rows = []
    for i in range(LANES):
        offset = builder.mul(vectors.clamp_index(builder, i, row_count), source_row_stride)
        rows.append(vectors.load(builder, offset_pointer(builder, source, offset), column_count))

    # Swap the off-diagonal sub-blocks of size LANES / 2, then of LANES / 4, down to 1.
    size = LANES // 2
    while size:
        upper_lanes = [LANES + lane - size if lane & size else lane for lane in range(LANES)]
        lower_lanes = [LANES + lane if lane & size else lane + size for lane in range(LANES)]
        for i in range(LANES):
            if not i & size:
                upper_row = rows[i]
                lower_row = rows[i + size]
                rows[i] = vectors.shuffle(builder, upper_row, lower_row, upper_lanes)
                rows[i + size] = vectors.shuffle(builder, upper_row, lower_row, lower_lanes)
        size //= 2

    for j, row in enumerate(rows):
        with builder.if_then(builder.icmp_signed("<", I64(j), column_count)):
            vectors.store(builder, offset_pointer(builder, out, builder.mul(I64(j), out_row_stride)), row, row_count)
