"""The registry of model formats, and its independence from the `onnx` package."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from mlcli import layers, load
from mlcli.interop.config_emitter import emit_model_config
from mlcli.interop.importer import import_model
from mlcli.interop.ir import LayerGraph, apply_layer, create_graph_input
from mlcli.interop.model_format import MODEL_FORMATS, ImportedModel, ModelFormat, get_model_format
from mlcli.interop.onnx.loader import OnnxFormat
from mlcli.utils.shapes import N
from tests.helpers import assert_close


class MatrixFormat(ModelFormat):
    """A minimal format: a text file with the weight matrix of one dense layer."""

    def read_model(self, path, sample_shape):
        weight = np.loadtxt(path)
        unit_count, input_size = weight.shape
        x = create_graph_input((N, input_size))
        y = apply_layer(layers.Dense(unit_count, bias=False), x, weight=weight)
        return ImportedModel(emit_model_config(LayerGraph({"x": x}, [y])))


def run_python_without_onnx(code):
    """Run `code` in a new interpreter in which `import onnx` fails."""
    script = "import sys\nsys.modules['onnx'] = None\n" + textwrap.dedent(code)
    repository_root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, "-c", script], cwd=repository_root, capture_output=True, text=True)


def test_registered_format_is_selected_by_suffix(workspace, monkeypatch, rng):
    monkeypatch.setitem(MODEL_FORMATS, ".matrix", f"{__name__}:MatrixFormat")
    weight = rng.random((2, 3))
    np.savetxt("linear.MATRIX", weight)
    model = load(import_model("linear.MATRIX"), device="numpy")
    x = rng.random((5, 3))
    assert_close(model.predict(x), x @ weight.T)


@pytest.mark.parametrize("suffix", [".onnx", ".ONNX", ".bin", ""])
def test_onnx_is_the_default_format(suffix):
    assert isinstance(get_model_format(suffix), OnnxFormat)


def test_format_neutral_modules_import_without_onnx():
    process = run_python_without_onnx(
        """
        import mlcli.interop.config_emitter
        import mlcli.interop.importer
        import mlcli.interop.ir
        import mlcli.interop.model_format
        """
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    "statement",
    ["mlcli.import_onnx('model.onnx')", "mlcli.export_onnx('run', 'model.onnx')", "import mlcli.interop.writing"],
)
def test_missing_onnx_package_raises_input_error(statement):
    process = run_python_without_onnx(f"import mlcli\n{statement}")
    assert process.stderr.splitlines()[-1].startswith("mlcli.errors.InputError: ONNX support needs the package onnx.")
