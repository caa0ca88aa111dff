"""Winograd convolution, for square kernels of size 3 to 5 at stride 1. See `kernels/winograd.py` for the transforms.

In the Winograd domain, marked by the suffix `_hat`, each pass is a batch of 36 GEMMs, one for each point of a patch:

    y_hat (patches, F)  = x_hat (patches, C) × weight_hat (C, F)
    dweight_hat (C, F)  = x_hatᵀ × dy_hat
    dx_hat (patches, C) = dy_hat × weight_hatᵀ

The last axis of each array is padded to full vectors, so the GEMM kernel reads it without packing.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlcli.backends.cpu.jit.kernel import KernelCall
from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.kernels.winograd import OUT_OF_BOUNDS, PATCH_SIZE, TransformSpec, transform_patches
from mlcli.backends.cpu.ops.convolution.geometry import (
    BackwardPlanner,
    ConvAlgorithm,
    ConvGeometry,
    ForwardPlanner,
    TilingHints,
    round_up_to_vectors,
)
from mlcli.backends.cpu.ops.elementwise import ThreadLocalSum, run_copy
from mlcli.backends.cpu.ops.image_tiling import ImageTile, plan_gradient_init
from mlcli.backends.cpu.ops.matmul import FMA_PER_CYCLE, plan_gemm
from mlcli.backends.cpu.ops.packing import PackedBlock, PackedMatrix, choose_cache_blocks, view_as_packed
from mlcli.backends.cpu.runtime.arena import allocate_aligned
from mlcli.backends.cpu.runtime.partition import get_length, partition_range
from mlcli.backends.cpu.runtime.runtime import Allocator, CpuRuntime, ThreadScratch
from mlcli.utils.shapes import get_element_strides

_POINT_COUNT = PATCH_SIZE * PATCH_SIZE
_MIN_TILE_PATCHES = 24
_GEMM_OVERHEAD_STEPS = 8  # the cost of initializing and storing a micro-tile, in steps of k
_PATCH_TRANSFORM_CYCLES = 100  # for one vector of channels of an input or output patch
_FILTER_TRANSFORM_CYCLES = 300  # for one vector of filters, which also have to be loaded from beyond L2
_TRANSFORMED_FLOATS_PER_CYCLE = 4


def is_applicable(geometry: ConvGeometry) -> bool:
    """Return whether Winograd supports `geometry`. With groups, the channels of each must fill whole vectors."""
    window = geometry.window
    if window.kernel not in ((3, 3), (4, 4), (5, 5)) or window.stride != (1, 1):
        return False
    alignment = window.groups * LANES
    return window.groups == 1 or (geometry.in_channels % alignment == 0 and geometry.out_channels % alignment == 0)


def estimate_cycles(geometry: ConvGeometry) -> float:
    """Estimate the duration of one pass on one thread."""
    patch_count = geometry.batch_size * _count_patches(geometry, geometry.output_height)
    k = geometry.in_channels // geometry.window.groups
    in_channels = round_up_to_vectors(geometry.in_channels)
    out_channels = round_up_to_vectors(geometry.out_channels)
    gemm_cycles = _POINT_COUNT * (k + _GEMM_OVERHEAD_STEPS) * out_channels / FMA_PER_CYCLE
    transform_cycles = _PATCH_TRANSFORM_CYCLES * (in_channels + out_channels) / LANES
    filter_cycles = _FILTER_TRANSFORM_CYCLES * k * out_channels / LANES
    return patch_count * (gemm_cycles + transform_cycles) + filter_cycles


def get_tiling_hints(geometry: ConvGeometry) -> TilingHints:
    output_size = _get_patch_output_size(geometry)
    pixels_per_patch = output_size**2
    channels = round_up_to_vectors(geometry.in_channels) + round_up_to_vectors(geometry.out_channels)
    return TilingHints(
        floats_per_pixel=channels * _POINT_COUNT // pixels_per_patch,
        min_pixels=_MIN_TILE_PATCHES * pixels_per_patch,
        row_alignment=output_size * geometry.window.dilation[0],
    )


class WinogradForward(ForwardPlanner):
    def __init__(
        self, runtime: CpuRuntime, geometry: ConvGeometry, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None
    ) -> None:
        self._geometry = geometry
        self._x = x
        self._bias = bias
        out_ranges = [out_range for _, out_range in geometry.gemm_channel_ranges]
        if runtime.is_constant(weight):
            self._packed_weights = runtime.memoize(
                ("winograd", len(out_ranges)),
                weight,
                lambda: [_transform_into_panels(runtime, weight[..., out_range]) for out_range in out_ranges],
            )
        else:
            weight_hat = _transform_weight(runtime, weight)
            self._packed_weights = [
                view_as_packed(weight_hat[..., out_range.start :], get_length(out_range)) for out_range in out_ranges
            ]

    def plan_tile(self, scratch: ThreadScratch, tile: ImageTile, y: np.ndarray) -> list[KernelCall]:
        geometry = self._geometry
        x_hat, y_hat = _get_tile_buffers(scratch, geometry, tile)
        calls = _plan_input_transform(scratch, geometry, self._x, tile, x_hat, to_winograd=True)
        for (in_range, out_range), packed in zip(geometry.gemm_channel_ranges, self._packed_weights, strict=True):
            calls += plan_gemm(x_hat[..., in_range], packed, y_hat[..., out_range])
        calls += _plan_output_transform(scratch, geometry, y, y_hat, to_winograd=False, bias=self._bias)
        return calls


class WinogradBackward(BackwardPlanner):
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
        self._runtime = runtime
        self._geometry = geometry
        self._x = x
        self._dx = dx
        self._dweight = dweight
        self._dx_initial = dx_initial
        if dweight is not None:
            self._dweight_hat_sum = ThreadLocalSum(runtime, _allocate_transformed(runtime.empty, *dweight.shape[2:]))
        if dx is not None:
            # weight_hatᵀ, of shape (36, F, C / groups)
            transposed_hat = _transform_weight(runtime, run_copy(runtime, weight.mT, runtime.empty(weight.mT.shape)))
            self._packed_weights = [
                view_as_packed(transposed_hat[:, out_range], get_length(in_range))
                for in_range, out_range in geometry.gemm_channel_ranges
            ]

    def plan_tile(self, scratch: ThreadScratch, tile: ImageTile, dy: np.ndarray, is_first: bool) -> list[KernelCall]:
        geometry = self._geometry
        x_hat, dy_hat = _get_tile_buffers(scratch, geometry, tile)
        calls = _plan_output_transform(scratch, geometry, dy, dy_hat, to_winograd=True)
        if self._dweight is not None:
            dweight_hat = self._dweight_hat_sum.get_partial(scratch.thread_index)
            calls += _plan_input_transform(scratch, geometry, self._x, tile, x_hat, to_winograd=True)
            for in_range, out_range in geometry.gemm_channel_ranges:
                packed = view_as_packed(dy_hat[..., out_range.start :], get_length(out_range))
                group_x_hat = x_hat[..., in_range]
                calls += plan_gemm(group_x_hat.mT, packed, dweight_hat[..., out_range], accumulate=not is_first)
        if self._dx is not None:
            dx_hat = x_hat  # reuses the buffer, which the weight gradient no longer needs
            for (in_range, out_range), packed in zip(geometry.gemm_channel_ranges, self._packed_weights, strict=True):
                calls += plan_gemm(dy_hat[..., out_range], packed, dx_hat[..., in_range])
            if tile.rows.start == 0:
                calls += plan_gradient_init(self._dx, self._dx_initial, tile.images)
            calls += _plan_input_transform(scratch, geometry, self._dx, tile, dx_hat, to_winograd=False)
        return calls

    def reduce_weight_gradient(self) -> None:
        if self._dweight is not None:
            dweight_hat = self._dweight_hat_sum.reduce_partials()
            _run_filter_transform(self._runtime, self._dweight, dweight_hat, to_winograd=False)


ALGORITHM = ConvAlgorithm(WinogradForward, WinogradBackward, get_tiling_hints)


# The grid of patches


class _PatchAxis(NamedTuple):
    """The placement of patches along one spatial axis."""

    origin: int  # the index of the first patch's first element; negative inside the padding
    output_count: int  # the outputs that all patches cover together
    outputs_per_patch: int
    dilation: int


def _get_patch_output_size(geometry: ConvGeometry) -> int:
    """Return m of F(m × m, r × r): the outputs along each side of a patch."""
    return PATCH_SIZE + 1 - geometry.window.kernel[0]


def _get_patch_starts(output_count: int, outputs_per_patch: int, dilation: int) -> list[int]:
    """Return the first output index of each patch. With `dilation` > 1, that many patches interleave."""
    return [index for index in range(output_count) if index // dilation % outputs_per_patch == 0]


def _count_patches(geometry: ConvGeometry, row_count: int) -> int:
    """Count the patches that cover `row_count` output rows of one image."""
    output_size = _get_patch_output_size(geometry)
    row_dilation, column_dilation = geometry.window.dilation
    row_starts = _get_patch_starts(row_count, output_size, row_dilation)
    column_starts = _get_patch_starts(geometry.output_width, output_size, column_dilation)
    return len(row_starts) * len(column_starts)


@functools.lru_cache(maxsize=1024)
def _build_patch_offsets(
    axis: _PatchAxis, size: int, stride: int, image_count: int = 1, image_stride: int = 0
) -> np.ndarray:
    """Return the offset table (image_count · patches, PATCH_SIZE) along an image axis of `size` and `stride`."""
    starts = np.array(_get_patch_starts(axis.output_count, axis.outputs_per_patch, axis.dilation))
    indices = axis.origin + starts[:, None] + axis.dilation * np.arange(PATCH_SIZE)
    offsets = np.arange(image_count)[:, None, None] * image_stride + indices * stride
    is_in_bounds = (indices >= 0) & (indices < size)
    return np.where(is_in_bounds, offsets, OUT_OF_BOUNDS).reshape(-1, PATCH_SIZE)


# Buffers in the Winograd domain


def _allocate_transformed(allocate: Allocator, row_count: int, channels: int) -> np.ndarray:
    """Allocate (36, row_count, channels padded to full vectors)."""
    row_length = round_up_to_vectors(channels)
    plane_size = row_count * row_length
    plane_stride = plane_size | LANES  # an odd number of vectors, so that the 36 planes map to different cache sets
    planes = allocate((_POINT_COUNT, plane_stride), (0, 1))
    return planes[:, :plane_size].reshape(_POINT_COUNT, row_count, row_length)


@functools.lru_cache(maxsize=64)
def _get_zeros(length: int) -> np.ndarray:
    zeros = allocate_aligned(4 * length).view(np.float32)
    zeros[:] = 0
    return zeros


def _get_tile_buffers(scratch: ThreadScratch, geometry: ConvGeometry, tile: ImageTile) -> tuple[np.ndarray, np.ndarray]:
    patch_count = get_length(tile.images) * _count_patches(geometry, get_length(tile.rows))
    x_hat = _allocate_transformed(scratch.get_allocator("x_hat"), patch_count, geometry.in_channels)
    y_hat = _allocate_transformed(scratch.get_allocator("y_hat"), patch_count, geometry.out_channels)
    return x_hat, y_hat


# Transforms. With `to_winograd` they write the array in the Winograd domain, and otherwise the spatial one.


def _transform_weight(runtime: CpuRuntime, weight: np.ndarray) -> np.ndarray:
    """Transform `weight` (KH, KW, C, F) into a new array (36, C, F padded to full vectors)."""
    weight_hat = _allocate_transformed(runtime.empty, *weight.shape[2:])
    _run_filter_transform(runtime, weight, weight_hat, to_winograd=True)
    return weight_hat


def _transform_into_panels(runtime: CpuRuntime, weight: np.ndarray) -> PackedMatrix:
    """Transform `weight` (KH, KW, C, F) into contiguous panels, which are slower to write but faster to stream."""
    packed = []
    for block in choose_cache_blocks(*weight.shape[2:]):
        source = weight[:, :, block.k_range, block.n_range]
        kc, nc = source.shape[2:]
        nr = block.nr_vectors * LANES
        panels = runtime.empty((_POINT_COUNT, math.ceil(nc / nr), kc, nr))
        for panel_index, start in enumerate(range(0, nc, nr)):
            _run_filter_transform(runtime, source[..., start : start + nr], panels[:, panel_index], to_winograd=True)
        packed.append(PackedBlock(block, panels))
    return packed


def _run_filter_transform(runtime: CpuRuntime, weight: np.ndarray, weight_hat: np.ndarray, to_winograd: bool) -> None:
    spec = TransformSpec("filter", len(weight), to_winograd)
    images = weight.transpose(2, 0, 1, 3)  # (C, KH, KW, F): each input channel is an image of a single patch
    single_patch = _PatchAxis(origin=0, output_count=1, outputs_per_patch=1, dilation=1)
    thread_count = runtime.choose_thread_count(weight_hat.size / _TRANSFORMED_FLOATS_PER_CYCLE, len(images))
    phase = [
        _plan_transform(
            ThreadScratch(runtime, index), spec, images[chunk], single_patch, single_patch, weight_hat[:, chunk]
        )
        for index, chunk in enumerate(partition_range(len(images), thread_count))
    ]
    runtime.run(*phase)


def _plan_input_transform(
    scratch: ThreadScratch, geometry: ConvGeometry, x: np.ndarray, tile: ImageTile, x_hat: np.ndarray, to_winograd: bool
) -> list[KernelCall]:
    """`x` is the whole batch, without padding: the offset tables mark the padding as out of bounds."""
    top, _, left, _ = geometry.window.padding
    row_dilation, column_dilation = geometry.window.dilation
    output_size = _get_patch_output_size(geometry)
    row_axis = _PatchAxis(tile.rows.start - top, get_length(tile.rows), output_size, row_dilation)
    column_axis = _PatchAxis(-left, geometry.output_width, output_size, column_dilation)
    spec = TransformSpec("input", PATCH_SIZE, to_winograd, accumulate=not to_winograd)
    return _plan_transform(scratch, spec, x[tile.images], row_axis, column_axis, x_hat)


def _plan_output_transform(
    scratch: ThreadScratch,
    geometry: ConvGeometry,
    y: np.ndarray,
    y_hat: np.ndarray,
    to_winograd: bool,
    bias: np.ndarray | None = None,
) -> list[KernelCall]:
    """`y` is one tile: (images, rows, OW, at least F)."""
    _, height, width, _ = y.shape
    row_dilation, column_dilation = geometry.window.dilation
    output_size = _get_patch_output_size(geometry)
    row_axis = _PatchAxis(0, height, output_size, row_dilation)
    column_axis = _PatchAxis(0, width, output_size, column_dilation)
    spec = TransformSpec("output", output_size, to_winograd, add_bias=bias is not None)
    return _plan_transform(scratch, spec, y[..., : geometry.out_channels], row_axis, column_axis, y_hat, bias)


def _plan_transform(
    scratch: ThreadScratch,
    spec: TransformSpec,
    images: np.ndarray,
    row_axis: _PatchAxis,
    column_axis: _PatchAxis,
    transformed: np.ndarray,
    bias: np.ndarray | None = None,
) -> list[KernelCall]:
    image_count, height, width, channels = images.shape
    image_stride, row_stride, column_stride, _ = get_element_strides(images)
    point_stride, patch_stride, _ = get_element_strides(transformed)
    # The images are stacked vertically into one grid of patches.
    row_offsets = _build_patch_offsets(row_axis, height, row_stride, image_count, image_stride)
    column_offsets = _build_patch_offsets(column_axis, width, column_stride)
    if bias is None:
        bias = transformed  # a placeholder that the kernel does not read
    row_length = (width - 1) * column_stride + LANES
    spare_row = _get_zeros(row_length) if spec.to_winograd else scratch.get_buffer("discarded_row", (row_length,))
    call = transform_patches(
        replace(spec, has_partial_vector=channels % LANES != 0),
        images, row_offsets, column_offsets, spare_row,
        transformed, patch_stride, point_stride,
        bias,
        len(row_offsets), len(column_offsets), channels,
    )  # fmt: skip
    return [call]
