"""Converting a drawing, or a photo of one, to the style of MNIST: light strokes centered on black."""

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from mlcli.utils.shapes import Shape

_NOISE_THRESHOLD = 0.3  # fraction of the strongest stroke; weaker contrast is paper texture or shadow
_MNIST_STROKE_COVERAGE = 0.22  # approximate fraction of a digit's bounding box that its strokes cover
_WORKING_SIDE = 100  # strokes are dilated at this resolution
_MAX_DILATIONS = 4


def convert_to_mnist_style(
    image: Image.Image, shape: Shape, foreground_fraction: float
) -> tuple[Image.Image, list[str]]:
    """Invert, crop, dilate and center a drawing. An image that already has the target size is at most inverted.

    Args:
        image: The drawing, on a uniform background.
        shape: The model's input shape (C, H, W).
        foreground_fraction: The fraction of the shorter side that the strokes should span.

    Returns:
        The converted image, and a description of each conversion that was applied.
    """
    _, height, width = shape
    gray = np.asarray(image.convert("L"), np.float32)
    border = np.concatenate([gray[0], gray[-1], gray[:, 0], gray[:, -1]])
    background = np.median(border)
    is_dark_on_light = background - gray.min() > gray.max() - background
    contrast = background - gray if is_dark_on_light else gray - background
    conversions = ["inverted to light on dark"] if is_dark_on_light else []

    max_contrast = contrast.max()
    if image.size == (width, height) or max_contrast <= 0:
        if is_dark_on_light:
            image = ImageOps.invert(image.convert("L"))
        return image, conversions

    intensity = np.where(contrast > _NOISE_THRESHOLD * max_contrast, contrast * (255 / max_contrast), 0)
    strokes = _crop_and_resize(Image.fromarray(intensity.astype(np.uint8)), _WORKING_SIDE)
    strokes = _dilate_thin_strokes(strokes)
    strokes = _crop_and_resize(strokes, round(foreground_fraction * min(width, height)))
    centered = _center_by_mass(ImageOps.autocontrast(strokes), width, height)
    return centered, [*conversions, "cropped to the strokes", "centered"]


def _crop_and_resize(strokes: Image.Image, longer_side: int) -> Image.Image:
    """Crop to the bounding box of the nonzero pixels, and resize it with its aspect ratio preserved."""
    strokes = strokes.crop(strokes.getbbox())
    width, height = (max(1, round(side * longer_side / max(strokes.size))) for side in strokes.size)
    return strokes.resize((width, height), Image.Resampling.BILINEAR)


def _dilate_thin_strokes(strokes: Image.Image) -> Image.Image:
    """Thicken strokes toward MNIST's coverage, because a thin pen line would fade when the image is downscaled."""
    strokes = ImageOps.expand(strokes, _WORKING_SIDE // 10)
    min_stroke_area = _MNIST_STROKE_COVERAGE * _WORKING_SIDE * min(strokes.size) * 0.8
    for _ in range(_MAX_DILATIONS):
        if np.asarray(strokes).sum() / 255 < min_stroke_area:
            strokes = strokes.filter(ImageFilter.MaxFilter(3))
    return strokes


def _center_by_mass(strokes: Image.Image, width: int, height: int) -> Image.Image:
    """Paste `strokes` on a black canvas, with their center of mass as near to its center as fits."""
    mass = np.asarray(strokes, np.float64) + 1e-9
    center_x = np.average(np.arange(strokes.width), weights=mass.sum(axis=0))
    center_y = np.average(np.arange(strokes.height), weights=mass.sum(axis=1))
    left = int(np.clip(round(width / 2 - center_x), 0, width - strokes.width))
    top = int(np.clip(round(height / 2 - center_y), 0, height - strokes.height))
    canvas = Image.new("L", (width, height))
    canvas.paste(strokes, (left, top))
    return canvas
