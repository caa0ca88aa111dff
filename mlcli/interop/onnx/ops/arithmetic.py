"""Elementwise arithmetic with broadcasting.

On import, a scalar constant becomes a fixed field of a `power` layer, and any other constant becomes a parameter.
Consecutive scalar operations are folded into one layer.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from mlcli.interop.ir import UnsupportedOperatorError, apply_layer
from mlcli.interop.onnx.node import OnnxNode, Operand, register_reader, round_to_float32, to_scalar
from mlcli.interop.onnx.ops.activations import ErfMarker, apply_clip, apply_elementwise, match_causal_mask
from mlcli.interop.onnx.ops.reshaping import tile_to_shape
from mlcli.interop.onnx.tensor_views import AxisFactor, AxisMap, TensorView
from mlcli.interop.onnx.writer import Writer, writes
from mlcli.layers import GELU, Dense, Eltwise, MatMul, Positions, Power, Scale, Sigmoid, SiLU
from mlcli.utils.shapes import Shape, is_batched

_ELTWISE_OPERATORS = {"sum": "Add", "prod": "Mul", "max": "Max"}
_FIXED_EXPONENTS = {"Sqrt": 0.5, "Reciprocal": -1}
_MAX_EXPONENT = 8


class AffineForm(NamedTuple):
    """The value base · scale + shift."""

    base: TensorView
    scale: float
    shift: float


@writes(Power)
def write_power(writer: Writer, layer: Power, x: str) -> str:
    y = writer.scaled(x, layer.scale)
    if layer.shift != 0:
        y = writer.op("Add", y, float(layer.shift))
    if layer.power != 1:
        y = writer.op("Pow", y, float(layer.power))
    return y


@writes(Eltwise)
def write_eltwise(writer: Writer, layer: Eltwise, *inputs: str) -> str:
    coefficients = layer.coeff or [1] * len(inputs)
    y, *other_terms = [writer.scaled(x, coefficient) for x, coefficient in zip(inputs, coefficients, strict=True)]
    for term in other_terms:
        y = writer.op(_ELTWISE_OPERATORS[layer.op], y, term)
    return y


@writes(Scale)
def write_scale(writer: Writer, layer: Scale, x: str, factor: str | None = None) -> str:
    # The layer aligns the factor with `layer.axis`, but ONNX aligns it with the last axis, so append axes of size 1.
    factor_shape = writer.array("weight").shape if factor is None else writer.shapes[1]
    rank = len(writer.shapes[0])
    first_trailing_axis = layer.axis % rank + len(factor_shape) if factor_shape else rank
    trailing_rank = rank - first_trailing_axis

    def write_parameter(key: str) -> str | None:
        values = writer.array(key)
        return writer.weight(key, values.reshape(values.shape + (1,) * trailing_rank))

    if factor is None:
        factor = write_parameter("weight")
    elif trailing_rank > 0:
        factor = writer.op("Unsqueeze", factor, range(-trailing_rank, 0))
    y = writer.op("Mul", x, factor)
    return writer.op("Add", y, write_parameter("bias")) if layer.bias else y


@register_reader("Pow", *_FIXED_EXPONENTS)
def read_power(node: OnnxNode) -> TensorView:
    exponent = to_scalar(node.get_constant(1)) if node.operator == "Pow" else _FIXED_EXPONENTS[node.operator]
    if exponent is None or exponent % 0.5 != 0 or abs(exponent) > _MAX_EXPONENT:
        raise UnsupportedOperatorError(
            f"an exponent that is not a scalar multiple of 0.5 in [-{_MAX_EXPONENT}, {_MAX_EXPONENT}]"
        )
    return _apply_power(node.get_view(), exponent).reshape(node.output_shape)


@register_reader("Neg")
def read_neg(node: OnnxNode) -> TensorView:
    return apply_affine(node.get_view(), scale=-1)


@register_reader("Add", "Sum", "Mean")
def read_sum(node: OnnxNode) -> TensorView:
    total = _sum_operands(node, node.inputs)
    return apply_affine(total, scale=1 / len(node.inputs)) if node.operator == "Mean" else total


@register_reader("Sub")
def read_sub(node: OnnxNode) -> TensorView:
    minuend, subtrahend = node.inputs
    negated = apply_affine(subtrahend, scale=-1) if isinstance(subtrahend, TensorView) else -node.get_constant(1)
    return _sum_operands(node, [minuend, negated])


@register_reader("Mul")
def read_mul(node: OnnxNode) -> TensorView:
    return _multiply_operands(node, node.inputs)


@register_reader("Div")
def read_div(node: OnnxNode) -> TensorView:
    dividend, divisor = node.inputs
    with np.errstate(all="ignore"):  # a non-finite reciprocal is rejected where it is used
        reciprocal = _apply_power(divisor, -1) if isinstance(divisor, TensorView) else 1 / node.get_constant(1)
    return _multiply_operands(node, [dividend, reciprocal])


@register_reader("Max", "Min")
def read_max_or_min(node: OnnxNode) -> TensorView:
    is_max = node.operator == "Max"
    sign = 1 if is_max else -1  # min(a, b) = -max(-a, -b)
    y, other_operands = _separate_first_view(node, node.inputs)
    for operand in other_operands:
        if isinstance(operand, TensorView):
            maximum = _apply_eltwise(node, "max", apply_affine(y, scale=sign), apply_affine(operand, scale=sign))
            y = apply_affine(maximum, scale=sign)
            continue
        bound = to_scalar(operand)
        if bound is None:
            raise UnsupportedOperatorError("a non-scalar constant")
        y = apply_clip(y, bound, None) if is_max else apply_clip(y, None, bound)
    return y


def decompose_affine(x: TensorView) -> AffineForm:
    """Express `x` in terms of the input of its producer, if that is a `power` layer with exponent 1."""
    layer = x.source.match_layer(Power)
    if layer is not None and layer.power == 1:
        return AffineForm(x.bypass_producer(), layer.scale, layer.shift)
    return AffineForm(x, scale=1, shift=0)


def apply_affine(x: TensorView, scale: float = 1, shift: float = 0) -> TensorView:
    """Return x · scale + shift, folded into a preceding `power` or `matmul` layer where possible."""
    inner = decompose_affine(x)
    total_scale = round_to_float32(inner.scale * scale)
    total_shift = round_to_float32(inner.shift * scale + shift)
    if not math.isfinite(total_scale + total_shift):
        raise UnsupportedOperatorError("a non-finite constant")
    matmul = inner.base.source.match_layer(MatMul)
    if matmul is not None and total_shift == 0:
        scaled_matmul = matmul.model_copy(update={"coeff": round_to_float32(matmul.coeff * total_scale)})
        return inner.base.replace_source(apply_layer(scaled_matmul, *inner.base.source.producer.inputs))
    if total_scale == 1 and total_shift == 0:
        return inner.base
    return apply_elementwise(Power(scale=total_scale, shift=total_shift), inner.base)


def add_operand(node: OnnxNode, x: TensorView, addend: Operand) -> TensorView:
    """Return x + addend, broadcast to the node's output shape."""
    if isinstance(addend, TensorView):
        return _add_views(node, x, addend)
    x = tile_to_shape(x, node.output_shape)
    if masked := match_causal_mask(x, addend):
        return masked
    if biased := _match_dense_bias(node, x, addend):
        return biased
    if (scalar := to_scalar(addend)) is not None:
        return apply_affine(x, shift=scalar)
    return _match_positional_embedding(node, x, addend) or apply_constant(node, "add", x, addend)


def apply_constant(
    node: OnnxNode, operation: Literal["add", "multiply"], x: TensorView, constant: np.ndarray
) -> TensorView:
    """Add or multiply by `constant`, with a `scale` layer over the axes along which the constant varies."""
    x = tile_to_shape(x, node.output_shape)
    axis_map = AxisMap(x)
    layer_input = axis_map.materialize_view(x)
    constant = axis_map.to_layer_constant(constant)
    varying_axes = [axis for axis, size in enumerate(constant.shape) if size > 1]
    if not varying_axes:
        scalar = constant.item()
        return apply_affine(x, shift=scalar) if operation == "add" else apply_affine(x, scale=scalar)

    # A `scale` layer covers a contiguous range of axes.
    axis_range = slice(varying_axes[0], varying_axes[-1] + 1)
    values = np.broadcast_to(constant.reshape(constant.shape[axis_range]), layer_input.shape[axis_range])
    multiplication = Scale(axis=varying_axes[0], num_axes=values.ndim, bias=False)
    if operation == "multiply":
        return axis_map.create_view(node.apply_named_layer(multiplication, layer_input, weight=values))

    layer = Scale(axis=varying_axes[0], num_axes=values.ndim, bias=True)
    producer = layer_input.producer
    if producer.layer == multiplication and len(producer.inputs) == 1:  # merge with the preceding multiplication
        y = apply_layer(layer, layer_input.producer_input, name=producer.name, **producer.weights, bias=values)
    else:
        y = node.apply_named_layer(layer, layer_input, weight=np.ones_like(values), bias=values)
    return axis_map.create_view(y)


def _apply_power(x: TensorView, exponent: float) -> TensorView:
    base, scale, shift = decompose_affine(x)
    return apply_elementwise(Power(power=exponent, scale=scale, shift=shift), base)


def _separate_first_view(node: OnnxNode, operands: Sequence[Operand | None]) -> tuple[TensorView, list[Operand]]:
    """Return the first computed operand, and the others with constants last. Views get the rank of the output."""
    views = [operand.expand_rank(len(node.output_shape)) for operand in operands if isinstance(operand, TensorView)]
    constants = [np.asarray(operand) for operand in operands if not isinstance(operand, TensorView)]
    return views[0], [*views[1:], *constants]


def _apply_eltwise(
    node: OnnxNode,
    operation: Literal["sum", "prod", "max"],
    a: TensorView,
    b: TensorView,
    coefficients: tuple[float, float] | None = None,
) -> TensorView:
    # An `eltwise` layer does not broadcast.
    a = tile_to_shape(a, node.output_shape)
    b = tile_to_shape(b, node.output_shape)
    axis_map = AxisMap(a, b)
    layer = Eltwise(op=operation, coeff=coefficients)
    return axis_map.create_view(apply_layer(layer, axis_map.materialize_view(a), axis_map.materialize_view(b)))


def _sum_operands(node: OnnxNode, operands: Sequence[Operand | None]) -> TensorView:
    total, addends = _separate_first_view(node, operands)
    for addend in addends:
        total = add_operand(node, total, addend)
    return total


def _add_views(node: OnnxNode, a: TensorView, b: TensorView) -> TensorView:
    """Return a + b. Scalar factors of the operands become the coefficients of the `eltwise` layer."""
    first = decompose_affine(a)
    second = decompose_affine(b)
    coefficients = None if first.scale == second.scale == 1 else (first.scale, second.scale)
    total = _apply_eltwise(node, "sum", first.base, second.base, coefficients)
    return apply_affine(total, shift=first.shift + second.shift)


def _match_dense_bias(node: OnnxNode, x: TensorView, bias: np.ndarray) -> TensorView | None:
    """Return x + bias as one `dense` layer, if `x` comes from one without a bias and `bias` has a value per unit."""
    dense = x.source.match_layer(Dense)
    if dense is None or dense.bias or x.ndim == 0:
        return None
    unit_axis = (AxisFactor(dense.units, stride=1),) if dense.units > 1 else ()
    bias_length = bias.shape[-1] if bias.ndim > 0 else 1
    if x.axes[-1] != unit_axis or not bias.size == bias_length == dense.units:
        return None
    producer = x.source.producer
    layer = dense.model_copy(update={"bias": True})
    name = producer.name or node.module_name
    return x.replace_source(apply_layer(layer, *producer.inputs, name=name, **producer.weights, bias=bias.reshape(-1)))


def _match_positional_embedding(node: OnnxNode, x: TensorView, table: np.ndarray) -> TensorView | None:
    """Return x + table as a `positions` layer, if `x` is (N, T, C) and `table` is (T, C)."""
    axis_map = AxisMap(x)
    shape = axis_map.to_layer_shape(x.shape)
    table = axis_map.to_layer_constant(table)
    is_sequence_batch = is_batched(shape) and len(shape) == 3 and min(shape) > 1
    if not is_sequence_batch or table.shape[1:] != shape[1:]:
        return None
    y = node.apply_named_layer(Positions(length=shape[1]), axis_map.materialize_view(x), weight=table[0])
    return axis_map.create_view(y)


def _multiply_operands(node: OnnxNode, operands: Sequence[Operand | None]) -> TensorView:
    x, (factor,) = _separate_first_view(node, operands)
    if isinstance(factor, np.ndarray):
        scalar = to_scalar(factor)
        return apply_constant(node, "multiply", x, factor) if scalar is None else apply_affine(x, scale=scalar)
    return (
        _match_gated_activation(x, factor)
        or _match_gated_activation(factor, x)
        or _match_broadcast_scale(x, factor, node.output_shape)
        or _apply_eltwise(node, "prod", x, factor)
    )


def _match_gated_activation(x: TensorView, gate: TensorView) -> TensorView | None:
    """Return x · gate as `silu` if it is x · sigmoid(x), or as `gelu` if it is a multiple of x · (1 + erf(x / √2))."""
    if gate.source.match_layer(Sigmoid) and gate.bypass_producer() == x:
        return apply_elementwise(SiLU(), x)

    value = decompose_affine(x)  # c₁ · x
    erf = decompose_affine(gate)  # c₂ · erf(·) + c₂
    if not erf.base.source.match_layer(ErfMarker) or value.shift != 0 or erf.scale != erf.shift:
        return None
    argument = decompose_affine(erf.base.bypass_producer())  # x / √2
    if argument.base != value.base or argument.shift != 0:
        return None
    if not math.isclose(argument.scale, math.sqrt(0.5), rel_tol=1e-6):
        return None
    # gelu(x) = x · (1 + erf(x / √2)) / 2
    return apply_affine(apply_elementwise(GELU(), value.base), scale=2 * value.scale * erf.scale)


def _match_broadcast_scale(a: TensorView, b: TensorView, output_shape: Shape) -> TensorView | None:
    """Return a · b as a `scale` layer with two inputs, if one operand is broadcast only along trailing axes.

    For example, squeeze-and-excitation multiplies (N, C, H, W) by (N, C, 1, 1).
    """
    factor, x = sorted((a, b), key=lambda view: math.prod(view.shape))  # the smaller operand is the factor
    axis_map = AxisMap(x, factor)
    if factor.shape == x.shape or x.shape != output_shape:
        return None
    factor_shape = axis_map.to_layer_shape(factor.shape)
    while factor_shape and factor_shape[-1] == 1:
        factor_shape = factor_shape[:-1]
    if not factor_shape or factor_shape != axis_map.to_layer_shape(x.shape)[: len(factor_shape)]:
        return None
    y = apply_layer(Scale(axis=0), axis_map.materialize_view(x), axis_map.materialize_view(factor, factor_shape))
    return axis_map.create_view(y)
