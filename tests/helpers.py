import gzip
import struct

import numpy as np

IDX_TYPE_CODES = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}


def assert_close(actual, expected, tolerance=1e-4):
    """The absolute error must be at most tolerance · max(1, max |expected|)."""
    actual = np.asarray(actual)
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    scale = max(1, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def encode_idx(array):
    header = bytes([0, 0, IDX_TYPE_CODES[array.dtype.name], array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def make_digits(count, seed=0):
    """8×8 images of three classes, each with a bright row of its own."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count, dtype=np.uint8) % 3
    images = rng.integers(0, 100, (count, 8, 8), np.uint8)
    images[np.arange(count), 1 + 2 * labels] += 120
    return images, labels


def write_digits(directory, relabel=lambda labels: labels):
    directory.mkdir(exist_ok=True)
    for split, count in (("train", 150), ("t10k", 31)):
        images, labels = make_digits(count, seed=count)
        (directory / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(images)))
        (directory / f"{split}-labels-idx1-ubyte").write_bytes(encode_idx(relabel(labels)))
