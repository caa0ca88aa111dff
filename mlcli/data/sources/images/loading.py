"""Decoding the image files of a split to arrays of one shape, which are cached if the files are many or large."""

import functools
import io
import json
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, TypedDict

import numpy as np

from mlcli.data import cache
from mlcli.data.sources.images.decoding import decode_image, get_image_size, get_value_type, resize_to_array
from mlcli.data.sources.images.pixel_range import (
    PixelRange,
    ValueType,
    choose_pixel_range,
    measure_range,
    scale_to_unit,
    select_image_range,
)
from mlcli.errors import UnreadableFileError
from mlcli.utils.formatting import format_count
from mlcli.utils.shapes import Shape

logger = logging.getLogger(__name__)

MIN_CACHED_FILES = 1000  # from this many files, decoding is slow enough to cache even a small result

_MAX_PRESERVED_SIDE = 96
_DEFAULT_SIDE = 64
_SHAPE_SAMPLE_COUNT = 32
_MIN_RANGE_COVERAGE = 0.25  # values that span less of their standard range would have little contrast

_Dtype = Literal["uint8", "float32"]
_DTYPES: tuple[_Dtype, ...] = ("uint8", "float32")


class _Index(TypedDict):
    value_types: list[int]  # for each readable file
    errors: list[tuple[int, str]]  # the index of each unreadable file, and the message


@dataclass(frozen=True)
class ResizedImages:
    """N images of one shape, before the values of the high-depth ones are scaled.

    Attributes:
        byte_images: uint8 (N - M, C, H, W): the images with 8 bits per channel.
        high_depth_images: float32 (M, C, H, W): the others, in the units of their files.
        value_types: (N,): the `ValueType` of each image, which also tells the array that holds it.
        errors: The message for each file that could not be read, by its index among the files.
    """

    byte_images: np.ndarray
    high_depth_images: np.ndarray
    value_types: np.ndarray
    errors: dict[int, str]

    def __len__(self) -> int:
        return len(self.value_types)

    def fit_pixel_range(self, rows: np.ndarray) -> PixelRange | None:
        """Return one range for the high-depth images among `rows`, or None if there is none."""
        is_high_depth = self.value_types != ValueType.BYTE
        high_depth_rows = rows[is_high_depth[rows]]
        if len(high_depth_rows) == 0:
            return None
        indices = np.cumsum(is_high_depth)[high_depth_rows] - 1
        lows = self.high_depth_images.min(axis=(1, 2, 3))[indices]
        highs = self.high_depth_images.max(axis=(1, 2, 3))[indices]

        # Beside images of integers, normalized images have a scale of their own.
        value_types = self.value_types[high_depth_rows]
        is_integer = bool(ValueType.FLOAT not in value_types and (highs[value_types == ValueType.INTEGER] > 1).any())
        if is_integer:
            lows = lows[value_types == ValueType.INTEGER]
        # Among images with their own scale the contrast is not stretched, so that all look alike.
        min_coverage = _MIN_RANGE_COVERAGE if len(lows) == len(rows) else 0
        return choose_pixel_range(PixelRange(float(lows.min()), float(highs.max()), is_integer), min_coverage)

    def to_pixels(self, pixel_range: PixelRange | None) -> np.ndarray:
        """Return (N, C, H, W): uint8 if all images have 8 bits, and otherwise float32 in [0, 1]."""
        if len(self.high_depth_images) == 0:
            return self.byte_images
        shape = (len(self), *self.high_depth_images.shape[1:])
        return cache.create_temporary_array(shape, np.float32, self._iterate_scaled_images(pixel_range))

    def _iterate_scaled_images(self, pixel_range: PixelRange | None) -> Iterator[np.ndarray]:
        byte_images = iter(self.byte_images)
        high_depth_images = iter(self.high_depth_images)
        clipped_count = 0
        for value_type in self.value_types:
            image = next(byte_images if value_type == ValueType.BYTE else high_depth_images)
            image_range = select_image_range(image, value_type, pixel_range)
            if not image_range.covers(measure_range(image)):
                clipped_count += 1
            yield scale_to_unit(image, image_range)
        if clipped_count:
            logger.warning("Clipped %s to the training range of %s.", format_count(clipped_count, "image"), pixel_range)


def infer_image_shape(directory: Path, files: Sequence[Path]) -> Shape:
    """Choose (C, H, W) from a sample of the training `files`, which lie below `directory`.

    Small images of one size keep it, and others become squares. C is 1 if every sampled image is gray.
    """
    sampled_files = tuple(files[:: max(1, len(files) // _SHAPE_SAMPLE_COUNT)])
    return _infer_sample_shape(sampled_files, cache.FileCache.for_path(directory.absolute(), sampled_files))


@functools.lru_cache(maxsize=1)  # every split needs the shape
def _infer_sample_shape(files: Sequence[Path], _file_states: cache.FileCache) -> Shape:
    sizes = set()
    channels = 1
    for file in files:
        try:
            image = decode_image(file)
        except UnreadableFileError:  # `read_images` reports it
            continue
        sizes.add(get_image_size(image))
        if np.ptp(resize_to_array(image, (3, 16, 16)), axis=0).any():
            channels = 3
    if not sizes:
        return 3, _DEFAULT_SIDE, _DEFAULT_SIDE
    max_side = max(max(size) for size in sizes)
    if len(sizes) == 1 and max_side <= _MAX_PRESERVED_SIDE:
        return channels, *sizes.pop()
    side = min(max_side, _DEFAULT_SIDE)
    return channels, side, side


def read_images(directory: Path, files: Sequence[Path], shape: Shape, uses_format_1: bool = False) -> ResizedImages:
    """Decode and resize the readable ones of `files`, which lie below `directory`."""
    file_cache = cache.FileCache.for_path(directory, files)
    is_large = file_cache.is_large or len(files) * math.prod(shape) >= cache.MIN_CACHED_BYTES
    if len(files) < MIN_CACHED_FILES and not is_large:
        buffers = {dtype: io.BytesIO() for dtype in _DTYPES}
        index = _write_images(files, shape, uses_format_1, buffers["uint8"], buffers["float32"])
        arrays = [np.frombuffer(buffers[dtype].getbuffer(), dtype) for dtype in _DTYPES]
    else:

        def write_entry(entry: Path) -> None:
            with (entry / "uint8").open("wb") as byte_file, (entry / "float32").open("wb") as float_file:
                index = _write_images(files, shape, uses_format_1, byte_file, float_file)
            (entry / "index.json").write_text(json.dumps(index))

        entry = file_cache.get_entry("images", (shape, uses_format_1), write_entry)
        index = json.loads((entry / "index.json").read_text())
        arrays = [_map_file(entry / dtype, dtype) for dtype in _DTYPES]

    byte_images, high_depth_images = (array.reshape(-1, *shape) for array in arrays)
    return ResizedImages(byte_images, high_depth_images, np.array(index["value_types"], int), dict(index["errors"]))


def _write_images(
    files: Sequence[Path], shape: Shape, uses_format_1: bool, byte_file: IO[bytes], float_file: IO[bytes]
) -> _Index:
    """Append each resized image to the file for its dtype."""
    index = _Index(value_types=[], errors=[])
    for file_index, file in enumerate(cache.track_progress(files, len(files))):
        try:
            image = decode_image(file, uses_format_1)
        except UnreadableFileError as error:
            index["errors"].append((file_index, error.message))
            continue
        value_type = get_value_type(image)
        index["value_types"].append(value_type)
        output_file = byte_file if value_type == ValueType.BYTE else float_file
        output_file.write(resize_to_array(image, shape).tobytes())
    return index


def _map_file(path: Path, dtype: _Dtype) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
