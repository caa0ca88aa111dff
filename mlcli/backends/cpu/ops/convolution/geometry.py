"""The problem sizes of a convolution, and the interface that its algorithms implement."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from mlcli.backends.base import LazyMap
from mlcli.backends.cpu.jit.kernel import KernelCall
from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.ops.image_tiling import ImageTile
from mlcli.backends.cpu.runtime.partition import partition_range
from mlcli.backends.cpu.runtime.runtime import CpuRuntime, ThreadScratch
from mlcli.backends.window import Window


@dataclass(frozen=True)
class ConvGeometry:
    """The sizes of a convolution. With fused pooling, the output sizes exclude pixels outside all pooling windows."""

    window: Window
    batch_size: int
    in_channels: int
    out_channels: int
    output_height: int
    output_width: int

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.window.groups == self.in_channels == self.out_channels

    @property
    def gemm_out_channels(self) -> int:
        """The channels that are computed together: the n of a group's GEMM, or all channels if it is depthwise."""
        return self.out_channels if self.is_depthwise else self.out_channels // self.window.groups

    @functools.cached_property
    def gemm_channel_ranges(self) -> list[tuple[slice, slice]]:
        """The input channels and the output channels of each GEMM."""
        gemm_count = self.out_channels // self.gemm_out_channels
        return list(
            zip(
                partition_range(self.in_channels, gemm_count),
                partition_range(self.out_channels, gemm_count),
                strict=True,
            )
        )


class TilingHints(NamedTuple):
    """An algorithm's requirements for the tiles of the output."""

    floats_per_pixel: int  # the working set of one output pixel
    min_pixels: int  # a tile must reuse the weights often enough to amortize reading them
    row_alignment: int  # tiles start at multiples of this row index


class ForwardPlanner(Protocol):
    """Plans the forward pass tile by tile. Its constructor runs the preparation of the weights."""

    def __init__(
        self, runtime: CpuRuntime, geometry: ConvGeometry, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None
    ) -> None: ...

    def fuse_epilogue(self, epilogue: LazyMap) -> bool:
        """If the kernels can apply `epilogue` to their results in registers, make them do so and return True."""
        return False

    def plan_tile(self, scratch: ThreadScratch, tile: ImageTile, y: np.ndarray) -> list[KernelCall]:
        """Plan one tile of the output.

        Args:
            y: Receives the tile: (images, rows, OW, at least F). Any channels beyond F are padding.
        """


class BackwardPlanner(Protocol):
    """Plans the backward pass tile by tile, for each of `dx` and `dweight` that is not None.

    `dx_initial`, if given, is added to `dx`.
    """

    def __init__(
        self,
        runtime: CpuRuntime,
        geometry: ConvGeometry,
        x: np.ndarray,
        weight: np.ndarray,
        dx: np.ndarray | None,
        dweight: np.ndarray | None,
        dx_initial: np.ndarray | None,
    ) -> None: ...

    def plan_tile(self, scratch: ThreadScratch, tile: ImageTile, dy: np.ndarray, is_first: bool) -> list[KernelCall]:
        """Plan one tile's contribution to the gradients.

        Args:
            dy: The tile's output gradient: contiguous (images, rows, OW, at least F), padded so that the last vector
                of each group can be read in full.
            is_first: Whether this is the thread's first tile, which overwrites the thread's partial of `dweight`.
        """

    def reduce_weight_gradient(self) -> None:
        """Sum the threads' partials into `dweight`, after all tiles have run."""


class ConvAlgorithm(NamedTuple):
    forward_planner: type[ForwardPlanner]
    backward_planner: type[BackwardPlanner]
    get_tiling_hints: Callable[[ConvGeometry], TilingHints]


def round_up_to_vectors(float_count: int) -> int:
    """Round `float_count` up to a multiple of `LANES`."""
    return math.ceil(float_count / LANES) * LANES
