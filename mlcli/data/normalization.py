"""Standardization of inputs and regression targets, with statistics fitted on the training split."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from mlcli.errors import InputError
from mlcli.utils.shapes import get_array_module

MAX_MAGNITUDE = 1e140  # of a data value, so that the sum of squares in the variance stays finite
INVALID_VALUE_DESCRIPTION = f"NaN, infinity or a number beyond {MAX_MAGNITUDE:g}"

_MAX_PIXEL_VALUE = 255
_MAX_FLOAT_PIXEL_VALUE = 16  # a larger float cannot have been meant for the range [0, 1]
_ROBUST_CLIP = 3.0
MAX_CLIPPED_VALUE = 1e15  # its square is finite in float32


def is_valid_value(values: np.ndarray) -> np.ndarray:
    """Return, for each element of a float array, whether it is finite and smaller than `MAX_MAGNITUDE`."""
    if values.itemsize <= 4:
        return np.isfinite(values)
    return np.abs(values) < MAX_MAGNITUDE


def compute_median_and_spread(values: np.ndarray) -> tuple[float, float]:
    """Return the median and the interquartile range, which is 0 only for constant values.

    If most values are equal, the spread is the median distance of the others. Both results are rounded to two digits
    of the spread, so that a stored run does not reveal a single row's value.
    """
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
    spread = high - low
    if spread == 0:
        distances = np.abs(values[values != median] - median)
        if len(distances) == 0:
            return median, 0.0
        spread = float(np.median(distances))
    spread = max(spread, 1 / MAX_MAGNITUDE)
    decimals = 1 - math.floor(math.log10(spread))
    return (median if low == high else round(median, decimals)), round(spread, decimals)


class Standardizer:
    """Base class of the transforms `(x - mean) / std`, with one mean and one std per feature.

    Subclasses are dataclasses whose field names are keys in run.json and in ONNX metadata. Each has its own order of
    floating-point operations, on which exact resumption of stored runs depends.
    """

    mean: list[float]
    std: list[float]

    def __post_init__(self) -> None:
        has_equal_lengths = len(self.mean) == len(self.std) > 0
        if not has_equal_lengths or not np.isfinite([self.mean, self.std]).all() or min(self.std) <= 0:
            raise InputError(
                "mean and std must be finite and of equal length, with std above 0; "
                f"got mean={self.mean[:8]}, std={self.std[:8]}"
            )

    def transform(self, x: np.ndarray, /) -> np.ndarray:
        """Return the standardized batch."""
        raise NotImplementedError

    @staticmethod
    def _replace_zero_std(std: np.ndarray) -> list[float]:
        """Use std=1 for constant features, which are then only centered."""
        return np.where(std > 0, std, 1).tolist()


@dataclass(frozen=True, eq=False)  # hashed by identity, for the cache of `_get_coefficients`
class InputScaler(Standardizer):
    """Standardizes each channel of images (N, C, H, W), or otherwise each feature on the last axis.

    Attributes:
        pixels: If True, `mean` and `std` refer to the range [0, 1], and integer inputs are first divided by 255.
        mean: One value per channel or feature, or a single value for all.
        std: The standard deviations, of the same length.
        clip: If set, each standardized value z becomes z / √(1 + (z / clip)²), which is smooth and bounded by ±clip.
    """

    pixels: bool
    mean: list[float]
    std: list[float]
    clip: Annotated[float | None, Field(ge=1, le=1e6, exclude_if=lambda clip: clip is None)] = None

    @classmethod
    def create_identity(cls, pixels: bool = False) -> Self:
        return cls(pixels, [0.0], [1.0])

    @classmethod
    def fit(cls, batches: Iterable[np.ndarray], pixels: bool) -> Self:
        """Compute the statistics in one pass over `batches`."""
        count = 0
        # Values are shifted by the first one, which keeps the sums small and avoids cancellation in the variance.
        shift = np.zeros(1)
        shifted_sum = np.zeros(1)
        shifted_square_sum = np.zeros(1)
        for batch in batches:
            features = _group_by_feature(batch)
            if count == 0:
                shift = features[:1, :, :1].astype(np.float64)
            shifted = features - shift
            count += shifted.size // shifted.shape[1]
            shifted_sum = shifted_sum + shifted.sum(axis=(0, 2))
            shifted_square_sum = shifted_square_sum + np.einsum("ncp,ncp->c", shifted, shifted)

        value_range = _MAX_PIXEL_VALUE if pixels else 1
        shifted_mean = shifted_sum / count
        variance = np.maximum(shifted_square_sum / count - shifted_mean**2, 0)
        mean = (np.ravel(shift) + shifted_mean) / value_range
        std = np.sqrt(variance) / value_range
        return cls(pixels, mean.tolist(), cls._replace_zero_std(std))

    @classmethod
    def fit_robust(cls, features: np.ndarray, is_scaled: Sequence[bool]) -> Self:
        """Scale the columns of `features` (N, C) that `is_scaled` selects by their median and spread, and clip all.

        This is the preprocessing of RealMLP (Holzmüller et al. 2024). `mean` and `std` then hold those statistics.
        """
        statistics = [
            compute_median_and_spread(column) if is_column_scaled else (0.0, 1.0)
            for column, is_column_scaled in zip(features.T, is_scaled, strict=True)
        ]
        medians, spreads = np.transpose(statistics)
        return cls(False, medians.tolist(), cls._replace_zero_std(spreads), _ROBUST_CLIP)

    def validate_range(self, x: np.ndarray) -> None:
        """Raise InputError for pixels far above their dtype's range. GPU arrays were validated before their upload."""
        if not self.pixels or x.dtype == np.uint8 or not isinstance(x, np.ndarray):
            return
        if x.max() > (_MAX_FLOAT_PIXEL_VALUE if x.dtype.kind == "f" else _MAX_PIXEL_VALUE):
            raise InputError(
                f"Pixels go up to {x.max():g} in an array of dtype {x.dtype}. Pass uint8, or floats from 0 to 1."
            )

    def transform(self, x: np.ndarray, /) -> np.ndarray:
        """Return the standardized batch. Pixels may be integers in [0, 255] or floats in [0, 1]."""
        self.validate_range(x)
        is_image_batch = x.ndim == 4
        feature_count = x.shape[1] if is_image_batch else x.shape[-1]
        if len(self.mean) not in (1, feature_count):
            raise InputError(
                f"The model was trained on {len(self.mean)} channels or features, but the input shape is {x.shape}."
            )
        value_range = _MAX_PIXEL_VALUE if self.pixels and x.dtype.kind in "iu" else 1
        # 64-bit inputs are centered before rounding to float32, which preserves features with a large mean.
        dtype = np.float64 if x.dtype.itemsize > 4 else np.float32
        mean, inverse_std = _get_coefficients(self, value_range, is_image_batch, dtype)
        xp = get_array_module(x)
        standardized = np.subtract(x, xp.asarray(mean), dtype=dtype)
        standardized *= xp.asarray(inverse_std)
        if self.clip is not None:
            standardized = np.maximum(np.minimum(standardized, MAX_CLIPPED_VALUE), -MAX_CLIPPED_VALUE)
            standardized /= np.sqrt(1 + np.square(standardized / self.clip))
        return standardized


@dataclass(frozen=True)
class TargetScaler(Standardizer):
    """Standardizes each regression target, so that one learning rate suits targets in any unit."""

    mean: list[float]
    std: list[float]

    @classmethod
    def fit(cls, targets: np.ndarray) -> Self:
        columns = targets.reshape(len(targets), -1).astype(np.float64)
        return cls(columns.mean(axis=0).tolist(), cls._replace_zero_std(columns.std(axis=0)))

    def transform(self, targets: np.ndarray, /) -> np.ndarray:
        xp = get_array_module(targets)
        columns = targets.reshape(len(targets), -1)
        standardized = (columns - xp.asarray(self.mean)) / xp.asarray(self.std)
        return standardized.astype(np.float32).reshape(targets.shape)

    def inverse_transform(self, outputs: np.ndarray) -> np.ndarray:
        """Convert model outputs to the targets' original units."""
        columns = outputs.reshape(len(outputs), -1)
        return (columns * self.std + self.mean).reshape(outputs.shape)


@functools.lru_cache(maxsize=8)
def _get_coefficients(
    scaler: InputScaler, value_range: int, is_image_batch: bool, dtype: type[np.floating]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `mean` and `1 / std` in the input's units, shaped to broadcast over a batch."""
    shape = (-1, 1, 1) if is_image_batch else (-1,)
    mean = np.reshape(scaler.mean, shape) * value_range
    std = np.reshape(scaler.std, shape) * value_range
    return mean.astype(dtype), (1 / std).astype(dtype)


def _group_by_feature(batch: np.ndarray) -> np.ndarray:
    """Reshape to (rows, channels or features, pixels)."""
    if batch.ndim == 4:
        return batch.reshape(len(batch), batch.shape[1], -1)
    feature_count = batch.shape[-1] if batch.ndim > 1 else 1
    return batch.reshape(-1, feature_count, 1)
