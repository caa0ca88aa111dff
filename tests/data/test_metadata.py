"""The stored form of the metadata, and reproduction of the splits on which stored runs depend."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from pydantic import TypeAdapter

import mlcli
from mlcli import InputError
from mlcli.data.metadata import DatasetMetadata, is_image_shape
from mlcli.data.normalization import InputScaler
from mlcli.runs.config import read_config
from tests.data.golden.cases import CASES, write_case
from tests.data.helpers import NUMPY_OPTIONS

EXPECTED = json.loads((Path(__file__).parent / "golden/expected.json").read_text("utf-8"))
FORMAT_2_KEYS = ("rules", "split_sizes", "split_checksum")
TABLE_CASES = ("table", "regression")
METADATA_ADAPTER = TypeAdapter(DatasetMetadata)

pytestmark = pytest.mark.usefixtures("empty_workspace")


def parse_with_rounded_floats(text):
    """The last digits of fitted statistics depend on the CPU."""
    return json.loads(text, parse_float=lambda number: float(f"{float(number):.9g}"))


def hash_batches(dataset):
    """Hash one shuffled and augmented epoch, without the scaling that depends on the CPU."""
    unscaled = replace(dataset, input_scaler=None, target_scaler=None)
    digest = hashlib.sha256()
    for step, indices in enumerate(unscaled.create_batch_indices(8, np.random.default_rng(1))):
        for array in unscaled.get_batch(indices, (0, step)):
            digest.update(array.astype(np.float64).tobytes())
    return digest.hexdigest()[:16]


@pytest.mark.parametrize("name", CASES)
def test_released_metadata_round_trips_with_the_same_keys_and_order(name):
    stored = EXPECTED[name]["metadata"]
    dumped = METADATA_ADAPTER.dump_python(METADATA_ADAPTER.validate_python(stored), mode="json")
    assert json.dumps(dumped) == json.dumps(stored)


@pytest.mark.parametrize("name", CASES)
def test_splits_and_augmentation_match_the_release(name):
    config = read_config(write_case(name))
    stored_metadata = METADATA_ADAPTER.validate_python(EXPECTED[name]["metadata"])
    # In new runs, the repeated rows of "npz" stay in one split, "text" has no test split, and tables have
    # another schema.
    for metadata in [stored_metadata] if name in ("npz", "text", *TABLE_CASES) else [None, stored_metadata]:
        splits = config.data.load_splits(config.seed, config.data_requirements, metadata)
        hashes = [hash_batches(dataset) for dataset in (splits.train, splits.validation, splits.test)]
        assert hashes == EXPECTED[name]["split_hashes"]


@pytest.mark.parametrize("name", CASES)
def test_run_json_and_onnx_store_the_released_metadata(name):
    expected = parse_with_rounded_floats(json.dumps(EXPECTED[name]["metadata"]))
    run = mlcli.train(write_case(name), **NUMPY_OPTIONS).run
    stored = parse_with_rounded_floats((run / "run.json").read_text("utf-8"))["data"]
    if name in TABLE_CASES:
        assert stored["classes"] == expected["classes"]
        assert stored["targets"] == expected["targets"]
    else:
        assert {key: value for key, value in stored.items() if key not in FORMAT_2_KEYS} == expected

    mlcli.export_onnx(run, "model.onnx")
    properties = {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}
    assert parse_with_rounded_floats(properties["mlcli"])["description"] == stored


def test_missing_table_keys_select_exact_matching_and_keep_the_total_row():
    table = {"columns": [{"name": "town", "categories": ["Rome"]}], "labels": ["y"]}
    scaler = {"pixels": False, "mean": [0.0], "std": [1.0]}
    stored = {"input": [1], "label": [], "classes": None, "preprocessing": scaler, "fingerprint": "0", "table": table}
    encoder = METADATA_ADAPTER.validate_python(stored).table_encoder
    assert not encoder.drops_total_row
    assert not encoder.columns[0].ignores_case


def create_metadata(fingerprint="0"):
    return DatasetMetadata((2,), (), ["b", "a"], InputScaler.create_identity(), fingerprint)


def test_metadata_without_fingerprint_is_imported():
    assert create_metadata(fingerprint="").is_imported
    assert not create_metadata().is_imported


def test_labels_become_indices_into_the_stored_class_order():
    dataset = create_metadata().create_dataset(np.zeros((3, 2)), np.array(["a", "b", "a"]))
    assert dataset.labels.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("inputs", "labels", "expected_message"),
    [
        (np.zeros((1, 3)), None, r"sample shape is \(3,\), but the run was trained on \(2,\)"),
        (np.zeros((1, 2)), np.zeros((1, 2)), r"label shape is \(2,\)"),
        (np.zeros((1, 2), np.uint8), None, "dtype is uint8"),
        (np.zeros((1, 2)), np.array(["c"]), "label c is not among"),
    ],
)
def test_data_that_does_not_match_the_metadata_raises_input_error(inputs, labels, expected_message):
    with pytest.raises(InputError, match=expected_message):
        create_metadata().create_dataset(inputs, labels)


@pytest.mark.parametrize(
    ("shape", "expected"), [((1, 8, 8), True), ((3, 8, 8), True), ((2, 8, 8), False), ((3, 8), False)]
)
def test_image_shapes_have_one_or_three_channels(shape, expected):
    assert is_image_shape(shape) is expected
