"""Fused layers, which compute several consecutive layers in fewer passes over memory."""

import functools
from dataclasses import replace
from typing import cast

from mlcli.backends.base import FusedConvolutions, LazyMap
from mlcli.layers import Activation, BatchNorm, Context, Conv2D, Layer, MaxPool2D
from mlcli.layers.activations import GatedActivation
from mlcli.utils.shapes import Array, Shape

NORM_PREFIX = "norm."  # of the batchnorm's parameter keys in a `FusedConv2D` node

# The gradient of an `Activation` is a function of its output, and that of a `GatedActivation` of its input.
FusableActivation = Activation | GatedActivation


def _join_type_names(*layers: Layer | None) -> str:
    return " + ".join(layer.get_type_name() for layer in layers if layer is not None)


def _compute_activated_sum(activation: FusableActivation | None, x: Array, *shortcuts: Array) -> Array:
    total = sum(shortcuts, start=x)
    return activation.compute_output(total) if activation else total


class FusedBatchNorm(Layer):
    """Computes y = activation(batchnorm(x) + Σ shortcuts). The shortcut inputs and the activation are optional.

    With shortcuts, the activation must not be gated.
    """

    norm: BatchNorm
    activation: FusableActivation | None

    def get_type_name(self) -> str:
        return _join_type_names(self.norm, self.activation)

    def compute_output(self, x: Array, scale: Array, shift: Array, *shortcuts: Array) -> Array:
        """Return y as an elementwise function, given the batchnorm's per-channel scale and shift."""
        return _compute_activated_sum(self.activation, x * scale + shift, *shortcuts)

    def forward(self, ctx: Context, x: Array, *shortcuts: Array) -> Array:
        scale, shift = self.norm.compute_scale_and_shift(ctx, x)
        y = ctx.ops.map(self.compute_output, x, scale, shift, *shortcuts)
        if shortcuts and self.activation:
            ctx.save(*ctx.saved, y)  # after the batchnorm's own saved values
        return y

    def backward(self, ctx: Context, dy: Array) -> tuple[Array, ...]:
        (compute_dx, operands), dshortcuts = self.compute_lazy_gradients(ctx, dy)
        dx = ctx.ops.map(compute_dx, *operands) if ctx.needs[0] else None
        return dx, *dshortcuts

    def compute_lazy_gradients(self, ctx: Context, dy: Array) -> tuple[LazyMap, list[Array]]:
        """Write the parameter gradients. Return dx as an unevaluated map, and the gradient of each shortcut."""
        activation = self.activation
        shortcut_count = len(ctx.input_shapes) - 1
        if activation and shortcut_count == 0:

            def backpropagate_activation(normalized: Array, dy: Array) -> Array:
                if isinstance(activation, GatedActivation):
                    return activation.compute_gradient(normalized, dy)
                # Recomputing y is cheaper than reading it from memory.
                return activation.compute_gradient(activation.compute_output(normalized), dy)

            return self.norm.compute_lazy_gradient(ctx, dy, backpropagate_activation), []

        dsum = dy
        if activation:
            y = ctx.saved[-1]
            dsum = ctx.ops.map(activation.compute_gradient, y, dy)
        return self.norm.compute_lazy_gradient(ctx, dsum), [dsum] * shortcut_count


class FusedConv2D(Layer):
    """Computes conv2d, optional max pooling, and then either a `FusedBatchNorm` or activation(y + Σ shortcuts).

    The model may apply an `Activation` before the pooling. A non-decreasing function does not change which value is the
    maximum, and after pooling there are fewer values.
    """

    conv: Conv2D
    pool: MaxPool2D | None
    activation: FusableActivation | None
    fused_norm: FusedBatchNorm | None

    def get_type_name(self) -> str:
        return _join_type_names(self.conv, self.activation, self.pool, self.fused_norm)

    def count_multiply_adds(self, x: Shape, *_shortcuts: Shape) -> int:
        return self.conv.count_multiply_adds(x)

    def forward(self, ctx: Context, x: Array, *shortcuts: Array) -> Array:
        convolutions = cast(FusedConvolutions, ctx.ops.convolutions)
        norm_ctx = _create_norm_context(ctx)
        # In training, a gated activation is a separate pass, because its gradient needs its input.
        saves_activation_input = ctx.training and isinstance(self.activation, GatedActivation)
        epilogue_activation = None if saves_activation_input else self.activation
        epilogue = None
        if not self.fused_norm and (epilogue_activation or shortcuts):
            epilogue = LazyMap(functools.partial(_compute_activated_sum, epilogue_activation), shortcuts)
        elif self.fused_norm and not ctx.training:
            # The running statistics are known in advance, so batchnorm becomes the convolution's epilogue.
            scale, shift = self.fused_norm.norm.compute_inference_scale_and_shift(norm_ctx, x.ndim)
            epilogue = LazyMap(self.fused_norm.compute_output, (scale, shift, *shortcuts))

        window = self.conv.get_window(x.shape[2:])
        pool_window = self.pool.get_window(x.shape[2:]) if self.pool else None
        y, argmax_indices = convolutions.forward(
            x, ctx.params["weight"], ctx.params.get("bias"), window, pool_window, epilogue, ctx.training
        )
        saved_y = y if self.activation else None
        ctx.save(x, window, pool_window, argmax_indices, saved_y, norm_ctx)
        if self.fused_norm and ctx.training:
            return self.fused_norm.forward(norm_ctx, y, *shortcuts)
        if self.activation and saves_activation_input:
            return ctx.ops.map(self.activation.compute_output, y)
        return y

    def backward(self, ctx: Context, dy: Array) -> tuple[Array, ...]:
        convolutions = cast(FusedConvolutions, ctx.ops.convolutions)
        x, window, pool_window, argmax_indices, y, norm_ctx = ctx.saved
        shortcut_count = len(ctx.input_shapes) - 1
        if self.fused_norm:
            dy, dshortcuts = self.fused_norm.compute_lazy_gradients(norm_ctx, dy)
        else:
            if self.activation and shortcut_count:
                dy = ctx.ops.map(self.activation.compute_gradient, y, dy)
            elif self.activation:
                dy = LazyMap(self.activation.compute_gradient, (y, dy))
            dshortcuts = [dy] * shortcut_count
        accumulated_dx = ctx.pop_input_gradient()  # the kernel adds it to dx, which saves a separate pass
        dx = convolutions.backward(
            x,
            ctx.params["weight"],
            window,
            pool_window,
            argmax_indices,
            dy,
            ctx.grads["weight"],
            ctx.grads.get("bias"),
            ctx.needs[0],
            accumulated_dx,
        )
        return dx, *dshortcuts


def _create_norm_context(ctx: Context) -> Context:
    """Return a copy of `ctx` with only the batchnorm's parameters, under the keys that `BatchNorm` uses."""

    def select_norm_arrays(arrays: dict[str, Array]) -> dict[str, Array]:
        return {key.removeprefix(NORM_PREFIX): array for key, array in arrays.items() if key.startswith(NORM_PREFIX)}

    frozen = {key.removeprefix(NORM_PREFIX) for key in ctx.frozen if key.startswith(NORM_PREFIX)}
    return replace(ctx, params=select_norm_arrays(ctx.params), grads=select_norm_arrays(ctx.grads), frozen=frozen)
