"""The public API for exporting custom layers."""

import numpy as np
import pytest

from mlcli import InputError, Sequential, export_onnx, layers
from mlcli.interop.onnx.writer import LAYER_WRITERS
from mlcli.interop.writing import Writer, writes
from tests.helpers import assert_close
from tests.interop.onnx.helpers import run_onnxruntime


class SwappedGain(layers.Layer):
    """Swaps the two halves of each sample, and multiplies them by 2 · gain."""

    def parameters(self, shape):
        return {"gain": layers.Parameter(shape[1:])}

    def forward(self, ctx, x):
        return 2 * ctx.params["gain"] * np.roll(x, x.shape[1] // 2, axis=1)


@pytest.fixture
def model():
    model = Sequential([SwappedGain(name="swap")], input=[4], device="numpy")
    model.load_state_dict({"swap.gain": np.arange(4, dtype=np.float32)})
    yield model
    LAYER_WRITERS.pop(SwappedGain, None)


def test_registered_function_exports_custom_layer(model, tmp_path, rng):
    """The function uses every public member of `Writer`."""

    @writes(SwappedGain)
    def write_swapped_gain(writer: Writer, layer, x):
        assert [shape[1:] for shape in (*writer.shapes, *writer.result_shapes)] == [(4,), (4,)]
        assert writer.array("gain").tolist() == [0, 1, 2, 3]
        assert writer.weight("bias") is None
        assert x not in writer.integers
        left, right = writer.op_with(2, "Split", x, axis=1, num_outputs=2)
        swapped = writer.op("Concat", right, left, axis=1)
        return writer.scaled(writer.op("Mul", swapped, writer.weight("gain")), 2)

    x = rng.random((3, 4))
    proto = export_onnx(model, tmp_path / "model.onnx")
    assert_close(run_onnxruntime(proto, x)[0], model.predict(x))


def test_layer_without_exporter_raises_input_error(model, tmp_path):
    with pytest.raises(InputError, match=r"swap is a SwappedGain.*mlcli\.interop\.writing\.writes"):
        export_onnx(model, tmp_path / "model.onnx")
