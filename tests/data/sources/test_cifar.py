import numpy as np
import pytest

from mlcli.data.sources.cifar import read_split
from mlcli.errors import InputError
from tests.data.helpers import load_classification_splits

FILE_NAMES = [*(f"data_batch_{index}.bin" for index in range(1, 6)), "test_batch.bin"]


@pytest.fixture
def records(tmp_path, rng):
    """Write six batches of two records to tmp_path, and return the twelve records."""
    batches = rng.integers(0, 256, (6, 2, 3073), np.uint8)
    batches[..., 0] %= 10
    batches[-1, :, 0] = batches[0, :, 0]  # the test classes must occur in training
    for name, batch in zip(FILE_NAMES, batches, strict=True):
        batch.tofile(tmp_path / name)
    return batches.reshape(12, 3073)


@pytest.mark.parametrize(("split", "rows"), [("train", slice(10)), ("test", slice(10, 12))])
def test_batches_are_read_in_order(split, rows, records, tmp_path):
    images, labels = read_split(tmp_path, split)
    assert images.dtype == labels.dtype == np.uint8
    assert images.shape[1:] == (3, 32, 32)
    np.testing.assert_array_equal(labels, records[rows, 0])
    np.testing.assert_array_equal(images[:, 2, 1, 5], records[rows, 1 + 2 * 1024 + 32 + 5])


def test_source_uses_the_predefined_test_split(records, tmp_path):
    splits = load_classification_splits("cifar10", tmp_path)
    assert [len(splits.train), len(splits.validation), len(splits.test)] == [8, 2, 2]


def test_absent_split_returns_none(tmp_path):
    assert read_split(tmp_path, "train") is None


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [(b"", "truncated"), (bytes(5000), "truncated"), (b"<" * 3073, "label 60")],
    ids=["empty", "partial record", "invalid label"],
)
def test_invalid_batch_error_names_the_file(content, expected_message, records, tmp_path):
    (tmp_path / "data_batch_3.bin").write_bytes(content)
    with pytest.raises(InputError, match=rf"data_batch_3\.bin: .*{expected_message}"):
        read_split(tmp_path, "train")


def test_missing_batch_error_names_the_file(records, tmp_path):
    (tmp_path / "data_batch_4.bin").unlink()
    with pytest.raises(InputError, match=r"data_batch_4\.bin: Cannot read"):
        read_split(tmp_path, "train")
