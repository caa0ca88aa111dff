"""Runs whose files can be parsed, but are inconsistent or hold values out of range."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import mlcli
from mlcli import InputError
from mlcli.runs.metrics_log import read_curves
from tests.data.helpers import NUMPY_OPTIONS

pytestmark = pytest.mark.usefixtures("stored_runs")


@pytest.mark.parametrize(
    ("run", "keys", "value", "expected_message"),
    [
        ("format-1-regression", ["machine"], {}, "a device and a number of threads"),
        ("format-1-regression", ["data", "preprocessing", "std"], [1], "mean and std must be .* of equal length"),
        ("format-1-regression", ["data", "targets", "std"], [0], "above 0"),
        ("format-1-regression", ["data", "table", "columns", 1, "categories"], ["a", "a"], "must differ"),
        ("format-1-regression", ["data", "table", "labels"], [], "columns do not fit"),
        ("format-1-images", ["data", "classes"], [], "classes must differ"),
        ("format-1-text", ["data", "characters"], "春", "do not fit the vocabulary"),
    ],
)
def test_inconsistent_metadata_raises_input_error(run, keys, value, expected_message):
    path = Path(run, "run.json")
    metadata = json.loads(path.read_bytes())
    container = metadata
    for key in keys[:-1]:
        container = container[key]
    container[keys[-1]] = value
    path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match=rf"run\.json: .*{expected_message}"):
        mlcli.load(path, **NUMPY_OPTIONS)


def test_metric_rows_out_of_range_are_skipped(tmp_path):
    rows = [
        {"step": 1, "loss": 10**400},
        {"step": 10**400, "loss": 1},
        {"step": -1, "loss": 1},
        {"step": 2, "loss": 1e-320},
    ]
    deeply_nested_line = "[" * 100_000
    (tmp_path / "metrics.jsonl").write_text("\n".join([*map(json.dumps, rows), deeply_nested_line]))
    assert read_curves(tmp_path) == {"loss": [(2, 0)]}


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("train.optimizer=rmsprop", "another optimizer"),
        ("train.batch_size=4", "completed epochs at step=.*steps_per_epoch="),
        ("data.validation=0", "other metrics"),
        ("model.layers.conv2d_0.filters=6", "in the model, but"),
    ],
)
def test_checkpoint_of_another_run_is_rejected_and_metadata_is_unchanged(override, expected_message, workspace):
    mlcli.train(workspace / "small.yaml", run="original", **NUMPY_OPTIONS)
    mlcli.train(workspace / "small.yaml", [override], run="variant", **NUMPY_OPTIONS)
    expected_metadata = Path("original/run.json").read_bytes()
    shutil.copy("variant/checkpoints/last.safetensors", "original/checkpoints")
    with pytest.raises(InputError, match=rf"last\.safetensors: The checkpoint does not fit.*{expected_message}"):
        mlcli.resume("original", ["train.epochs=4"])
    assert Path("original/run.json").read_bytes() == expected_metadata


def test_checkpoint_without_checksum_cannot_be_resumed():
    path = "format-1-regression/checkpoints/last.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, {"state": "[]"})
    with pytest.raises(InputError, match="lacks its checksum"):
        mlcli.resume("format-1-regression", ["train.epochs=100"])


def test_checkpoint_with_nan_weights_cannot_be_loaded():
    path = "format-1-regression/checkpoints/last.safetensors"
    tensors = safetensors.numpy.load_file(path)
    tensors["dense_0.bias"] = np.array([np.nan])
    safetensors.numpy.save_file(tensors, path)
    with pytest.raises(InputError, match=r"dense_0\.bias is empty, complex or NaN"):
        mlcli.load(path, **NUMPY_OPTIONS)
