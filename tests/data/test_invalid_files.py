"""Data files that are corrupt, or whose values are outside the supported range."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

from mlcli import InputError
from mlcli.data.sources import npz
from tests.data.helpers import load_csv_splits

pytestmark = pytest.mark.usefixtures("empty_workspace")


@pytest.mark.parametrize(
    ("x", "y", "expected_message"),
    [
        pytest.param([[1.0]], np.ones((1, 0)), "requires a numeric or string label", id="empty label"),
        pytest.param([[1e300]], [1], "a number beyond", id="huge input"),
        pytest.param([[1.0]], [b"\xff"], "not text", id="invalid utf-8"),
        pytest.param([[1.0]], ["\udcff"], "not text", id="surrogate"),
        pytest.param([[1.0]], np.array([2**31 - 1], "u4").view("U1"), "not text", id="invalid code point"),
    ],
)
def test_invalid_array_raises_input_error(x, y, expected_message):
    np.savez("data.npz", x=x, y=y)
    with pytest.raises(InputError, match=expected_message):
        npz.read_split(Path("data.npz"), "train")


def test_corrupt_lzma_archive_raises_input_error():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_LZMA) as archive, archive.open("x.npy", "w") as member:
        np.save(member, np.arange(99))
    content = bytearray(file.getvalue())
    content[44:53] = b"\xff" * 9  # the start of the compressed stream
    Path("data.npz").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        npz.read_inputs(Path("data.npz"))


@pytest.mark.parametrize(
    ("cell", "expected_message"),
    [
        pytest.param("1e300", "holds '1e300'", id="huge number"),
        pytest.param("w" * 501, "at most 500", id="long string"),
    ],
)
def test_invalid_label_cell_error_names_its_line(cell, expected_message):
    with pytest.raises(InputError, match=f"line 2: .*{expected_message}"):
        load_csv_splits(f"x,y\n1,{cell}\n")
