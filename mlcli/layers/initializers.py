"""Parameter initializers, which layers take in the fields `init` and `bias_init`."""

import math
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from mlcli.config.fields import NonNegativeFloat, Number, create_spec_validator
from mlcli.config.registry import Registered
from mlcli.utils.shapes import Shape


class Initializer(Registered):
    """The base class of initializers."""

    def create_array(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        """Return the initial values of a parameter with the logical shape `shape`."""
        raise NotImplementedError


def _compute_fans(shape: Shape) -> tuple[int, int]:
    """Return (fan_in, fan_out) for a weight of shape (outputs, inputs, *kernel)."""
    if len(shape) < 2:
        size = math.prod(shape)
        return size, size
    output_count, input_count, *kernel = shape
    kernel_size = math.prod(kernel)
    return input_count * kernel_size, output_count * kernel_size


class FanIn(Initializer):
    """Uniform distribution within ±1 / √(fan in), PyTorch's default. Small weights keep Adam's first steps stable."""

    kind: ClassVar = "fan_in"

    def create_array(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        fan_in, _ = _compute_fans(shape)
        return Uniform.from_bound(1 / math.sqrt(fan_in)).create_array(rng, shape)


class He(Initializer):
    """Normal distribution with variance 2 / fan in, which preserves the scale of activations through ReLU layers."""

    kind: ClassVar = "he"

    def create_array(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        fan_in, _ = _compute_fans(shape)
        return Normal(std=math.sqrt(2 / fan_in)).create_array(rng, shape)


class Xavier(Initializer):
    """Uniform distribution with variance 2 / (fan in + fan out), also known as Glorot initialization."""

    kind: ClassVar = "xavier"

    def create_array(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        fan_in, fan_out = _compute_fans(shape)
        return Uniform.from_bound(math.sqrt(6 / (fan_in + fan_out))).create_array(rng, shape)


class Orthogonal(Initializer):
    """Random matrix with orthonormal rows, or with orthonormal columns if it has fewer columns than rows."""

    kind: ClassVar = "orthogonal"

    def create_array(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        row_count = shape[0] if shape else 1
        column_count = math.prod(shape[1:])
        tall_shape = (max(row_count, column_count), min(row_count, column_count))
        q, r = np.linalg.qr(rng.standard_normal(tall_shape))
        q *= np.sign(np.diagonal(r))  # QR's sign convention would bias the distribution
        matrix = q if row_count >= column_count else q.T
        return matrix.reshape(shape)


class Normal(Initializer):
    """Normal distribution with the given `mean` and `std`."""

    kind: ClassVar = "normal"
    positional: ClassVar = ("std",)
    std: NonNegativeFloat = Field(default=1.0, description="The standard deviation.")
    mean: Number = Field(default=0.0, description="The mean.")

    def create_array(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        return np.asarray(rng.standard_normal(shape, np.float32) * self.std + self.mean)


class Uniform(Initializer):
    """Uniform distribution over `range`."""

    kind: ClassVar = "uniform"
    positional: ClassVar = ("range",)
    range: tuple[Number, Number] = Field(default=(-1.0, 1.0), description="The bounds, as [low, high].")

    @classmethod
    def from_bound(cls, bound: float) -> Self:
        """Create the distribution over [-bound, bound]."""
        return cls(range=(-bound, bound))

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        low, high = self.range
        if low > high:
            raise ValueError(f"'range' must have the lower bound first; got [{low}, {high}]")
        return self

    def create_array(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        low, high = self.range
        return np.asarray(rng.random(shape, np.float32) * (high - low) + low)


class Constant(Initializer):
    """Sets every element to `value`."""

    kind: ClassVar = "constant"
    positional: ClassVar = ("value",)
    value: Number = Field(default=0.0, description="The value of every element.")

    def create_array(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        return np.full(shape, self.value, np.float32)


InitializerField = Annotated[Initializer, create_spec_validator(Initializer)]
ZEROS = Constant(value=0)
ONES = Constant(value=1)
