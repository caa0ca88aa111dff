"""Cache tiling of (N, H, W, C) images for convolution and pooling, and the padding of each tile's input."""

from typing import NamedTuple

import numpy as np

from mlcli.backends.cpu.jit.kernel import KernelCall
from mlcli.backends.cpu.jit.target import L2_BLOCK_FLOATS
from mlcli.backends.cpu.ops.elementwise import TRACED_ADD, TRACED_IDENTITY, plan_copy, plan_fill, plan_map
from mlcli.backends.cpu.runtime.partition import get_length, partition_range, split_into_blocks
from mlcli.backends.cpu.runtime.runtime import ThreadScratch
from mlcli.backends.window import Window
from mlcli.utils.shapes import get_memory_order


class ImageTile(NamedTuple):
    """A contiguous part of an output: several whole images, or a range of rows of one. `y[tile]` selects it."""

    images: slice
    rows: slice


def partition_images(
    batch_size: int,
    row_count: int,
    floats_per_row: int,
    thread_count: int,
    can_split_images: bool,
    min_rows: int = 1,
    row_alignment: int = 1,
) -> list[list[ImageTile]]:
    """Split an output into tiles that fit L2, and return the tiles of each thread.

    Args:
        row_count: The height of the output.
        floats_per_row: The working set of one output row.
        can_split_images: If False, all tiles of an image go to one thread, from top to bottom.
        min_rows: The approximate minimum number of rows in a tile, even if they do not fit L2.
        row_alignment: Tiles start at multiples of this row index.
    """
    rows_per_tile = max(min_rows, L2_BLOCK_FLOATS // floats_per_row, 1)

    is_batch_unbalanced = batch_size < 4 * thread_count and batch_size % thread_count != 0
    if is_batch_unbalanced and can_split_images:  # each thread takes the same rows of every image
        thread_tiles = []
        for thread_rows in partition_range(row_count, thread_count, row_alignment):
            row_ranges = split_into_blocks(thread_rows, rows_per_tile, row_alignment)
            thread_tiles.append([ImageTile(slice(i, i + 1), rows) for i in range(batch_size) for rows in row_ranges])
        return thread_tiles

    row_ranges = split_into_blocks(slice(0, row_count), rows_per_tile, row_alignment)
    images_per_tile = max(rows_per_tile // row_count, round(min_rows / row_count))
    thread_tiles = []
    for thread_images in partition_range(batch_size, thread_count):
        image_ranges = split_into_blocks(thread_images, images_per_tile)
        thread_tiles.append([ImageTile(images, rows) for images in image_ranges for rows in row_ranges])
    return thread_tiles


def get_padded_input_rows(window: Window, output_rows: slice) -> slice:
    """Return the rows of the padded input that `output_rows` read."""
    row_stride = window.stride[0]
    return slice(output_rows.start * row_stride, (output_rows.stop - 1) * row_stride + window.dilated_kernel[0])


def get_input_rows(window: Window, output_rows: slice) -> slice:
    """Return the rows of the unpadded input that `output_rows` read. The stop may exceed the input's height."""
    padded_rows = get_padded_input_rows(window, output_rows)
    top = window.padding[0]
    return slice(max(padded_rows.start - top, 0), max(padded_rows.stop - top, 0))


def plan_padded_input(
    scratch: ThreadScratch, x: np.ndarray, window: Window, tile: ImageTile, pad_value: float
) -> tuple[np.ndarray, list[KernelCall]]:
    """Return the padded input that `tile` reads, and the calls that fill it. Without padding it is a view of `x`."""
    images = x[tile.images]
    source = images[:, get_input_rows(window, tile.rows)]
    if not any(window.padding):
        return source, []

    image_count, source_height, width, channels = source.shape
    top, _, left, right = window.padding
    padded_rows = get_padded_input_rows(window, tile.rows)
    padded_shape = (image_count, get_length(padded_rows), left + width + right, channels)
    axis_order = get_memory_order(images) if channels > 1 else None  # as in the source, so that the copy is contiguous
    padded = scratch.get_buffer("padded_x", padded_shape, axis_order)
    tile_top = max(top - padded_rows.start, 0)  # rows of padding above the source

    # The border is still intact if the previous tile had the same geometry.
    calls = []
    border_key = (padded.ctypes.data, padded_shape, tile_top, source_height)
    if scratch.content_keys.get("padded_x") != border_key:
        scratch.content_keys["padded_x"] = border_key
        calls += plan_fill(padded, pad_value)
    calls += plan_copy(source, padded[:, tile_top : tile_top + source_height, left : left + width])
    return padded, calls


class GradientPatches(NamedTuple):
    """Where one tile accumulates its input gradient, and the calls that must surround the accumulation."""

    patches: np.ndarray  # (images, output rows, OW, KH, KW, C)
    setup_calls: list[KernelCall]
    writeback_calls: list[KernelCall]


class InputGradientAccumulator(NamedTuple):
    """Accumulates `dx` tile by tile. One thread must process all tiles of an image, from top to bottom.

    Attributes:
        dx_initial: The value to which the gradient is added, shaped like `dx`. None means zero.
        needs_initialization: False if the tiles overwrite every element of `dx`.
    """

    dx: np.ndarray
    window: Window
    output_height: int
    dx_initial: np.ndarray | None = None
    needs_initialization: bool = True

    def plan_patches(self, scratch: ThreadScratch, tile: ImageTile) -> GradientPatches:
        window = self.window
        dx = self.dx[tile.images]
        rows = get_padded_input_rows(window, tile.rows)
        should_initialize = tile.rows.start == 0 and self.needs_initialization
        if not any(window.padding):
            setup_calls = plan_gradient_init(self.dx, self.dx_initial, tile.images) if should_initialize else []
            return GradientPatches(window.view_patches(dx[:, rows]), setup_calls, [])

        # Accumulate in a padded buffer, whose interior is written to `dx` after the last tile of the images.
        image_count, height, width, channels = dx.shape
        padded = scratch.get_buffer("padded_dx", (image_count, *window.compute_padded_size(height, width), channels))
        setup_calls = plan_fill(padded, 0) if should_initialize else []
        if tile.rows.stop != self.output_height:
            writeback_calls = []
        elif self.dx_initial is None:
            writeback_calls = plan_map(TRACED_IDENTITY, [window.strip_padding(padded)], [dx])
        else:
            writeback_calls = plan_map(TRACED_ADD, [window.strip_padding(padded), self.dx_initial[tile.images]], [dx])
        return GradientPatches(window.view_patches(padded[:, rows]), setup_calls, writeback_calls)


def plan_gradient_init(dx: np.ndarray, dx_initial: np.ndarray | None, images: slice) -> list[KernelCall]:
    """Plan `dx[images] = dx_initial[images]`, or a zero fill if `dx_initial` is None."""
    if dx_initial is None:
        return plan_fill(dx[images], 0)
    return plan_copy(dx_initial[images], dx[images])
