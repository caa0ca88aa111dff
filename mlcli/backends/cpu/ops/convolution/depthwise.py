"""Depthwise convolution, in which each channel has its own filter. All passes use `kernels/depthwise.py`.

The input gradient is a convolution of dy with the flipped filter. At a stride of s, each of the s² interleaved phases
of dx receives only some of the taps, and is a separate convolution.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlcli.backends.base import LazyMap
from mlcli.backends.codegen.tracer import Trace, trace_function
from mlcli.backends.cpu.jit.kernel import KernelCall
from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.kernels.depthwise import (
    MAX_TAP_COUNT,
    MAX_TILE_WIDTH,
    DepthwiseLayout,
    DepthwiseSpec,
    convolve_depthwise,
    group_products,
)
from mlcli.backends.cpu.ops.convolution.geometry import (
    BackwardPlanner,
    ConvAlgorithm,
    ConvGeometry,
    ForwardPlanner,
    TilingHints,
)
from mlcli.backends.cpu.ops.elementwise import TRACED_IDENTITY, ThreadLocalSum, plan_fill
from mlcli.backends.cpu.ops.image_tiling import ImageTile, get_input_rows, plan_gradient_init
from mlcli.backends.cpu.ops.matmul import FMA_PER_CYCLE
from mlcli.backends.cpu.runtime.runtime import CpuRuntime, ThreadScratch
from mlcli.backends.window import Window
from mlcli.utils.shapes import Array, get_element_strides

_MIN_TILE_PIXELS = 64


class _Axis(NamedTuple):
    """One spatial axis of a convolution: tap t of output i reads input i · stride + t · dilation - padding."""

    stride: int
    dilation: int
    padding: int

    def start_at(self, output_index: int) -> _Axis:
        """Return the axis of the outputs from `output_index` on."""
        return self._replace(padding=self.padding - output_index * self.stride)


def get_tiling_hints(geometry: ConvGeometry) -> TilingHints:
    floats_per_pixel = geometry.in_channels * (1 + math.prod(geometry.window.stride))
    return TilingHints(floats_per_pixel, min_pixels=_MIN_TILE_PIXELS, row_alignment=1)


class DepthwiseForward(ForwardPlanner):
    def __init__(
        self, runtime: CpuRuntime, geometry: ConvGeometry, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None
    ) -> None:
        self._geometry = geometry
        self._x = x
        self._weight = weight[:, :, 0]
        self._bias = bias
        self._set_epilogue(LazyMap(lambda total: total, []))

    def fuse_epilogue(self, epilogue: LazyMap) -> bool:
        shape = (1, 1, 1, self._geometry.out_channels)
        is_per_channel = all(array.shape == shape and array.flags.c_contiguous for array in epilogue.operands)
        if is_per_channel:
            self._set_epilogue(epilogue)
        return is_per_channel

    def plan_tile(self, scratch: ThreadScratch, tile: ImageTile, y: np.ndarray) -> list[KernelCall]:
        rows, columns = _get_axes(self._geometry.window)
        x = self._x[tile.images]
        return _plan_kernel(x, self._weight, y, rows.start_at(tile.rows.start), columns, self._epilogue, self._operands)

    def _set_epilogue(self, epilogue: LazyMap) -> None:
        def apply_bias_and_epilogue(total: Array, bias: Array, *operands: Array) -> Array:
            return epilogue.function(total + bias, *operands)

        function = epilogue.function
        self._operands = list(epilogue.operands)
        if self._bias is not None:
            function = apply_bias_and_epilogue
            self._operands.insert(0, self._bias)
        self._epilogue = trace_function(function, ["float32"] * (1 + len(self._operands)))


class DepthwiseBackward(BackwardPlanner):
    def __init__(
        self,
        runtime: CpuRuntime,
        geometry: ConvGeometry,
        x: np.ndarray,
        weight: np.ndarray,
        dx: np.ndarray | None,
        dweight: np.ndarray | None,
        dx_initial: np.ndarray | None,
    ) -> None:
        self._geometry = geometry
        self._x = x
        self._weight = weight
        self._dx = dx
        self._dx_initial = dx_initial
        self._dweight_sum = None if dweight is None else ThreadLocalSum(runtime, dweight)

    def plan_tile(self, scratch: ThreadScratch, tile: ImageTile, dy: np.ndarray, is_first: bool) -> list[KernelCall]:
        rows, columns = _get_axes(self._geometry.window)
        rows = rows.start_at(tile.rows.start)
        calls = []
        if self._dweight_sum is not None:
            dweight = self._dweight_sum.get_partial(scratch.thread_index)[:, :, 0]
            if is_first:
                calls += plan_fill(dweight, 0)
            calls += _plan_kernel(self._x[tile.images], dweight, dy, rows, columns, epilogue=None, reads_y=True)
        if self._dx is not None:
            calls += self._plan_input_gradient(tile, dy, self._dx, rows, columns)
        return calls

    def reduce_weight_gradient(self) -> None:
        if self._dweight_sum is not None:
            self._dweight_sum.reduce_partials()

    def _plan_input_gradient(
        self, tile: ImageTile, dy: np.ndarray, dx: np.ndarray, rows: _Axis, columns: _Axis
    ) -> list[KernelCall]:
        """Plan the tile's contribution to `dx`. A tile of whole images overwrites it, and others add to it."""
        window = self._geometry.window
        accumulate = self._dx_initial is not None or dy.shape[1] < self._geometry.output_height
        calls = []
        if accumulate and tile.rows.start == 0:
            calls += plan_gradient_init(dx, self._dx_initial, tile.images)
        dx_rows = get_input_rows(window, tile.rows) if accumulate else slice(0, None)
        dx = dx[tile.images, dx_rows]
        rows = rows._replace(padding=rows.padding + dx_rows.start)
        for row_phase, column_phase in np.ndindex(min(rows.stride, dx.shape[1]), min(columns.stride, dx.shape[2])):
            row_taps, phase_rows = _transpose_axis(rows, window.kernel[0], row_phase)
            column_taps, phase_columns = _transpose_axis(columns, window.kernel[1], column_phase)
            weight = self._weight[row_taps, column_taps, 0]
            dx_phase = dx[:, row_phase :: rows.stride, column_phase :: columns.stride]
            if weight.size:
                calls += _plan_kernel(
                    dy, weight, dx_phase, phase_rows, phase_columns, TRACED_IDENTITY, reads_y=accumulate
                )
            elif not accumulate:
                calls += plan_fill(dx_phase, 0)
        return calls


def _get_axes(window: Window) -> tuple[_Axis, _Axis]:
    top, _, left, _ = window.padding
    return _Axis(window.stride[0], window.dilation[0], top), _Axis(window.stride[1], window.dilation[1], left)


def _transpose_axis(axis: _Axis, kernel_size: int, phase: int) -> tuple[slice, _Axis]:
    """Return the taps that reach the inputs `phase::stride`, last first, and the convolution of dy with those taps."""
    taps = [tap for tap in range(kernel_size) if (tap * axis.dilation - axis.padding) % axis.stride == phase]
    if not taps:
        return slice(0, 0), axis
    divisor = math.gcd(axis.stride, axis.dilation)
    padding = (taps[-1] * axis.dilation - axis.padding) // axis.stride
    return slice(taps[-1], None, -axis.stride // divisor), _Axis(1, axis.dilation // divisor, padding)


def _plan_kernel(
    x: np.ndarray,
    weight: np.ndarray,
    y: np.ndarray,
    rows: _Axis,
    columns: _Axis,
    epilogue: Trace | None,
    operands: Sequence[np.ndarray] = (),
    reads_y: bool = False,
) -> list[KernelCall]:
    """Plan the convolution of x (N, H, W, ≥ C) with weight (KH, KW, C) into y (N, OH, OW, ≥ C). See `DepthwiseSpec`."""
    image_count, row_count, column_count, _ = y.shape
    kernel_height, kernel_width, channels = weight.shape
    tap_count = kernel_width if kernel_width <= MAX_TAP_COUNT else 1
    operand_addresses = np.array([operand.ctypes.data for operand in operands], np.int64)
    calls = []
    for start, stop, tile_width in _split_columns(column_count):
        axis = columns.start_at(start)
        # A tile's column is never padding if it is inside x for both the first tile and tap, and the last.
        rightmost_shift = (stop - start - tile_width) * axis.stride + (kernel_width - tap_count) * axis.dilation
        inside_columns = range(axis.padding, x.shape[2] + axis.padding - rightmost_shift)
        tile_columns = group_products(tile_width, tap_count, axis.stride, axis.dilation)
        edge_columns = tuple(column for column in tile_columns if column not in inside_columns)
        spec = DepthwiseSpec(
            tile_width, kernel_width, tap_count, axis.stride, axis.dilation, edge_columns,
            has_partial_vector=channels % LANES != 0, reads_y=reads_y, epilogue=epilogue and epilogue.program,
        )  # fmt: skip
        layout = DepthwiseLayout._make((
            *get_element_strides(x)[:3], *get_element_strides(y)[:3], *get_element_strides(weight)[:2],
            *x.shape[1:3], rows.padding, axis.padding, rows.stride, rows.dilation,
        ))  # fmt: skip
        call = convolve_depthwise(
            spec, x, weight, y[:, :, start:], np.array(layout, np.int64),
            operand_addresses, (epilogue or TRACED_IDENTITY).constants,
            image_count, row_count, stop - start, channels, kernel_height,
            operand_addresses, 0,  # an empty prefetch table, which `attach_prefetches` may replace
        )  # fmt: skip
        call.arrays.extend(operands)  # `operand_addresses` points into them
        cycles = 1 + image_count * row_count * (stop - start) * weight.size // FMA_PER_CYCLE
        calls.append(call._replace(prefetch_cycles=cycles))
    return calls


def _split_columns(column_count: int) -> list[tuple[int, int, int]]:
    """Return (start, stop, tile width) of at most two ranges, whose tiles differ in width by one pixel."""
    tile_count = math.ceil(column_count / MAX_TILE_WIDTH)
    narrow_width, wide_count = divmod(column_count, tile_count)
    boundary = wide_count * (narrow_width + 1)
    narrow_range = (boundary, column_count, narrow_width)
    return [(0, boundary, narrow_width + 1), narrow_range] if wide_count else [narrow_range]


ALGORITHM = ConvAlgorithm(DepthwiseForward, DepthwiseBackward, get_tiling_hints)
