from dataclasses import replace

import numpy as np
import pytest

from mlcli.data.config import IdxSource, MnistSource
from mlcli.data.splits import DataRequirements
from tests.helpers import assert_close, encode_idx, write_digits


def test_splits_are_stratified_disjoint_and_normalized_on_training_rows(tmp_path):
    write_digits(tmp_path, lambda labels: 10 * labels + 1)
    splits = IdxSource(path=tmp_path, validation=0.25, test=0.2, limit=60).load_splits(1, DataRequirements())
    datasets = (splits.train, splits.validation, splits.test)
    assert splits.metadata.classes == [1, 11, 21]
    class_counts = [np.bincount(dataset.get_batch(slice(None))[1]).tolist() for dataset in datasets]
    assert class_counts == [[20, 20, 20], [10, 10, 10], [10, 10, 10]]
    assert len({row for dataset in datasets for row in dataset.rows}) == 120
    inputs, _ = splits.train.get_batch(slice(None))
    assert_close([inputs.mean(), inputs.std()], [0, 1])


def test_idx_path_may_name_a_file_of_the_dataset(tmp_path):
    write_digits(tmp_path)
    assert IdxSource(path=tmp_path / "train-labels-idx1-ubyte").locate_data() == tmp_path


@pytest.mark.parametrize(
    ("prefix", "transpose", "is_stored_transposed"),
    [("emnist-letters-", None, True), ("", None, False), ("", True, True), ("emnist-letters-", False, False)],
)
def test_transposed_idx_images_are_read_upright(prefix, transpose, is_stored_transposed, tmp_path, rng):
    upright = rng.integers(0, 256, (20, 5, 7), np.uint8)
    stored = upright.swapaxes(1, 2) if is_stored_transposed else upright
    (tmp_path / f"{prefix}train-images-idx3-ubyte").write_bytes(encode_idx(stored))
    (tmp_path / f"{prefix}train-labels-idx1-ubyte").write_bytes(encode_idx(np.arange(20, dtype=np.uint8) % 2))
    source = IdxSource(path=tmp_path, transpose=transpose)
    splits = source.load_splits(0, DataRequirements())
    np.testing.assert_array_equal(splits.train.inputs[0][:, 0], upright)

    format_1_images, _ = source.read_split(tmp_path, "train", replace(splits.metadata, rules_version=1))
    np.testing.assert_array_equal(format_1_images[:, 0], stored)


def test_mnist_is_shipped(tmp_path, monkeypatch):
    monkeypatch.setenv("MLCLI_DATA", str(tmp_path))
    splits = MnistSource().load_splits(0, DataRequirements())
    assert [len(splits.train), len(splits.validation), len(splits.test)] == [57_000, 3_000, 10_000]
    assert splits.test.labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert splits.metadata.input_scaler.mean == pytest.approx([0.1307], abs=2e-3)
