import gzip
import struct

import numpy as np
import pytest

from mlcli import InputError
from mlcli.data.sources.idx import read_idx, read_split
from tests.helpers import IDX_TYPE_CODES, encode_idx, make_digits, write_digits

VALID_CONTENT = encode_idx(make_digits(40)[0])
INVALID_FILES = {
    "empty": (b"", "empty"),
    "partial header": (VALID_CONTENT[:9], "truncated"),
    "missing byte": (VALID_CONTENT[:-1], "truncated"),
    "extra byte": (VALID_CONTENT + b"x", "longer"),
    "truncated gzip": (gzip.compress(VALID_CONTENT)[:-200], "truncated"),
    "gzip of truncated file": (gzip.compress(VALID_CONTENT[:-200]), "truncated"),
    "wrong gzip checksum": (gzip.compress(VALID_CONTENT)[:-8] + bytes(8), "damaged"),
    "html": (b"<!DOCTYPE html>", "web page"),
    "huge shape": (b"\0\0\x08\x03" + struct.pack(">3I", 2**32 - 1, 2**32 - 1, 2**32 - 1), "truncated"),
    "huge shape in gzip": (gzip.compress(b"\0\0\x08\x02" + struct.pack(">2I", 2**31, 2**31)), "truncated"),
}


@pytest.mark.parametrize("dtype", IDX_TYPE_CODES)
@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_every_dtype_is_read_and_compression_is_detected_from_content(dtype, encode, tmp_path):
    first_value = 0 if dtype == "uint8" else -1
    array = (first_value + np.arange(24).reshape(2, 3, 4) * 5.25).astype(dtype)
    (tmp_path / "x.gz").write_bytes(encode(encode_idx(array)))
    np.testing.assert_array_equal(read_idx(tmp_path / "x.gz"), array, strict=True)


@pytest.mark.parametrize(("content", "expected_message"), INVALID_FILES.values(), ids=list(INVALID_FILES))
def test_invalid_file_error_names_the_path_and_cause(content, expected_message, tmp_path):
    path = tmp_path / "invalid"
    path.write_bytes(content)
    with pytest.raises(InputError) as error:
        read_idx(path)
    assert expected_message in error.value.message
    assert str(error.value).startswith(str(path))


@pytest.mark.parametrize(
    "name_template",
    [
        "t10k-{}.idx{}-ubyte",
        "T10K-{}-IDX{}-UBYTE.GZ",
        "emnist-digits-test-{}-idx{}-ubyte.gz",
        "test_{}.idx",
        "t10k-{0}-idx{1}-ubyte/t10k-{0}-idx{1}-ubyte",
    ],
)
def test_common_file_name_variants_are_found(name_template, tmp_path):
    images, labels = make_digits(5)
    for array, name in ((images, name_template.format("images", 3)), (labels, name_template.format("labels", 1))):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(encode_idx(array))
    (tmp_path / "._t10k-images-idx3-ubyte").write_bytes(b"macOS resource fork")
    np.testing.assert_array_equal(read_split(tmp_path, "test", transpose=False)[0], images[:, None])
    assert read_split(tmp_path, "train") is None


def test_mismatched_sample_counts_raise_input_error(tmp_path):
    write_digits(tmp_path, lambda labels: labels[:-1])
    with pytest.raises(InputError, match=r"images-idx3-ubyte\.gz has 150 samples.*149 labels"):
        read_split(tmp_path, "train")


def test_missing_label_file_raises_input_error(tmp_path):
    write_digits(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(InputError, match="Put train-labels-idx1-ubyte"):
        read_split(tmp_path, "train")
