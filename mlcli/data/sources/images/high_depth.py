"""Decoding images with more than 8 bits per channel, or with signed or float values.

Such an image is a finite float32 array (C, H, W) in its file's units, with C = 1 or 3. Pillow cannot open most of
them, and reduces 16-bit color to its high byte.
"""

import logging
import math
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from mlcli.data.sources.images.pixel_range import PixelRange, choose_pixel_range
from mlcli.utils.shapes import Shape

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_SIGNATURE = b"\x89PNG"
_PNG_BIT_DEPTH_OFFSET = 24
_MAX_SIDE = 200_000
_MAX_VALUE_COUNT = 200_000_000
_MAX_MAGNITUDE = 1e37  # GIS software marks missing pixels with the largest float32
_CONVENTIONAL_MISSING_VALUE = -9999  # also in files that do not declare it
_MIN_VISIBLE_CONTRAST = 1 / 255

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it logs every unusual tag


def validate_image_shape(shape: Shape) -> None:
    """Raise ValueError for a size that only a corrupt header or a decompression bomb declares."""
    if max(shape) > _MAX_SIDE or math.prod(shape) > _MAX_VALUE_COUNT:
        raise ValueError(f"its shape {shape} exceeds {_MAX_SIDE:,} per side or {_MAX_VALUE_COUNT:,} values")


def read_high_depth_file(path: Path) -> np.ndarray | None:
    """Decode a TIFF or PNG file, or return None if it has 8 bits per channel or another format."""
    with path.open("rb") as file:
        header = file.read(_PNG_BIT_DEPTH_OFFSET + 1)
    if header.startswith(_TIFF_SIGNATURES):
        return _read_tiff(path)
    if header.startswith(_PNG_SIGNATURE) and header[_PNG_BIT_DEPTH_OFFSET:] == bytes([16]):
        return _read_png(path)
    return None


def convert_high_depth_image(image: Image.Image) -> np.ndarray:
    """Convert an upright Pillow image of mode I, I;16 or F."""
    return _convert_samples(np.asarray(image)[None], has_alpha=False)


def _read_png(path: Path) -> np.ndarray:
    import imagecodecs  # slow to import

    with Image.open(path) as image:  # rejects an excessive size
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    samples = np.moveaxis(np.atleast_3d(imagecodecs.png_decode(path.read_bytes())), -1, 0)
    return _apply_orientation(_convert_samples(samples, has_alpha=len(samples) in (2, 4)), orientation)


def _read_tiff(path: Path) -> np.ndarray | None:
    import tifffile  # slow to import

    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        photometrics = (tifffile.PHOTOMETRIC.MINISWHITE, tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
        if page.dtype in (np.dtype(np.uint8), np.dtype(bool)) or page.photometric not in photometrics:
            return None
        validate_image_shape(page.shape)
        validate_image_shape(page.chunks)
        segment_ends = np.add(page.dataoffsets, page.databytecounts)
        if segment_ends.max() > tiff.filehandle.size:  # tifffile would pad compressed data with zeros
            raise ValueError("the file is truncated")

        series = tiff.series[0]
        if "S" in page.axes:
            samples = np.moveaxis(page.asarray(), page.axes.index("S"), 0)
        elif series.ndim == 3 and min(series.shape) == 3:  # color channels that were written as a stack of pages
            samples = np.moveaxis(series.asarray(), series.shape.index(3), 0)
        else:
            samples = page.asarray()[None]
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            samples[0] = 2**page.bitspersample - 1 - samples[0] if samples.dtype.kind == "u" else -samples[0]
        alpha_types = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
        has_alpha = any(sample_type in alpha_types for sample_type in page.extrasamples[-1:])
        missing_value = page.nodata if "GDAL_NODATA" in page.tags else None
        orientation = page.tags.valueof(ExifTags.Base.Orientation, 1)
    return _apply_orientation(_convert_samples(samples, has_alpha, missing_value), orientation)


def _convert_samples(samples: np.ndarray, has_alpha: bool, missing_value: float | None = None) -> np.ndarray:
    """Convert (bands, H, W) to float32. Missing pixels take the image's lowest value, and alpha blends toward white."""
    bands = samples[:-1] if has_alpha else samples
    if samples.ndim != 3 or len(bands) not in (1, 3) or samples.dtype.kind not in "uif":
        raise ValueError(f"it has {len(samples)} bands of {samples.dtype}; expected grayscale or RGB")
    values = bands.astype(np.float32)
    is_valid = (np.abs(values) < _MAX_MAGNITUDE) & (bands != missing_value)
    if values.min(initial=np.inf, where=is_valid) == _CONVENTIONAL_MISSING_VALUE:
        is_valid &= values != _CONVENTIONAL_MISSING_VALUE
    if not is_valid.any():
        raise ValueError("every pixel is NaN, infinite or marked as missing")
    values[~is_valid] = values.min(initial=np.inf, where=is_valid)
    if not has_alpha:
        return values

    alpha = np.nan_to_num(samples[-1].astype(np.float32))
    opaque_alpha = choose_pixel_range(PixelRange(0, float(alpha.max()))).high
    opacity = (alpha / opaque_alpha).clip(0, 1).astype(np.float32)
    white = max(opaque_alpha, float(values.max()))
    on_white = values * opacity + white * (1 - opacity)
    is_visible = on_white.min() < white * (1 - _MIN_VISIBLE_CONTRAST)
    return on_white if is_visible else values * opacity


def _apply_orientation(values: np.ndarray, orientation: int) -> np.ndarray:
    """Turn (C, H, W) upright, according to the value of its EXIF or TIFF orientation tag."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(1, 2)
    if orientation in (2, 3, 6, 7):
        values = values[:, :, ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[:, ::-1]
    return values
