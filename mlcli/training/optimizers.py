"""Optimizers, with the same arithmetic as PyTorch's.

An elementwise optimizer defines `compute_update`, which the backend compiles into one fused loop over all parameters
of a group. An optimizer that needs the parameters' shapes, or matrix products, overrides `step`.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from mlcli.backends.base import Backend
from mlcli.config.fields import Fraction, NonNegativeFloat, PositiveFloat
from mlcli.config.registry import Registered
from mlcli.utils.shapes import Array

type Arrays = Sequence[Array]

LR_DESCRIPTION = "The base learning rate. Set either this or `train.lr`."
_CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_
_EPS_DESCRIPTION = "Added to the denominator to avoid division by zero."


class ParameterViews(NamedTuple):
    """Views, all of one shape, of weights and their training state. Writing to them updates the model."""

    weight: Array
    gradient: Array
    slots: Arrays  # in the order of `Optimizer.get_slot_names`


@dataclass(frozen=True)
class ParameterGroup:
    """Trainable parameters that share an optimizer, a learning rate and a weight decay.

    Attributes:
        parameters: Views of each parameter by name, with PyTorch's shapes. They need not be contiguous, and the
            columns of a dense weight that follows a flattened image may be permuted.
        flat_spans: The same memory as the fewest possible 1-D views. Gaps between parameters hold zeros.
        lr_scale: The factor on the scheduled learning rate.
        weight_decay: The group's weight decay, which replaces the optimizer's.
        step_scalars: (scalar count,) result of `Optimizer.compute_step_scalars` for this step, on the backend.
        optimizer: The optimizer whose `step` receives the group.
        matrix_names: The parameters to treat as matrices: those of hidden layers, or all that have rows and columns
            if an entry of `train.groups` names the optimizer.
    """

    parameters: Mapping[str, ParameterViews]
    flat_spans: Sequence[ParameterViews]
    lr_scale: float
    weight_decay: float
    step_scalars: Array
    optimizer: Optimizer
    matrix_names: Collection[str]


class Optimizer(Registered):
    """Base class of optimizers. An instance holds hyperparameters only; the trainer owns the state."""

    lr: NonNegativeFloat = Field(default=1e-3, description=LR_DESCRIPTION)
    weight_decay: NonNegativeFloat = Field(default=0.0, description="The L2 penalty: g += weight_decay · w.")

    def check_lr_conflict(self, lr: float | None) -> None:
        """Raise a ValueError if both the enclosing section's `lr` and this optimizer's are set."""
        if lr is not None and "lr" in self.model_fields_set:
            raise ValueError(f"lr={lr:g} conflicts with the optimizer's lr={self.lr:g}. Remove one")

    def get_slot_names(self) -> tuple[str, ...]:
        """Return the names of the state arrays kept for each parameter. They start at zero, and are checkpoint keys."""
        return ()

    def compute_step_scalars(self, lr: float, weight_decay: float, step: int) -> tuple[float, ...]:
        """Compute, on the host, the values that change from step to step. Their number must be constant.

        Args:
            lr: The group's learning rate for this step.
            weight_decay: The group's weight decay.
            step: The step number, counted from 1.
        """
        return (lr,)

    def compute_update(
        self, weight: Array, gradient: Array, slots: Arrays, scalars: Arrays, weight_decay: float
    ) -> tuple[Array, ...]:
        """Compute one update. This is an elementwise function, which the backend traces.

        Args:
            weight: The current weights.
            gradient: Their gradients, after clipping.
            slots: One array for each of `get_slot_names`.
            scalars: One value for each result of `compute_step_scalars`.
            weight_decay: The group's weight decay.

        Returns:
            The new weights, followed by the new slots.
        """
        raise NotImplementedError

    def step(self, ops: Backend, groups: Sequence[ParameterGroup]) -> None:
        """Update weights and slots in place. The default applies `compute_update` to each flat span.

        The call is captured once and replayed. An override must therefore compute only with `ops`, and take whatever
        changes between steps from `group.step_scalars`.

        Args:
            ops: The backend.
            groups: The trainable parameters that use this optimizer. Each is in exactly one group.
        """
        for group in groups:
            for span in group.flat_spans:
                self.apply_update(ops, group, span)

    def apply_update(self, ops: Backend, group: ParameterGroup, views: ParameterViews) -> None:
        """Apply `compute_update` in place to one parameter or flat span of `group`."""
        slot_count = len(views.slots)

        def update(weight: Array, gradient: Array, *operands: Array) -> tuple[Array, ...]:
            slots = operands[:slot_count]
            scalars = operands[slot_count:]
            return self.compute_update(weight, gradient, slots, scalars, group.weight_decay)

        scalars = group.step_scalars[:, None]  # unpacks into (1,) arrays, which broadcast
        ops.map(update, views.weight, views.gradient, *views.slots, *scalars, out=(views.weight, *views.slots))


def clip_gradient_norm(ops: Backend, gradients: Array, max_norm: float) -> None:
    """Scale the flat `gradients` in place so that their L2 norm is at most `max_norm`."""
    squared_norm = ops.reduce("add", np.square, gradients, axes=[0])
    scale = ops.map(lambda squared: np.minimum(max_norm / (np.sqrt(squared) + _CLIP_EPSILON), 1), squared_norm)
    ops.map(np.multiply, gradients, scale, out=gradients)


def add_l2_penalty(gradient: Array, weight: Array, weight_decay: float) -> Array:
    """Return gradient + weight_decay · weight."""
    return gradient + weight_decay * weight if weight_decay else gradient


class SGD(Optimizer):
    """v = momentum · v + g;  w -= lr · v, or with `nesterov` lr · (g + momentum · v)"""

    kind: ClassVar = "sgd"
    momentum: Fraction = Field(default=0.0, description="The decay factor of the velocity v.")
    nesterov: bool = Field(default=False, description="Whether to use Nesterov momentum. It needs `momentum` above 0.")

    @model_validator(mode="after")
    def _check_nesterov_has_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("'nesterov' needs a 'momentum' above 0, such as 0.9")
        return self

    def get_slot_names(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def compute_update(
        self, weight: Array, gradient: Array, slots: Arrays, scalars: Arrays, weight_decay: float
    ) -> tuple[Array, ...]:
        (lr,) = scalars
        gradient = add_l2_penalty(gradient, weight, weight_decay)
        if not self.momentum:
            return (weight - lr * gradient,)
        velocity = self.momentum * slots[0] + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return weight - lr * direction, velocity


class Adam(Optimizer):
    """w -= lr · m / (√v + eps), for bias-corrected moving averages m of g and v of g²"""

    kind: ClassVar = "adam"
    decouples_weight_decay: ClassVar[bool] = False
    betas: tuple[Fraction, Fraction] = Field(default=(0.9, 0.999), description="The decay factors of m and v.")
    eps: PositiveFloat = Field(default=1e-8, description=_EPS_DESCRIPTION)

    def get_slot_names(self) -> tuple[str, ...]:
        return "mean", "square"

    def compute_step_scalars(self, lr: float, weight_decay: float, step: int) -> tuple[float, ...]:
        beta1, beta2 = self.betas
        step_size = lr / (1 - beta1**step)
        bias_correction = 1 / math.sqrt(1 - beta2**step)
        decay_factor = 1 - lr * weight_decay
        return step_size, bias_correction, decay_factor

    def compute_update(
        self, weight: Array, gradient: Array, slots: Arrays, scalars: Arrays, weight_decay: float
    ) -> tuple[Array, ...]:
        beta1, beta2 = self.betas
        mean, square = slots
        step_size, bias_correction, decay_factor = scalars
        if self.decouples_weight_decay:
            weight = weight * decay_factor
        else:
            gradient = add_l2_penalty(gradient, weight, weight_decay)
        mean = beta1 * mean + (1 - beta1) * gradient
        square = beta2 * square + (1 - beta2) * gradient * gradient
        return weight - step_size * mean / (np.sqrt(square) * bias_correction + self.eps), mean, square


class AdamW(Adam):
    """Adam with decoupled weight decay: w *= 1 - lr · weight_decay"""

    kind: ClassVar = "adamw"
    decouples_weight_decay: ClassVar = True
    weight_decay: NonNegativeFloat = Field(default=0.01, description="The decoupled weight decay.")


class RMSprop(Optimizer):
    """v = alpha · v + (1 - alpha) · g²;  w -= lr · g / (√v + eps), with optional `momentum`"""

    kind: ClassVar = "rmsprop"
    lr: NonNegativeFloat = Field(default=1e-2, description=LR_DESCRIPTION)
    alpha: Fraction = Field(default=0.99, description="The decay factor of the moving average v.")
    momentum: Fraction = Field(default=0.0, description="The momentum that is applied to g / (√v + eps).")
    eps: PositiveFloat = Field(default=1e-8, description=_EPS_DESCRIPTION)

    def get_slot_names(self) -> tuple[str, ...]:
        return ("square", "velocity") if self.momentum else ("square",)

    def compute_update(
        self, weight: Array, gradient: Array, slots: Arrays, scalars: Arrays, weight_decay: float
    ) -> tuple[Array, ...]:
        (lr,) = scalars
        gradient = add_l2_penalty(gradient, weight, weight_decay)
        square = self.alpha * slots[0] + (1 - self.alpha) * gradient * gradient
        direction = gradient / (np.sqrt(square) + self.eps)
        if not self.momentum:
            return weight - lr * direction, square
        velocity = self.momentum * slots[1] + direction
        return weight - lr * velocity, square, velocity


class Adagrad(Optimizer):
    """s += g²;  w -= lr · g / (√s + eps)"""

    kind: ClassVar = "adagrad"
    lr: NonNegativeFloat = Field(default=1e-2, description=LR_DESCRIPTION)
    eps: PositiveFloat = Field(default=1e-10, description=_EPS_DESCRIPTION)

    def get_slot_names(self) -> tuple[str, ...]:
        return ("square",)

    def compute_update(
        self, weight: Array, gradient: Array, slots: Arrays, scalars: Arrays, weight_decay: float
    ) -> tuple[Array, ...]:
        (lr,) = scalars
        gradient = add_l2_penalty(gradient, weight, weight_decay)
        square = slots[0] + gradient * gradient
        return weight - lr * gradient / (np.sqrt(square) + self.eps), square
