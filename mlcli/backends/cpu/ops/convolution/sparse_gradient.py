"""The backward pass of a first convolution with max pooling. See `kernels/sparse_gradient.py` for the algorithm."""

import math
from dataclasses import replace

import numpy as np

from mlcli.backends.cpu.jit.kernel import KernelCall
from mlcli.backends.cpu.jit.target import LANES, VECTOR_REGISTER_COUNT
from mlcli.backends.cpu.kernels.sparse_gradient import (
    L1_BLOCK_FLOATS,
    SparseGradientSpec,
    accumulate_sparse_gradient,
)
from mlcli.backends.cpu.ops.convolution.geometry import ConvGeometry
from mlcli.backends.cpu.ops.elementwise import ThreadLocalSum, plan_fill, run_copy
from mlcli.backends.cpu.ops.image_tiling import ImageTile, plan_padded_input
from mlcli.backends.cpu.ops.strides import build_offset_table, build_split_offset_tables
from mlcli.backends.cpu.runtime.runtime import CpuRuntime, ThreadScratch
from mlcli.backends.window import Window
from mlcli.utils.shapes import get_element_strides

_MIN_BLOCK_WINDOWS = 8  # with fewer, loading and storing dweight would dominate
_MIN_POOL_SIZE = 4
_MAX_VECTOR_COUNT = 6
_MAX_ACCUMULATORS = min(VECTOR_REGISTER_COUNT - 4, 16)


def is_applicable(geometry: ConvGeometry, pool: Window) -> bool:
    """Return whether the patches are small enough, and the gradient sparse enough, to beat the dense GEMM."""
    spec = _choose_spec(geometry, pool)
    is_small = spec.block_window_count >= _MIN_BLOCK_WINDOWS
    return geometry.window.groups == 1 and spec.pool_size >= _MIN_POOL_SIZE and is_small


def _choose_spec(geometry: ConvGeometry, pool: Window) -> SparseGradientSpec:
    patch_vectors = math.ceil(math.prod(geometry.window.kernel) * geometry.in_channels / LANES)
    block_count = math.ceil(patch_vectors / _MAX_VECTOR_COUNT)
    vector_count = math.ceil(patch_vectors / block_count)
    filter_counts = range(1, min(_MAX_ACCUMULATORS // vector_count, 8) + 1)
    filter_count = max(count for count in filter_counts if geometry.out_channels % count == 0)
    return SparseGradientSpec(filter_count, vector_count, block_count * vector_count * LANES, math.prod(pool.kernel))


class SparseWeightGradient:
    """Plans `dweight` (KH, KW, C, F) tile by tile, from the gradient of the pooled output."""

    def __init__(
        self, runtime: CpuRuntime, geometry: ConvGeometry, pool: Window, x: np.ndarray, dweight: np.ndarray
    ) -> None:
        self._runtime = runtime
        self._window = geometry.window
        self._pool = pool
        self._x = x
        self._spec = _choose_spec(geometry, pool)
        # A patch is stored in the memory order of x, (C, KH, KW) or (KH, KW, C), which makes its runs longest.
        is_planar = geometry.in_channels == 1 or x.strides[3] > x.strides[1]
        self._patch_axes = (2, 0, 1) if is_planar else (0, 1, 2)
        self._dweight = dweight.transpose(3, *self._patch_axes)
        self._dweight_sum = ThreadLocalSum(runtime, runtime.empty((geometry.out_channels, self._spec.patch_length)))

    def plan_tile(
        self, scratch: ThreadScratch, tile: ImageTile, dy: np.ndarray, argmax_indices: np.ndarray, is_first: bool
    ) -> list[KernelCall]:
        """Plan the contribution of `tile`, a tile of the convolution's output before pooling.

        Args:
            dy: The contiguous gradient of the tile after pooling: (images, rows, width, F).
            argmax_indices: Shaped like `dy`.
            is_first: Whether this is the thread's first tile.
        """
        dweight = self._dweight_sum.get_partial(scratch.thread_index)
        padded, calls = plan_padded_input(scratch, self._x, self._window, tile, pad_value=0)
        patches = self._window.view_patches(padded)  # (images, rows, OW, KH, KW, C)
        windows = self._pool.view_patches(patches[..., 0, 0, :])[..., 0]  # (images, rows, width, PH, PW)
        pixel_offsets, _ = build_split_offset_tables(windows, split_axis=windows.ndim)
        run_offsets, run_length = _find_runs(patches[0, 0, 0].transpose(self._patch_axes))
        spec = replace(self._spec, run_count=len(run_offsets), run_length=run_length)

        block_patches = scratch.get_buffer("patches", (L1_BLOCK_FLOATS + LANES,))
        if is_first:
            calls += plan_fill(dweight, 0)
        channels = dy.shape[-1]
        call = accumulate_sparse_gradient(
            spec, padded, pixel_offsets, run_offsets, block_patches,
            dy, argmax_indices, dweight, dy.size // channels, channels,
            run_offsets, 0,  # an empty prefetch table, which `attach_prefetches` may replace
        )  # fmt: skip
        return [*calls, call._replace(prefetch_cycles=dy.size)]

    def reduce_weight_gradient(self) -> None:
        """Sum the threads' partials into `dweight`, after all tiles have run."""
        total = self._dweight_sum.reduce_partials()
        unpadded = total[:, : self._dweight[0].size]
        run_copy(self._runtime, unpadded.reshape(self._dweight.shape, copy=False), self._dweight)


def _find_runs(patch: np.ndarray) -> tuple[np.ndarray, int]:
    """Merge the contiguous trailing axes of `patch` into runs, and return their offsets and their length."""
    shape = list(patch.shape)
    strides = list(get_element_strides(patch))
    run_length = 1
    while shape and (shape[-1] == 1 or strides[-1] == run_length):
        run_length *= shape.pop()
        strides.pop()
    return build_offset_table(tuple(shape), tuple(strides)), run_length
