"""Max pooling on contiguous (N, H, W, C) images. `patches` is a view of shape (N, OH, OW, KH, KW, C)."""

import math

import numpy as np

from mlcli.backends.cpu.jit.kernel import KernelCall
from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.kernels.pooling import PoolSpec, max_pool_backward, max_pool_forward
from mlcli.backends.cpu.ops.image_tiling import ImageTile, InputGradientAccumulator, partition_images, plan_padded_input
from mlcli.backends.cpu.ops.strides import build_split_offset_tables
from mlcli.backends.cpu.runtime.runtime import CpuRuntime, ThreadScratch
from mlcli.backends.window import Window
from mlcli.utils.shapes import Shape

_CYCLES_PER_TAP = 2  # for one vector of channels


def run_max_pool(
    runtime: CpuRuntime, x: np.ndarray, window: Window, return_indices: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the output (N, OH, OW, C) and, if `return_indices`, the tap index of each maximum."""
    batch_size, height, width, channels = x.shape
    output_shape = (batch_size, *window.compute_output_size(height, width), channels)
    y = runtime.empty(output_shape)
    argmax_indices = allocate_argmax_indices(runtime, output_shape, window) if return_indices else None
    phase = []
    for thread_index, tiles in enumerate(_partition_output(runtime, output_shape, window, can_split_images=True)):
        scratch = ThreadScratch(runtime, thread_index)
        calls = []
        for tile in tiles:
            padded, padding_calls = plan_padded_input(scratch, x, window, tile, -math.inf)
            tile_indices = None if argmax_indices is None else argmax_indices[tile]
            calls += padding_calls
            calls += plan_max_pool(window.view_patches(padded), y[tile], tile_indices)
        phase.append(calls)
    runtime.run(*phase)
    return y, argmax_indices


def run_max_pool_backward(
    runtime: CpuRuntime, dy: np.ndarray, argmax_indices: np.ndarray, window: Window, dx: np.ndarray
) -> None:
    """Fill `dx` (N, H, W, C) from `dy` (N, OH, OW, C)."""
    _, height, width, _ = dx.shape
    kernel_height, kernel_width = window.kernel
    overwrites_dx = window.is_tiling and height % kernel_height == 0 and width % kernel_width == 0
    accumulator = InputGradientAccumulator(dx, window, dy.shape[1], needs_initialization=not overwrites_dx)
    phase = []
    for thread_index, tiles in enumerate(_partition_output(runtime, dy.shape, window, can_split_images=False)):
        scratch = ThreadScratch(runtime, thread_index)
        calls = []
        for tile in tiles:
            dx_patches, setup_calls, writeback_calls = accumulator.plan_patches(scratch, tile)
            calls += setup_calls
            calls += plan_max_pool_backward(dy[tile], argmax_indices[tile], dx_patches, accumulate=not window.is_tiling)
            calls += writeback_calls
        phase.append(calls)
    runtime.run(*phase)


def allocate_argmax_indices(runtime: CpuRuntime, output_shape: Shape, window: Window) -> np.ndarray:
    """Allocate tap indices: uint8 if they fit, and otherwise float32."""
    return runtime.empty(output_shape, dtype=np.uint8 if math.prod(window.kernel) <= 256 else np.float32)


def plan_max_pool(patches: np.ndarray, y: np.ndarray, argmax_indices: np.ndarray | None) -> list[KernelCall]:
    window_offsets, tap_offsets = build_split_offset_tables(patches[..., 0], split_axis=3)
    spec = PoolSpec(len(tap_offsets), return_indices=argmax_indices is not None)
    if argmax_indices is None:
        argmax_indices = y  # a placeholder that the kernel does not write
    channels = y.shape[-1]
    return [
        max_pool_forward(spec, patches, window_offsets, tap_offsets, y, argmax_indices, len(window_offsets), channels)
    ]


def plan_max_pool_backward(
    dy: np.ndarray, argmax_indices: np.ndarray, dx_patches: np.ndarray, accumulate: bool
) -> list[KernelCall]:
    window_offsets, tap_offsets = build_split_offset_tables(dx_patches[..., 0], split_axis=3)
    spec = PoolSpec(len(tap_offsets), accumulate=accumulate)
    window_count = len(window_offsets)
    channels = dy.shape[-1]
    return [
        max_pool_backward(spec, dx_patches, window_offsets, tap_offsets, dy, argmax_indices, window_count, channels)
    ]


def _partition_output(
    runtime: CpuRuntime, output_shape: Shape, window: Window, can_split_images: bool
) -> list[list[ImageTile]]:
    batch_size, height, width, channels = output_shape
    vector_count = batch_size * height * width * math.ceil(channels / LANES)
    cycles = vector_count * math.prod(window.kernel) * _CYCLES_PER_TAP
    thread_count = runtime.choose_thread_count(cycles, batch_size * height)
    input_floats_per_row = width * channels * math.prod(window.stride)
    return partition_images(batch_size, height, input_floats_per_row, thread_count, can_split_images)
