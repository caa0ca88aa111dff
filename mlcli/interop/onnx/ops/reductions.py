"""Reductions over whole axes, including global pooling."""

import math

from mlcli.interop.ir import LayerOutput, UnsupportedOperatorError, apply_layer
from mlcli.interop.onnx.node import OnnxNode, register_reader
from mlcli.interop.onnx.tensor_views import AxisMap, TensorView, reshape_output
from mlcli.interop.onnx.writer import Writer, writes
from mlcli.layers import GlobalAvgPool, GlobalMaxPool, Reduction
from mlcli.utils.shapes import is_batched

# The `op` field of a `reduction` layer <-> the ONNX operator
_OPERATORS_BY_OP = {"sum": "ReduceSum", "mean": "ReduceMean", "asum": "ReduceL1", "sumsq": "ReduceSumSquare"}
_OPS_BY_OPERATOR = {operator: op for op, operator in _OPERATORS_BY_OP.items()}
_GLOBAL_POOL_REDUCTIONS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}


@writes(GlobalAvgPool)
def write_global_average_pool(writer: Writer, layer: GlobalAvgPool, x: str) -> str:
    return writer.op("Flatten", writer.op("GlobalAveragePool", x))


@writes(GlobalMaxPool)
def write_global_max_pool(writer: Writer, layer: GlobalMaxPool, x: str) -> str:
    return writer.op("Flatten", writer.op("GlobalMaxPool", x))


@writes(Reduction)
def write_reduction(writer: Writer, layer: Reduction, x: str) -> str:
    rank = len(writer.shapes[0])
    y = writer.op(_OPERATORS_BY_OP[layer.op], x, range(layer.axis % rank, rank), keepdims=0)
    return writer.scaled(y, layer.coeff)


@register_reader(*_OPS_BY_OPERATOR, "ReduceMax", *_GLOBAL_POOL_REDUCTIONS)
def read_reduction(node: OnnxNode) -> TensorView:
    x = node.get_view()
    operator = _GLOBAL_POOL_REDUCTIONS.get(node.operator, node.operator)
    node.ignore_attributes("keepdims")  # reflected in `node.output_shape`
    node.require_attribute("noop_with_empty_axes", 0)
    default_axes = range(2, x.ndim) if node.operator in _GLOBAL_POOL_REDUCTIONS else range(x.ndim)
    reduced_axes = sorted({axis % x.ndim for axis in node.get_attribute("axes") or default_axes})
    if not reduced_axes:
        raise UnsupportedOperatorError("no axis to reduce")

    # The layers reduce trailing axes only.
    kept_axes = [axis for axis in range(x.ndim) if axis not in reduced_axes]
    x = x.transpose(kept_axes + reduced_axes)
    axis_map = AxisMap(x, operator_axes=range(len(kept_axes), x.ndim))
    layer_input = axis_map.materialize_view(x)
    first_axis = axis_map.to_layer_axis(len(kept_axes))
    if operator == "ReduceMax":
        y = _reduce_max(layer_input, first_axis)
    elif operator == "ReduceMean" and _is_spatial_reduction(layer_input, first_axis):
        y = apply_layer(GlobalAvgPool(), layer_input)
    else:
        y = apply_layer(Reduction.from_mapping({"op": _OPS_BY_OPERATOR[operator], "axis": first_axis}), layer_input)
    return axis_map.create_view(y, node.output_shape)


def _is_spatial_reduction(x: LayerOutput, first_axis: int) -> bool:
    """Return whether exactly H and W of (N, C, H, W) are reduced."""
    return len(x.shape) == 4 and first_axis == 2


def _reduce_max(x: LayerOutput, first_axis: int) -> LayerOutput:
    """Take the maximum over `first_axis` and all later axes. Only `globalmaxpool` can, so `x` is reshaped to 4-D."""
    kept_shape = x.shape[:first_axis]
    if not _is_spatial_reduction(x, first_axis):
        batch_size = x.shape[0] if is_batched(x.shape) else 1
        channel_count = math.prod(kept_shape) // batch_size
        x = reshape_output(x, (batch_size, channel_count, math.prod(x.shape[first_axis:]), 1))
    return reshape_output(apply_layer(GlobalMaxPool(), x), kept_shape)
