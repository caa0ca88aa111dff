"""Depthwise convolution of channels-last images, vectorized over channels.

    y[i, j] = epilogue(Σ weight[p, q] · x[i · stride + p · dilation - top, j · stride + q · dilation - left])

A tile of adjacent pixels of one output row stays in registers, and each vector of x is loaded once for all the taps of
a kernel row that use it. Padding is implicit: rows outside x are skipped, and columns outside x read a zero vector.
The weight gradient has the same products, but sums them into the weights instead of into y.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from mlcli.backends.codegen.llvm_emitter import F32, I64, Value, emit_program
from mlcli.backends.codegen.tracer import Program
from mlcli.backends.cpu.jit import vectors
from mlcli.backends.cpu.jit.kernel import Kernel
from mlcli.backends.cpu.jit.language import Pointer, Specialization, intrinsic
from mlcli.backends.cpu.jit.target import LANES, VECTOR_REGISTER_COUNT
from mlcli.backends.cpu.jit.vectors import ZERO_VECTOR, offset_pointer
from mlcli.backends.cpu.kernels.prefetcher import create_prefetcher, run_prefetch_point

MAX_TILE_WIDTH = VECTOR_REGISTER_COUNT // 2
MAX_TAP_COUNT = 7  # the weights of these taps, a vector of x and the tile must fit the registers

TileIndex = tuple[int, int, int, int]  # (image, row, column, channel) of a tile's first element in y


@dataclass(frozen=True)
class DepthwiseSpec(Specialization):
    """The compile-time parameters of `convolve_depthwise`. `stride` and `dilation` are the horizontal ones.

    Attributes:
        tile_width: The pixels in a tile. It divides the width of y.
        tap_count: The taps that are unrolled. It divides `kernel_width`.
        edge_columns: Those columns of a tile's input that may be padding, counted from the tile's first column.
        has_partial_vector: Whether the channel count is not a multiple of `LANES`.
        reads_y: If True, a tile starts with the values of y instead of zeros.
        epilogue: A function of the sum and of per-channel operands. If None, the kernel adds the weight gradient to
            `weight`, and `y` is the output gradient.
    """

    tile_width: int
    kernel_width: int
    tap_count: int
    stride: int
    dilation: int
    edge_columns: tuple[int, ...]
    has_partial_vector: bool
    reads_y: bool
    epilogue: Program | None


class DepthwiseLayout(NamedTuple):
    """The int64 table `layout`. The strides of arrays are in elements, and `top` and `left` may be negative."""

    x_image_stride: int
    x_row_stride: int
    x_column_stride: int
    y_image_stride: int
    y_row_stride: int
    y_column_stride: int
    weight_row_stride: int
    weight_column_stride: int
    x_height: int
    x_width: int
    top: int
    left: int
    vertical_stride: int
    vertical_dilation: int


_LAYOUT_TYPE = ir.ArrayType(I64, len(DepthwiseLayout._fields))


@Kernel
def convolve_depthwise(
    spec: DepthwiseSpec,
    x: Pointer, weight: Pointer, y: Pointer, layout_table: Pointer,
    operand_addresses: Pointer, constants: Pointer,
    image_count: int, row_count: int, column_count: int, channels: int, kernel_height: int,
    prefetch_addresses: Pointer, prefetch_count: int,
) -> None:  # fmt: skip
    """Compute y (image_count, row_count, column_count, channels). The epilogue reads the two tables."""
    layout = _copy_layout(layout_table)
    zeros = _allocate_zero_vector()
    tile_count = image_count * row_count * (column_count // spec.tile_width) * ((channels + LANES - 1) // LANES)
    prefetcher = create_prefetcher(prefetch_addresses, prefetch_count, tile_count)
    for image in range(image_count):
        for row in range(row_count):
            for column in range(0, column_count, spec.tile_width):
                for channel in range(0, channels, LANES):
                    run_prefetch_point(prefetcher)
                    index = (image, row, column, channel)
                    lane_count = channels - channel if spec.has_partial_vector else LANES
                    tile = _load_tile(spec, y, layout, index, lane_count)
                    for p in range(kernel_height):
                        for q in range(0, spec.kernel_width, spec.tap_count):
                            _multiply_taps(spec, tile, x, weight, zeros, layout, index, p, q, lane_count)
                    _store_tile(spec, tile, y, layout, operand_addresses, constants, index, lane_count)


@intrinsic
def _copy_layout(builder: ir.IRBuilder, table: Pointer) -> Pointer:
    """Return a copy on the stack. LLVM would not hoist the loads of `table` out of a conditional block."""
    with builder.goto_entry_block():
        layout = builder.alloca(_LAYOUT_TYPE)
    builder.store(builder.load(builder.bitcast(table, layout.type)), layout)
    return builder.bitcast(layout, F32.as_pointer())


@intrinsic
def _allocate_zero_vector(builder: ir.IRBuilder) -> Pointer:
    vector = vectors.allocate_vectors(builder, 1)
    vectors.store(builder, vector, ZERO_VECTOR)
    return vectors.pin_to_register(builder, vector)  # else LLVM branches around the loads of padding, and spills


@intrinsic
def _load_tile(
    builder: ir.IRBuilder, spec: DepthwiseSpec, y: Pointer, layout: Pointer, index: TileIndex, lane_count: int
) -> Pointer:
    """Return `tile_width` vectors, which LLVM keeps in registers."""
    tile = vectors.allocate_vectors(builder, spec.tile_width)
    for j, y_pixel in enumerate(_get_y_pointers(builder, spec, y, layout, index)):
        vector = vectors.load(builder, y_pixel, lane_count) if spec.reads_y else ZERO_VECTOR
        vectors.store(builder, offset_pointer(builder, tile, j * LANES), vector)
    return tile


@intrinsic
def _multiply_taps(
    builder: ir.IRBuilder, spec: DepthwiseSpec, tile: Pointer, x: Pointer, weight: Pointer, zeros: Pointer,
    layout: Pointer, index: TileIndex, p: int, q: int, lane_count: int,
) -> None:  # fmt: skip
    """Accumulate the products of the tile with taps q to q + tap_count of kernel row p."""
    fields = _load_layout(builder, layout)
    image, row, column, channel = (builder.extract_value(index, axis) for axis in range(4))
    x_row = builder.sub(_emit_dot(builder, (row, p), (fields.vertical_stride, fields.vertical_dilation)), fields.top)
    x_column = builder.sub(_emit_dot(builder, (column, q), (I64(spec.stride), I64(spec.dilation))), fields.left)

    with builder.if_then(builder.icmp_unsigned("<", x_row, fields.x_height), likely=True):  # false if negative
        weight_strides = fields.weight_row_stride, fields.weight_column_stride, I64(1)
        first_tap = offset_pointer(builder, weight, _emit_dot(builder, (p, q, channel), weight_strides))
        tap_pointers = _get_strided_pointers(builder, first_tap, fields.weight_column_stride, spec.tap_count)
        taps = [vectors.load(builder, pointer, lane_count) for pointer in tap_pointers]
        pixel_pointers = [offset_pointer(builder, tile, j * LANES) for j in range(spec.tile_width)]
        pixels = [vectors.load(builder, pointer) for pointer in pixel_pointers]

        x_strides = fields.x_image_stride, fields.x_row_stride, fields.x_column_stride, I64(1)
        x_pointer = offset_pointer(builder, x, _emit_dot(builder, (image, x_row, x_column, channel), x_strides))
        previous_offset = 0
        products_by_column = group_products(spec.tile_width, spec.tap_count, spec.stride, spec.dilation)
        for column_offset, products in products_by_column.items():
            # Advance one pointer. LLVM would precompute all the addresses, and spill them.
            distance = builder.mul(fields.x_column_stride, I64(column_offset - previous_offset))
            x_pointer = vectors.pin_to_register(builder, offset_pointer(builder, x_pointer, distance))
            previous_offset = column_offset
            source = x_pointer
            if column_offset in spec.edge_columns:
                is_inside = builder.icmp_unsigned("<", builder.add(x_column, I64(column_offset)), fields.x_width)
                source = builder.select(is_inside, x_pointer, zeros)
            x_vector = vectors.load(builder, source, lane_count)
            for j, tap in products:
                if spec.epilogue is None:
                    taps[tap] = vectors.multiply_add(builder, x_vector, pixels[j], taps[tap])
                else:
                    pixels[j] = vectors.multiply_add(builder, x_vector, taps[tap], pixels[j])

        if spec.epilogue is None:
            for pointer, vector in zip(tap_pointers, taps, strict=True):
                vectors.store(builder, pointer, vector, lane_count)
        else:
            for pointer, vector in zip(pixel_pointers, pixels, strict=True):
                vectors.store(builder, pointer, vector)


@intrinsic
def _store_tile(
    builder: ir.IRBuilder, spec: DepthwiseSpec, tile: Pointer, y: Pointer, layout: Pointer,
    operand_addresses: Pointer, constants: Pointer, index: TileIndex, lane_count: int,
) -> None:  # fmt: skip
    """y = epilogue(tile, *operands)"""
    if spec.epilogue is None:
        return
    channel = builder.extract_value(index, 3)
    operands = []
    for operand_index in range(spec.epilogue.count_leaves("input") - 1):
        operand = builder.inttoptr(vectors.load_invariant(builder, operand_addresses, operand_index), F32.as_pointer())
        operands.append(vectors.load(builder, offset_pointer(builder, operand, channel), lane_count))
    constant_count = spec.epilogue.count_leaves("constant")
    constant_values = [vectors.load_invariant(builder, constants, i) for i in range(constant_count)]
    for j, y_pixel in enumerate(_get_y_pointers(builder, spec, y, layout, index)):
        total = vectors.load(builder, offset_pointer(builder, tile, j * LANES))
        (result,) = emit_program(builder, spec.epilogue, [total, *operands], constant_values, LANES)
        vectors.store(builder, y_pixel, result, lane_count)


def group_products(tile_width: int, tap_count: int, stride: int, dilation: int) -> dict[int, list[tuple[int, int]]]:
    """Map each column of x that a tile reads, in ascending order, to the (pixel, tap) pairs that it contributes to."""
    products: dict[int, list[tuple[int, int]]] = {}
    for pixel in range(tile_width):
        for tap in range(tap_count):
            products.setdefault(pixel * stride + tap * dilation, []).append((pixel, tap))
    return dict(sorted(products.items()))


def _load_layout(builder: ir.IRBuilder, layout: Value) -> DepthwiseLayout:
    fields = builder.load(builder.bitcast(layout, _LAYOUT_TYPE.as_pointer()))
    return DepthwiseLayout(*(builder.extract_value(fields, i) for i in range(_LAYOUT_TYPE.count)))


def _get_y_pointers(builder: ir.IRBuilder, spec: DepthwiseSpec, y: Value, layout: Value, index: Value) -> list[Value]:
    fields = _load_layout(builder, layout)
    y_strides = fields.y_image_stride, fields.y_row_stride, fields.y_column_stride, I64(1)
    offset = _emit_dot(builder, [builder.extract_value(index, axis) for axis in range(4)], y_strides)
    return _get_strided_pointers(builder, offset_pointer(builder, y, offset), fields.y_column_stride, spec.tile_width)


def _get_strided_pointers(builder: ir.IRBuilder, first: Value, stride: Value, count: int) -> list[Value]:
    return [offset_pointer(builder, first, builder.mul(stride, I64(i))) for i in range(count)]


def _emit_dot(builder: ir.IRBuilder, indices: Sequence[Value], strides: Sequence[Value]) -> Value:
    """Emit Σ index · stride."""
    return functools.reduce(builder.add, map(builder.mul, indices, strides, strict=True))
