"""Inverted dropout, with a mask that is recomputed instead of stored."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from mlcli.config.fields import Fraction
from mlcli.layers.base import Layer
from mlcli.layers.context import Context
from mlcli.layers.rng import draw_uniform
from mlcli.utils.shapes import Array


class Dropout(Layer):
    """Randomly zeroes elements in training. In evaluation it is the identity.

    y = 0 with probability `rate`, otherwise x / (1 - rate)
    """

    kind: ClassVar = "dropout"
    positional: ClassVar = ("rate",)
    preserves_values: ClassVar = True
    rate: Fraction = Field(default=0.5, description="The probability of zeroing an element.")

    def forward(self, ctx: Context, x: Array) -> Array:
        if not ctx.training or self.rate == 0:
            return x
        scale = 1 / (1 - self.rate)

        def apply_mask(x: Array, sample_key: Array, position_hash: Array) -> Array:
            return np.where(draw_uniform(sample_key, position_hash) < self.rate, 0, x * scale)

        return ctx.ops.map(apply_mask, x, *ctx.get_rng_operands(x))

    def backward(self, ctx: Context, dy: Array) -> Array:
        return self.forward(ctx, dy)  # the same step gives the same mask
