"""Decoding an image so that it is upright and opaque, and resizing it to an array."""

import warnings
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageOps, UnidentifiedImageError

from mlcli.data.sources.images import format_1
from mlcli.data.sources.images.high_depth import convert_high_depth_image, read_high_depth_file, validate_image_shape
from mlcli.data.sources.images.pixel_range import ValueType, detect_value_type
from mlcli.errors import InputError, Location, UnreadableFileError
from mlcli.utils.shapes import Shape

# A Pillow image with 8 bits per channel, or a high-depth array (C, H, W).
DecodedImage = Image.Image | np.ndarray

_MAX_RESIZED_SIDE = 8192
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601, as in Pillow

pillow_heif.register_heif_opener()


def decode_image(source: Path | Image.Image, uses_format_1: bool = False) -> DecodedImage:
    """Decode a file or an open image, apply its EXIF orientation, and remove its transparency.

    Raises:
        UnreadableFileError: If the image is corrupt, too large, or in an unsupported format.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns about every unusual EXIF tag
            image = format_1.decode_to_8_bits(source) if uses_format_1 else _decode_upright(source)
            return image if isinstance(image, np.ndarray) else _remove_transparency(image)
    except Exception as error:  # a decoder can raise almost any type for corrupt input
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else " ".join(str(error).split())
        location = Location(str(source)) if isinstance(source, Path) else None
        raise UnreadableFileError(f"Cannot read the image ({cause or type(error).__name__}).", location) from None


def _decode_upright(source: Path | Image.Image) -> DecodedImage:
    if isinstance(source, Image.Image):
        validate_image_shape(source.size)
        image = ImageOps.exif_transpose(source)
        return convert_high_depth_image(image) if image.mode.startswith(("I", "F")) else image
    values = read_high_depth_file(source)
    if values is not None:
        return values
    with Image.open(source) as image:
        return _decode_upright(image)


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Composite the image on white, or on black if it would be invisible on white."""
    if image.mode == "LAB":  # Pillow cannot convert it to grayscale
        return image.convert("RGB")
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(on_white).min() < 255:
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)


def get_image_size(image: DecodedImage) -> tuple[int, int]:
    """Return the height and the width."""
    if isinstance(image, np.ndarray):
        return image.shape[1], image.shape[2]
    return image.height, image.width


def get_value_type(image: DecodedImage) -> ValueType:
    return detect_value_type(image) if isinstance(image, np.ndarray) else ValueType.BYTE


def resize_to_array(image: DecodedImage, shape: Shape) -> np.ndarray:
    """Return `image` with `shape` (C, H, W), as uint8, or for a high-depth image as float32 in the same units.

    Resizing does not preserve the aspect ratio.
    """
    channels, height, width = shape
    if max(height, width) > _MAX_RESIZED_SIDE:
        raise InputError(
            f"Cannot resize images to {height}×{width}: the limit is {_MAX_RESIZED_SIDE:,} per side. Lower data.size."
        )
    if isinstance(image, Image.Image):
        mode = "L" if channels == 1 else "RGB"
        resized = image.convert(mode).resize((width, height), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)

    bands = np.array([Image.fromarray(band).resize((width, height), Image.Resampling.BILINEAR) for band in image])
    if len(bands) > channels:
        bands = (bands * _LUMA_WEIGHTS[:, None, None]).sum(axis=0)
    return np.broadcast_to(bands, shape)
