"""Batch normalization and layer normalization."""

import math
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from mlcli.backends.base import ElementwiseFunction, LazyMap
from mlcli.config.fields import Integer, NonNegativeFloat, PositiveFloat
from mlcli.errors import InputError
from mlcli.layers.base import Layer, Parameter, ShapeError, normalize_axis
from mlcli.layers.context import Context
from mlcli.layers.initializers import ONES, ZEROS, InitializerField
from mlcli.utils.shapes import Array, Shape, index_along

_PIVOT_SUBSET_DIVISOR = 16


def compute_moments(ctx: Context, x: Array, axes: list[int]) -> tuple[Array, Array]:
    """Return the mean and the biased variance of `x` over `axes`, which remain with size 1.

    This is the shifted-data algorithm. The pivot is the mean of the first sixteenth of the values, which lies within
    four standard deviations of the true mean. One full pass therefore suffices, and a large mean costs no precision.
    """
    ops = ctx.ops
    inverse_count = 1 / math.prod(x.shape[axis] for axis in axes)
    first_axis = axes[0]
    if first_axis == x.ndim - 1:
        subset = x
    else:
        subset_length = math.ceil(x.shape[first_axis] / _PIVOT_SUBSET_DIVISOR)
        subset = x[index_along(first_axis, slice(subset_length))]
    inverse_subset_count = inverse_count * x.size / subset.size
    pivot = ops.reduce("add", lambda value: value * inverse_subset_count, subset, axes=axes)

    def compute_deviations(x: Array, pivot: Array) -> tuple[Array, Array]:
        return x - pivot, np.square(x - pivot)

    def convert_sums_to_moments(deviation_sum: Array, square_sum: Array, pivot: Array) -> tuple[Array, Array]:
        mean = pivot + deviation_sum * inverse_count
        variance = square_sum * inverse_count - np.square(deviation_sum * inverse_count)
        return mean, np.maximum(variance, 0)

    deviation_sum, square_sum = ops.reduce("add", compute_deviations, x, pivot, axes=axes)
    mean, variance = ops.map(convert_sums_to_moments, deviation_sum, square_sum, pivot)
    return mean, variance


class Normalization(Layer):
    """The base class of layers that standardize their input and then apply a learned affine transform."""

    eps: PositiveFloat = Field(default=1e-5, description="Added to the variance to avoid division by zero.")
    init: InitializerField = Field(default=ONES, description="The initializer of the weight.")
    bias_init: InitializerField = Field(default=ZEROS, description="The initializer of the bias.")

    def declare_affine_parameters(self, size: int) -> dict[str, Parameter]:
        return {"weight": Parameter((size,), self.init), "bias": Parameter((size,), self.bias_init)}


class BatchNorm(Normalization):
    """Batch normalization of each channel along `axis`.

    y = weight · (x - mean) / √(variance + eps) + bias

    Training uses the mean and variance of the batch, and moves `running_mean` and `running_var` toward them by
    `momentum`. Evaluation, and a frozen layer, use the running statistics.

    Shape: (N, C, …) → (N, C, …), with parameters of shape (C). For sequences (N, T, C), set `axis: -1`.
    """

    kind: ClassVar = "batchnorm"
    uses_batch_statistics: ClassVar = True
    momentum: Annotated[NonNegativeFloat, Field(le=1)] = Field(
        default=0.1, description="The weight of the current batch in the running statistics."
    )
    axis: Integer = Field(default=1, description="The channel axis.")

    def output_shape(self, x: Shape) -> Shape:
        if normalize_axis(self.axis, x) == 0:
            raise ShapeError(f"axis={self.axis} is the batch axis of the input shape {x}. Set it to the channel axis.")
        return x

    def parameters(self, x: Shape) -> dict[str, Parameter]:
        channels = x[self.axis]
        return self.declare_affine_parameters(channels) | {
            "running_mean": Parameter((channels,), ZEROS, learned=False),
            "running_var": Parameter((channels,), ONES, learned=False),
        }

    def forward(self, ctx: Context, x: Array) -> Array:
        scale, shift = self.compute_scale_and_shift(ctx, x)
        return ctx.ops.map(lambda x, scale, shift: x * scale + shift, x, scale, shift)

    def backward(self, ctx: Context, dy: Array) -> Array:
        compute_dx, operands = self.compute_lazy_gradient(ctx, dy)
        return ctx.ops.map(compute_dx, *operands) if ctx.needs[0] else None

    def compute_scale_and_shift(self, ctx: Context, x: Array) -> tuple[Array, Array]:
        """Return the per-channel scale and shift of y = x · scale + shift.

        In training, this also updates the running statistics and saves the values for `compute_lazy_gradient`.
        """
        if not ctx.training:
            return self.compute_inference_scale_and_shift(ctx, x.ndim)
        weight, bias, running_mean, running_var = self._get_broadcast_parameters(ctx, x.ndim)
        if self._has_frozen_statistics(ctx):
            mean = running_mean
            variance = running_var
        else:
            mean, variance = self._update_statistics(ctx, x, running_mean, running_var)
        scale, shift, inverse_std = ctx.ops.map(self._fold_statistics, weight, bias, mean, variance)
        ctx.save(x, scale, shift, mean, inverse_std)
        return scale, shift

    def compute_inference_scale_and_shift(self, ctx: Context, rank: int) -> tuple[Array, Array]:
        """Return the scale and shift for the running statistics, shaped to broadcast to an input with `rank` axes."""
        scale, shift, _ = ctx.ops.map(self._fold_statistics, *self._get_broadcast_parameters(ctx, rank))
        return scale, shift

    def compute_lazy_gradient(
        self, ctx: Context, dz: Array, compute_dy: ElementwiseFunction = lambda _y, dz: dz
    ) -> LazyMap:
        """Write the parameter gradients, and return dx as an elementwise map that is not yet evaluated.

        dx = scale · (dy - mean(dy) - x̂ · mean(dy · x̂)), where x̂ is the standardized input and the means are per
        channel over the full batch.

        Args:
            ctx: The context of `compute_scale_and_shift`. A fused layer may have appended to `ctx.saved`.
            dz: The gradient of z = f(y), where f is a fused activation or the identity.
            compute_dy: The elementwise function (y, dz) -> dy.
        """
        ops = ctx.ops
        x, scale, shift, mean, inverse_std, *_ = ctx.saved
        dweight = self._reshape_per_channel(ctx.grads["weight"], x.ndim)
        dbias = self._reshape_per_channel(ctx.grads["bias"], x.ndim)
        is_frozen = self._has_frozen_statistics(ctx)
        # Frozen statistics do not depend on x, so both mean terms vanish.
        inverse_count = 0.0 if is_frozen else 1 / self._count_values_per_channel(ctx, x)

        def compute_summands(x: Array, dz: Array, scale: Array, shift: Array, mean: Array) -> tuple[Array, Array]:
            dy = compute_dy(x * scale + shift, dz)
            return dy, dy * (x - mean)

        def scale_sums(dy_sum: Array, centered_sum: Array, inverse_std: Array) -> tuple[Array, ...]:
            dweight = centered_sum * inverse_std
            mean_dy = dy_sum * inverse_count
            centered_factor = centered_sum * np.square(inverse_std) * inverse_count  # mean(dy · x̂) / std
            return dy_sum, dweight, mean_dy, centered_factor

        def compute_dx(
            x: Array, dz: Array, scale: Array, shift: Array, mean: Array, mean_dy: Array, centered_factor: Array
        ) -> Array:
            dy = compute_dy(x * scale + shift, dz)
            return scale * (dy - mean_dy - (x - mean) * centered_factor)

        sums = ops.reduce("add", compute_summands, x, dz, scale, shift, mean, axes=self._get_reduction_axes(x.ndim))
        _, _, mean_dy, centered_factor = ops.map(scale_sums, *sums, inverse_std, out=(dbias, dweight, None, None))
        if not is_frozen:
            mean_dy, centered_factor = ctx.shard.sum_across_shards(ops, mean_dy, centered_factor)
        return LazyMap(compute_dx, (x, dz, scale, shift, mean, mean_dy, centered_factor))

    def _fold_statistics(self, weight: Array, bias: Array, mean: Array, variance: Array) -> tuple[Array, Array, Array]:
        inverse_std = 1 / np.sqrt(variance + self.eps)
        scale = weight * inverse_std
        shift = bias - mean * weight * inverse_std
        return scale, shift, inverse_std

    def _update_statistics(
        self, ctx: Context, x: Array, running_mean: Array, running_var: Array
    ) -> tuple[Array, Array]:
        """Update the running statistics in place, and return the mean and variance of the full batch."""
        count = self._count_values_per_channel(ctx, x)
        if count == 1:
            raise InputError(
                f"Layer {ctx.path}: cannot compute a variance from one sample. Use a batch of 2 or more samples."
            )
        mean, variance = compute_moments(ctx, x, self._get_reduction_axes(x.ndim))
        mean, variance = ctx.shard.combine_moments(ctx.ops, mean, variance)

        def compute_averages(old_mean: Array, old_var: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
            def update_average(average: Array, value: Array) -> Array:
                # A batch that contains NaN or infinity leaves the average unchanged.
                return np.where(variance < math.inf, average + self.momentum * (value - average), average)

            unbiased_variance = variance * (count / (count - 1))
            return update_average(old_mean, mean), update_average(old_var, unbiased_variance)

        ctx.ops.map(compute_averages, running_mean, running_var, mean, variance, out=(running_mean, running_var))
        return mean, variance

    def _has_frozen_statistics(self, ctx: Context) -> bool:
        return "running_mean" in ctx.frozen

    def _count_values_per_channel(self, ctx: Context, x: Array) -> int:
        """Count over the full batch, of which `x` may be one shard."""
        return ctx.shard.scale_to_full_batch(x.size // x.shape[self.axis])

    def _get_reduction_axes(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis != self.axis % rank]

    def _get_broadcast_parameters(self, ctx: Context, rank: int) -> list[Array]:
        keys = ("weight", "bias", "running_mean", "running_var")
        return [self._reshape_per_channel(ctx.params[key], rank) for key in keys]

    def _reshape_per_channel(self, vector: Array, rank: int) -> Array:
        """View a (C) vector with `rank` axes, such as (1, C, 1, 1)."""
        shape = [1] * rank
        shape[self.axis] = -1
        return vector.reshape(shape)


class LayerNorm(Normalization):
    """Layer normalization over the last axis.

    y = weight · (x - mean) / √(variance + eps) + bias

    Shape: (N, …, C) → (N, …, C), with parameters of shape (C).
    """

    kind: ClassVar = "layernorm"

    def output_shape(self, x: Shape) -> Shape:
        normalize_axis(-1, x)  # rejects a scalar
        return x

    def parameters(self, x: Shape) -> dict[str, Parameter]:
        return self.declare_affine_parameters(x[-1])

    def forward(self, ctx: Context, x: Array) -> Array:
        mean, variance = compute_moments(ctx, x, [x.ndim - 1])
        inverse_std = ctx.ops.map(lambda variance: 1 / np.sqrt(variance + self.eps), variance)

        def normalize_input(
            x: Array, mean: Array, inverse_std: Array, weight: Array, bias: Array
        ) -> tuple[Array, Array]:
            x_hat = (x - mean) * inverse_std
            return x_hat * weight + bias, x_hat

        y, x_hat = ctx.ops.map(normalize_input, x, mean, inverse_std, ctx.params["weight"], ctx.params["bias"])
        ctx.save(x_hat, inverse_std)
        return y

    def backward(self, ctx: Context, dy: Array) -> Array:
        """Compute dx = (g - mean(g) - x̂ · mean(g · x̂)) / std, where g = dy · weight and x̂ is the standardized input."""
        ops = ctx.ops
        x_hat, inverse_std = ctx.saved
        weight = ctx.params["weight"]
        inverse_count = 1 / dy.shape[-1]

        def compute_summands(dy: Array, weight: Array, x_hat: Array) -> tuple[Array, Array]:
            return dy * weight, dy * weight * x_hat

        def compute_dx(
            dy: Array, weight: Array, x_hat: Array, inverse_std: Array, g_sum: Array, g_x_hat_sum: Array
        ) -> Array:
            return (dy * weight - (g_sum + x_hat * g_x_hat_sum) * inverse_count) * inverse_std

        dweight, dbias = ops.reduce("add", lambda dy, x_hat: (dy * x_hat, dy), dy, x_hat, axes=range(dy.ndim - 1))
        ops.copy(dweight.reshape(-1), ctx.grads["weight"])
        ops.copy(dbias.reshape(-1), ctx.grads["bias"])
        g_sum, g_x_hat_sum = ops.reduce("add", compute_summands, dy, weight, x_hat, axes=[-1])
        return ops.map(compute_dx, dy, weight, x_hat, inverse_std, g_sum, g_x_hat_sum)
