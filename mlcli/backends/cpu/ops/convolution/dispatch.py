"""The entry point of convolutions: converts between the graph's layouts and those of `ConvPipeline`.

                graph                       pipeline
    images      (N, C, H, W) views          (N, H, W, C) views with contiguous channels
    weights     (F, C / groups, KH, KW)     contiguous (KH, KW, C / merged groups, F)

Groups whose output channels do not fill a vector are merged into wider groups with block-diagonal weights.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from mlcli.backends.base import FusedConvolutions, LazyMap
from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.ops.convolution import direct
from mlcli.backends.cpu.ops.convolution.fused import ConvPipeline
from mlcli.backends.cpu.ops.elementwise import make_contiguous, run_copy
from mlcli.backends.cpu.ops.strides import has_contiguous_rows
from mlcli.backends.cpu.runtime.runtime import CpuRuntime
from mlcli.backends.window import Window
from mlcli.utils.shapes import CHANNELS_FIRST, CHANNELS_LAST, FILTERS_LAST, Array

_MAX_STRIDED_INPUT_CHANNELS = 4  # an input with so few channels, such as RGB, is read in any memory order


class CpuConvolutions(FusedConvolutions):
    """`use_winograd` forces Winograd on or off where it is applicable. If None, a cost model decides."""

    def __init__(self, runtime: CpuRuntime, use_winograd: bool | None) -> None:
        self._runtime = runtime
        self._use_winograd = use_winograd

    def forward(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        window: Window,
        pool: Window | None = None,
        epilogue: LazyMap | None = None,
        return_indices: bool = False,
    ) -> tuple[Array, Any]:
        pipeline = self._create_pipeline(x, weight, window, pool)
        if bias is not None:
            bias = make_contiguous(self._runtime, bias)
        purpose = ("weight_layout", window.groups, pipeline.geometry.window.groups)
        pipeline_weight = self._runtime.memoize(purpose, weight, lambda: self._convert_weight(pipeline, weight, window))
        pipeline_x = self._convert_input(pipeline, x)
        pipeline_epilogue = None if epilogue is None else _transpose_operands(epilogue)
        y, indices = pipeline.run_forward(pipeline_x, pipeline_weight, bias, pipeline_epilogue, return_indices)
        return y.transpose(CHANNELS_FIRST), indices

    def backward(
        self,
        x: Array,
        weight: Array,
        window: Window,
        pool: Window | None,
        argmax_indices: Any,
        dy: Array | LazyMap,
        dweight: Array | None,
        dbias: Array | None,
        needs_dx: bool,
        dx_addend: Array | None = None,
    ) -> Array | None:
        pipeline = self._create_pipeline(x, weight, window, pool)
        dx = self._runtime.empty(x.transpose(CHANNELS_LAST).shape) if needs_dx else None
        pipeline_dweight = None if dweight is None else self._get_weight_buffer(pipeline, dweight, window)
        if needs_dx:  # only dx reads the weight
            weight = self._convert_weight(pipeline, weight, window)
        if dweight is not None:  # only dweight reads x
            x = self._convert_input(pipeline, x)
        if isinstance(dy, LazyMap):
            dy = _transpose_operands(dy)
        else:
            dy = self._make_channels_contiguous(dy.transpose(CHANNELS_LAST))
        if dx_addend is not None:
            dx_addend = dx_addend.transpose(CHANNELS_LAST)

        pipeline.run_backward(x, weight, argmax_indices, dy, dx, pipeline_dweight, dbias, dx_addend)

        if dweight is not None and pipeline_dweight is not None and not np.may_share_memory(pipeline_dweight, dweight):
            diagonal_blocks, dweight_view = _view_matching_blocks(pipeline_dweight, dweight, window)
            run_copy(self._runtime, diagonal_blocks, dweight_view)
        return None if dx is None else dx.transpose(CHANNELS_FIRST)

    def _create_pipeline(self, x: Array, weight: Array, window: Window, pool: Window | None) -> ConvPipeline:
        input_shape = x.transpose(CHANNELS_LAST).shape
        out_channels = len(weight)
        groups = window.groups
        is_depthwise = groups == x.shape[1] == out_channels
        if not is_depthwise:  # depthwise has its own kernel, which vectorizes across groups
            groups_per_vector = max(LANES * groups // out_channels, 1)
            merge_factor = max(factor for factor in range(1, groups_per_vector + 1) if groups % factor == 0)
            groups //= merge_factor
        merged_window = replace(window, groups=groups)
        return ConvPipeline(self._runtime, merged_window, pool, input_shape, out_channels, self._use_winograd)

    def _get_weight_buffer(self, pipeline: ConvPipeline, weight: Array, window: Window) -> Array:
        """Return a view of `weight` if it has the pipeline's layout, and otherwise an uninitialized array that does."""
        view = weight.transpose(FILTERS_LAST)
        merge_factor = window.groups // pipeline.geometry.window.groups
        if merge_factor == 1 and view.flags.c_contiguous:
            return view
        out_channels, group_in_channels = weight.shape[:2]
        return self._runtime.empty((*window.kernel, group_in_channels * merge_factor, out_channels))

    def _convert_weight(self, pipeline: ConvPipeline, weight: Array, window: Window) -> Array:
        pipeline_weight = self._get_weight_buffer(pipeline, weight, window)
        if pipeline_weight.size > weight.size:  # groups are merged, so zero the off-diagonal blocks
            run_copy(self._runtime, np.zeros((), np.float32), pipeline_weight)
        if not np.may_share_memory(pipeline_weight, weight):
            diagonal_blocks, weight_view = _view_matching_blocks(pipeline_weight, weight, window)
            run_copy(self._runtime, weight_view, diagonal_blocks)
        return pipeline_weight

    def _convert_input(self, pipeline: ConvPipeline, x: Array) -> Array:
        x = x.transpose(CHANNELS_LAST)
        geometry = pipeline.geometry
        supports_any_strides = pipeline.algorithm is direct.ALGORITHM
        if supports_any_strides and geometry.in_channels <= _MAX_STRIDED_INPUT_CHANNELS:
            return x
        return self._make_channels_contiguous(x)

    def _make_channels_contiguous(self, images: Array) -> Array:
        return images if has_contiguous_rows(images) else make_contiguous(self._runtime, images)


def _view_matching_blocks(
    pipeline_weight: np.ndarray, weight: np.ndarray, window: Window
) -> tuple[np.ndarray, np.ndarray]:
    """Return writable views of the diagonal blocks of `pipeline_weight`, and of the graph's `weight`.

    Both have shape (KH, KW, C / groups, merged groups, merge factor, F / groups).
    """
    group_in_channels = weight.shape[1]
    group_out_channels = len(weight) // window.groups
    merge_factor = pipeline_weight.shape[2] // group_in_channels
    merged_groups = window.groups // merge_factor
    blocks = pipeline_weight.reshape(
        *window.kernel, merge_factor, group_in_channels, merged_groups, merge_factor, group_out_channels
    )
    diagonal_blocks = np.einsum("ijmcgmf->ijcgmf", blocks)
    return diagonal_blocks, weight.transpose(FILTERS_LAST).reshape(diagonal_blocks.shape, copy=False)


def _transpose_operands(lazy_map: LazyMap) -> LazyMap:
    return LazyMap(lazy_map.function, [operand.transpose(CHANNELS_LAST) for operand in lazy_map.operands])
