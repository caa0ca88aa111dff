"""Caffe's layers that split and merge tensors: slice, concat, split and crop."""

import itertools
from collections.abc import Sequence
from typing import ClassVar, Self

from pydantic import Field, model_validator

from mlcli.config.fields import Indices, Integer, PositiveInt
from mlcli.layers.base import Layer, ShapeError, normalize_axis
from mlcli.layers.context import Context
from mlcli.utils.shapes import Array, Shape, get_memory_order, index_along

MAX_OUTPUTS = 1024


def _split_array(array: Array, chunk_shapes: Sequence[Shape], axis: int) -> tuple[Array, ...]:
    """Split `array` along `axis` into consecutive views with `chunk_shapes`."""
    axis %= array.ndim
    boundaries = itertools.accumulate((shape[axis] for shape in chunk_shapes), initial=0)
    return tuple(array[index_along(axis, slice(start, stop))] for start, stop in itertools.pairwise(boundaries))


def _concatenate_arrays(ctx: Context, chunks: Sequence[Array], output_shape: Shape, axis: int) -> Array:
    output = ctx.ops.empty(output_shape, get_memory_order(chunks[0]))
    destinations = _split_array(output, [chunk.shape for chunk in chunks], axis)
    for chunk, destination in zip(chunks, destinations, strict=True):
        ctx.ops.copy(chunk, destination)
    return output


def _remove_axis(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], *shape[axis + 1 :])


def _check_output_count(output_count: int) -> None:
    if output_count > MAX_OUTPUTS:
        raise ShapeError(f"the layer would have {output_count:,} outputs, but the limit is {MAX_OUTPUTS:,}.")


class Slice(Layer):
    """Splits the input along `axis` into several outputs, at `points` or into `parts` equal chunks.

    With neither field, there is one equal chunk for each name in `outputs`.

    Shape: (N, 6) → (N, 2) and (N, 4) with `points: [2]`.
    """

    kind: ClassVar = "slice"
    preserves_values: ClassVar = True
    returns_views: ClassVar = True
    points: Indices | None = Field(default=None, description="The increasing indices at which a new chunk starts.")
    parts: PositiveInt | None = Field(default=None, description="The number of equal chunks.")
    axis: Integer = Field(default=1, description="The axis to split.")

    @model_validator(mode="after")
    def _check_points_or_parts(self) -> Self:
        if self.points and self.parts:
            raise ValueError("set either 'points' or 'parts', not both")
        if not (self.points or self.parts or self.outputs):
            raise ValueError("set either 'points' or 'parts'")
        return self

    def output_shape(self, x: Shape) -> list[Shape]:
        axis = normalize_axis(self.axis, x)
        if self.points:
            sizes = [stop - start for start, stop in itertools.pairwise([0, *self.points, x[axis]])]
            if min(sizes) < 1:
                raise ShapeError(
                    f"points={list(self.points)} must be increasing and inside axis {axis} of the input shape {x}."
                )
        else:
            chunk_count = self.parts or len(self.outputs or ())
            _check_output_count(chunk_count)
            if x[axis] % chunk_count:
                raise ShapeError(
                    f"axis {axis} of the input shape {x} is not divisible into {chunk_count} equal parts. Use 'points'."
                )
            sizes = [x[axis] // chunk_count] * chunk_count
        return [(*x[:axis], size, *x[axis + 1 :]) for size in sizes]

    def forward(self, ctx: Context, x: Array) -> tuple[Array, ...]:
        return _split_array(x, ctx.output_shapes, self.axis)

    def backward(self, ctx: Context, *dys: Array) -> Array:
        return _concatenate_arrays(ctx, dys, ctx.input_shapes[0], self.axis)


class Concat(Layer):
    """Concatenates its inputs along `axis`. Their other axes must have equal sizes.

    Shape: (N, C₁, H, W) and (N, C₂, H, W) → (N, C₁ + C₂, H, W) with `axis: 1`.
    """

    kind: ClassVar = "concat"
    preserves_values: ClassVar = True
    axis: Integer = Field(default=1, description="The axis along which to concatenate.")

    def output_shape(self, *shapes: Shape) -> Shape:
        first_shape = shapes[0]
        axis = normalize_axis(self.axis, first_shape)
        for shape in shapes:
            if len(shape) != len(first_shape) or _remove_axis(shape, axis) != _remove_axis(first_shape, axis):
                raise ShapeError(
                    f"the input shapes {first_shape} and {shape} may differ only on axis {axis}. "
                    "Pad, crop or pool one of the inputs."
                )
        total_size = sum(shape[axis] for shape in shapes)
        return (*first_shape[:axis], total_size, *first_shape[axis + 1 :])

    def forward(self, ctx: Context, *xs: Array) -> Array:
        return _concatenate_arrays(ctx, xs, ctx.output_shapes[0], self.axis)

    def backward(self, ctx: Context, dy: Array) -> tuple[Array, ...]:
        return _split_array(dy, ctx.input_shapes, self.axis)


class Split(Layer):
    """Returns its input several times, for several consumers. Their gradients are summed.

    `copies` defaults to the number of names in `outputs`, or to 2.
    """

    kind: ClassVar = "split"
    positional: ClassVar = ("copies",)
    preserves_values: ClassVar = True
    preserves_element_order: ClassVar = True
    returns_views: ClassVar = True
    copies: PositiveInt | None = Field(default=None, description="The number of outputs.")

    def output_shape(self, x: Shape) -> list[Shape]:
        output_count = self.copies or len(self.outputs or ()) or 2
        _check_output_count(output_count)
        return [x] * output_count

    def forward(self, ctx: Context, x: Array) -> tuple[Array, ...]:
        return (x,) * len(ctx.output_shapes)

    def backward(self, ctx: Context, *dys: Array) -> Array:
        return ctx.ops.map(lambda first_dy, *other_dys: sum(other_dys, start=first_dy), *dys)


class Crop(Layer):
    """Crops the first input to the size of the second on `axis` and all later axes.

    Shape: (N, C, H, W) and (N, C', H', W') → (N, C, H', W') with `axis: 2`. Only the shape of the second input is used.
    """

    kind: ClassVar = "crop"
    preserves_values: ClassVar = True
    returns_views: ClassVar = True
    axis: Integer = Field(default=2, description="The first axis to crop.")
    offset: Indices = Field(default=(0,), description="The start index: one number, or one for each cropped axis.")

    def output_shape(self, x: Shape, reference: Shape) -> Shape:
        self._resolve_slices(x, reference)
        return (*x[: self.axis], *reference[self.axis :])

    def forward(self, ctx: Context, x: Array, reference: Array) -> Array:
        return x[self._resolve_slices(x.shape, reference.shape)]

    def backward(self, ctx: Context, dy: Array) -> tuple[Array, None]:
        x_shape, reference_shape = ctx.input_shapes
        dx = ctx.ops.fill(ctx.ops.empty(x_shape, get_memory_order(dy)), 0)
        ctx.ops.copy(dy, dx[self._resolve_slices(x_shape, reference_shape)])
        return dx, None

    def _resolve_slices(self, x: Shape, reference: Shape) -> tuple[slice, ...]:
        """Validate the shapes, and return the index of the cropped region within the first input."""
        axis = normalize_axis(self.axis, x)
        cropped_axis_count = len(x) - axis
        offsets = self.offset * cropped_axis_count if len(self.offset) == 1 else self.offset
        if len(reference) != len(x):
            raise ShapeError(f"both inputs must have the same number of axes; got the shapes {x} and {reference}.")
        if len(offsets) != cropped_axis_count:
            raise ShapeError(
                f"offset={list(self.offset)} must have 1 or {cropped_axis_count} entries "
                f"for the input shape {x} and axis={self.axis}."
            )
        slices = [slice(None)] * axis
        for offset, crop_size, input_size in zip(offsets, reference[axis:], x[axis:], strict=True):
            if offset + crop_size > input_size:
                raise ShapeError(
                    f"the shape {reference} at offset={list(offsets)} does not fit inside the input shape {x}. "
                    "Put the larger input first, or lower 'offset'."
                )
            slices.append(slice(offset, offset + crop_size))
        return tuple(slices)
