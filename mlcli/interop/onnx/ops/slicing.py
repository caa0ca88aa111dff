"""Slicing and concatenation."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from mlcli.interop.ir import UnsupportedOperatorError, apply_layer
from mlcli.interop.onnx.node import OnnxNode, register_reader
from mlcli.interop.onnx.ops.arithmetic import add_operand
from mlcli.interop.onnx.ops.embedding import apply_embedding
from mlcli.interop.onnx.ops.reshaping import pad_axes
from mlcli.interop.onnx.tensor_views import AxisMap, TensorView
from mlcli.interop.onnx.writer import Writer, writes
from mlcli.layers import Concat, Crop, Slice, Split

_MAX_SHARED_CHUNKS = 4  # slices of up to this many equal chunks of an axis share one `slice` layer
_END_OF_AXIS = np.iinfo(np.int64).max  # ONNX clamps a slice's end to the size of the axis


def slice_axis(x: TensorView, axis: int, start: int, stop: int) -> TensorView:
    """Return x[start:stop] along `axis`, for 0 <= start < stop <= size."""
    size = x.shape[axis]
    length = stop - start
    is_equal_chunk = size % length == 0 and start % length == 0  # such as q, k or v of a fused projection
    if is_equal_chunk and size // length <= _MAX_SHARED_CHUNKS:
        return _split_axis(x, axis, range(length, size, length))[start // length]
    chunks = _split_axis(x, axis, [point for point in (start, stop) if 0 < point < size])
    return chunks[0] if start == 0 else chunks[1]


def concatenate_views(views: Sequence[TensorView], axis: int) -> TensorView:
    if len(views) == 1:
        return views[0]
    axis_map = AxisMap(*views, operator_axes=[axis])
    layer_inputs = [axis_map.materialize_view(view) for view in views]
    return axis_map.create_view(apply_layer(Concat(axis=axis_map.to_layer_axis(axis)), *layer_inputs))


@writes(Split)
def write_split(writer: Writer, layer: Split, x: str) -> list[str]:
    """Export Caffe's Split, which passes its input to several consumers and needs no node."""
    return [x] * len(writer.result_shapes)


@writes(Slice)
def write_slice(writer: Writer, layer: Slice, x: str) -> list[str]:
    if not layer.points:
        chunk_count = len(writer.result_shapes)
        return writer.op_with(chunk_count, "Split", x, axis=layer.axis, num_outputs=chunk_count)
    bounds = itertools.pairwise([0, *layer.points, _END_OF_AXIS])
    return [writer.op("Slice", x, [start], [stop], [layer.axis]) for start, stop in bounds]


@writes(Crop)
def write_crop(writer: Writer, layer: Crop, x: str, reference: str) -> str:
    rank = len(writer.shapes[0])
    axes = range(layer.axis % rank, rank)
    starts = np.broadcast_to(layer.offset, len(axes))
    ends = writer.op("Add", writer.op("Shape", reference, start=axes[0]), starts)
    return writer.op("Slice", x, starts, ends, axes)


@writes(Concat)
def write_concat(writer: Writer, layer: Concat, *inputs: str) -> str:
    return writer.op("Concat", *inputs, axis=layer.axis)


@register_reader("Split", allow_integers=True)
def read_split(node: OnnxNode) -> list[TensorView]:
    x = node.get_view()
    axis = node.get_attribute("axis")
    chunk_count = len(node.is_output_used)
    node.ignore_attributes("num_outputs")  # equals `chunk_count`
    default_size = math.ceil(x.shape[axis] / chunk_count)  # the last chunk may be smaller
    chunk_sizes = node.get_attribute("split", [default_size] * chunk_count)
    return _split_axis(x, axis, list(itertools.accumulate(chunk_sizes[:-1])))


@register_reader("Slice", allow_integers=True)
def read_slice(node: OnnxNode) -> TensorView:
    x = node.get_view()
    starts = node.get_attribute("starts")
    axes = node.get_attribute("axes", range(len(starts)))
    steps = node.get_attribute("steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, node.get_attribute("ends"), steps, strict=True):
        if step != 1:
            raise UnsupportedOperatorError(f"steps={steps}")
        indices = range(x.shape[axis])[start:end]  # resolves negative and out-of-range bounds
        x = slice_axis(x, axis, indices.start, indices.stop)
    return x


@register_reader("Gather", allow_integers=True)
def read_gather(node: OnnxNode) -> TensorView:
    """Import a lookup in a constant table as an embedding, and a lookup with constant indices as a slice."""
    table = node.inputs[0]
    if isinstance(table, np.ndarray):
        return apply_embedding(node, table)
    x = node.get_view()
    axis = node.get_attribute("axis")
    indices = node.get_constant(1).ravel()
    size = x.shape[axis]
    is_in_bounds = indices.min() >= -size and indices.max() < size
    indices = indices % size
    if not is_in_bounds or (np.diff(indices) != 1).any():
        raise UnsupportedOperatorError("indices that are not a contiguous range")
    return slice_axis(x, axis, int(indices[0]), int(indices[-1]) + 1).reshape(node.output_shape)


@register_reader("Concat", allow_integers=True)
def read_concat(node: OnnxNode) -> TensorView:
    axis = node.get_attribute("axis") % len(node.output_shape)
    operands = [operand for operand in node.inputs if operand is not None]
    views = [operand for operand in operands if isinstance(operand, TensorView)]
    view_indices = [index for index, operand in enumerate(operands) if isinstance(operand, TensorView)]
    if view_indices[-1] - view_indices[0] + 1 != len(views):
        raise UnsupportedOperatorError("a constant between computed inputs")
    y = concatenate_views(views, axis)
    if len(views) == len(operands):
        return y

    # Concatenating a constant, such as a transformer's class token, equals zero padding and then an addition.
    leading_size = sum(operand.shape[axis] for operand in operands[: view_indices[0]])
    trailing_size = node.output_shape[axis] - y.shape[axis] - leading_size
    y = pad_axes(y, {axis: [leading_size, trailing_size]})
    blocks = [np.zeros(operand.shape) if isinstance(operand, TensorView) else operand for operand in operands]
    addend = np.concatenate(blocks, axis)
    return add_operand(node, y, addend) if addend.any() else y


def _split_axis(x: TensorView, axis: int, split_points: Sequence[int]) -> list[TensorView]:
    """Split `x` along `axis` at the given indices, like `np.split`."""
    if not split_points:
        return [x]
    chunk_sizes = np.diff([0, *split_points, x.shape[axis]]).tolist()
    axis_map = AxisMap(x, operator_axes=[axis])
    layer_input = axis_map.materialize_view(x)
    layer_axis = axis_map.to_layer_axis(axis)

    concat = layer_input.match_layer(Concat)
    if concat is not None and concat.axis == layer_axis:
        concat_inputs = layer_input.producer.inputs
        if [concat_input.shape[layer_axis] for concat_input in concat_inputs] == chunk_sizes:  # the split undoes it
            return [axis_map.create_view(concat_input) for concat_input in concat_inputs]

    if len(set(chunk_sizes)) == 1:
        layer = Slice(axis=layer_axis, parts=len(chunk_sizes))
    else:
        layer = Slice(axis=layer_axis, points=tuple(split_points))
    return [axis_map.create_view(chunk) for chunk in apply_layer(layer, layer_input).producer.outputs]
