"""Streaming reader for NumPy's .npz and .npy files. Object arrays are rejected, so nothing is ever unpickled."""

import contextlib
import lzma
import math
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from mlcli.data.cache import FileCache, iterate_block_slices
from mlcli.data.normalization import INVALID_VALUE_DESCRIPTION, is_valid_value
from mlcli.data.sources.idx import to_channels_first
from mlcli.errors import InputError, Location
from mlcli.utils.shapes import Shape

_INPUT_AND_LABEL_NAMES = (
    ("x", "y"),
    ("images", "labels"),
    ("inputs", "labels"),
    ("features", "labels"),
    ("data", "target"),
)
_NAME_TEMPLATES = {
    "train": ("{}_train", "train_{}", "{}"),
    "validation": ("{}_val", "val_{}", "{}_valid", "valid_{}", "{}_validation", "validation_{}"),
    "test": ("{}_test", "test_{}"),
}
_HEADER_ERRORS = (ValueError, TypeError, SyntaxError, TokenError)
_ARCHIVE_ERRORS = (zipfile.BadZipFile, EOFError, RuntimeError, zlib.error, lzma.LZMAError)


class _ArrayHeader(NamedTuple):
    """The header of a stored array, and the open file positioned at its values."""

    name: str
    file: IO[bytes]
    shape: Shape
    fortran_order: bool
    dtype: np.dtype


def read_split(path: Path, split: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the inputs and labels of `split`, or None if it is a held-out split that the file lacks."""
    with _open_arrays(path) as headers:
        names = _find_split_names(headers, split)
        if names is None:
            if split != "train":
                return None
            raise InputError(f"The arrays are named {', '.join(headers)}. Name them x and y: np.savez(file, x=x, y=y).")
        x, y = (headers[name] for name in names)
        if y.shape[:1] != x.shape[:1] or 0 in y.shape[1:] or y.dtype.kind not in "biufUS":
            raise InputError(
                f"Each sample requires a numeric or string label, but {x.name} has shape {x.shape}, and {y.name} has "
                f"shape {y.shape} and dtype {y.dtype.name}. Correct the arrays."
            )
        inputs = _to_model_layout(_read_input_array(x, path))
        labels = _read_array(y, path, bool_dtype=np.uint8)
        if labels.dtype.kind in "US":
            labels = _decode_string_labels(labels, y.name)
        return inputs, labels


def read_inputs(path: Path) -> np.ndarray:
    """Return the file's only array, or else the one named like inputs, with its stored axis order."""
    with _open_arrays(path) as headers:
        if len(headers) == 1:
            (only_header,) = headers.values()
            return _read_input_array(only_header, path)
        for template in ("{}", *_NAME_TEMPLATES["test"]):
            for input_name, _ in _INPUT_AND_LABEL_NAMES:
                if header := headers.get(template.format(input_name)):
                    return _read_input_array(header, path)
        raise InputError(f"The arrays are named {', '.join(headers)}. Name the input array x.")


def read_prediction_arrays(path: Path, sample_shape: Shape) -> tuple[list[str], np.ndarray]:
    """Read one sample or a batch, and return the names `path[row]` and the inputs.

    Batch and channel axes are added or moved to match `sample_shape`. If no layout matches, the array is unchanged.
    """
    stored = read_inputs(path)
    layouts = []
    for batch in (stored, stored[None]):
        layouts += [batch, batch[:, None], _to_model_layout(batch)]
    inputs = next((layout for layout in layouts if layout.shape[1:] == sample_shape), stored)
    return [f"{path}[{row}]" for row in range(len(inputs))], inputs


def _find_split_names(array_names: Collection[str], split: str) -> tuple[str, str] | None:
    for template in _NAME_TEMPLATES[split]:
        for input_name, label_name in _INPUT_AND_LABEL_NAMES:
            names = template.format(input_name), template.format(label_name)
            if all(name in array_names for name in names):
                return names
    return None


def _to_model_layout(x: np.ndarray) -> np.ndarray:
    """Convert images to channels-first. A 3-D array holds grayscale images if it is uint8, and else sequences."""
    if x.ndim == 3 and x.dtype != np.uint8:
        return x
    return to_channels_first(x)


@contextlib.contextmanager
def _open_arrays(path: Path) -> Iterator[dict[str, _ArrayHeader]]:
    """Yield the headers by lowercase name. Errors in the block are re-raised as InputError located at `path`."""
    location = Location(str(path))
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            headers = {}
            if file.peek().startswith(npy_format.MAGIC_PREFIX):
                headers["x"] = _read_header("x", file, path.stat().st_size)
            else:
                archive = stack.enter_context(zipfile.ZipFile(file))
                members = {
                    member.filename.removesuffix(".npy").lower(): member
                    for member in archive.infolist()
                    if member.filename.endswith(".npy")
                }
                for name, member in members.items():
                    headers[name] = _read_header(name, stack.enter_context(archive.open(member)), member.file_size)
            yield headers
    except InputError as error:
        raise InputError(error.message, location) from None
    except OSError as error:
        raise InputError(f"Cannot read the file: {error.strerror or error}. Check the path.", location) from None
    except (*_HEADER_ERRORS, *_ARCHIVE_ERRORS):
        message = "The file is damaged or not in NumPy format. Save the arrays with np.savez."
        raise InputError(message, location) from None


def _read_header(name: str, file: IO[bytes], file_bytes: int) -> _ArrayHeader:
    if npy_format.read_magic(file) == (1, 0):
        shape, fortran_order, dtype = npy_format.read_array_header_1_0(file)
    else:
        shape, fortran_order, dtype = npy_format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise InputError(
            f"{name} contains Python objects, and unpickling them could run code. Save numeric arrays with np.savez."
        )
    if min(shape, default=0) < 0 or dtype.itemsize == 0:
        raise ValueError(f"invalid array header: shape={shape}, dtype={dtype}")
    if math.prod(shape) * dtype.itemsize > file_bytes - file.tell():
        raise InputError(f"{name} is truncated: its header declares the shape {shape}. Save or copy the file again.")
    return _ArrayHeader(name, file, shape, fortran_order, dtype)


def _read_input_array(header: _ArrayHeader, path: Path) -> np.ndarray:
    if not header.shape or 0 in header.shape or header.dtype.kind not in "biuf":
        raise InputError(
            f"Inputs must be a non-empty numeric array, but {header.name} has shape {header.shape} and "
            f"dtype {header.dtype.name}. Correct the array."
        )
    return _read_array(header, path, bool_dtype=np.float32)


def _decode_string_labels(labels: np.ndarray, name: str) -> np.ndarray:
    try:
        if labels.dtype.kind == "S":
            return np.strings.decode(labels, "utf-8")
        # NumPy accepts any four bytes as a character, but Python fails later on those that are not valid UTF-32.
        distinct_labels = np.unique(labels)
        distinct_labels.astype(distinct_labels.dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
    except UnicodeError:
        raise InputError(f"The labels in {name} are not text. Save them as str, or as UTF-8 bytes.") from None
    return labels


def _read_array(header: _ArrayHeader, path: Path, bool_dtype: type) -> np.ndarray:
    """Read the values, through the cache if they are large. A boolean array is converted to `bool_dtype`."""
    storage_shape = header.shape[::-1] if header.fortran_order else header.shape
    dtype = bool_dtype if header.dtype == bool else header.dtype
    array = FileCache.for_path(path).get_array(f"array {header.name}", None, storage_shape, dtype, _read_blocks(header))
    return array.T if header.fortran_order else array


def _read_blocks(header: _ArrayHeader) -> Iterator[np.ndarray]:
    value_count = math.prod(header.shape)
    item_bytes = header.dtype.itemsize
    for block_slice in iterate_block_slices(value_count, item_bytes):
        block_size = min(block_slice.stop, value_count) - block_slice.start
        block = np.frombuffer(header.file.read(block_size * item_bytes), header.dtype, block_size)
        if block.dtype.kind == "f":
            is_valid = is_valid_value(block)
            if not is_valid.all():
                flat_index = block_slice.start + is_valid.argmin()
                row = np.unravel_index(flat_index, header.shape, "F" if header.fortran_order else "C")[0]
                raise InputError(
                    f"{header.name}[{row}] contains {INVALID_VALUE_DESCRIPTION}. "
                    "Replace the value, or remove the sample."
                )
        yield block
