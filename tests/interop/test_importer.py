"""The run that an import creates: inferred settings, options, and cleanup after errors."""

import errno
import json
from pathlib import Path

import numpy as np
import pytest

from mlcli import import_onnx, load
from tests.interop.onnx.helpers import get_import_error, write_model_file


@pytest.mark.parametrize(
    ("operator", "sample_shape", "task", "expected_loss", "expected_label_shape", "expected_classes"),
    [
        ("Relu", "3", None, "cross_entropy", [], [0, 1, 2]),
        ("Relu", "3", "regress", "mse", [3], None),
        ("Relu", "1", None, "mse", [], None),
        ("Relu", "1", "classify", "bce", [], [0, 1]),
        ("Relu", "2, 4, 5", None, "mse", [2, 4, 5], None),
        ("Relu", "2, 4, 5", "classify", "cross_entropy", [4, 5], None),
        ("Sigmoid", "1", None, "bce", [], [0, 1]),
        ("Sigmoid", "3", None, "bce", [3], None),
        ("Sigmoid", "3", "regress", "mse", [3], None),
    ],
)
def test_loss_and_labels_are_inferred_from_output(
    operator, sample_shape, task, expected_loss, expected_label_shape, expected_classes, workspace
):
    write_model_file(f"y = {operator}(x)", f"(float[N, {sample_shape}] x) => (float[N, {sample_shape}] y)")
    run_directory = import_onnx("model.onnx", task=task)
    assert f"loss: {expected_loss}" in (run_directory / "config.yaml").read_text()
    dataset_metadata = json.loads((run_directory / "run.json").read_text())["data"]
    assert dataset_metadata["label"] == expected_label_shape
    assert dataset_metadata["classes"] == expected_classes


def test_imported_regression_evaluates_on_data_option(run_mlcli, rng):
    weight = rng.random((4, 4), np.float32)
    x = rng.random((30, 4))
    write_model_file("y = MatMul(x, w)", w=weight)
    np.savez("data.npz", x=x, y=x @ weight + 0.5)
    run_mlcli("import", "model.onnx", "--task", "regress")

    metrics = json.loads(run_mlcli("eval", "runs/model", "--data", "data.npz", "--json").out)
    assert metrics["mae"] == pytest.approx(0.5)
    assert "--data" in run_mlcli("eval", "runs/model", status=2).err
    assert "init_from" in run_mlcli("resume", "runs/model", status=2).err


def test_repeated_class_names_get_their_index(workspace):
    write_model_file("y = Relu(x)")
    run_directory = import_onnx("model.onnx", classes=["crane", "heron", "crane", "crane"])
    assert load(run_directory, device="numpy").classes == ["crane", "heron", "crane (2)", "crane (3)"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--classes", "names.txt"], "4 classes, but 2 names"),
        (["--std", "0"], "std must be greater than 0; got std=[0.0]"),
        (["--mean", "1,2"], "each of the 4 channels or features; got mean=[1.0, 2.0]"),
        (["--mean", "nan"], "mean must have one finite value"),
    ],
)
def test_invalid_option_leaves_no_run(options, expected_message, run_mlcli):
    write_model_file("y = Relu(x)")
    Path("names.txt").write_text("cat\ndog\n")
    assert expected_message in get_import_error(run_mlcli, *options)


def test_full_disk_leaves_no_run(run_mlcli, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device", "best.safetensors")

    write_model_file("y = Relu(x)")
    monkeypatch.setattr("mlcli.runs.checkpoints.write_atomically", raise_disk_full)
    assert "No space" in get_import_error(run_mlcli)


@pytest.mark.parametrize(
    ("mean", "std", "value_range"),
    [([0.485, 0.456, 0.406], [0.229], 1), ([123.7, 116.3, 103.5], [58.4], 255), ([123.7, 116.3, 103.5], None, 255)],
)
def test_mean_and_std_refer_to_the_pixel_range_that_they_imply(mean, std, value_range, workspace, rng):
    write_model_file("y = Neg(x)", "(float[N, 3, 2, 2] x) => (float[N, 3, 2, 2] y)")
    pixels = rng.integers(0, 256, (2, 3, 2, 2), np.uint8)
    model = load(import_onnx("model.onnx", mean=mean, std=std), device="numpy")
    expected = (pixels / 255 * value_range - np.reshape(mean, (3, 1, 1))) / (std or 1)
    np.testing.assert_allclose(-model.predict(pixels), expected, atol=1e-4)


def test_mean_and_std_of_different_pixel_ranges_are_rejected(run_mlcli):
    write_model_file("y = Neg(x)", "(float[N, 3, 2, 2] x) => (float[N, 3, 2, 2] y)")
    assert "must both refer to" in get_import_error(run_mlcli, "--mean", "123.7,116.3,103.5", "--std", "0.229")
