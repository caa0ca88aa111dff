"""Reader for the binary format of CIFAR-10. A record is one label byte, then 32×32 bytes each of R, G and B."""

import math
from pathlib import Path

import numpy as np

from mlcli.errors import InputError, Location

_FILE_NAMES = {"train": [f"data_batch_{index}.bin" for index in range(1, 6)], "test": ["test_batch.bin"]}
_IMAGE_SHAPE = (3, 32, 32)
_RECORD_BYTES = 1 + math.prod(_IMAGE_SHAPE)
_CLASS_COUNT = 10
_DOWNLOAD_HINT = "Download or copy it again."


def read_split(directory: Path, split: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the images (N, 3, 32, 32) and labels (N,) of "train" or "test", or None if none of its files exists."""
    paths = [directory / name for name in _FILE_NAMES[split]]
    if not any(path.exists() for path in paths):
        return None
    batches = [_read_records(path) for path in paths]
    images = np.concatenate([records[:, 1:] for records in batches])
    labels = np.concatenate([records[:, 0] for records in batches])
    return images.reshape(-1, *_IMAGE_SHAPE), labels


def _read_records(path: Path) -> np.ndarray:
    location = Location(str(path))
    try:
        content = np.fromfile(path, np.uint8)
    except OSError as error:
        raise InputError(f"Cannot read the file: {error.strerror}. {_DOWNLOAD_HINT}", location) from None
    if content.size == 0 or content.size % _RECORD_BYTES:
        raise InputError(
            f"The file is truncated: it has {content.size:,} bytes, and a record has {_RECORD_BYTES:,}. "
            f"{_DOWNLOAD_HINT}",
            location,
        )
    records = content.reshape(-1, _RECORD_BYTES)
    max_label = records[:, 0].max()
    if max_label >= _CLASS_COUNT:
        raise InputError(f"The file is not a CIFAR-10 batch: it has the label {max_label}. {_DOWNLOAD_HINT}", location)
    return records
