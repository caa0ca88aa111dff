"""Helpers that create, run and import ONNX models."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from mlcli import Model
from mlcli.interop.onnx.loader import convert_model_proto

INPUT_DTYPES = {"tensor(int64)": np.int64, "tensor(float)": np.float32, "tensor(double)": np.float64}
LOG_FATAL_ONLY = 4


def run_onnxruntime(proto, *inputs):
    """Return the list of outputs that ONNX Runtime, the reference implementation, computes."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = LOG_FATAL_ONLY
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    feed = {
        graph_input.name: array.astype(INPUT_DTYPES[graph_input.type])
        for graph_input, array in zip(session.get_inputs(), inputs, strict=True)
    }
    return session.run(None, feed)


def import_proto(proto):
    """Convert an ONNX model into a `Model`, without writing a run."""
    definition = convert_model_proto(proto, sample_shape=None)
    model = Model.from_config(definition.config, device="numpy")
    model.load_state_dict(definition.state_dict)
    return model


def get_metadata_entries(proto):
    return {entry.key: entry.value for entry in proto.metadata_props}


def write_model_file(nodes, signature="(float[N, 4] x) => (float[N, 4] y)", **initializers):
    """Write model.onnx from nodes in ONNX's text syntax, and return the proto."""
    header = '<ir_version: 9, opset_import: ["": 20, "custom": 1]>'
    proto = onnx.parser.parse_model(f"{header} test {signature} {{ {nodes} }}")
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in initializers.items())
    onnx.save(proto, "model.onnx")
    return proto


def get_import_error(run_mlcli, *options):
    """Import model.onnx, assert that this fails without leaving a run directory, and return stderr."""
    stderr = run_mlcli("import", "model.onnx", "--run", "run", *options, status=2).err
    assert not Path("run").exists()
    return stderr
