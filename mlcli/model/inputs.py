"""Converting data frames and Pillow images to the arrays that a model takes."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlcli.data.config import DataSource, SupervisedSource
from mlcli.data.metadata import DatasetMetadata, is_image_shape
from mlcli.data.normalization import InputScaler
from mlcli.errors import InputError
from mlcli.utils.shapes import Shape

type DataFrame = Any  # of pandas or Polars

_CHANNEL_COUNTS = (1, 3, 4)  # of grayscale, RGB and RGBA images
_MAX_PIXEL_VALUE = 255


def is_data_frame(x: Any) -> bool:
    """Return whether `x` is a pandas or Polars DataFrame, without importing either."""
    return hasattr(x, "columns") and hasattr(x, "to_numpy")


def is_image_list(x: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # loaded if the caller has an image
    if pillow is None or not isinstance(x, list | tuple):
        return False
    return bool(x) and all(isinstance(item, pillow.Image) for item in x)


def get_column_names(frame: DataFrame) -> list[str]:
    return [str(name) for name in frame.columns]


def select_columns(frame: DataFrame, names: Sequence[str]) -> np.ndarray:
    """Return the columns `names` of a data frame as an array (rows, names)."""
    key_by_name = {str(key): key for key in frame.columns}
    if missing_names := [name for name in names if name not in key_by_name]:
        raise InputError(f"The data frame lacks the columns {missing_names}, which the model was trained on.")
    return np.column_stack([frame[key_by_name[name]].to_numpy() for name in names])


def convert_images(images: Sequence[Any], metadata: DatasetMetadata, source: DataSource | None) -> np.ndarray:
    """Return the pixels (N, C, H, W) of Pillow images, as `mlcli predict` reads image files for this source."""
    from mlcli.data.sources.images.prediction import ImagePreprocessor  # Pillow is slow to import

    if isinstance(source, SupervisedSource):
        pixels = source.create_image_preprocessor(metadata).convert_images(images)
        return source.encode_inputs(pixels, source.get_stored_encoder(metadata))
    preprocessor = ImagePreprocessor(metadata.input_shape, uses_format_1=False, foreground_fraction=None)
    return preprocessor.convert_images(images)


def infer_pixel_scaler(x: np.ndarray) -> InputScaler | None:
    """Return the scaler that maps pixels to the range of the training images `x`, or None if `x` holds no pixels."""
    if not is_image_shape(x.shape[1:]):
        return None
    if x.dtype == np.uint8:
        return InputScaler(pixels=True, mean=[0.0], std=[1 / _MAX_PIXEL_VALUE])
    if x.dtype.kind == "f" and x.min() >= 0 and x.max() <= 1:
        return InputScaler.create_identity(pixels=True)
    return None


def reject_channels_last(shape: Shape, expected_sample_shape: Shape | None) -> None:
    """Raise InputError for a batch of `shape` (N, H, W, C), unless the model expects that many channels on axis 1."""
    if len(shape) != 4 or shape[3] not in _CHANNEL_COUNTS or min(shape[1:3]) <= max(_CHANNEL_COUNTS):
        return
    if expected_sample_shape is not None and (len(expected_sample_shape) != 3 or expected_sample_shape[0] == shape[1]):
        return
    message = f"The input shape {shape} has its channels last. Images are (N, C, H, W): pass x.transpose(0, 3, 1, 2)."
    if expected_sample_shape is None:
        message += f" If axis 1 does hold {shape[1]} channels, declare input={shape[1:]}."
    raise InputError(message)
