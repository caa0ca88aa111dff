"""Reader for the idx format of MNIST.

A file holds two zero bytes, a dtype code, the number of axes, one uint32 size per axis, and the values. All are
big-endian.
"""

import gzip
import io
import math
import re
import struct
from pathlib import Path

import numpy as np
from zlib_ng import gzip_ng, zlib_ng  # decompresses 2.5 times as fast as the standard library

from mlcli.data.normalization import INVALID_VALUE_DESCRIPTION, is_valid_value
from mlcli.errors import InputError, Location
from mlcli.utils import memory
from mlcli.utils.shapes import Shape

GZIP_MAGIC = b"\x1f\x8b"

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_AXES = 8
_MAX_CHANNELS = 4
_MAX_DEFLATE_RATIO = 1032
_CHUNK_BYTES = 1 << 20
_SPLIT_PATTERNS = {"train": "train(ing)?", "test": "(test(ing)?|t10k)", None: ""}
_TRANSPOSED_NAME_PATTERN = re.compile(r"(?<![a-z])emnist", re.IGNORECASE)
_DOWNLOAD_HINT = "Download or copy it again."


def read_split(
    directory: Path, split: str | None, transpose: bool | None = None
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the images and labels of "train" or "test", or for `split=None` the directory's only pair of files.

    Returns None if neither file exists. `transpose` swaps each image's rows and columns. The format does not record
    their order, so by default the file's name decides.
    """
    images_path = find_file(directory, split, "images")
    labels_path = find_file(directory, split, "labels")
    if images_path is None and labels_path is None:
        return None
    if images_path is None or labels_path is None:
        prefix = "t10k" if split == "test" else "train"
        missing_name = f"{prefix}-labels-idx1-ubyte" if images_path else f"{prefix}-images-idx3-ubyte"
        raise InputError(
            f"{images_path or labels_path} has no matching file. "
            f"Put {missing_name} or {missing_name}.gz in the same directory."
        )

    images = read_idx(images_path)
    labels = read_idx(labels_path)
    if len(images) != len(labels):
        raise InputError(
            f"{images_path} has {len(images):,} samples, but {labels_path} has {len(labels):,} labels. "
            "Use two files of the same dataset and split."
        )
    for path, array in ((images_path, images), (labels_path, labels)):
        if array.dtype.kind == "f" and not is_valid_value(array).all():
            raise InputError(f"The file contains {INVALID_VALUE_DESCRIPTION}. Replace it.", Location(str(path)))
    if transpose is None:
        transpose = _TRANSPOSED_NAME_PATTERN.search(images_path.name) is not None
    if transpose and images.ndim >= 3:
        images = np.ascontiguousarray(images.swapaxes(1, 2))
    return to_channels_first(images), labels


def find_file(directory: Path, split: str | None, content: str) -> Path | None:
    """Find the file of `split` whose `content` is "images" or "labels".

    Accepts names such as train-images-idx3-ubyte.gz, t10k-images.idx3-ubyte and emnist-letters-test-images-idx3-ubyte.
    """
    pattern = re.compile(
        r"(?P<dataset>(?!\.).*[-_. ])?"
        rf"{_SPLIT_PATTERNS[split]}[-_. ]?{content}"
        r"([-_. ]?idx\d?)?"
        r"([-_. ]?[a-z]*(byte|int|float|double))?"
        r"( \(\d+\))?"  # a browser's suffix for a repeated download
    )
    candidates = [*directory.iterdir(), *directory.glob("*ubyte/*")]  # some tools extract each file into a directory
    paths_by_dataset: dict[str, Path] = {}
    for path in sorted(candidates, reverse=True):
        match = pattern.fullmatch(path.name.lower().removesuffix(".gz"))
        if match and path.is_file():
            paths_by_dataset[match["dataset"] or ""] = path  # a file may exist both compressed and uncompressed
    if len(paths_by_dataset) > 1:
        names = ", ".join(sorted(path.name for path in paths_by_dataset.values()))
        raise InputError(f"{directory} has several files of {content}: {names}. Keep one dataset per directory.")
    return next(iter(paths_by_dataset.values()), None)


def to_channels_first(x: np.ndarray) -> np.ndarray:
    """Convert (N, H, W, C) to (N, C, H, W), (N, H, W) to (N, 1, H, W), and (N,) to (N, 1)."""
    if x.ndim == 4 and x.shape[3] <= _MAX_CHANNELS < x.shape[1]:
        return x.transpose(0, 3, 1, 2)
    if x.ndim in (1, 3):
        return x[:, None]
    return x


def read_idx(path: Path) -> np.ndarray:
    """Read one idx file. Gzip compression is detected from the content, not from the name."""
    location = Location(str(path))
    try:
        with path.open("rb") as file:
            file_bytes = path.stat().st_size
            if file.peek(2)[:2] == GZIP_MAGIC:
                return _read_array(gzip_ng.GzipFile(fileobj=file), file_bytes * _MAX_DEFLATE_RATIO, location)
            return _read_array(file, file_bytes, location)
    except EOFError:
        raise InputError(f"The compressed file is truncated. {_DOWNLOAD_HINT}", location) from None
    except (gzip.BadGzipFile, zlib_ng.error) as error:  # type: ignore[misc]  # its stub is not a class
        raise InputError(f"The compressed file is damaged ({error}). {_DOWNLOAD_HINT}", location) from None
    except OSError as error:
        raise InputError(f"Cannot read the file: {error.strerror}.", location) from None


def _read_header(file: io.BufferedIOBase, location: Location) -> tuple[Shape, np.dtype]:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not 1 <= magic[3] <= _MAX_AXES:
        if not magic:
            cause = "it is empty"
        elif magic.lstrip().startswith(b"<"):
            cause = "it looks like a web page"
        else:
            cause = f"it starts with {magic!r}"
        raise InputError(f"The file is not in idx format: {cause}. {_DOWNLOAD_HINT}", location)
    axis_count = magic[3]
    packed_shape = file.read(4 * axis_count)
    if len(packed_shape) < 4 * axis_count:
        raise InputError(f"The file is truncated inside its header. {_DOWNLOAD_HINT}", location)
    return struct.unpack(f">{axis_count}I", packed_shape), np.dtype(_DTYPES[magic[2]])


def _read_array(file: io.BufferedIOBase, max_bytes: int, location: Location) -> np.ndarray:
    """Read the header and the values. `max_bytes` bounds the content, so that a false header allocates nothing."""
    shape, dtype = _read_header(file, location)
    expected_bytes = math.prod(shape) * dtype.itemsize
    declaration = f"its header declares {' × '.join(map(str, shape))} values, or {expected_bytes:,} bytes"
    if expected_bytes == 0:
        raise InputError(f"The file has no data: {declaration}.", location)
    if expected_bytes > max_bytes:
        raise InputError(f"The file is truncated: {declaration}, but it has fewer. {_DOWNLOAD_HINT}", location)
    memory.require_memory(expected_bytes, "The file", "Use a smaller dataset.", location)

    content = np.empty(expected_bytes, np.uint8)  # pages are committed only when they are written
    for offset in range(0, expected_bytes, _CHUNK_BYTES):
        chunk = content[offset : offset + _CHUNK_BYTES]
        read_bytes = file.readinto(chunk.data)
        if read_bytes < len(chunk):
            raise InputError(
                f"The file is truncated: {declaration}, but it has {offset + read_bytes:,}. {_DOWNLOAD_HINT}", location
            )
    if file.read(1):  # reading to the end also verifies the gzip checksum
        raise InputError(f"The file is longer than expected: {declaration}. {_DOWNLOAD_HINT}", location)
    return content.view(dtype).astype(dtype.newbyteorder("="), copy=False).reshape(shape)
