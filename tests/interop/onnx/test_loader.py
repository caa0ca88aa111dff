"""Validation of ONNX files and their inputs, and the handling of the batch axis."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from mlcli import load
from tests.helpers import assert_close
from tests.interop.onnx.helpers import get_import_error, write_model_file


@pytest.fixture
def write_external_model(workspace, monkeypatch):
    """Change into a subdirectory, and return a function that writes a model whose weight is in an external file.

    Both the subdirectory and its parent hold a weights.bin with an identity matrix. link.bin links to the parent's.
    """
    model_directory = workspace / "model"
    model_directory.mkdir()
    monkeypatch.chdir(model_directory)
    for directory in (workspace, model_directory):
        (directory / "weights.bin").write_bytes(np.eye(4, dtype=np.float32).tobytes())
    Path("link.bin").symlink_to(workspace / "weights.bin")

    def write_model(location):
        proto = write_model_file("y = MatMul(x, w)", w=np.zeros((4, 4), np.float32))
        weight = proto.graph.initializer[0]
        weight.ClearField("raw_data")
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value=location)
        Path("model.onnx").write_bytes(proto.SerializeToString())

    return write_model


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 a PyTorch checkpoint", b"<html>Not found</html>"])
def test_file_of_another_format_is_rejected(content, run_mlcli):
    Path("model.onnx").write_bytes(content)
    assert "ONNX model" in get_import_error(run_mlcli)


def test_missing_file_is_named(run_mlcli):
    assert "model.onnx: File not found" in get_import_error(run_mlcli)


def test_undefined_value_is_rejected(run_mlcli):
    write_model_file("y = Relu(undefined)")
    assert "not a valid ONNX model" in get_import_error(run_mlcli)


def test_external_weights_load_from_model_directory(write_external_model, run_mlcli):
    write_external_model("weights.bin")
    run_mlcli("import", "model.onnx")
    assert_close(load("runs/model").state_dict()["dense_0.weight"], np.eye(4))


@pytest.mark.parametrize("location", ["../weights.bin", "{workspace}/weights.bin", "link.bin", "missing.bin"])
def test_external_weights_elsewhere_are_rejected(location, write_external_model, workspace, run_mlcli):
    write_external_model(location.format(workspace=workspace))
    assert "regular file in the model's directory" in get_import_error(run_mlcli)


def test_dynamic_sample_axes_require_input_option(run_mlcli):
    write_model_file("y = GlobalAveragePool(x)", "(float[N, 3, H, W] x) => (float[N, 3, 1, 1] y)")
    assert "--input 3,224,224" in get_import_error(run_mlcli)
    assert "[1, 3, 8, 8] does not match" in get_import_error(run_mlcli, "--input", "1,3,8,8")
    run_mlcli("import", "model.onnx", "--input", "3,8,8")
    assert load("runs/model").predict(np.ones((2, 3, 8, 8))).shape == (2, 3, 1, 1)


def test_dependence_on_dynamic_batch_size_is_rejected(run_mlcli):
    write_model_file("n = Shape<end=1>(x)  f = Cast<to=1>(n)  y = Div(x, f)")
    assert "depends on the batch size" in get_import_error(run_mlcli)


def test_inputs_with_dynamic_and_static_first_axes_are_rejected(run_mlcli):
    write_model_file("y = Add(a, b)", "(float[N, 4] a, float[1, 4] b) => (float[N, 4] y)")
    assert "dynamic in only some of the inputs (a)" in get_import_error(run_mlcli)


def test_matmul_of_two_inputs_imports_without_batch_axis(run_mlcli, rng):
    write_model_file("y = MatMul(a, b)", "(float[4, 5] a, float[5, 6] b) => (float[4, 6] y)")
    run_mlcli("import", "model.onnx")
    model = load("runs/model")
    assert [node.layer.kind for node in model.graph.nodes] == ["matmul"]

    a = rng.random((4, 5))
    b = rng.random((5, 6))
    assert_close(model.predict({"a": a, "b": b}), a @ b)

    np.save("a.npy", a)
    assert "Python" in run_mlcli("predict", "runs/model", "a.npy", status=2).err
