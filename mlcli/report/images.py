"""Encoding of arrays as PNG data URIs, for embedding in the page."""

import base64
import io

import numpy as np
from PIL import Image

_MAX_SIDE_PIXELS = 160
_NEGATIVE_RGB = np.array([33, 102, 172])
_POSITIVE_RGB = np.array([200, 60, 40])


def encode_sample_image(image: np.ndarray) -> str:
    """Encode a (C, H, W) input. uint8 pixels are kept, and other dtypes are min-max scaled to [0, 255]."""
    if image.dtype != np.uint8:
        image = 255 * (image.astype(float) - image.min()) / (np.ptp(image) or 1)
    return _encode_png(np.broadcast_to(image, (3, *image.shape[1:])).transpose(1, 2, 0))


def encode_filter_image(weights: np.ndarray) -> str:
    """Encode a (C, H, W) filter: three channels as RGB around gray, or one channel on a blue-white-red color map."""
    scaled = weights.transpose(1, 2, 0) / (np.abs(weights).max() or 1)  # (H, W, C), in [-1, 1]
    if len(weights) == 3:
        return _encode_png(127.5 * (1 + scaled))
    extreme_colors = np.where(scaled < 0, _NEGATIVE_RGB, _POSITIVE_RGB)
    return _encode_png(255 + np.abs(scaled) * (extreme_colors - 255))


def _encode_png(pixels: np.ndarray) -> str:
    """`pixels` has the shape (H, W, 3) and values in [0, 255]."""
    image = Image.fromarray(np.ascontiguousarray(pixels, np.uint8))
    image.thumbnail((_MAX_SIDE_PIXELS, _MAX_SIDE_PIXELS))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
