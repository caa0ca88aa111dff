"""A convolution fused with its neighboring operations. Each tile goes through all stages while it is in cache:

forward:   padding → convolution → max pooling → elementwise epilogue
backward:  elementwise prologue → max pooling gradient → bias, weight and input gradients
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlcli.backends.base import LazyMap
from mlcli.backends.codegen.tracer import Trace, trace_function
from mlcli.backends.cpu.jit.kernel import KernelCall
from mlcli.backends.cpu.jit.target import L2_BLOCK_FLOATS, LANES
from mlcli.backends.cpu.kernels.gemm import MAX_NR_VECTORS
from mlcli.backends.cpu.ops.convolution import depthwise, direct, sparse_gradient, winograd
from mlcli.backends.cpu.ops.convolution.geometry import (
    BackwardPlanner,
    ConvAlgorithm,
    ConvGeometry,
    ForwardPlanner,
    round_up_to_vectors,
)
from mlcli.backends.cpu.ops.convolution.sparse_gradient import SparseWeightGradient
from mlcli.backends.cpu.ops.elementwise import TRACED_IDENTITY, ThreadLocalSum, plan_fill, plan_map
from mlcli.backends.cpu.ops.image_tiling import ImageTile, get_input_rows, partition_images
from mlcli.backends.cpu.ops.pooling import allocate_argmax_indices, plan_max_pool, plan_max_pool_backward
from mlcli.backends.cpu.ops.prefetch import attach_prefetches
from mlcli.backends.cpu.runtime.partition import get_length, partition_range
from mlcli.backends.cpu.runtime.runtime import CpuRuntime, ThreadScratch
from mlcli.backends.window import Window
from mlcli.utils.shapes import Shape

# Winograd is chosen if its estimated duration is below this fraction of the direct algorithm's in float32. Only the
# direct algorithm can use bf16, because Winograd amplifies rounding errors.
_WINOGRAD_THRESHOLD = 0.9
_WINOGRAD_THRESHOLD_BF16 = 0.55


class _ThreadWork(NamedTuple):
    plan_tile: Callable[[ThreadScratch, ImageTile, bool], list[KernelCall]]  # (scratch, tile, is_first)
    tiles: list[ImageTile]


class ConvPipeline:
    """Plans and runs one pass of one convolution, on operands in the layout that `dispatch` produces.

    Tiles index the final output, after pooling.

    Args:
        pool: A max pooling whose windows do not overlap, or None.
        input_shape: (N, H, W, C).
        use_winograd: Forces Winograd on or off where it is applicable. If None, a cost model decides.
    """

    def __init__(
        self,
        runtime: CpuRuntime,
        window: Window,
        pool: Window | None,
        input_shape: Shape,
        out_channels: int,
        use_winograd: bool | None,
    ) -> None:
        self._runtime = runtime
        self._pool = pool
        self._pool_height, pool_width = pool.kernel if pool else (1, 1)

        batch_size, height, width, in_channels = input_shape
        conv_height, conv_width = window.compute_output_size(height, width)
        pooled_height = conv_height // self._pool_height
        pooled_width = conv_width // pool_width
        self._output_shape = (batch_size, pooled_height, pooled_width, out_channels)
        self.geometry = ConvGeometry(
            window, batch_size, in_channels, out_channels, pooled_height * self._pool_height, pooled_width * pool_width
        )
        self.algorithm = _choose_algorithm(self.geometry, runtime.use_bf16, use_winograd)

    def run_forward(
        self,
        x: np.ndarray,
        weight: np.ndarray,
        bias: np.ndarray | None,
        epilogue: LazyMap | None,
        return_indices: bool,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the output and, if there is pooling and `return_indices`, its argmax indices."""
        runtime = self._runtime
        geometry = self.geometry
        pool = self._pool
        y = runtime.empty(self._output_shape)
        argmax_indices = allocate_argmax_indices(runtime, y.shape, pool) if pool and return_indices else None
        epilogue_operands = epilogue.operands if epilogue else ()

        def plan_tile(
            planner: ForwardPlanner,
            traced_epilogue: Trace | None,
            out_range: slice,
            scratch: ThreadScratch,
            tile: ImageTile,
            _is_first: bool,
        ) -> list[KernelCall]:
            y_tile = y[tile][..., out_range]
            if pool:
                conv_shape = self._get_conv_shape(y_tile.shape, round_up_to_vectors(get_length(out_range)))
                conv_output = scratch.get_buffer("conv_output", conv_shape)
                tile_indices = None if argmax_indices is None else argmax_indices[tile]
                calls = planner.plan_tile(scratch, self._get_conv_tile(tile), conv_output)
                calls += plan_max_pool(pool.view_patches(conv_output), y_tile, tile_indices)
            else:
                calls = planner.plan_tile(scratch, tile, y_tile)
            if traced_epilogue:
                operands = [operand[..., out_range] for operand in self._slice_operands(epilogue_operands, tile)]
                calls += plan_map(traced_epilogue, [y_tile, *operands], [y_tile])
            return calls

        is_weight_bound = weight.size > max(L2_BLOCK_FLOATS, 2 * y.size)
        if is_weight_bound and geometry.window.groups == 1 and not pool:
            # Reading the weights dominates, so threads split the output channels and each reads only its own weights.
            thread_count = runtime.choose_thread_count(direct.estimate_cycles(geometry), geometry.out_channels)
            out_ranges = partition_range(geometry.out_channels, thread_count, alignment=MAX_NR_VECTORS * LANES)
            thread_tiles = self._partition_output(can_split_images=True, thread_count=1)
        else:
            out_ranges = [slice(0, geometry.out_channels)]
            thread_tiles = self._partition_output(can_split_images=True)

        work = []
        for out_range in out_ranges:
            range_geometry = replace(geometry, out_channels=get_length(out_range))
            range_bias = None if bias is None else bias[out_range]
            planner = self.algorithm.forward_planner(runtime, range_geometry, x, weight[..., out_range], range_bias)
            traced_epilogue = None
            if epilogue and (pool or not planner.fuse_epilogue(epilogue)):
                traced_epilogue = trace_function(epilogue.function, ["float32"] * (1 + len(epilogue_operands)))
            plan_range_tile = functools.partial(plan_tile, planner, traced_epilogue, out_range)
            work += [_ThreadWork(plan_range_tile, tiles) for tiles in thread_tiles]
        self._run_tiles(work, input_arrays=[x], output_arrays=[y, argmax_indices, *epilogue_operands])
        return y, argmax_indices

    def run_backward(
        self,
        x: np.ndarray,
        weight: np.ndarray,
        argmax_indices: np.ndarray | None,
        dy: np.ndarray | LazyMap,
        dx: np.ndarray | None,
        dweight: np.ndarray | None,
        dbias: np.ndarray | None,
        dx_initial: np.ndarray | None,
    ) -> None:
        """Fill each of `dx`, `dweight` and `dbias` that is not None. `dx_initial` is added to `dx`."""
        runtime = self._runtime
        geometry = self.geometry
        pool = self._pool
        planner: BackwardPlanner | SparseWeightGradient
        if pool and dx is None and dweight is not None and sparse_gradient.is_applicable(geometry, pool):
            planner = SparseWeightGradient(runtime, geometry, pool, x, dweight)
        else:
            planner = self.algorithm.backward_planner(runtime, geometry, x, weight, dx, dweight, dx_initial)
        dbias_sum = None if dbias is None else ThreadLocalSum(runtime, dbias)
        if isinstance(dy, LazyMap):
            dy_operands = dy.operands
            prologue = trace_function(dy.function, ["float32"] * len(dy_operands))
        else:
            dy_operands = [dy]
            prologue = TRACED_IDENTITY

        def plan_tile(scratch: ThreadScratch, tile: ImageTile, is_first: bool) -> list[KernelCall]:
            tile_dy, calls = self._plan_prologue(scratch, prologue, self._slice_operands(dy_operands, tile))
            if dbias_sum is not None:
                partial = dbias_sum.get_partial(scratch.thread_index)
                if is_first:
                    calls += plan_fill(partial, 0)
                calls += plan_map(TRACED_IDENTITY, [tile_dy[..., : geometry.out_channels]], [partial], reduction="add")
            conv_tile = self._get_conv_tile(tile)
            if isinstance(planner, SparseWeightGradient):
                assert argmax_indices is not None
                return calls + planner.plan_tile(scratch, conv_tile, tile_dy, argmax_indices[tile], is_first)
            if pool and argmax_indices is not None:
                conv_dy = self._get_conv_dy_buffer(scratch, tile_dy.shape)
                calls += plan_max_pool_backward(tile_dy, argmax_indices[tile], pool.view_patches(conv_dy), False)
                tile_dy = conv_dy
            return calls + planner.plan_tile(scratch, conv_tile, tile_dy, is_first)

        # Vertically adjacent tiles add to the same rows of dx, so they must run on the same thread.
        work = [_ThreadWork(plan_tile, tiles) for tiles in self._partition_output(can_split_images=dx is None)]
        input_arrays = [None if dweight is None else x, dx, dx_initial]
        self._run_tiles(work, input_arrays, output_arrays=[*dy_operands, argmax_indices])
        planner.reduce_weight_gradient()
        if dbias_sum is not None:
            dbias_sum.reduce_partials()

    def _plan_prologue(
        self, scratch: ThreadScratch, prologue: Trace, operands: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, list[KernelCall]]:
        """Return a tile's contiguous output gradient, and the calls that fill it. Without pooling it is padded."""
        dy = operands[0]
        out_channels = self.geometry.out_channels
        is_materialized = prologue is TRACED_IDENTITY and dy.flags.c_contiguous
        if is_materialized and (self._pool or self._get_padded_channels() == out_channels):
            return dy, []
        dy = scratch.get_buffer("pooled_dy", dy.shape) if self._pool else self._get_conv_dy_buffer(scratch, dy.shape)
        return dy, plan_map(prologue, operands, [dy[..., :out_channels]])

    def _get_conv_dy_buffer(self, scratch: ThreadScratch, tile_shape: Shape) -> np.ndarray:
        return scratch.get_buffer("conv_dy", self._get_conv_shape(tile_shape, self._get_padded_channels()))

    def _get_padded_channels(self) -> int:
        """Return the channel count of a dy in which the last vector of each group can be read in full."""
        last_group_padding = -self.geometry.gemm_out_channels % LANES
        return round_up_to_vectors(self.geometry.out_channels + last_group_padding)

    def _run_tiles(
        self,
        work: Sequence[_ThreadWork],
        input_arrays: Sequence[np.ndarray | None],
        output_arrays: Sequence[np.ndarray | None],
    ) -> None:
        """Run each thread's tiles. Each tile prefetches the next tile's part of the given arrays.

        Args:
            input_arrays: Arrays shaped like the input.
            output_arrays: Arrays shaped like the output. Those with another shape are not prefetched.
        """
        inputs = [array for array in input_arrays if array is not None]
        outputs = [array for array in output_arrays if array is not None and array.shape == self._output_shape]
        phase = []
        for thread_index, (plan_tile, tiles) in enumerate(work):
            scratch = ThreadScratch(self._runtime, thread_index)
            tile_calls = [plan_tile(scratch, tile, tile_index == 0) for tile_index, tile in enumerate(tiles)]
            for calls, next_tile in zip(tile_calls, tiles[1:], strict=False):
                input_rows = get_input_rows(self.geometry.window, self._get_conv_tile(next_tile).rows)
                next_outputs = [array[next_tile] for array in outputs]
                next_inputs = [array[next_tile.images, input_rows] for array in inputs]
                attach_prefetches(calls, next_outputs + next_inputs)
            phase.append([call for calls in tile_calls for call in calls])
        self._runtime.run(*phase)

    def _partition_output(self, can_split_images: bool, thread_count: int | None = None) -> list[list[ImageTile]]:
        batch_size, row_count = self._output_shape[:2]
        if thread_count is None:
            cycles = direct.estimate_cycles(self.geometry)
            thread_count = self._runtime.choose_thread_count(cycles, batch_size * row_count)
            filter_size = self.geometry.in_channels * math.prod(self.geometry.window.kernel)
            if filter_size * self.geometry.out_channels <= L2_BLOCK_FLOATS // 4:  # each chunk has a partial dweight
                thread_count = self._runtime.choose_chunk_count(thread_count, cycles, batch_size // 4)
        hints = self.algorithm.get_tiling_hints(self.geometry)
        pixels_per_row = self._pool_height * self.geometry.output_width  # convolution outputs per pooled row
        return partition_images(
            batch_size,
            row_count,
            floats_per_row=pixels_per_row * hints.floats_per_pixel,
            thread_count=thread_count,
            can_split_images=can_split_images,
            min_rows=math.ceil(hints.min_pixels / pixels_per_row),
            row_alignment=max(1, hints.row_alignment // self._pool_height),
        )

    def _get_conv_tile(self, tile: ImageTile) -> ImageTile:
        """Return the tile of the convolution's output that is pooled into `tile`."""
        return ImageTile(tile.images, slice(tile.rows.start * self._pool_height, tile.rows.stop * self._pool_height))

    def _get_conv_shape(self, tile_shape: Shape, channels: int) -> Shape:
        """Return the shape before pooling of a tile of `tile_shape`, with `channels` as its last axis."""
        image_count, row_count = tile_shape[:2]
        return image_count, row_count * self._pool_height, self.geometry.output_width, channels

    def _slice_operands(self, operands: Sequence[np.ndarray], tile: ImageTile) -> list[np.ndarray]:
        """Select `tile` of each operand that is shaped like the output. The others hold one value per channel."""
        return [operand[tile] if operand.shape == self._output_shape else operand for operand in operands]


def _choose_algorithm(geometry: ConvGeometry, use_bf16: bool, use_winograd: bool | None) -> ConvAlgorithm:
    if geometry.is_depthwise:
        return depthwise.ALGORITHM
    if not winograd.is_applicable(geometry):
        return direct.ALGORITHM
    if use_winograd is None:
        direct_uses_bf16 = use_bf16 and geometry.window.groups == 1
        threshold = _WINOGRAD_THRESHOLD_BF16 if direct_uses_bf16 else _WINOGRAD_THRESHOLD
        use_winograd = winograd.estimate_cycles(geometry) < threshold * direct.estimate_cycles(geometry)
    return winograd.ALGORITHM if use_winograd else direct.ALGORITHM
