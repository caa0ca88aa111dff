"""Activation functions, softmax and dropout."""

import math
from typing import NamedTuple

import numpy as np

from mlcli.interop.ir import UnsupportedNode, UnsupportedOperatorError, apply_layer
from mlcli.interop.onnx.node import OnnxNode, Operand, register_reader, round_to_float32, to_scalar
from mlcli.interop.onnx.tensor_views import AxisMap, TensorView
from mlcli.interop.onnx.writer import Writer, writes
from mlcli.layers import (
    BNLL,
    ELU,
    GELU,
    Clip,
    Dropout,
    HardSwish,
    Layer,
    LeakyReLU,
    Power,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)


class _SimpleActivation(NamedTuple):
    """An activation layer that corresponds to exactly one operator."""

    layer_type: type[Layer]
    operator: str
    alpha_field: str | None = None  # the layer's field for the operator's `alpha` attribute


_SIMPLE_ACTIVATIONS = (
    _SimpleActivation(BNLL, "Softplus"),
    _SimpleActivation(ELU, "Elu", alpha_field="alpha"),
    _SimpleActivation(HardSwish, "HardSwish"),
    _SimpleActivation(LeakyReLU, "LeakyRelu", alpha_field="slope"),
    _SimpleActivation(ReLU, "Relu"),
    _SimpleActivation(Sigmoid, "Sigmoid"),
    _SimpleActivation(Tanh, "Tanh"),
)
_ACTIVATIONS_BY_LAYER_TYPE = {activation.layer_type: activation for activation in _SIMPLE_ACTIVATIONS}
_ACTIVATIONS_BY_OPERATOR = {activation.operator: activation for activation in _SIMPLE_ACTIVATIONS}

_MASK_THRESHOLD = np.float64(-1e9)  # a mask value at or below this gives a softmax weight of 0


class ErfMarker(Layer):
    """Marks an Erf node until the multiplication that completes the GELU pattern replaces it."""


class CausalMaskMarker(Layer):
    """Marks a causal mask until the following softmax absorbs it."""


def apply_elementwise(layer: Layer, x: TensorView) -> TensorView:
    """Apply an elementwise layer. It commutes with any view, so `x` is not materialized."""
    return x.replace_source(apply_layer(layer, x.source))


def start_pattern(marker: Layer, x: TensorView, reason: str) -> TensorView:
    """Apply a marker for an operator that is supported only as part of a larger pattern.

    The reader that completes the pattern bypasses the marker. If a graph output still depends on the marker, the
    import fails with `reason`.
    """
    y = apply_elementwise(marker, x)
    y.source.producer.unsupported = UnsupportedNode(reason, node_name="")  # the translator fills in the name
    return y


def apply_clip(x: TensorView, min_value: float | None, max_value: float | None) -> TensorView:
    """Clamp `x`. A bound that is None or infinite is absent."""
    if min_value == -math.inf:
        min_value = None
    if max_value == math.inf:
        max_value = None
    if min_value == 0 and max_value is None:
        return apply_elementwise(ReLU(), x)
    return apply_elementwise(Clip(min=min_value, max=max_value), x)


def match_causal_mask(x: TensorView, mask: np.ndarray) -> TensorView | None:
    """Return x + mask if `mask` hides exactly the later keys from each query, otherwise None.

    `x` has the shape (..., queries, keys).
    """
    if mask.ndim < 2 or mask.shape[-2:] != x.shape[-2:] or x.shape[-1] == 1:
        return None
    is_visible = np.tri(*mask.shape[-2:], dtype=np.bool_)
    if not np.where(is_visible, mask == 0, mask <= _MASK_THRESHOLD).all():
        return None
    axis_map = AxisMap(x, operator_axes=[-2, -1])
    scores = axis_map.create_view(axis_map.materialize_view(x))
    return start_pattern(CausalMaskMarker(), scores, "A causal mask that is not directly followed by Softmax")


@writes(*_ACTIVATIONS_BY_LAYER_TYPE)
def write_simple_activation(writer: Writer, layer: Layer, x: str) -> str:
    activation = _ACTIVATIONS_BY_LAYER_TYPE[type(layer)]
    if activation.alpha_field is None:
        return writer.op(activation.operator, x)
    return writer.op(activation.operator, x, alpha=float(getattr(layer, activation.alpha_field)))


@register_reader(*_ACTIVATIONS_BY_OPERATOR)
def read_simple_activation(node: OnnxNode) -> TensorView:
    activation = _ACTIVATIONS_BY_OPERATOR[node.operator]
    fields = {}
    if activation.alpha_field is not None:
        fields[activation.alpha_field] = round_to_float32(node.get_attribute("alpha"))
    return apply_elementwise(activation.layer_type.from_mapping(fields), node.get_view())


@writes(SiLU)
def write_silu(writer: Writer, layer: SiLU, x: str) -> str:
    return writer.op("Mul", x, writer.op("Sigmoid", x))


@writes(GELU)
def write_gelu(writer: Writer, layer: GELU, x: str) -> str:
    return writer.op("Gelu", x, approximate="tanh" if layer.approximate else "none")


@register_reader("Gelu")
def read_gelu(node: OnnxNode) -> TensorView:
    approximation = node.require_attribute("approximate", "none", "tanh")
    return apply_elementwise(GELU(approximate=approximation == "tanh"), node.get_view())


@register_reader("Erf")
def read_erf(node: OnnxNode) -> TensorView:
    return start_pattern(ErfMarker(), node.get_view(), "Erf outside a GELU")


@writes(Clip)
def write_clip(writer: Writer, layer: Clip, x: str) -> str:
    return writer.op("Clip", x, layer.min, layer.max)


@register_reader("Clip")
def read_clip(node: OnnxNode) -> TensorView:
    return apply_clip(node.get_view(), to_scalar(node.get_attribute("min")), to_scalar(node.get_attribute("max")))


@register_reader("HardSigmoid")
def read_hard_sigmoid(node: OnnxNode) -> TensorView:
    """Import as clip(alpha · x + beta, 0, 1)."""
    alpha = round_to_float32(node.get_attribute("alpha"))
    beta = round_to_float32(node.get_attribute("beta"))
    return apply_clip(apply_elementwise(Power(scale=alpha, shift=beta), node.get_view()), 0, 1)


@writes(Softmax)
def write_softmax(writer: Writer, layer: Softmax, x: str) -> str:
    if layer.causal:
        negative_infinity = writer.op("Expand", -math.inf, writer.op("Shape", x, start=-2))  # (queries, keys)
        mask = writer.op("Trilu", negative_infinity, 1)  # 0 on and below the diagonal
        x = writer.op("Add", x, mask)
    return writer.op("LogSoftmax" if layer.log else "Softmax", x, axis=layer.axis)


@register_reader("Softmax", "LogSoftmax")
def read_softmax(node: OnnxNode) -> TensorView:
    x = node.get_view()
    is_log = node.operator == "LogSoftmax"
    axis = node.get_attribute("axis") % x.ndim
    if node.operator_version < 13:  # these versions normalize over `axis` and all later axes together
        x = x.reshape((*x.shape[:axis], math.prod(x.shape[axis:])))
    is_last_axis = axis == x.ndim - 1

    axis_map = AxisMap(x, operator_axes=[axis])
    scores = axis_map.materialize_view(x)
    is_causal = scores.match_layer(CausalMaskMarker) is not None and is_last_axis and not is_log
    if is_causal:
        scores = scores.producer_input
    layer = Softmax(axis=-1 if is_last_axis else axis_map.to_layer_axis(axis), causal=is_causal, log=is_log)
    return axis_map.create_view(apply_layer(layer, scores), node.output_shape)


@register_reader("Where")
def read_where(node: OnnxNode) -> TensorView:
    """Import PyTorch's `masked_fill`, if its mask is causal or empty."""
    condition = node.get_constant(0)
    _, if_true, if_false = node.inputs
    if isinstance(if_false, TensorView):
        x: Operand | None = if_false
        fill_value = if_true
        is_filled = condition
    else:
        x = if_true
        fill_value = if_false
        is_filled = ~condition
    if isinstance(x, TensorView) and isinstance(fill_value, np.ndarray) and x.shape == node.output_shape:
        if not is_filled.any():
            return x
        if masked := match_causal_mask(x, np.where(is_filled, fill_value, 0)):
            return masked
    raise UnsupportedOperatorError("inputs other than a causal mask")


@writes(Dropout)
def write_dropout(writer: Writer, layer: Dropout, x: str) -> str:
    return writer.op("Dropout", x, float(layer.rate))


@register_reader("Dropout")
def read_dropout(node: OnnxNode) -> TensorView:
    node.require_attribute("training_mode", False)
    node.ignore_attributes("seed")
    if node.operator_version < 7:
        node.require_attribute("is_test", 1)
    rate = round_to_float32(node.get_attribute("ratio", 0.5))
    return apply_elementwise(Dropout(rate=rate), node.get_view())
