"""Matrix multiplication. It imports as `dense` if one operand is a constant, and as `matmul` otherwise."""

import numpy as np

from mlcli.interop.ir import UnsupportedOperatorError, apply_layer
from mlcli.interop.onnx.node import OnnxNode, Operand, register_reader
from mlcli.interop.onnx.ops.arithmetic import add_operand, apply_affine, decompose_affine
from mlcli.interop.onnx.tensor_views import AxisMap, TensorView
from mlcli.interop.onnx.writer import Writer, writes
from mlcli.layers import Dense, MatMul


@writes(Dense)
def write_dense(writer: Writer, layer: Dense, x: str) -> str:
    if len(writer.shapes[0]) == 2:  # Gemm takes only matrices
        return writer.op("Gemm", x, writer.weight("weight"), writer.weight("bias"), transB=1)
    y = writer.op("MatMul", x, writer.op("Transpose", writer.weight("weight")))
    return writer.op("Add", y, writer.weight("bias")) if layer.bias else y


@writes(MatMul)
def write_matmul(writer: Writer, layer: MatMul, a: str, b: str) -> str:
    a_shape, b_shape = writer.shapes
    if layer.transpose_a:
        a = _write_matrix_transpose(writer, a, len(a_shape))
    if layer.transpose_b:
        b = _write_matrix_transpose(writer, b, len(b_shape))
    return writer.scaled(writer.op("MatMul", a, b), layer.coeff)


@register_reader("MatMul")
def read_matmul(node: OnnxNode) -> TensorView:
    a, b = (operand for operand in node.inputs if operand is not None)
    if a.ndim == 1:
        a = a.reshape((1, *a.shape))  # a row vector
    if b.ndim == 1:
        b = b.reshape((*b.shape, 1))  # a column vector
    return _multiply_matrices(node, a, b).reshape(node.output_shape)


@register_reader("Gemm")
def read_gemm(node: OnnxNode) -> TensorView:
    """Import alpha · A B + beta · C."""
    a, b, *optional_inputs = (operand for operand in node.inputs if operand is not None)
    if a.ndim != 2 or b.ndim != 2:
        raise UnsupportedOperatorError("inputs that are not matrices")
    node.ignore_attributes("broadcast")  # before opset 7, only restricts the shape of C
    if node.get_attribute("transA"):
        a = a.mT
    if node.get_attribute("transB"):
        b = b.mT
    y = apply_affine(_multiply_matrices(node, a, b), scale=node.get_attribute("alpha"))
    beta = node.get_attribute("beta")  # read even without C, because an unread attribute is rejected
    if not optional_inputs:
        return y
    c = optional_inputs[0]
    addend = apply_affine(c.expand_rank(2), scale=beta) if isinstance(c, TensorView) else np.asarray(c * beta)
    return add_operand(node, y, addend)


def _write_matrix_transpose(writer: Writer, x: str, rank: int) -> str:
    return writer.op("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _multiply_matrices(node: OnnxNode, a: Operand, b: Operand) -> TensorView:
    if isinstance(a, TensorView) and isinstance(b, TensorView):
        rank = max(a.ndim, b.ndim)
        return _apply_matmul(a.expand_rank(rank), b.expand_rank(rank))
    if isinstance(a, TensorView) and isinstance(b, np.ndarray):
        return _apply_dense(node, a, b)
    if isinstance(a, np.ndarray) and isinstance(b, TensorView):
        return _apply_dense(node, b.mT, a.mT).mT  # A B = (Bᵀ Aᵀ)ᵀ
    raise UnsupportedOperatorError("two constant matrices")


def _apply_dense(node: OnnxNode, x: TensorView, matrix: np.ndarray) -> TensorView:
    input_size, unit_count = matrix.shape[-2:]
    if matrix.size != input_size * unit_count:
        raise UnsupportedOperatorError("a constant batch of matrices")
    weight = matrix.reshape(input_size, unit_count).T
    axis_map = AxisMap(x, operator_axes=[-1])
    y = node.apply_named_layer(Dense(units=unit_count, bias=False), axis_map.materialize_view(x), weight=weight)
    return axis_map.create_view(y)


def _apply_matmul(a: TensorView, b: TensorView) -> TensorView:
    """Apply a `matmul` layer. Scalar factors and transpositions of the operands become its fields."""
    a, a_scale = _extract_scale(a)
    b, b_scale = _extract_scale(b)
    layer = MatMul(transpose_a=_is_column_major(a), transpose_b=_is_column_major(b))
    if layer.transpose_a:
        a = a.mT
    if layer.transpose_b:
        b = b.mT
    axis_map = AxisMap(a, b, operator_axes=[-2, -1])
    y = apply_layer(layer, axis_map.materialize_view(a), axis_map.materialize_view(b))
    return apply_affine(axis_map.create_view(y), scale=a_scale * b_scale)


def _extract_scale(x: TensorView) -> tuple[TensorView, float]:
    """Return (base, scale) with x = base · scale."""
    base, scale, shift = decompose_affine(x)
    return (base, scale) if shift == 0 else (x, 1)


def _is_column_major(x: TensorView) -> bool:
    row_factors, column_factors = x.axes[-2:]
    return bool(row_factors and column_factors) and row_factors[-1].stride < column_factors[-1].stride
