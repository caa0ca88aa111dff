"""Layers that rearrange one input: flatten, reshape, transpose, pad and tile."""

import math
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from mlcli.config.fields import Integer, Integers, NonNegativeInt, PositiveInt
from mlcli.layers.base import Layer, ShapeError, normalize_axis
from mlcli.layers.context import Context
from mlcli.utils.shapes import Array, Shape, get_memory_order, invert_permutation, is_batched


class Reshaping(Layer):
    """The base class of layers that change the shape and keep the row-major order of the elements."""

    preserves_values: ClassVar = True
    preserves_element_order: ClassVar = True
    returns_views: ClassVar = True

    def forward(self, ctx: Context, x: Array) -> Array:
        return ctx.ops.reshape(x, ctx.output_shapes[0])

    def backward(self, ctx: Context, dy: Array) -> Array:
        return ctx.ops.reshape(dy, ctx.input_shapes[0])


class Flatten(Reshaping):
    """Merges `axis` and all later axes into one.

    Shape: (N, C, H, W) → (N, C · H · W) with `axis: 1`.
    """

    kind: ClassVar = "flatten"
    axis: Integer = Field(default=1, description="The first axis to merge.")

    def accepts_input_shape(self, shape: Shape, declared_shape: Shape) -> bool:
        """Reject images of another shape but the same size, which a following dense layer could not detect."""
        if len(declared_shape) != 4 or shape[1:] == declared_shape[1:]:
            return True
        return math.prod(shape[1:]) != math.prod(declared_shape[1:])

    def output_shape(self, x: Shape) -> Shape:
        axis = normalize_axis(self.axis, x)
        return (*x[:axis], math.prod(x[axis:]))


class Reshape(Reshaping):
    """Changes the shape of each sample, and keeps the row-major order of its elements.

    Shape: (N, 784) → (N, 1, 28, 28) with `shape: [1, 28, -1]`.
    """

    kind: ClassVar = "reshape"
    positional: ClassVar = ("shape",)
    shape: Integers = Field(description="The new shape without the batch axis. One size may be -1, and is inferred.")

    def output_shape(self, x: Shape) -> Shape:
        explicit_sizes = [size for size in self.shape if size != -1]
        if self.shape.count(-1) > 1 or any(size < 1 for size in explicit_sizes):
            raise ShapeError(f"shape={list(self.shape)} must contain only positive sizes and at most one -1.")
        batch_shape = x[:1] if is_batched(x) else ()
        element_count = math.prod(x[len(batch_shape) :])
        inferred_size = element_count // math.prod(explicit_sizes)
        sample_shape = [inferred_size if size == -1 else size for size in self.shape]
        if math.prod(sample_shape) != element_count:
            raise ShapeError(
                f"cannot reshape the input {x}, with {element_count} elements per sample, to shape={list(self.shape)}. "
                "Omit the batch axis from 'shape', and use -1 for one size."
            )
        return (*batch_shape, *sample_shape)


class Transpose(Layer):
    """Permutes the axes: axis i of the output is axis axes[i] of the input.

    Shape: (N, C, H, W) → (N, H, W, C) with `axes: [0, 2, 3, 1]` or `axes: [2, 3, 1]`.
    """

    kind: ClassVar = "transpose"
    positional: ClassVar = ("axes",)
    preserves_values: ClassVar = True
    returns_views: ClassVar = True
    axes: Integers = Field(description="The permutation. The batch axis 0 may be omitted, and then stays first.")

    def is_output_channels_last(self, input_channels_last: bool) -> bool:
        return False

    def get_permutation(self, x: Shape) -> tuple[int, ...]:
        """Return `axes` as a non-negative permutation of all axes of the input shape `x`."""
        permutation = tuple(normalize_axis(axis, x) for axis in self.axes)
        if len(permutation) == len(x) - 1:
            permutation = (0, *permutation)
        if sorted(permutation) != list(range(len(x))):
            raise ShapeError(
                f"axes={list(self.axes)} must contain each axis of the input shape {x} once. Axis 0 is the batch."
            )
        return permutation

    def output_shape(self, x: Shape) -> Shape:
        return tuple(x[axis] for axis in self.get_permutation(x))

    def forward(self, ctx: Context, x: Array) -> Array:
        return x.transpose(self.get_permutation(x.shape))

    def backward(self, ctx: Context, dy: Array) -> Array:
        return dy.transpose(invert_permutation(self.get_permutation(dy.shape)))


def _parse_pad_widths(widths: Any) -> Any:
    """Expand the short forms of `widths` to one (before, after) pair for each padded axis."""
    if not isinstance(widths, list | tuple):
        return [(widths, widths), (widths, widths)]
    if len(widths) == 4 and not any(isinstance(width, list | tuple) for width in widths):
        return [widths[:2], widths[2:]]
    return [width if isinstance(width, list | tuple) else (width, width) for width in widths]


_PadWidthsField = Annotated[
    tuple[tuple[NonNegativeInt, NonNegativeInt], ...],
    BeforeValidator(_parse_pad_widths, json_schema_input_type=int | list[int | list[int]]),
]


class Pad(Layer):
    """Pads the last axes of the input with zeros.

    `widths` has one entry for each of those axes: [before, after], or one number for both. A single number pads the
    last two axes, and four numbers are [top, bottom, left, right].

    Shape: (N, C, H, W) → (N, C, H + 2, W + 2) with `widths: 1`.
    """

    kind: ClassVar = "pad"
    positional: ClassVar = ("widths",)
    preserves_values: ClassVar = True
    widths: _PadWidthsField = Field(description="The number of zeros before and after each padded axis.")

    def get_pad_widths(self, x: Shape) -> list[tuple[int, int]]:
        """Return (before, after) for every axis of the input shape `x`."""
        if len(self.widths) > len(x):
            raise ShapeError(
                f"'widths' has {len(self.widths)} entries, but the input shape {x} has only {len(x)} axes."
            )
        pad_widths = [(0, 0)] * (len(x) - len(self.widths)) + list(self.widths)
        if is_batched(x) and any(pad_widths[0]):
            raise ShapeError(
                f"'widths' would pad the batch axis of the input shape {x}. Use fewer entries, such as [[1, 1]]."
            )
        return pad_widths

    def output_shape(self, x: Shape) -> Shape:
        shape = list(x)
        for axis, (before, after) in enumerate(self.get_pad_widths(x)):
            if before or after:  # adding 0 would convert the symbolic batch size to a plain int
                shape[axis] += before + after
        return tuple(shape)

    def forward(self, ctx: Context, x: Array) -> Array:
        y = ctx.ops.fill(ctx.ops.empty(ctx.output_shapes[0], get_memory_order(x)), 0)
        ctx.ops.copy(x, y[self._get_interior_slices(x.shape)])
        return y

    def backward(self, ctx: Context, dy: Array) -> Array:
        return dy[self._get_interior_slices(ctx.input_shapes[0])]

    def _get_interior_slices(self, x: Shape) -> tuple[slice, ...]:
        """Return the index of the input within the padded output."""
        return tuple(slice(before, before + size) for size, (before, _) in zip(x, self.get_pad_widths(x), strict=True))


class Tile(Layer):
    """Concatenates `tiles` copies of the input along `axis`: [a, b] becomes [a, b, a, b].

    Shape: (N, C, H, W) → (N, tiles · C, H, W) with `axis: 1`.
    """

    kind: ClassVar = "tile"
    positional: ClassVar = ("tiles",)
    preserves_values: ClassVar = True
    tiles: PositiveInt = Field(description="The number of copies.")
    axis: Integer = Field(default=1, description="The axis along which to repeat.")

    def output_shape(self, x: Shape) -> Shape:
        axis = normalize_axis(self.axis, x)
        return (*x[:axis], x[axis] * self.tiles, *x[axis + 1 :])

    def forward(self, ctx: Context, x: Array) -> Array:
        axis = self.axis % x.ndim
        y = ctx.ops.empty(ctx.output_shapes[0], get_memory_order(x))
        ctx.ops.copy(_unflatten_axis(x, axis, 1), _unflatten_axis(y, axis, self.tiles))
        return y

    def backward(self, ctx: Context, dy: Array) -> Array:
        axis = self.axis % dy.ndim
        return ctx.ops.sum(_unflatten_axis(dy, axis, self.tiles), [axis]).squeeze(axis)


def _unflatten_axis(array: Array, axis: int, tile_count: int) -> Array:
    """Return a view in which `axis` is split into the two axes (tile_count, size / tile_count)."""
    return array.reshape(*array.shape[:axis], tile_count, -1, *array.shape[axis + 1 :])
