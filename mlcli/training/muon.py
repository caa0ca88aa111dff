"""Muon (Jordan et al. 2024): momentum whose updates of hidden matrices are orthogonalized."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from mlcli.backends.base import Backend
from mlcli.config.fields import Fraction, NonNegativeFloat, Number, PositiveFloat, PositiveInt
from mlcli.training.optimizers import LR_DESCRIPTION, AdamW, Optimizer, ParameterGroup, ParameterViews
from mlcli.utils.shapes import Array, Shape, get_memory_order, view_in_order

_ADAMW = AdamW()
# From this ratio of columns to rows, iterating on the Gram matrix takes fewer multiplications.
_MIN_GRAM_ASPECT_RATIO = 1.5
# Each iteration multiplies the Gram matrix's rounding errors by up to a², so it is recomputed after this many.
_MAX_GRAM_ITERATIONS = 3


class _Matrix(NamedTuple):
    """A parameter as a matrix with one row for each index of axis 0, or as the transpose if it is stored that way."""

    views: ParameterViews
    group: ParameterGroup

    @property
    def logical_shape(self) -> tuple[int, int]:
        weight = self.views.weight
        return len(weight), weight.size // len(weight)

    @property
    def is_transposed(self) -> bool:
        weight = self.views.weight
        return bool(weight.strides[0] == weight.itemsize)

    @property
    def stored_shape(self) -> Shape:
        return self.logical_shape[::-1] if self.is_transposed else self.logical_shape

    def view_as_parameter(self, matrix: Array) -> Array:
        """View a contiguous `matrix` of `stored_shape` with the parameter's shape and memory order.

        That order may permute the columns, which commutes with orthogonalization.
        """
        weight = self.views.weight
        column_axes = [axis for axis in get_memory_order(weight) if axis != 0]
        order = [*column_axes, 0] if self.is_transposed else [0, *column_axes]
        return view_in_order(matrix.reshape(-1), weight.shape, order)


class Muon(Optimizer):
    """m = momentum · m + (1 - momentum) · g;  w -= lr · scale · orthogonalize(m), for each hidden matrix

    A convolution's weight is a matrix with one row for each filter. Embeddings, output layers, biases and
    normalization parameters are updated by `adamw` at `adamw_lr_scale` times the learning rate.
    """

    kind: ClassVar = "muon"
    lr: NonNegativeFloat = Field(default=0.02, description=LR_DESCRIPTION)
    weight_decay: NonNegativeFloat = Field(default=0.1, description="The decoupled weight decay.")
    momentum: Fraction = Field(default=0.95, description="The decay factor of m.")
    nesterov: bool = Field(default=True, description="Whether to orthogonalize momentum · m + (1 - momentum) · g.")
    ns_steps: Annotated[PositiveInt, Field(le=99)] = Field(
        default=5, description="The number of Newton-Schulz iterations."
    )
    ns_coefficients: tuple[Number, Number, Number] = Field(
        default=(3.4445, -4.775, 2.0315), description="Each iteration maps a singular value s to a s + b s³ + c s⁵."
    )
    eps: PositiveFloat = Field(default=1e-7, description="The lower bound of the norm that m is divided by.")
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = Field(
        default="original",
        description="The scale: √max(1, rows / columns), or for `match_rms_adamw` 0.2 √max(rows, columns).",
    )
    adamw_lr_scale: NonNegativeFloat | None = Field(
        default=None, description="Defaults to 0.15, or to 1 with `match_rms_adamw`."
    )

    def get_slot_names(self) -> tuple[str, ...]:
        """A hidden matrix keeps its momentum in AdamW's first slot."""
        return _ADAMW.get_slot_names()

    def compute_step_scalars(self, lr: float, weight_decay: float, step: int) -> tuple[float, ...]:
        adamw_lr_scale = self.adamw_lr_scale
        if adamw_lr_scale is None:
            adamw_lr_scale = 0.15 if self.adjust_lr_fn == "original" else 1.0
        return lr, 1 - lr * weight_decay, *_ADAMW.compute_step_scalars(lr * adamw_lr_scale, weight_decay, step)

    def step(self, ops: Backend, groups: Sequence[ParameterGroup]) -> None:
        matrices_by_shape = collections.defaultdict(list)
        for group in groups:
            adamw_group = dataclasses.replace(group, step_scalars=group.step_scalars[2:])
            for name, views in group.parameters.items():
                if name in group.matrix_names:
                    matrix = _Matrix(views, group)
                    matrices_by_shape[matrix.stored_shape].append(matrix)
                else:
                    _ADAMW.apply_update(ops, adamw_group, views)

        for shape, matrices in matrices_by_shape.items():
            directions = ops.empty((len(matrices), *shape))
            for index, matrix in enumerate(matrices):
                self._update_momentum(ops, matrix.views, matrix.view_as_parameter(directions[index]))
            directions = self._orthogonalize(ops, directions)
            for index, matrix in enumerate(matrices):
                self._update_weight(ops, matrix, matrix.view_as_parameter(directions[index]))

    def _update_momentum(self, ops: Backend, views: ParameterViews, direction_out: Array) -> None:
        def update(mean: Array, gradient: Array) -> tuple[Array, Array]:
            mean = self.momentum * mean + (1 - self.momentum) * gradient
            lookahead = self.momentum if self.nesterov else 1.0
            return mean, lookahead * mean + (1 - lookahead) * gradient

        mean = views.slots[0]
        ops.map(update, mean, views.gradient, out=(mean, direction_out))

    def _update_weight(self, ops: Backend, matrix: _Matrix, direction: Array) -> None:
        row_count, column_count = matrix.logical_shape
        if self.adjust_lr_fn == "original":
            scale = math.sqrt(max(1, row_count / column_count))
        else:
            scale = 0.2 * math.sqrt(max(row_count, column_count))

        def update(weight: Array, direction: Array, lr: Array, decay_factor: Array) -> Array:
            return weight * decay_factor - (lr * scale) * direction

        weight = matrix.views.weight
        ops.map(update, weight, direction, *matrix.group.step_scalars[:2, None], out=weight)

    def _orthogonalize(self, ops: Backend, x: Array) -> Array:
        """Move the singular values of each matrix in `x`, (count, rows, columns), toward 1."""
        squared_norm = ops.reduce("add", np.square, x, axes=[1, 2])
        inverse_norm = ops.map(lambda squared: 1 / np.maximum(np.sqrt(squared), self.eps), squared_norm)
        x = ops.map(np.multiply, x, inverse_norm, out=x)

        _, row_count, column_count = x.shape
        short_side, long_side = sorted((row_count, column_count))
        block_size = _MAX_GRAM_ITERATIONS if long_side > _MIN_GRAM_ASPECT_RATIO * short_side else 1
        identity = ops.constant(np.eye(short_side))
        for start in range(0, self.ns_steps, block_size):
            iteration_count = min(block_size, self.ns_steps - start)
            if row_count <= column_count:
                x = ops.matmul(self._compute_factor(ops, ops.matmul(x, x.mT), identity, iteration_count), x)
            else:
                x = ops.matmul(x, self._compute_factor(ops, ops.matmul(x.mT, x), identity, iteration_count))
        return x

    def _compute_factor(self, ops: Backend, gram: Array, identity: Array, iteration_count: int) -> Array:
        """Return the symmetric Q for which Q X is X after `iteration_count` iterations, given `gram` G = X Xᵀ.

        One iteration is X ← P X for P = a I + b G + c G², so the next Gram matrix is P G P.
        """
        a, b, c = self.ns_coefficients
        square = ops.matmul(gram, gram)
        factor = ops.map(lambda one, g, g2: a * one + b * g + c * g2, identity, gram, square, out=square)
        if iteration_count == 1:
            return factor
        next_gram = ops.matmul(ops.matmul(factor, gram), factor)
        return ops.matmul(self._compute_factor(ops, next_gram, identity, iteration_count - 1), factor)
