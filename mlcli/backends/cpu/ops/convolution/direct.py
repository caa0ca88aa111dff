"""Direct convolution as an implicit GEMM. All passes multiply a strided view of the patches, with no im2col copy:

y (pixels, F)           = patches (pixels, KH · KW · C) × weight (KH · KW · C, F)
dweight                 = patchesᵀ × dy
patches of dx          += dy × weightᵀ
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from mlcli.backends.cpu.jit.kernel import KernelCall
from mlcli.backends.cpu.ops.bf16 import plan_bf16_pairs, plan_to_bf16
from mlcli.backends.cpu.ops.convolution.geometry import (
    BackwardPlanner,
    ConvAlgorithm,
    ConvGeometry,
    ForwardPlanner,
    TilingHints,
    round_up_to_vectors,
)
from mlcli.backends.cpu.ops.elementwise import ThreadLocalSum
from mlcli.backends.cpu.ops.image_tiling import (
    ImageTile,
    InputGradientAccumulator,
    get_padded_input_rows,
    plan_padded_input,
)
from mlcli.backends.cpu.ops.matmul import FMA_PER_CYCLE, plan_gemm
from mlcli.backends.cpu.ops.packing import PackedMatrix, run_pack_matrices, view_as_packed
from mlcli.backends.cpu.runtime.partition import get_length
from mlcli.backends.cpu.runtime.runtime import CpuRuntime, ThreadScratch

_MIN_TILE_PIXELS = 192
_GEMM_OVERHEAD_STEPS = 4  # the cost of initializing and storing a micro-tile, in steps of k


def estimate_cycles(geometry: ConvGeometry) -> float:
    """Estimate the duration of one pass on one thread."""
    m = geometry.batch_size * geometry.output_height * geometry.output_width
    k = math.prod(geometry.window.kernel) * geometry.in_channels // geometry.window.groups
    n = round_up_to_vectors(geometry.gemm_out_channels) * len(geometry.gemm_channel_ranges)
    return m * n * (k + _GEMM_OVERHEAD_STEPS) / FMA_PER_CYCLE


def get_tiling_hints(geometry: ConvGeometry) -> TilingHints:
    floats_per_pixel = geometry.out_channels + geometry.in_channels * math.prod(geometry.window.stride)
    return TilingHints(floats_per_pixel, _MIN_TILE_PIXELS, row_alignment=1)


class DirectForward(ForwardPlanner):
    def __init__(
        self, runtime: CpuRuntime, geometry: ConvGeometry, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None
    ) -> None:
        self._geometry = geometry
        self._x = x
        self._bias = bias
        # bf16 pairs are formed along the input channels.
        self._use_bf16 = runtime.use_bf16 and geometry.window.groups == 1 and geometry.in_channels > 1
        if self._use_bf16:
            weight = _convert_to_bf16(runtime, weight, axis=2)
        weight_matrix = weight.reshape(-1, geometry.out_channels)
        group_matrices = [weight_matrix[:, out_range] for _, out_range in geometry.gemm_channel_ranges]
        self._packed_weights = runtime.memoize(
            ("group_panels", len(group_matrices)), weight_matrix, lambda: run_pack_matrices(runtime, group_matrices)
        )

    def plan_tile(self, scratch: ThreadScratch, tile: ImageTile, y: np.ndarray) -> list[KernelCall]:
        geometry = self._geometry
        padded, calls = plan_padded_input(scratch, self._x, geometry.window, tile, pad_value=0)
        if self._use_bf16:
            padded, conversion_calls = plan_to_bf16(scratch.get_allocator("x_bf16"), padded, axis=3)
            calls += conversion_calls
        patches = geometry.window.view_patches(padded)[:, :, : geometry.output_width]  # (images, rows, OW, KH, KW, C)
        for (in_range, out_range), packed in zip(geometry.gemm_channel_ranges, self._packed_weights, strict=True):
            bias = None if self._bias is None else self._bias[out_range]
            calls += plan_gemm(patches[..., in_range], packed, y[..., out_range], bias)
        return calls


class _TapRun(NamedTuple):
    """The first tap of a run of (tap, channel) elements of a patch that is contiguous in dx. Each run is one GEMM."""

    kernel_row: int
    kernel_column: int
    group_index: int


class DirectBackward(BackwardPlanner):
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
        self._use_bf16 = runtime.use_bf16 and geometry.window.groups == 1
        self._dweight_sum = None if dweight is None else ThreadLocalSum(runtime, dweight)
        self._dx_accumulator = None
        self._packed_weights: dict[_TapRun, PackedMatrix] = {}
        if dx is not None:
            self._dx_accumulator = InputGradientAccumulator(dx, geometry.window, geometry.output_height, dx_initial)
            if self._use_bf16:
                weight = _convert_to_bf16(runtime, weight, axis=3)
            run_weights = _split_into_tap_runs(geometry, weight)
            packed_matrices = run_pack_matrices(runtime, list(run_weights.values()))
            self._packed_weights = dict(zip(run_weights, packed_matrices, strict=True))

    def plan_tile(self, scratch: ThreadScratch, tile: ImageTile, dy: np.ndarray, is_first: bool) -> list[KernelCall]:
        calls = []
        if self._dweight_sum is not None:
            dweight = self._dweight_sum.get_partial(scratch.thread_index)
            calls += self._plan_weight_gradient(scratch, tile, dy, dweight, accumulate=not is_first)
        if self._dx_accumulator is not None:
            dx_patches, setup_calls, writeback_calls = self._dx_accumulator.plan_patches(scratch, tile)
            calls += setup_calls
            calls += self._plan_input_gradient(scratch, dy, dx_patches)
            calls += writeback_calls
        return calls

    def reduce_weight_gradient(self) -> None:
        if self._dweight_sum is not None:
            self._dweight_sum.reduce_partials()

    def _plan_weight_gradient(
        self, scratch: ThreadScratch, tile: ImageTile, dy: np.ndarray, dweight: np.ndarray, accumulate: bool
    ) -> list[KernelCall]:
        """Plan dweight (KH · KW · C, F) = patchesᵀ × dy, where k runs over the pixels of the tile."""
        geometry = self._geometry
        window = geometry.window
        padded, calls = plan_padded_input(scratch, self._x, window, tile, pad_value=0)
        if self._use_bf16:  # bf16 pairs are formed from the upper and lower halves of the output rows
            dy, dy_calls = plan_to_bf16(scratch.get_allocator("dy_bf16"), dy, axis=1)
            half_height = dy.shape[1]
            padded, x_calls = plan_bf16_pairs(
                scratch.get_allocator("x_bf16"),
                padded,
                axis=1,
                pair_count=get_padded_input_rows(window, slice(0, half_height)).stop,
                distance=half_height * window.stride[0],
            )
            calls += dy_calls + x_calls
        patches = window.view_patches(padded)[:, :, : geometry.output_width]
        transposed = patches.transpose(3, 4, 5, 0, 1, 2)  # (KH, KW, C, images, rows, OW)
        dy_matrix = dy.reshape(-1, dy.shape[-1])
        for in_range, out_range in geometry.gemm_channel_ranges:
            packed_dy = view_as_packed(dy_matrix[:, out_range.start :], get_length(out_range), has_strided_a=True)
            calls += plan_gemm(transposed[:, :, in_range], packed_dy, dweight[..., out_range], accumulate=accumulate)
        return calls

    def _plan_input_gradient(self, scratch: ThreadScratch, dy: np.ndarray, dx_patches: np.ndarray) -> list[KernelCall]:
        """Plan dx_patches += dy × weightᵀ, where k runs over the output channels."""
        geometry = self._geometry
        dy = dy[..., : geometry.out_channels]
        calls: list[KernelCall] = []
        if self._use_bf16:
            dy, calls = plan_to_bf16(scratch.get_allocator("dy_bf16"), dy, axis=3)
        # The pixels are visited in column-major order. The runs of horizontal neighbors overlap, so in row-major order
        # each load of dx would stall on the previous store.
        dy = dy.swapaxes(1, 2)
        dx_patches = dx_patches[:, :, : geometry.output_width].swapaxes(1, 2)
        for run, packed in self._packed_weights.items():
            in_range, out_range = geometry.gemm_channel_ranges[run.group_index]
            first_tap = dx_patches[:, :, :, run.kernel_row, run.kernel_column, in_range]
            run_length = packed[-1].block.n_range.stop
            dx_run = as_strided(
                first_tap, (*first_tap.shape[:3], run_length), (*first_tap.strides[:3], first_tap.itemsize)
            )
            calls += plan_gemm(dy[..., out_range], packed, dx_run, accumulate=True)
        return calls


def _split_into_tap_runs(geometry: ConvGeometry, weight: np.ndarray) -> dict[_TapRun, np.ndarray]:
    """Return the B operand of each run: its part of weightᵀ, of shape (output channels, run length)."""
    window = geometry.window
    if window.groups == 1 and window.dilation[1] == 1:  # a whole kernel row, KW · C elements, is contiguous
        return {_TapRun(row, 0, 0): weight[row].reshape(-1, weight.shape[3]).T for row in range(len(weight))}
    run_weights = {}
    for row, column in np.ndindex(window.kernel):
        tap_weight = weight[row, column]  # (C / groups, F)
        for group_index, (_, out_range) in enumerate(geometry.gemm_channel_ranges):
            run = _TapRun(row, column, group_index)
            run_weights[run] = tap_weight[:, out_range].T
    return run_weights


def _convert_to_bf16(runtime: CpuRuntime, weight: np.ndarray, axis: int) -> np.ndarray:
    pairs, calls = plan_to_bf16(runtime.empty, weight, axis)
    runtime.run(calls)
    return pairs


ALGORITHM = ConvAlgorithm(DirectForward, DirectBackward, get_tiling_hints)
