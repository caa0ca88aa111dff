"""2-D convolution and transposed convolution."""

import math
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from mlcli.backends.window import Window
from mlcli.config.fields import PaddingPair, PositiveInt, SizePair
from mlcli.layers.base import Parameter, ShapeError, check_image_shape
from mlcli.layers.context import Context
from mlcli.layers.linear import WeightedLayer
from mlcli.layers.padding import NO_PADDING, PADDING_DESCRIPTION, PaddingField, compute_output_size, resolve_padding
from mlcli.utils.shapes import FILTERS_LAST, Array, Shape


class Convolution(WeightedLayer):
    """The fields and checks that `Conv2D` and `Deconv2D` share."""

    positional: ClassVar = ("filters", "kernel", "stride", "padding")
    channel_axis: ClassVar = 1
    filters: PositiveInt = Field(description="The number of output channels.")
    kernel: SizePair = Field(default=(3, 3), description="The kernel size: one number, or [height, width].")
    stride: SizePair = Field(default=(1, 1), description="The step between kernel positions.")
    padding: PaddingField = Field(default=NO_PADDING, description=PADDING_DESCRIPTION)
    dilation: SizePair = Field(default=(1, 1), description="The spacing between kernel taps.")
    groups: PositiveInt = Field(default=1, description="The number of independent groups of channels and filters.")

    def is_output_channels_last(self, input_channels_last: bool) -> bool:
        return True

    def get_window(self, image_size: Shape) -> Window:
        """Return the window geometry. `image_size` is (H, W) of the padded side: conv2d's input, deconv2d's output."""
        unpadded_window = Window(self.kernel, self.stride, dilation=self.dilation, groups=self.groups)
        return replace(unpadded_window, padding=resolve_padding(self.padding, image_size, unpadded_window))

    def _check_input_shape(self, x: Shape) -> None:
        check_image_shape(x)
        channels = x[1]
        if channels % self.groups or self.filters % self.groups:
            raise ShapeError(
                f"groups={self.groups} must divide both the {channels} input channels and filters={self.filters}."
            )


class Conv2D(Convolution):
    """2-D convolution, computed as a cross-correlation like in PyTorch.

    y[f, i, j] = bias[f] + Σ weight[f, c, p, q] · x[c, i · stride + p · dilation, j · stride + q · dilation]

    Shape: (N, C, H, W) → (N, filters, H', W'), where H' = ⌊(H + total padding - dilation · (kernel - 1) - 1) / stride⌋
    + 1, or ⌈H / stride⌉ with `padding: same`. The weight is (filters, C / groups, kernel height, kernel width).
    `groups` equal to C gives a depthwise convolution.
    """

    kind: ClassVar = "conv2d"
    mixes_time_steps: ClassVar = True  # a sequence can be reshaped into an image
    has_filters: ClassVar = True

    def output_shape(self, x: Shape) -> Shape:
        self._check_input_shape(x)
        return (x[0], self.filters, *compute_output_size(self.get_window(x[2:]), x))

    def parameters(self, x: Shape) -> dict[str, Parameter]:
        weight = Parameter((self.filters, x[1] // self.groups, *self.kernel), self.init, order=FILTERS_LAST)
        return self.declare_weight_and_bias(weight, bias_size=self.filters)

    def count_multiply_adds(self, x: Shape) -> int:
        return math.prod(self.output_shape(x)) * x[1] // self.groups * math.prod(self.kernel)

    def forward(self, ctx: Context, x: Array) -> Array:
        ctx.save(x)
        return ctx.ops.conv2d(x, ctx.params["weight"], ctx.params.get("bias"), self.get_window(x.shape[2:]))

    def backward(self, ctx: Context, dy: Array) -> Array:
        ops = ctx.ops
        (x,) = ctx.saved
        window = self.get_window(x.shape[2:])
        ops.conv2d_weight_gradient(x, dy, window, out=ctx.grads["weight"])
        if self.bias:
            ops.sum(dy, [0, 2, 3], out=ctx.grads["bias"])
        if not ctx.needs[0]:
            return None
        return ops.conv2d_input_gradient(dy, ctx.params["weight"], window, x.shape[2:])


class Deconv2D(Convolution):
    """2-D transposed convolution. Its forward pass is the input gradient of conv2d, and vice versa.

    Shape: (N, C, H, W) → (N, filters, H', W'), where H' = (H - 1) · stride + dilation · (kernel - 1) + 1 - total
    padding + output_padding, or H · stride with `padding: same`. The weight is (C, filters / groups, kernel height,
    kernel width).
    """

    kind: ClassVar = "deconv2d"
    output_padding: PaddingPair = Field(
        default=(0, 0), description="Extra rows and columns at the bottom and right of the output; less than `stride`."
    )

    def output_shape(self, x: Shape) -> Shape:
        self._check_input_shape(x)
        batch_size, _, height, width = x
        if any(padding >= stride for padding, stride in zip(self.output_padding, self.stride, strict=True)):
            raise ShapeError(
                f"output_padding={list(self.output_padding)} must be less than stride={list(self.stride)}."
            )
        if self.padding == "same":
            if any(self.output_padding):
                raise ShapeError("`padding: same` already determines the output size. Remove 'output_padding'.")
            return (batch_size, self.filters, height * self.stride[0], width * self.stride[1])

        window = self.get_window((height, width))
        top, bottom, left, right = window.padding
        output_height = (height - 1) * self.stride[0] + window.dilated_kernel[0] - top - bottom + self.output_padding[0]
        output_width = (width - 1) * self.stride[1] + window.dilated_kernel[1] - left - right + self.output_padding[1]
        if min(output_height, output_width) < 1:
            raise ShapeError(
                f"padding={list(self.padding)} crops the entire output for the input shape {x}. Use less padding."
            )
        return (batch_size, self.filters, output_height, output_width)

    def parameters(self, x: Shape) -> dict[str, Parameter]:
        weight = Parameter((x[1], self.filters // self.groups, *self.kernel), self.init, order=FILTERS_LAST)
        return self.declare_weight_and_bias(weight, bias_size=self.filters)

    def count_multiply_adds(self, x: Shape) -> int:
        return math.prod(x) * self.filters // self.groups * math.prod(self.kernel)

    def forward(self, ctx: Context, x: Array) -> Array:
        ctx.save(x)
        height, width = ctx.output_shapes[0][2:]
        y = ctx.ops.conv2d_input_gradient(x, ctx.params["weight"], self.get_window((height, width)), (height, width))
        if not self.bias:
            return y
        return ctx.ops.map(lambda y, bias: y + bias, y, ctx.params["bias"][:, None, None], out=y)

    def backward(self, ctx: Context, dy: Array) -> Array:
        ops = ctx.ops
        (x,) = ctx.saved
        window = self.get_window(dy.shape[2:])
        ops.conv2d_weight_gradient(dy, x, window, out=ctx.grads["weight"])
        if self.bias:
            ops.sum(dy, [0, 2, 3], out=ctx.grads["bias"])
        if not ctx.needs[0]:
            return None
        return ops.conv2d(dy, ctx.params["weight"], None, window)
