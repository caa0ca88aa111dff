"""Token embeddings, positional embeddings, and the casts that produce token ids."""

import numpy as np
from onnx import TensorProto

from mlcli.interop.ir import UnsupportedOperatorError
from mlcli.interop.onnx.node import OnnxNode, register_reader
from mlcli.interop.onnx.ops.activations import start_pattern
from mlcli.interop.onnx.tensor_views import AxisMap, TensorView
from mlcli.interop.onnx.writer import Writer, writes
from mlcli.layers import Embedding, Layer, Positions


class IntegerCastMarker(Layer):
    """Marks a Cast from floats to integers until the following embedding absorbs it."""


def apply_embedding(node: OnnxNode, table: np.ndarray) -> TensorView:
    """Import a Gather node whose data input is the constant `table`, of shape (vocabulary size, ...)."""
    token_ids = node.get_view(1)
    if node.get_attribute("axis") % table.ndim != 0 or table.dtype.kind != "f":
        raise UnsupportedOperatorError("a constant table that is not floats indexed along axis 0")
    if token_ids.source.match_layer(IntegerCastMarker):
        token_ids = token_ids.bypass_producer()
    weight = table.reshape(len(table), -1)
    vocabulary_size, embedding_size = weight.shape
    layer = Embedding(dim=embedding_size, vocab=vocabulary_size)
    axis_map = AxisMap(token_ids)
    y = node.apply_named_layer(layer, axis_map.materialize_view(token_ids), weight=weight)
    return axis_map.create_view(y, node.output_shape)


@writes(Embedding)
def write_embedding(writer: Writer, layer: Embedding, x: str) -> str:
    table = writer.weight("weight")
    token_ids = x if x in writer.integers else writer.op("Cast", x, to=TensorProto.INT64)
    return writer.op("Gather", table, token_ids)


@writes(Positions)
def write_positions(writer: Writer, layer: Positions, x: str) -> str:
    """Export as x + table[:T] for x of shape (N, T, C). The reader of Add recognizes this pattern."""
    table = writer.weight("weight")
    step_count = writer.op("Shape", x, start=1, end=2)
    return writer.op("Add", x, writer.op("Slice", table, [0], step_count))


@register_reader("Cast", allow_integers=True)
def read_cast(node: OnnxNode) -> TensorView:
    """Import without a layer, as all values are float32. An embedding rejects non-integer token ids at run time."""
    x = node.get_view()
    target_type = node.get_attribute("to")
    if target_type == TensorProto.FLOAT:
        return x
    if target_type not in (TensorProto.INT32, TensorProto.INT64):
        raise UnsupportedOperatorError(f"to={TensorProto.DataType.Name(target_type).lower()}")
    if node.has_float_input:
        return start_pattern(IntegerCastMarker(), x, "Cast to integers that are not token ids")
    return x
