"""Random crop, horizontal flip and cutout, vectorized over a batch of raw training images."""

from typing import Any, Self

import numpy as np
from pydantic import Field

from mlcli.config.base import Settings
from mlcli.config.fields import NonNegativeInt, ensure_list
from mlcli.config.registry import split_spec
from mlcli.errors import InputError, Location
from mlcli.utils.shapes import Shape, get_array_module

# The values of transforms that are listed by name only.
_SHORTHAND_DEFAULTS = {"crop": 4, "flip": True, "cutout": 8}


class Augmentation(Settings):
    """The `data.augment` section. Transforms run in the order crop, flip, cutout."""

    crop: NonNegativeInt = Field(default=0, description="The maximum shift in pixels. The border is filled with zeros.")
    flip: bool = Field(default=False, description="Flip each image horizontally with probability 0.5.")
    cutout: NonNegativeInt = Field(default=0, description="The side length of a random square that is set to zero.")

    @classmethod
    def parse_spec(cls, spec: Any) -> Self:
        """Parse a mapping of fields, or a list such as `[flip, {crop: 2}]`."""
        if isinstance(spec, dict | cls):
            return cls.from_mapping(spec)
        fields = {}
        for item in ensure_list(spec):
            name, value, _ = split_spec(item, "transform", None)
            fields[name] = _SHORTHAND_DEFAULTS.get(name) if value is None else value
        return cls.from_mapping(fields)

    def validate_shape(self, sample_shape: Shape, location: Location | None) -> None:
        """Raise InputError unless samples of `sample_shape` can be augmented."""
        if len(sample_shape) != 3:
            raise InputError(
                f"data.augment requires images (C, H, W), but the sample shape is {sample_shape}. Remove data.augment.",
                location,
            )
        _, height, width = sample_shape
        if max(self.crop, self.cutout) >= min(height, width):
            raise InputError(
                f"crop={self.crop} and cutout={self.cutout} must be smaller than the {height}×{width} images.", location
            )

    def transform(
        self, images: np.ndarray, rng: np.random.Generator, shard: slice | None = None, batch_size: int = 0
    ) -> np.ndarray:
        """Return an augmented copy of `images`.

        Args:
            images: (N, C, H, W), on the host or on a GPU.
            rng: Source of the random offsets and flips.
            shard: The rows of a larger batch that `images` holds. Random values are drawn for the full batch, so
                each image is transformed as it would be without sharding.
            batch_size: Size of that full batch. Ignored without `shard`.
        """
        if shard is None:
            shard = slice(None)
            batch_size = len(images)

        top_offsets, left_offsets = rng.integers(0, 2 * self.crop + 1, (2, batch_size))[:, shard]
        images = self._pad_and_crop(images, top_offsets, left_offsets)
        if self.flip:
            flipped = np.flatnonzero(rng.random(batch_size)[shard] < 0.5)
            images[flipped] = images[flipped, :, :, ::-1]
        if self.cutout:
            xp = get_array_module(images)
            height, width = images.shape[2:]
            row_mask = self._compute_cutout_mask(height, rng.integers(0, height, batch_size)[shard])
            column_mask = self._compute_cutout_mask(width, rng.integers(0, width, batch_size)[shard])
            images *= ~(xp.asarray(row_mask)[:, None, :, None] & xp.asarray(column_mask)[:, None, None, :])
        return images

    def _pad_and_crop(self, images: np.ndarray, top_offsets: np.ndarray, left_offsets: np.ndarray) -> np.ndarray:
        xp = get_array_module(images)
        image_count, channels, height, width = images.shape
        padding = self.crop
        padded = xp.zeros((image_count, channels, height + 2 * padding, width + 2 * padding), images.dtype)
        padded[:, :, padding : padding + height, padding : padding + width] = images

        # A view of every possible crop: (N, C, top offset, left offset, H, W).
        offset_count = 2 * padding + 1
        crops_shape = (image_count, channels, offset_count, offset_count, height, width)
        crops = xp.lib.stride_tricks.as_strided(padded, crops_shape, padded.strides + padded.strides[2:])
        return crops[np.arange(image_count), :, top_offsets, left_offsets]

    def _compute_cutout_mask(self, axis_size: int, centers: np.ndarray) -> np.ndarray:
        """Return (N, axis_size), True inside each image's square. The square may extend past the border."""
        starts = centers[:, None] - self.cutout // 2
        offsets = np.arange(axis_size) - starts
        return (offsets >= 0) & (offsets < self.cutout)
