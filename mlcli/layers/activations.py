"""Elementwise activation functions, and softmax."""

import math
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from mlcli.config.fields import Integer, NonNegativeFloat, Number, PositiveFloat
from mlcli.layers.base import Layer, ShapeError, normalize_axis
from mlcli.layers.context import Context
from mlcli.utils.shapes import Array, Shape

_MAX_EXPONENT = 87.0  # exp(87) is still finite in float32
_GELU_CUBIC_COEFFICIENT = 0.044715


def sigmoid(x: Array, factor: Array = 1) -> Array:
    """Compute factor / (1 + exp(-x))."""
    return factor / (1 + np.exp(np.minimum(-x, _MAX_EXPONENT)))


def softplus(x: Array) -> Array:
    """Compute log(1 + exp(x)) without overflow."""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def compute_normal_cdf_and_pdf(x: Array) -> tuple[Array, Array]:
    """Return Φ(x) and Φ'(x). NumPy has no erf, so Φ is formula 26.2.17 of Abramowitz and Stegun, within 1e-7."""
    pdf = np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    t = 1 / (1 + 0.2316419 * np.abs(x))
    polynomial = 0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
    tail_probability = pdf * t * polynomial
    return np.where(x > 0, 1 - tail_probability, tail_probability), pdf


class Activation(Layer):
    """The base class of non-decreasing activations whose derivative can be computed from the output.

    The input therefore need not be saved, and the function can be fused with a convolution and moved past max pooling.
    """

    is_activation: ClassVar = True

    def compute_output(self, x: Array) -> Array:
        """Return y = f(x), as an elementwise function for `ops.map`."""
        raise NotImplementedError

    def compute_gradient(self, y: Array, dy: Array) -> Array:
        """Return dx = dy · f'(x) from the output y, as an elementwise function for `ops.map`."""
        raise NotImplementedError

    def forward(self, ctx: Context, x: Array) -> Array:
        y = ctx.ops.map(self.compute_output, x)
        ctx.save(y)
        return y

    def backward(self, ctx: Context, dy: Array) -> Array:
        (y,) = ctx.saved
        return ctx.ops.map(self.compute_gradient, y, dy)


class ReLU(Activation):
    """Rectified linear unit.

    y = max(x, 0)
    """

    kind: ClassVar = "relu"

    def compute_output(self, x: Array) -> Array:
        return np.maximum(x, 0)

    def compute_gradient(self, y: Array, dy: Array) -> Array:
        return np.where(y > 0, dy, 0)


class LeakyReLU(Activation):
    """Leaky rectified linear unit.

    y = x if x > 0, otherwise slope · x
    """

    kind: ClassVar = "leaky_relu"
    positional: ClassVar = ("slope",)
    slope: NonNegativeFloat = Field(default=0.01, description="The slope for negative inputs.")

    def compute_output(self, x: Array) -> Array:
        return np.where(x > 0, x, x * self.slope)

    def compute_gradient(self, y: Array, dy: Array) -> Array:
        return np.where(y > 0, dy, dy * self.slope)


class ELU(Activation):
    """Exponential linear unit.

    y = x if x > 0, otherwise alpha · (exp(x) - 1)
    """

    kind: ClassVar = "elu"
    positional: ClassVar = ("alpha",)
    alpha: PositiveFloat = Field(default=1.0, description="The output saturates at -alpha for negative inputs.")

    def compute_output(self, x: Array) -> Array:
        return np.where(x > 0, x, self.alpha * np.expm1(np.minimum(x, 0)))

    def compute_gradient(self, y: Array, dy: Array) -> Array:
        return np.where(y > 0, dy, dy * (y + self.alpha))


class Sigmoid(Activation):
    """Logistic sigmoid.

    y = 1 / (1 + exp(-x))
    """

    kind: ClassVar = "sigmoid"
    probability_function: ClassVar = "sigmoid"

    def compute_output(self, x: Array) -> Array:
        return sigmoid(x)

    def compute_gradient(self, y: Array, dy: Array) -> Array:
        return dy * y * (1 - y)


class Tanh(Activation):
    """Hyperbolic tangent.

    y = tanh(x)
    """

    kind: ClassVar = "tanh"

    def compute_output(self, x: Array) -> Array:
        return np.tanh(x)

    def compute_gradient(self, y: Array, dy: Array) -> Array:
        return dy * (1 - y * y)


class BNLL(Activation):
    """Softplus, which Caffe calls binomial normal log likelihood. It does not overflow for any x.

    y = log(1 + exp(x))
    """

    kind: ClassVar = "bnll"

    def compute_output(self, x: Array) -> Array:
        return softplus(x)

    def compute_gradient(self, y: Array, dy: Array) -> Array:
        return -dy * np.expm1(-y)  # sigmoid(x) = 1 - exp(-y)


class Clip(Activation):
    """Clamps each element to the range from `min` to `max`. ReLU6 is `clip: {min: 0, max: 6}`."""

    kind: ClassVar = "clip"
    min: Number | None = Field(default=None, description="The lower bound. Defaults to none.")
    max: Number | None = Field(default=None, description="The upper bound. Defaults to none.")

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self._lower_bound >= self._upper_bound:
            raise ValueError(f"'min' must be less than 'max'; got min={self.min}, max={self.max}")
        return self

    @property
    def _lower_bound(self) -> float:
        return -math.inf if self.min is None else self.min

    @property
    def _upper_bound(self) -> float:
        return math.inf if self.max is None else self.max

    def compute_output(self, x: Array) -> Array:
        return np.minimum(np.maximum(x, self._lower_bound), self._upper_bound)

    def compute_gradient(self, y: Array, dy: Array) -> Array:
        return np.where((y > self._lower_bound) & (y < self._upper_bound), dy, 0)


class GatedActivation(Layer):
    """The base class of activations y = x · gate(x). They are not monotonic, so the backward pass needs x."""

    is_activation: ClassVar = True

    def compute_gate(self, x: Array) -> tuple[Array, Array]:
        """Return gate(x) and its derivative."""
        raise NotImplementedError

    def compute_output(self, x: Array) -> Array:
        gate, _ = self.compute_gate(x)
        return x * gate

    def compute_gradient(self, x: Array, dy: Array) -> Array:
        gate, gate_derivative = self.compute_gate(x)
        return dy * (gate + x * gate_derivative)

    def forward(self, ctx: Context, x: Array) -> Array:
        ctx.save(x)
        return ctx.ops.map(self.compute_output, x)

    def backward(self, ctx: Context, dy: Array) -> Array:
        (x,) = ctx.saved
        return ctx.ops.map(self.compute_gradient, x, dy)


class GELU(GatedActivation):
    """Gaussian error linear unit.

    y = x · Φ(x), where Φ is the standard normal cumulative distribution function

    With `approximate`, Φ(x) is replaced by (1 + tanh(√(2/π) · (x + 0.044715 x³))) / 2.
    """

    kind: ClassVar = "gelu"
    approximate: bool = Field(default=False, description="Use the tanh approximation.")

    def compute_gate(self, x: Array) -> tuple[Array, Array]:
        if not self.approximate:
            return compute_normal_cdf_and_pdf(x)
        scale = math.sqrt(8 / math.pi)  # 2 · √(2/π), because (1 + tanh(u)) / 2 = sigmoid(2u)
        gate = sigmoid(scale * x * (1 + _GELU_CUBIC_COEFFICIENT * x * x))
        derivative = gate * (1 - gate) * scale * (1 + 3 * _GELU_CUBIC_COEFFICIENT * x * x)
        return gate, derivative


class SiLU(GatedActivation):
    """Sigmoid linear unit, also known as swish.

    y = x · sigmoid(x)
    """

    kind: ClassVar = "silu"

    def compute_gate(self, x: Array) -> tuple[Array, Array]:
        gate = sigmoid(x)
        return gate, gate * (1 - gate)

    def compute_output(self, x: Array) -> Array:
        return sigmoid(x, factor=x)


class HardSwish(GatedActivation):
    """Swish with a piecewise linear gate.

    y = x · clip(x / 6 + 1 / 2, 0, 1)
    """

    kind: ClassVar = "hardswish"

    def compute_gate(self, x: Array) -> tuple[Array, Array]:
        gate = np.minimum(np.maximum(x * (1 / 6) + 0.5, 0), 1)
        derivative = np.where(np.abs(x) < 3, 1 / 6, 0)
        return gate, derivative


class Softmax(Layer):
    """Converts logits to probabilities along `axis`.

    yᵢ = exp(xᵢ) / Σⱼ exp(xⱼ)

    With `log`, the output is the logarithm of that. With `causal`, the input is attention scores (…, queries, keys),
    and query i attends only to keys 0 to i.
    """

    kind: ClassVar = "softmax"
    probability_function: ClassVar = "softmax"
    axis: Integer = Field(default=-1, description="The axis along which the probabilities sum to 1.")
    causal: bool = Field(default=False, description="Mask the scores above the diagonal of the last two axes.")
    log: bool = Field(default=False, description="Return log-probabilities.")

    def depends_on_other_samples(self, input_shapes: Sequence[Shape], training: bool) -> bool:
        masks_by_sample_index = self.causal and len(input_shapes[0]) == 2
        return self.mixes_samples or masks_by_sample_index or normalize_axis(self.axis, input_shapes[0]) == 0

    def get_class_axis(self, input_shape: Shape) -> int | None:
        return None if self.causal else self.axis % len(input_shape)

    def output_shape(self, x: Shape) -> Shape:
        axis = normalize_axis(self.axis, x)
        if self.causal and (len(x) < 2 or axis != len(x) - 1):
            raise ShapeError(
                "causal softmax applies to the last axis of scores (…, queries, keys); "
                f"got axis={self.axis} and the input shape {x}."
            )
        if self.causal and self.log:
            raise ShapeError("'causal' produces probabilities of 0, which have no logarithm. Remove 'log'.")
        return x

    def forward(self, ctx: Context, x: Array) -> Array:
        ops = ctx.ops
        if self.causal:
            mask = ops.constant(np.tri(*x.shape[-2:]))  # (queries, keys), 1 where key <= query
            x = ops.map(lambda x, mask: np.where(mask > 0, x, -math.inf), x, mask)
        # Subtracting the maximum keeps exp from overflowing.
        max_value = ops.reduce("maximum", lambda x: x, x, axes=[self.axis])
        y = ops.map(lambda x, max_value: np.exp(x - max_value), x, max_value)
        exp_sum = ops.sum(y, [self.axis])
        ops.map(np.divide, y, exp_sum, out=y)
        ctx.save(y)
        if not self.log:
            return y
        log_sum = ops.map(np.log, exp_sum)
        return ops.map(lambda x, max_value, log_sum: x - max_value - log_sum, x, max_value, log_sum)

    def backward(self, ctx: Context, dy: Array) -> Array:
        ops = ctx.ops
        (probabilities,) = ctx.saved
        if self.log:
            dy_sum = ops.sum(dy, [self.axis])
            return ops.map(lambda p, dy, dy_sum: dy - p * dy_sum, probabilities, dy, dy_sum)
        mean_dy = ops.reduce("add", np.multiply, probabilities, dy, axes=[self.axis])  # weighted by the probabilities
        return ops.map(lambda p, dy, mean_dy: p * (dy - mean_dy), probabilities, dy, mean_dy)
