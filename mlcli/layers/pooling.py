"""Pooling layers, which reduce each window of each channel to one value."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import Field

from mlcli.backends.numpy import im2col
from mlcli.backends.window import Window
from mlcli.config.fields import SizePair
from mlcli.layers.base import Layer, ShapeError, check_image_shape
from mlcli.layers.context import Context
from mlcli.layers.padding import NO_PADDING, PADDING_DESCRIPTION, PaddingField, compute_output_size, resolve_padding
from mlcli.layers.rng import draw_uniform
from mlcli.utils.shapes import CHANNELS_FIRST, CHANNELS_LAST, Array, Shape


class Pooling(Layer):
    """The base class of pooling layers with a sliding window."""

    positional: ClassVar = ("kernel", "stride")
    preserves_values: ClassVar = True
    kernel: SizePair = Field(default=(2, 2), description="The window size: one number, or [height, width].")
    stride: SizePair | None = Field(default=None, description="The step between windows. Defaults to `kernel`.")

    def is_output_channels_last(self, input_channels_last: bool) -> bool:
        return True

    def get_window(self, image_size: Shape) -> Window:
        """Return the window geometry for input images of `image_size` (H, W)."""
        return Window(self.kernel, self.stride or self.kernel)

    def output_shape(self, x: Shape) -> Shape:
        check_image_shape(x)
        return (*x[:2], *compute_output_size(self.get_window(x[2:]), x))


class PaddedPooling(Pooling):
    """The base class of pooling layers that support `padding` and `ceil_mode`."""

    padding: PaddingField = Field(default=NO_PADDING, description=PADDING_DESCRIPTION)
    ceil_mode: bool = Field(default=False, description="Round the output size up instead of down.")

    def get_window(self, image_size: Shape) -> Window:
        """Return the window geometry, in which `ceil_mode` becomes extra padding at the bottom and right."""
        unpadded_window = super().get_window(image_size)
        top, bottom, left, right = resolve_padding(self.padding, image_size, unpadded_window)
        kernel_height, kernel_width = self.kernel
        if max(top, bottom) >= kernel_height or max(left, right) >= kernel_width:
            raise ShapeError(f"padding={[top, bottom, left, right]} must be less than kernel={list(self.kernel)}.")
        if self.ceil_mode:
            height, width = image_size
            bottom += _compute_ceil_padding(height, top, bottom, kernel_height, unpadded_window.stride[0])
            right += _compute_ceil_padding(width, left, right, kernel_width, unpadded_window.stride[1])
        return replace(unpadded_window, padding=(top, bottom, left, right))


def _compute_ceil_padding(size: int, leading_padding: int, trailing_padding: int, kernel: int, stride: int) -> int:
    """Return the extra trailing padding that completes a partial last window, if that starts inside the image."""
    max_window_start = leading_padding + size + trailing_padding - kernel
    extra_padding = -max_window_start % stride
    starts_inside_image = max_window_start + extra_padding < leading_padding + size
    return extra_padding if starts_inside_image else 0


class MaxPool2D(PaddedPooling):
    """Takes the maximum of each window. If several elements have the maximum, the first receives the gradient.

    Shape: (N, C, H, W) → (N, C, H', W'), where H' = ⌊(H + total padding - kernel) / stride⌋ + 1. `stride` defaults to
    `kernel`.
    """

    kind: ClassVar = "maxpool2d"

    def forward(self, ctx: Context, x: Array) -> Array:
        y, argmax_indices = ctx.ops.max_pool(x, self.get_window(x.shape[2:]), return_indices=ctx.training)
        ctx.save(argmax_indices)
        return y

    def backward(self, ctx: Context, dy: Array) -> Array:
        (argmax_indices,) = ctx.saved
        height, width = ctx.input_shapes[0][2:]
        return ctx.ops.max_pool_gradient(dy, argmax_indices, self.get_window((height, width)), (height, width))


class AvgPool2D(PaddedPooling):
    """Takes the mean of each window.

    Shape: (N, C, H, W) → (N, C, H', W'), where H' = ⌊(H + total padding - kernel) / stride⌋ + 1. `stride` defaults to
    `kernel`.
    """

    kind: ClassVar = "avgpool2d"
    count_padding: bool = Field(default=True, description="Count padded elements as zeros in the mean.")

    def forward(self, ctx: Context, x: Array) -> Array:
        window, weight, divisors = self._build_depthwise_convolution(ctx)
        sums = ctx.ops.conv2d(x, weight, None, window)
        return ctx.ops.map(np.divide, sums, divisors, out=sums)

    def backward(self, ctx: Context, dy: Array) -> Array:
        window, weight, divisors = self._build_depthwise_convolution(ctx)
        height, width = ctx.input_shapes[0][2:]
        dsums = ctx.ops.map(np.divide, dy, divisors)
        return ctx.ops.conv2d_input_gradient(dsums, weight, window, (height, width))

    def _build_depthwise_convolution(self, ctx: Context) -> tuple[Window, Array, Array]:
        """Return the window and all-ones weight that sum each window, and the (H', W') element count of each."""
        _, channels, height, width = ctx.input_shapes[0]
        window = self.get_window((height, width))
        top, bottom, left, right = resolve_padding(self.padding, (height, width), window)  # without that of ceil_mode

        def count_elements(axis: int, size: int, leading_padding: int, trailing_padding: int) -> np.ndarray:
            starts = np.arange(ctx.output_shapes[0][2 + axis]) * window.stride[axis] - leading_padding
            stops = starts + self.kernel[axis]
            if self.count_padding:
                return np.minimum(stops, size + trailing_padding) - starts
            return np.minimum(stops, size) - np.maximum(starts, 0)

        row_counts = count_elements(0, height, top, bottom)
        column_counts = count_elements(1, width, left, right)
        weight = ctx.ops.constant(np.ones((channels, 1, *self.kernel)))
        divisors = ctx.ops.constant(np.outer(row_counts, column_counts))
        return replace(window, groups=channels), weight, divisors


class StochasticPool2D(Pooling):
    """Samples one element of each window in training, with a probability proportional to its magnitude.

    Evaluation returns the expected value, Σ x² / Σ x. The inputs should be non-negative, as after a ReLU.

    Shape: (N, C, H, W) → (N, C, H', W'), where H' = ⌊(H - kernel) / stride⌋ + 1. `stride` defaults to `kernel`.
    """

    kind: ClassVar = "stochasticpool2d"
    recordable: ClassVar = False

    def forward(self, ctx: Context, x: Array) -> Array:
        patches = im2col.extract_patches(ctx.ops, x, self.get_window(x.shape[2:]), 0)
        taps = patches.reshape(*patches.shape[:3], -1, x.shape[1])  # (N, H', W', taps, C)
        y = self._sample_taps(ctx, taps) if ctx.training else self._compute_expectation(taps)  # (N, H', W', C)
        return y.transpose(CHANNELS_FIRST)

    def backward(self, ctx: Context, dy: Array) -> Array:
        (tap_ranks,) = ctx.saved
        height, width = ctx.input_shapes[0][2:]
        return im2col.max_pool_gradient(ctx.ops, dy, tap_ranks, self.get_window((height, width)), (height, width))

    def _sample_taps(self, ctx: Context, taps: Array) -> Array:
        cumulative_weights = np.abs(taps).cumsum(axis=3)
        total_weights = cumulative_weights[:, :, :, -1]
        thresholds = ctx.ops.map(draw_uniform, *ctx.get_rng_operands(total_weights)) * total_weights
        tap_indices = (cumulative_weights > thresholds[:, :, :, None]).argmax(axis=3)
        tap_count = taps.shape[3]
        ctx.save(ctx.ops.constant(tap_count - tap_indices))  # the encoding that im2col.max_pool_gradient takes
        return np.take_along_axis(taps, tap_indices[:, :, :, None], axis=3)[:, :, :, 0]

    def _compute_expectation(self, taps: Array) -> Array:
        sums = taps.sum(axis=3)
        nonzero_sums = np.where(sums == 0, 1, sums)
        return np.where(sums == 0, 0, np.square(taps).sum(axis=3) / nonzero_sums)


class GlobalPooling(Layer):
    """The base class of pooling layers whose window is the entire image."""

    preserves_values: ClassVar = True

    def output_shape(self, x: Shape) -> Shape:
        check_image_shape(x)
        return x[:2]


class GlobalAvgPool(GlobalPooling):
    """Takes the mean of each channel over the entire image.

    Shape: (N, C, H, W) → (N, C).
    """

    kind: ClassVar = "globalavgpool"

    def forward(self, ctx: Context, x: Array) -> Array:
        height, width = x.shape[2:]
        inverse_count = 1 / (height * width)
        return ctx.ops.reduce("add", lambda x: x * inverse_count, x, axes=[2, 3])[:, :, 0, 0]

    def backward(self, ctx: Context, dy: Array) -> Array:
        height, width = ctx.input_shapes[0][2:]
        inverse_count = 1 / (height * width)
        dx = ctx.ops.empty(ctx.input_shapes[0], CHANNELS_LAST)
        return ctx.ops.map(lambda dy: dy * inverse_count, dy[:, :, None, None], out=dx)


class GlobalMaxPool(GlobalPooling):
    """Takes the maximum of each channel over the entire image.

    Shape: (N, C, H, W) → (N, C).
    """

    kind: ClassVar = "globalmaxpool"

    def forward(self, ctx: Context, x: Array) -> Array:
        image_size = x.shape[2:]
        window = Window(kernel=image_size, stride=image_size)
        y, argmax_indices = ctx.ops.max_pool(x, window, return_indices=ctx.training)
        ctx.save(argmax_indices, window)
        return y[:, :, 0, 0]

    def backward(self, ctx: Context, dy: Array) -> Array:
        argmax_indices, window = ctx.saved
        return ctx.ops.max_pool_gradient(dy[:, :, None, None], argmax_indices, window, window.kernel)
