"""Preparing unlabeled images for prediction, as the run's training images were."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from mlcli.data.cache import create_temporary_array
from mlcli.data.sources.images.decoding import (
    DecodedImage,
    decode_image,
    get_image_size,
    get_value_type,
    resize_to_array,
)
from mlcli.data.sources.images.files import describe_other_paths, scan_directory
from mlcli.data.sources.images.mnist_style import convert_to_mnist_style
from mlcli.data.sources.images.pixel_range import (
    PixelRange,
    measure_range,
    scale_to_unit,
    select_image_range,
)
from mlcli.errors import InputError, UnreadableFileError
from mlcli.utils.shapes import Shape

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImagePreprocessor:
    """Converts images to the input of a run: uint8, or float32 in [0, 1] if the run has a `pixel_range`.

    Attributes:
        shape: The model's input shape (C, H, W).
        uses_format_1: Whether the run has format 1, and reduces high-depth images by its rules.
        foreground_fraction: If not None, each image passes through `convert_to_mnist_style`.
        pixel_range: The range of the high-depth training images, or None if there were none.
    """

    shape: Shape
    uses_format_1: bool
    foreground_fraction: float | None
    pixel_range: PixelRange | None = None

    def read_files(self, path: Path) -> tuple[list[str], np.ndarray]:
        """Return the names and the array (N, *shape) of an image file, or of the readable images in a directory."""
        if not path.is_dir():
            return self._convert_all([path], skips_unreadable=False)
        directory = scan_directory(path)
        for description in describe_other_paths(directory.list_other_paths()):
            logger.warning("Left out %s.", description)
        if not directory.has_images:
            raise InputError(f"{path} has no images. Specify a directory of files such as .png or .jpg.")
        names, images = self._convert_all(directory.list_images(), skips_unreadable=True)
        if not names:
            raise InputError(f"No image in {path} can be read. Replace the files.")
        return names, images

    def convert_images(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return the array (N, *shape) of open images."""
        return self._convert_all(images, skips_unreadable=False)[1]

    def _convert_all(
        self, sources: Sequence[Path | Image.Image], skips_unreadable: bool
    ) -> tuple[list[str], np.ndarray]:
        """Convert `sources`, and log each distinct sequence of conversions once."""
        names = []
        logged_summaries = {""}

        def iterate_arrays() -> Iterator[np.ndarray]:
            for index, source in enumerate(sources):
                name = str(source) if isinstance(source, Path) else f"Image {index}"
                try:
                    image = decode_image(source, self.uses_format_1)
                except UnreadableFileError as error:
                    if not skips_unreadable:
                        raise
                    logger.warning("Left out %s", error)
                    continue
                array, conversions = self._convert_image(image, name)
                summary = ", ".join(conversions)
                if summary not in logged_summaries:
                    logger.info("%s%s: %s.", name, " and similar files" if len(sources) > 1 else "", summary)
                    logged_summaries.add(summary)
                names.append(name)
                yield array
            for _ in range(len(sources) - len(names)):  # the result was allocated for all sources
                yield np.zeros(self.shape)

        dtype = np.float32 if self.pixel_range else np.uint8
        images = create_temporary_array((len(sources), *self.shape), dtype, iterate_arrays())
        return names, images[: len(names)]

    def _convert_image(self, image: DecodedImage, name: str) -> tuple[np.ndarray, list[str]]:
        """Return the model's input, and a description of each conversion that was applied."""
        channels, height, width = self.shape
        needs_resizing = get_image_size(image) != (height, width)
        conversions = []
        if isinstance(image, np.ndarray) and self.pixel_range is None:
            image_range = select_image_range(image, get_value_type(image), training_range=None)
            image = _convert_to_8_bits(image, image_range)
            conversions.append(f"values from {image_range} scaled to 8 bits")
        if isinstance(image, Image.Image):
            if channels == 1 and image.mode != "L":
                conversions.append("converted to grayscale")
            if self.foreground_fraction is not None:
                image, style_conversions = convert_to_mnist_style(image, self.shape, self.foreground_fraction)
                conversions += style_conversions
        if needs_resizing:
            conversions.append(f"resized to {width}×{height}")

        array = resize_to_array(image, self.shape)
        if self.pixel_range is None:
            return array, conversions
        image_range = select_image_range(array, get_value_type(image), self.pixel_range)
        if image_range != self.pixel_range:
            conversions.append(f"values from {image_range} taken to span the training range of {self.pixel_range}")
        value_range = measure_range(array)
        if not image_range.covers(value_range):
            logger.warning(
                "%s: values from %s are clipped to the training range of %s.", name, value_range, image_range
            )
        return scale_to_unit(array, image_range), conversions


def _convert_to_8_bits(values: np.ndarray, pixel_range: PixelRange) -> Image.Image:
    bands = [Image.fromarray(np.rint(255 * scale_to_unit(band, pixel_range)).astype(np.uint8)) for band in values]
    return Image.merge("L" if len(bands) == 1 else "RGB", bands)
