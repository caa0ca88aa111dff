"""Represents each computed ONNX value as a strided view of a layer's output.

mlcli's layers keep the batch on axis 0, but an ONNX graph may move it to any axis or merge it with another one, as
PyTorch's LSTM and attention do. Reshape and Transpose nodes therefore add no layers: they only change the view. When
an operator needs the data, `AxisMap` adds the `reshape` and `transpose` layers that materialize it, batch first.

For example, take a layer output of shape (N, 4, 6), in a graph whose batch size is 2. As (size, stride) factors:

    the output itself          (2, 4, 6)    [(2, batch)]  [(4, 6)]  [(6, 1)]
    Transpose(perm=[1, 0, 2])  (4, 2, 6)    [(4, 6)]  [(2, batch)]  [(6, 1)]
    then Reshape               (8, 6)       [(4, 6), (2, batch)]  [(6, 1)]
"""

import collections
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mlcli.interop.ir import LayerOutput, UnsupportedOperatorError, apply_layer
from mlcli.layers import Flatten, Reshape, Transpose
from mlcli.layers.reshaping import Reshaping
from mlcli.utils.shapes import N, Shape, invert_permutation, is_batched

_BATCH_STRIDE = 0
_MIXES_SAMPLES = "computation across the samples of a batch"


class AxisFactor(NamedTuple):
    """One factor of an axis. An axis is a product of factors, outermost first; an axis of size 1 has none."""

    size: int
    stride: int  # in elements, within one sample of the source; `_BATCH_STRIDE` marks the batch

    @property
    def is_batch(self) -> bool:
        return self.stride == _BATCH_STRIDE


ViewAxes = tuple[tuple[AxisFactor, ...], ...]


@dataclass(frozen=True)
class TensorView:
    """An ONNX value: the elements of `source`, arranged into `axes`.

    A batch of size 1 has no factor. A model that was exported for single samples can therefore do anything with its
    axes, and still runs on any batch size after the import.
    """

    source: LayerOutput
    axes: ViewAxes

    @classmethod
    def from_layer_output(cls, source: LayerOutput, shape: Shape, batch_size: int = 1, outer_size: int = 1) -> Self:
        """View `source` as an ONNX value of `shape`, without reordering the elements of a sample.

        The value's row-major layout is (outer_size, batch_size, remaining elements).
        """
        inner_size = math.prod(shape) // (batch_size * outer_size)
        factors = [AxisFactor(outer_size, inner_size), AxisFactor(batch_size, _BATCH_STRIDE), AxisFactor(inner_size, 1)]
        axes = _group_factors(factors, shape)
        if axes is None:
            raise UnsupportedOperatorError(_MIXES_SAMPLES)
        return cls(source, axes)

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(factor.size for factor in axis) for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def factors(self) -> list[AxisFactor]:
        return [factor for axis in self.axes for factor in axis]

    @property
    def mT(self) -> Self:
        """The view with its last two axes swapped, as in NumPy and PyTorch."""
        return self.transpose([*range(self.ndim - 2), -1, -2])

    def replace_source(self, source: LayerOutput) -> Self:
        """Return the same view of another layer output of the same shape."""
        return replace(self, source=source)

    def bypass_producer(self) -> Self:
        """Return the same view of the input of the layer that produces `source`, which must be elementwise."""
        return self.replace_source(self.source.producer_input)

    def transpose(self, axis_order: Iterable[int]) -> Self:
        return replace(self, axes=tuple(self.axes[axis] for axis in axis_order))

    def reshape(self, shape: Shape) -> TensorView:
        """Return a view of `shape`. Like `torch.reshape`, this materializes the data if the strides require it."""
        if math.prod(shape) != math.prod(self.shape):
            raise UnsupportedOperatorError(f"a target shape {shape} that is incompatible with {self.shape}")
        axes = _group_factors(self.factors, shape)
        if axes is not None:
            return replace(self, axes=axes)
        axis_map = AxisMap(self)
        return axis_map.create_view(axis_map.materialize_view(self), shape)

    def expand_rank(self, rank: int) -> TensorView:
        """Prepend axes of size 1 up to `rank`, as broadcasting does."""
        return self.reshape((1,) * (rank - self.ndim) + self.shape)


class _BatchPosition(NamedTuple):
    batch_size: int
    axis: int | None  # None if the view has no batch factor
    outer_size: int  # the product of the factors that precede the batch within that axis


class AxisMap:
    """Maps the axes of an ONNX operator's operands to the batch-first axes of a layer, and back.

    Usage:
        axis_map = AxisMap(x, operator_axes=[axis])
        layer = Softmax(axis=axis_map.to_layer_axis(axis))
        y = axis_map.create_view(apply_layer(layer, axis_map.materialize_view(x)))

    Args:
        *views: The operands. All must have the same rank.
        operator_axes: The ONNX axes along which the operator combines or moves elements.

    Raises:
        UnsupportedOperatorError: If the batch is on one of `operator_axes`, or not at the same position in all views.
    """

    def __init__(self, *views: TensorView, operator_axes: Iterable[int] = ()) -> None:
        first_view = views[0]
        self._rank = first_view.ndim
        operator_axes = {axis % self._rank for axis in operator_axes}
        position = _find_batch_position(first_view)
        if position.axis in operator_axes or any(_find_batch_position(view) != position for view in views[1:]):
            raise UnsupportedOperatorError(_MIXES_SAMPLES)

        self._layer_batch_shape: Shape = (N,) if is_batched(first_view.source.shape) else ()
        self._batch_size = position.batch_size
        self._outer_size = position.outer_size
        self._batch_axis = position.axis
        if self._layer_batch_shape and self._batch_axis is None:
            # Any axis of size 1 can represent a batch of one sample.
            unit_axes = (axis for axis in range(self._rank) if not any(view.axes[axis] for view in views))
            self._batch_axis = next((axis for axis in unit_axes if axis not in operator_axes), None)
        # If the batch is not merged with other factors, its ONNX axis has no counterpart among the sample axes.
        self._batch_fills_axis = self._batch_axis is not None and first_view.shape[self._batch_axis] == self._batch_size

    def to_layer_axis(self, onnx_axis: int) -> int:
        sample_axis = onnx_axis % self._rank
        if self._batch_fills_axis and self._batch_axis is not None and sample_axis > self._batch_axis:
            sample_axis -= 1
        return len(self._layer_batch_shape) + sample_axis

    def to_layer_shape(self, onnx_shape: Shape) -> Shape:
        return (*self._layer_batch_shape, *self._to_sample_shape(onnx_shape))

    def to_layer_constant(self, constant: np.ndarray) -> np.ndarray:
        """Convert a constant that broadcasts against the operands to the layer's axes, with size 1 for the batch."""
        constant = constant.reshape((1,) * (self._rank - constant.ndim) + constant.shape)
        sample_shape = self._to_sample_shape(constant.shape)
        if self._batch_axis is not None and constant.shape[self._batch_axis] > 1:
            leading_size = math.prod(constant.shape[: self._batch_axis]) * self._outer_size
            per_sample = constant.reshape(leading_size, self._batch_size, -1)
            if (per_sample != per_sample[:, :1]).any():
                raise UnsupportedOperatorError("a constant that differs between the samples of a batch")
            constant = per_sample[:, 0]
        return constant.reshape((1,) * len(self._layer_batch_shape) + sample_shape)

    def materialize_view(self, view: TensorView, layer_shape: Shape | None = None) -> LayerOutput:
        """Return a layer output that holds `view` with the batch first and the other axes in order.

        `layer_shape` reshapes the result. It defaults to `to_layer_shape(view.shape)`.
        """
        output = view.source
        factors = [factor for factor in view.factors if not factor.is_batch]
        if len(_merge_contiguous_factors(factors)) > 1:  # the view's order differs from the source's
            # Split the source into one axis per factor, then transpose those into the view's order.
            source_order = sorted(range(len(factors)), key=lambda index: -factors[index].stride)
            source_sizes = [factors[index].size for index in source_order]
            output = reshape_output(output, (*self._layer_batch_shape, *source_sizes))
            batch_rank = len(self._layer_batch_shape)
            axis_order = (*range(batch_rank), *(batch_rank + axis for axis in invert_permutation(source_order)))
            output = apply_layer(Transpose(axes=axis_order), output)
        return reshape_output(output, layer_shape or self.to_layer_shape(view.shape))

    def create_view(self, output: LayerOutput, onnx_shape: Shape | None = None) -> TensorView:
        """View a layer's output as an ONNX value that has the batch where the operands have it.

        `onnx_shape` is required if the ONNX value does not have the rank of the operands.
        """
        sizes = list(output.shape[len(self._layer_batch_shape) :])
        outer_size = 1
        if self._batch_axis is not None:
            if self._batch_fills_axis:
                sizes.insert(self._batch_axis, 1)
            outer_size = math.prod(sizes[: self._batch_axis]) * self._outer_size
            sizes[self._batch_axis] *= self._batch_size
        if onnx_shape is None:
            onnx_shape = tuple(sizes)
        return TensorView.from_layer_output(output, onnx_shape, self._batch_size, outer_size)

    def _to_sample_shape(self, onnx_shape: Shape) -> Shape:
        """Remove the batch from `onnx_shape`. A broadcast size of 1 on the batch's axis stays 1."""
        if self._batch_axis is None:
            return onnx_shape
        leading_sizes = onnx_shape[: self._batch_axis]
        trailing_sizes = onnx_shape[self._batch_axis + 1 :]
        if self._batch_fills_axis:
            return (*leading_sizes, *trailing_sizes)
        return (*leading_sizes, max(onnx_shape[self._batch_axis] // self._batch_size, 1), *trailing_sizes)


def reshape_output(output: LayerOutput, shape: Shape) -> LayerOutput:
    """Reshape a layer output, with at most one `reshape` or `flatten` layer in a row."""
    if output.shape != shape and output.match_layer(Reshaping):
        output = output.producer_input
    if output.shape == shape:
        return output
    if not is_batched(output.shape):
        return apply_layer(Reshape(shape=shape), output)
    if len(shape) == 2 and len(output.shape) > 2:
        return apply_layer(Flatten(), output)
    return apply_layer(Reshape(shape=shape[1:]), output)


def _find_batch_position(view: TensorView) -> _BatchPosition:
    for axis, factors in enumerate(view.axes):
        outer_size = 1
        for factor in factors:
            if factor.is_batch:
                return _BatchPosition(factor.size, axis, outer_size)
            outer_size *= factor.size
    return _BatchPosition(batch_size=1, axis=None, outer_size=1)


def _merge_contiguous_factors(factors: Iterable[AxisFactor]) -> list[AxisFactor]:
    """Drop factors of size 1, and merge adjacent factors that are contiguous in the source."""
    merged: list[AxisFactor] = []
    for factor in factors:
        if factor.size <= 1:
            continue
        if merged and not factor.is_batch and merged[-1].stride == factor.size * factor.stride:
            merged[-1] = AxisFactor(merged[-1].size * factor.size, factor.stride)
        else:
            merged.append(factor)
    return merged


def _group_factors(factors: Sequence[AxisFactor], shape: Shape) -> ViewAxes | None:
    """Distribute `factors` over the axes of `shape` in order, splitting a factor where an axis ends inside it.

    Returns None if an axis would end inside the batch, or inside a factor that it does not divide.
    """
    pending = collections.deque(_merge_contiguous_factors(factors))
    axes = []
    for axis_size in shape:
        axis_factors = []
        remaining_size = axis_size
        while remaining_size > 1:
            factor = pending.popleft()
            if remaining_size % factor.size != 0:
                if factor.is_batch or factor.size % remaining_size != 0:
                    return None
                inner_size = factor.size // remaining_size
                pending.appendleft(AxisFactor(inner_size, factor.stride))
                factor = AxisFactor(remaining_size, factor.stride * inner_size)
            axis_factors.append(factor)
            remaining_size //= factor.size
        axes.append(tuple(axis_factors))
    return tuple(axes)
