"""Caffe's arithmetic layers: eltwise, power, reduction and scale."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from mlcli.config.fields import Integer, Number
from mlcli.layers.base import Layer, Parameter, ShapeError, normalize_axis
from mlcli.layers.context import Context
from mlcli.layers.initializers import ONES, ZEROS, InitializerField
from mlcli.utils.shapes import Array, Shape, get_memory_order, is_batched

_ELTWISE_OPERATORS = {"sum": np.add, "prod": np.multiply, "max": np.maximum}


class Eltwise(Layer):
    """Elementwise sum, product or maximum of two or more inputs with equal shapes.

    With `coeff`, the sum is y = Σᵢ coeffᵢ · xᵢ. If several inputs have the maximum, the first receives the gradient.
    """

    kind: ClassVar = "eltwise"
    positional: ClassVar = ("op",)
    op: Literal["sum", "prod", "max"] = Field(default="sum", description="The operation.")
    coeff: tuple[Number, ...] | None = Field(default=None, description="A weight for each input of a sum.")

    def output_shape(self, *shapes: Shape) -> Shape:
        if len(shapes) < 2:
            raise ShapeError(f"expected two or more inputs, but got {len(shapes)}. Name them, as in `from: [a, b]`.")
        for shape in shapes:
            if shape != shapes[0]:
                raise ShapeError(
                    f"the input shapes must be equal; got {shapes[0]} and {shape}. Use `scale` to broadcast."
                )
        if self.coeff is not None and (self.op != "sum" or len(self.coeff) != len(shapes)):
            raise ShapeError(
                f"'coeff' requires `op: sum` and one number for each of the {len(shapes)} inputs; "
                f"got op={self.op}, coeff={list(self.coeff)}."
            )
        return shapes[0]

    def forward(self, ctx: Context, *xs: Array) -> Array:
        if self.op != "sum":
            ctx.save(*xs)
        return ctx.ops.map(self._combine_inputs, *xs)

    def backward(self, ctx: Context, dy: Array) -> tuple[Array, ...]:
        if self.op == "prod":
            return tuple(ctx.ops.map(self._compute_product_gradients, dy, *ctx.saved))
        if self.op == "max":
            return tuple(ctx.ops.map(self._compute_maximum_gradients, dy, *ctx.saved))
        weights = self.coeff
        if weights is None:
            return (dy,) * len(ctx.input_shapes)
        return tuple(ctx.ops.map(lambda dy: tuple(dy * weight for weight in weights), dy))

    def _combine_inputs(self, *xs: Array) -> Array:
        if self.coeff:
            xs = tuple(x * weight for x, weight in zip(xs, self.coeff, strict=True))
        return functools.reduce(_ELTWISE_OPERATORS[self.op], xs)

    def _compute_product_gradients(self, dy: Array, *xs: Array) -> tuple[Array, ...]:
        # Multiply the other inputs instead of computing y / x, which fails where x is 0.
        return tuple(math.prod(xs[:index] + xs[index + 1 :], start=dy) for index in range(len(xs)))

    def _compute_maximum_gradients(self, dy: Array, *xs: Array) -> tuple[Array, ...]:
        max_value = self._combine_inputs(*xs)
        gradients = []
        for x in xs:
            gradients.append(np.where(x == max_value, dy, 0))
            dy = np.where(x == max_value, 0, dy)  # later inputs with the same value receive 0
        return tuple(gradients)


class Power(Layer):
    """Elementwise power of an affine function with constant coefficients.

    y = (scale · x + shift)^power
    """

    kind: ClassVar = "power"
    positional: ClassVar = ("power",)
    power: Annotated[Number, Field(multiple_of=0.5, ge=-8, le=8)] = Field(
        default=1.0, description="The exponent: a multiple of 0.5 from -8 to 8."
    )
    scale: Number = Field(default=1.0, description="The factor of x.")
    shift: Number = Field(default=0.0, description="The offset added to scale · x.")

    def forward(self, ctx: Context, x: Array) -> Array:
        ctx.save(x)
        return ctx.ops.map(lambda x: self._compute_power(x, self.power), x)

    def backward(self, ctx: Context, dy: Array) -> Array:
        (x,) = ctx.saved
        factor = self.power * self.scale
        # With power=0 the factor is 0, and an exponent of -1 would give 0 · inf where the base is 0.
        exponent = self.power - 1 if self.power else 0
        return ctx.ops.map(lambda x, dy: dy * factor * self._compute_power(x, exponent), x, dy)

    def _compute_power(self, x: Array, exponent: float) -> Array:
        """Compute (scale · x + shift)^exponent from products and a square root, because the tracer has no `pow`."""
        base = x * self.scale + self.shift
        result = np.sqrt(base) if exponent % 1 else 1.0
        for _ in range(int(abs(exponent))):
            result = result * base
        return result if exponent >= 0 else 1 / result


class Reduction(Layer):
    """Reduces `axis` and all later axes to one number.

    y = coeff · Σ x for `sum`, coeff · Σ |x| for `asum`, coeff · Σ x² for `sumsq`, and coeff · mean(x) for `mean`

    Shape: (N, C, H, W) → (N, C) with `axis: 2`. Axis 0 reduces the batch too, and gives a scalar.
    """

    kind: ClassVar = "reduction"
    positional: ClassVar = ("op",)
    op: Literal["sum", "asum", "sumsq", "mean"] = Field(default="sum", description="The operation.")
    axis: Integer = Field(default=0, description="The first axis to reduce.")
    coeff: Number = Field(default=1.0, description="A factor for the result.")

    def depends_on_other_samples(self, input_shapes: Sequence[Shape], training: bool) -> bool:
        return self.mixes_samples or normalize_axis(self.axis, input_shapes[0]) == 0

    def output_shape(self, x: Shape) -> Shape:
        return x[: normalize_axis(self.axis, x)]

    def forward(self, ctx: Context, x: Array) -> Array:
        ctx.save(x)
        factor = self._compute_factor(x.shape)
        axes = range(self.axis % x.ndim, x.ndim)
        total = ctx.ops.reduce("add", lambda x: self._compute_term(x) * factor, x, axes=axes)
        return total.reshape(ctx.output_shapes[0])

    def backward(self, ctx: Context, dy: Array) -> Array:
        (x,) = ctx.saved
        factor = self._compute_factor(x.shape)
        dy = dy.reshape(dy.shape + (1,) * (x.ndim - dy.ndim))
        dx = ctx.ops.empty(x.shape, get_memory_order(x))
        return ctx.ops.map(lambda x, dy: dy * factor * self._compute_term_derivative(x), x, dy, out=dx)

    def _compute_factor(self, shape: Shape) -> float:
        if self.op == "mean":
            return self.coeff / math.prod(shape[self.axis :])
        return self.coeff

    def _compute_term(self, x: Array) -> Array:
        if self.op == "asum":
            return np.abs(x)
        if self.op == "sumsq":
            return np.square(x)
        return x

    def _compute_term_derivative(self, x: Array) -> Array:
        if self.op == "asum":
            return np.sign(x)
        if self.op == "sumsq":
            return x + x
        return 1


class Scale(Layer):
    """Multiplies by a broadcast factor, and optionally adds a learned bias.

    y = x · factor + bias

    The factor is the second input if there is one, and otherwise a learned weight that spans `num_axes` axes. Its axes
    are aligned with those of x from `axis` on: for (N, C, H, W) and the defaults, the factor is (C).
    """

    kind: ClassVar = "scale"
    axis: Integer = Field(default=1, description="The axis of x that the first axis of the factor is aligned with.")
    num_axes: Annotated[Integer, Field(ge=-1)] = Field(
        default=1, description="The rank of a learned factor: 0 for a scalar, -1 for all axes from `axis` on."
    )
    bias: bool = Field(default=False, description="Add a learned bias with the shape of the factor.")
    init: InitializerField = Field(default=ONES, description="The initializer of a learned factor.")
    bias_init: InitializerField = Field(default=ZEROS, description="The initializer of the bias.")

    def output_shape(self, x: Shape, factor: Shape | None = None) -> Shape:
        self._resolve_factor_shape(x, factor)
        return x

    def parameters(self, x: Shape, factor: Shape | None = None) -> dict[str, Parameter]:
        factor_shape = self._resolve_factor_shape(x, factor)
        parameters = {}
        if factor is None:
            parameters["weight"] = Parameter(factor_shape, self.init)
        if self.bias:
            # With a per-sample factor, all samples share one bias.
            bias_shape = factor_shape[1:] if is_batched(factor_shape) else factor_shape
            parameters["bias"] = Parameter(bias_shape, self.bias_init)
        return parameters

    def forward(self, ctx: Context, x: Array, factor: Array = None) -> Array:
        if factor is None:
            factor = ctx.params["weight"]
        ctx.save(x, factor)
        trailing_count = self._count_trailing_axes(x, factor)
        factor = _append_axes(factor, trailing_count)
        if not self.bias:
            return ctx.ops.map(np.multiply, x, factor)
        bias = _append_axes(ctx.params["bias"], trailing_count)
        return ctx.ops.map(lambda x, factor, bias: x * factor + bias, x, factor, bias)

    def backward(self, ctx: Context, dy: Array) -> Array:
        ops = ctx.ops
        x, factor = ctx.saved
        trailing_count = self._count_trailing_axes(x, factor)

        def get_broadcast_axes(operand: Array) -> list[int]:
            end_axis = x.ndim - trailing_count
            return [*range(end_axis - operand.ndim), *range(end_axis, x.ndim)]

        dx = ops.map(np.multiply, dy, _append_axes(factor, trailing_count)) if ctx.needs[0] else None
        dfactor = ops.reduce("add", np.multiply, dy, x, axes=get_broadcast_axes(factor))
        dfactor = ops.reshape(dfactor, factor.shape)
        if self.bias:
            ops.sum(dy, get_broadcast_axes(ctx.grads["bias"]), out=ctx.grads["bias"])
        if "weight" not in ctx.grads:
            return dx, dfactor
        ops.copy(dfactor, ctx.grads["weight"])
        return dx

    def _resolve_factor_shape(self, x: Shape, factor: Shape | None) -> Shape:
        """Validate and return the shape of the factor. `factor` is None if the factor is learned."""
        is_scalar = self.num_axes == 0 if factor is None else factor == ()
        if is_scalar:
            return ()
        axis = normalize_axis(self.axis, x)
        if factor is not None:
            aligned_shape = x[axis : axis + len(factor)]
            if factor != aligned_shape:
                raise ShapeError(
                    f"the factor shape {factor} does not match the input shape {x} from axis={axis} on. Change 'axis'."
                )
            return aligned_shape
        if self.num_axes == -1:
            return x[axis:]
        if axis + self.num_axes > len(x):
            raise ShapeError(
                f"num_axes={self.num_axes} exceeds the axes of the input shape {x} from axis={axis} on. "
                "Lower 'num_axes'."
            )
        return x[axis : axis + self.num_axes]

    def _count_trailing_axes(self, x: Array, factor: Array) -> int:
        """Count the axes of `x` after those that `factor` is aligned with."""
        if factor.ndim == 0:
            return 0
        return int(x.ndim - self.axis % x.ndim - factor.ndim)


def _append_axes(array: Array, count: int) -> Array:
    """Return a view of `array` with `count` more axes of size 1 at the end."""
    new_axes = (np.newaxis,) * count
    return array[..., *new_axes]
