"""Learning-rate schedules. Each is a stateless function from the step number to a factor on `lr`."""

import math
from typing import ClassVar

from pydantic import Field

from mlcli.config.fields import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt
from mlcli.config.registry import Registered

_MAX_DECIMAL_EXPONENT = 300  # a float overflows above 1e308
_WARMUP_DESCRIPTION = "The length of the warmup: a number of steps, or below 1 a fraction of all steps."


class Schedule(Registered):
    """A schedule multiplies `lr` by a factor. By default, that factor rises linearly from 0 to 1 during the warmup."""

    warmup: NonNegativeFloat = Field(default=0, description=_WARMUP_DESCRIPTION)

    def compute_factor(self, step: int, total_steps: int, steps_per_epoch: int) -> float:
        """Return the factor on the base learning rate at `step`, counted from 0."""
        warmup_steps = round(self._get_warmup_steps(total_steps))
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        progress = (step - warmup_steps) / max(total_steps - warmup_steps, 1)
        return self.compute_decay(progress, step // steps_per_epoch)

    def compute_decay(self, progress: float, epoch: int) -> float:
        """Return the factor after the warmup.

        Args:
            progress: Runs from 0 at the end of the warmup to 1 at the end of training.
            epoch: The number of completed epochs.
        """
        raise NotImplementedError

    def _get_warmup_steps(self, total_steps: int) -> float:
        return self.warmup * total_steps if self.warmup < 1 else self.warmup


class Constant(Schedule):
    """A constant learning rate."""

    kind: ClassVar = "constant"

    def compute_decay(self, progress: float, epoch: int) -> float:
        return 1.0


class StepDecay(Schedule):
    """Multiplies the learning rate by `gamma` once in `every` epochs."""

    kind: ClassVar = "step"
    every: PositiveInt = Field(default=10, description="The number of epochs between two decays.")
    gamma: PositiveFloat = Field(default=0.1, description="The factor of each decay.")

    def compute_decay(self, progress: float, epoch: int) -> float:
        return _compute_clamped_power(self.gamma, epoch // self.every)


class ExponentialDecay(Schedule):
    """Multiplies the learning rate by `gamma` after each epoch."""

    kind: ClassVar = "exponential"
    gamma: PositiveFloat = Field(default=0.9, description="The decay factor per epoch.")

    def compute_decay(self, progress: float, epoch: int) -> float:
        return _compute_clamped_power(self.gamma, epoch)


class PolynomialDecay(Schedule):
    """(1 - progress) to the `power`. A power of 1 is linear decay to zero."""

    kind: ClassVar = "poly"
    power: PositiveFloat = Field(default=1.0, description="The exponent of the polynomial.")

    def compute_decay(self, progress: float, epoch: int) -> float:
        return math.pow(1 - progress, self.power)


class CosineDecay(Schedule):
    """Cosine annealing of the factor from 1 to `final`."""

    kind: ClassVar = "cosine"
    final: Fraction = Field(default=0.0, description="The factor on `lr` at the end of training.")

    def compute_decay(self, progress: float, epoch: int) -> float:
        return _interpolate_cosine(1, self.final, progress)


class OneCycle(Schedule):
    """The factor rises from `initial` to 1 during the warmup and then falls to `final`, both by cosine annealing."""

    kind: ClassVar = "one_cycle"
    warmup: NonNegativeFloat = Field(default=0.3, description=_WARMUP_DESCRIPTION)
    initial: Fraction = Field(default=0.04, description="The factor on `lr` at the first step.")
    final: Fraction = Field(default=4e-6, description="The factor on `lr` at the last step.")

    def compute_factor(self, step: int, total_steps: int, steps_per_epoch: int) -> float:
        peak_step = self._get_warmup_steps(total_steps) - 1
        if step < peak_step:
            return _interpolate_cosine(self.initial, 1, step / peak_step)
        progress = (step - peak_step) / max(total_steps - 1 - peak_step, 1)
        return _interpolate_cosine(1, self.final, progress)


def _compute_clamped_power(base: float, exponent: int) -> float:
    if exponent * math.log10(base) < _MAX_DECIMAL_EXPONENT:
        return base**exponent
    return 10.0**_MAX_DECIMAL_EXPONENT


def _interpolate_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2
