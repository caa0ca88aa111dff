"""Batch, layer and instance normalization."""

import math

import numpy as np

from mlcli.interop.ir import UnsupportedOperatorError
from mlcli.interop.onnx.node import OnnxNode, register_reader, round_to_float32
from mlcli.interop.onnx.ops.arithmetic import apply_constant
from mlcli.interop.onnx.tensor_views import AxisMap, TensorView
from mlcli.interop.onnx.writer import Writer, writes
from mlcli.layers import BatchNorm, LayerNorm
from mlcli.utils.shapes import Shape, invert_permutation

_BATCH_NORM_PARAMETERS = ("weight", "bias", "running_mean", "running_var")  # inputs 1 to 4 of BatchNormalization


@writes(BatchNorm)
def write_batch_norm(writer: Writer, layer: BatchNorm, x: str) -> str:
    # ONNX requires the channels on axis 1, and its momentum weights the running value instead of the new one.
    rank = len(writer.shapes[0])
    channel_axis = layer.axis % rank
    axis_order = [0, channel_axis, *(axis for axis in range(1, rank) if axis != channel_axis)]
    if channel_axis != 1:
        x = writer.op("Transpose", x, perm=axis_order)
    parameters = [writer.weight(key) for key in _BATCH_NORM_PARAMETERS]
    y = writer.op("BatchNormalization", x, *parameters, epsilon=layer.eps, momentum=1.0 - layer.momentum)
    if channel_axis != 1:
        y = writer.op("Transpose", y, perm=invert_permutation(axis_order))
    return y


@register_reader("BatchNormalization")
def read_batch_norm(node: OnnxNode) -> TensorView:
    x = node.get_view()
    weights = {key: node.get_constant(index) for index, key in enumerate(_BATCH_NORM_PARAMETERS, start=1)}
    if node.operator_version < 7:
        node.require_attribute("is_test", 1)
    if x.ndim < 2:
        raise UnsupportedOperatorError(f"an input of rank {x.ndim}")
    if len(node.is_output_used) > 1:  # the statistics outputs exist only in training mode
        raise UnsupportedOperatorError("training_mode=1")
    axis_map = AxisMap(x, operator_axes=[1])
    layer = BatchNorm(
        eps=round_to_float32(node.get_attribute("epsilon")),
        momentum=round(1 - node.get_attribute("momentum"), 6),
        axis=axis_map.to_layer_axis(1),
    )
    return axis_map.create_view(node.apply_named_layer(layer, axis_map.materialize_view(x), **weights))


@writes(LayerNorm)
def write_layer_norm(writer: Writer, layer: LayerNorm, x: str) -> str:
    return writer.op("LayerNormalization", x, writer.weight("weight"), writer.weight("bias"), epsilon=layer.eps)


@register_reader("LayerNormalization")
def read_layer_norm(node: OnnxNode) -> TensorView:
    bias = node.get_optional_constant(2)
    if bias is None:
        bias = np.zeros(1)
    return _apply_layer_norm(node, node.get_attribute("axis"), node.get_constant(1), bias)


@register_reader("InstanceNormalization")
def read_instance_norm(node: OnnxNode) -> TensorView:
    """Import as a layer norm over the spatial axes, followed by a scale and a bias per channel."""
    y = _apply_layer_norm(node, first_axis=2, weight=np.ones(1), bias=np.zeros(1))
    per_channel_shape = (-1,) + (1,) * (y.ndim - 2)
    weight = node.get_constant(1).reshape(per_channel_shape)
    bias = node.get_constant(2).reshape(per_channel_shape)
    if (weight != 1).any():
        y = apply_constant(node, "multiply", y, weight)
    if bias.any():
        y = apply_constant(node, "add", y, bias)
    return y


def _apply_layer_norm(node: OnnxNode, first_axis: int, weight: np.ndarray, bias: np.ndarray) -> TensorView:
    """Normalize over `first_axis` and all later axes. These are flattened, as `layernorm` uses only the last axis."""
    x = node.get_view()
    normalized_shape = x.shape[first_axis:]
    weight = _flatten_parameter(weight, normalized_shape)
    bias = _flatten_parameter(bias, normalized_shape)
    rows = x.reshape((*x.shape[:first_axis], math.prod(normalized_shape)))
    axis_map = AxisMap(rows, operator_axes=[-1])
    layer = LayerNorm(eps=round_to_float32(node.get_attribute("epsilon")))
    y = node.apply_named_layer(layer, axis_map.materialize_view(rows), weight=weight, bias=bias)
    return axis_map.create_view(y, x.shape)


def _flatten_parameter(parameter: np.ndarray, normalized_shape: Shape) -> np.ndarray:
    """Broadcast a scale or bias to `normalized_shape`, and flatten it."""
    rank = len(normalized_shape)
    if math.prod(parameter.shape[:-rank]) > 1:
        raise UnsupportedOperatorError("a scale or bias that varies along an axis that is not normalized")
    return np.broadcast_to(parameter.reshape(parameter.shape[-rank:]), normalized_shape).ravel()
