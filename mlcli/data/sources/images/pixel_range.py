"""The range of values that is mapped to [0, 1], for images whose values are not bytes."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_STANDARD_MAXIMA = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
# One image is little evidence: with 10 and 14 bits among the choices, a dark one would be taken for a bright one.
_SINGLE_IMAGE_MAXIMA = (1, 2**8 - 1, 2**12 - 1, 2**16 - 1)
_OVERSHOOT = 0.05  # resampling and filtering take values slightly outside their range
_CLIPPING_TOLERANCE = 0.1  # as a fraction of the range


class ValueType(enum.IntEnum):
    """What the values of one image tell about its scale."""

    BYTE = enum.auto()  # 8 bits per channel
    INTEGER = enum.auto()  # any other integers
    NORMALIZED = enum.auto()  # fractions from 0 to 1
    FLOAT = enum.auto()  # any other fractions


class PixelRange(NamedTuple):
    """The values that become black and white, and whether they were fitted on images of integers."""

    low: float
    high: float
    is_integer: bool = False

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}"

    def covers(self, other: PixelRange) -> bool:
        """Return whether clipping to this range would change values in `other` only slightly."""
        margin = _CLIPPING_TOLERANCE * (self.high - self.low)
        return self.low - margin <= other.low and other.high <= self.high + margin


def detect_value_type(values: np.ndarray) -> ValueType:
    """Classify a high-depth image. Call it before resizing, which makes integers fractional."""
    if (values == np.rint(values)).all():
        return ValueType.INTEGER
    is_normalized = values.min() >= -_OVERSHOOT and values.max() <= 1 + _OVERSHOOT
    return ValueType.NORMALIZED if is_normalized else ValueType.FLOAT


def measure_range(values: np.ndarray) -> PixelRange:
    return PixelRange(float(values.min()), float(values.max()))


def choose_pixel_range(
    value_range: PixelRange, min_coverage: float = 0, maxima: Sequence[int] = _STANDARD_MAXIMA
) -> PixelRange:
    """Return the smallest standard range, such as 0 to 1 or 0 to 4,095, that holds `value_range`.

    If there is none, or the values span less than the fraction `min_coverage` of it, return their own range.
    """
    low, high, is_integer = value_range
    maximum = next((maximum for maximum in maxima if high <= maximum * (1 + _OVERSHOOT)), None)
    if maximum and low >= -_OVERSHOOT * high and high - low >= min_coverage * maximum:
        return PixelRange(0, maximum, is_integer)
    return PixelRange(low, high if high > low else low + max(1, abs(low)), is_integer)


def select_image_range(values: np.ndarray, value_type: ValueType, training_range: PixelRange | None) -> PixelRange:
    """Return `training_range`, or the image's own standard range if its values cannot be in the same units."""
    if value_type == ValueType.BYTE:
        return PixelRange(0, 255)
    if training_range is not None and _has_same_units(value_type, training_range):
        return training_range
    return choose_pixel_range(measure_range(values), maxima=_SINGLE_IMAGE_MAXIMA)


def _has_same_units(value_type: ValueType, training_range: PixelRange) -> bool:
    if value_type == ValueType.NORMALIZED:
        return not training_range.is_integer
    return value_type != ValueType.INTEGER or training_range != PixelRange(0, 1)


def scale_to_unit(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """Convert an image to float32 in [0, 1]."""
    scaled_values = (values.astype(np.float64) - pixel_range.low) / (pixel_range.high - pixel_range.low)
    return scaled_values.clip(0, 1).astype(np.float32)
