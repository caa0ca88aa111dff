"""Operators that reshape, transpose, pad or repeat one tensor, or query its shape."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlcli.interop.ir import UnsupportedOperatorError, apply_layer
from mlcli.interop.onnx.node import OnnxNode, register_reader
from mlcli.interop.onnx.tensor_views import AxisMap, TensorView
from mlcli.interop.onnx.writer import Writer, writes
from mlcli.layers import Flatten, Pad, Reshape, Tile, Transpose
from mlcli.utils.shapes import Shape, is_batched

_KEEP_SIZE = 0  # in the target shape of ONNX's Reshape, copies the input's size

# The (coordinate_transformation_mode, nearest_mode) pairs for which Resize by an integer factor repeats each element.
_REPEATING_RESIZE_MODES = (
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
)


def pad_axes(x: TensorView, widths_by_axis: Mapping[int, Any]) -> TensorView:
    """Pad `x` with zeros. `widths_by_axis` maps non-negative ONNX axes to [before, after]."""
    axis_map = AxisMap(x, operator_axes=widths_by_axis)
    layer_input = axis_map.materialize_view(x)
    layer_widths = {axis_map.to_layer_axis(axis): widths for axis, widths in widths_by_axis.items()}
    # A `pad` layer takes the widths of the trailing axes.
    trailing_axes = range(min(layer_widths), len(layer_input.shape))
    layer = Pad(widths=tuple(layer_widths.get(axis, [0, 0]) for axis in trailing_axes))
    return axis_map.create_view(apply_layer(layer, layer_input))


def tile_to_shape(x: TensorView, shape: Shape) -> TensorView:
    """Tile each axis of `x` up to its size in `shape`, which has the same rank."""
    for axis, (size, target_size) in enumerate(zip(x.shape, shape, strict=True)):
        if size != target_size:
            axis_map = AxisMap(x, operator_axes=[axis])
            layer = Tile(tiles=target_size // size, axis=axis_map.to_layer_axis(axis))
            x = axis_map.create_view(apply_layer(layer, axis_map.materialize_view(x)))
    return x


@writes(Flatten)
def write_flatten(writer: Writer, layer: Flatten, x: str) -> str:
    kept_rank = len(writer.result_shapes[0]) - 1
    if kept_rank == 1:
        return writer.op("Flatten", x)
    return writer.op("Reshape", x, [_KEEP_SIZE] * kept_rank + [-1])


@writes(Reshape)
def write_reshape(writer: Writer, layer: Reshape, x: str) -> str:
    shape = [_KEEP_SIZE, *layer.shape] if is_batched(writer.shapes[0]) else list(layer.shape)
    return writer.op("Reshape", x, shape)


@register_reader("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", allow_integers=True)
def read_reshape(node: OnnxNode) -> TensorView:
    node.ignore_attributes("shape", "allowzero", "axis", "axes")  # reflected in `node.output_shape`
    return node.get_view().reshape(node.output_shape)


@register_reader("Shape", "Size", allow_integers=True)
def read_shape(node: OnnxNode) -> np.ndarray:
    axis_range = slice(node.get_attribute("start"), node.get_attribute("end"))
    sizes = np.array(node.get_view().shape[axis_range], np.int64)
    return sizes if node.operator == "Shape" else np.asarray(sizes.prod())


@writes(Transpose)
def write_transpose(writer: Writer, layer: Transpose, x: str) -> str:
    return writer.op("Transpose", x, perm=layer.get_permutation(writer.shapes[0]))


@register_reader("Transpose", allow_integers=True)
def read_transpose(node: OnnxNode) -> TensorView:
    x = node.get_view()
    return x.transpose(node.get_attribute("perm", reversed(range(x.ndim))))


@register_reader("DepthToSpace")
def read_depth_to_space(node: OnnxNode) -> TensorView:
    """Import as reshape, transpose to (N, C, H, block row, W, block column), reshape."""
    x = node.get_view()
    batch_size, _, height, width = x.shape
    block_size = node.get_attribute("blocksize")
    channel_count = node.output_shape[1]
    if node.require_attribute("mode", "DCR", "CRD") == "DCR":
        blocks = x.reshape((batch_size, block_size, block_size, channel_count, height, width))
        interleaved = blocks.transpose([0, 3, 4, 1, 5, 2])
    else:
        blocks = x.reshape((batch_size, channel_count, block_size, block_size, height, width))
        interleaved = blocks.transpose([0, 1, 4, 2, 5, 3])
    return interleaved.reshape(node.output_shape)


@writes(Pad)
def write_pad(writer: Writer, layer: Pad, x: str) -> str:
    widths = layer.get_pad_widths(writer.shapes[0])  # (rank, 2); ONNX lists all start widths, then all end widths
    return writer.op("Pad", x, np.transpose(widths).ravel())


@register_reader("Pad", allow_integers=True)
def read_pad(node: OnnxNode) -> TensorView:
    x = node.get_view()
    widths = np.reshape(node.get_attribute("pads"), (2, -1)).T  # (axes, 2)
    node.require_attribute("mode", "constant")
    fill_value = node.get_attribute("constant_value", node.get_attribute("value"))  # named `value` before opset 11
    if np.any(fill_value):
        raise UnsupportedOperatorError(f"constant_value={fill_value}")
    if (widths < 0).any():
        raise UnsupportedOperatorError("negative pads")
    axes = node.get_attribute("axes", range(x.ndim))
    widths_by_axis = {axis % x.ndim: pair.tolist() for axis, pair in zip(axes, widths, strict=True) if pair.any()}
    return pad_axes(x, widths_by_axis) if widths_by_axis else x


@writes(Tile)
def write_tile(writer: Writer, layer: Tile, x: str) -> str:
    repeats = [1] * len(writer.shapes[0])
    repeats[layer.axis] = layer.tiles
    return writer.op("Tile", x, repeats)


@register_reader("Tile", "Expand", allow_integers=True)
def read_tile(node: OnnxNode) -> TensorView:
    return tile_to_shape(node.get_view().expand_rank(len(node.output_shape)), node.output_shape)


@register_reader("Resize")
def read_resize(node: OnnxNode) -> TensorView:
    """Import nearest-neighbor upsampling by integer factors, which repeats each element."""
    x = node.get_view()
    scales = node.get_attribute("scales", ())
    node.require_attribute("mode", "nearest")
    coordinate_mode = node.get_attribute("coordinate_transformation_mode", "asymmetric")
    nearest_mode = node.get_attribute("nearest_mode", "floor")
    node.ignore_attributes("axes")  # reflected in `node.output_shape`
    if (coordinate_mode, nearest_mode) not in _REPEATING_RESIZE_MODES:
        raise UnsupportedOperatorError(f"coordinate_transformation_mode={coordinate_mode}, nearest_mode={nearest_mode}")
    size_pairs = list(zip(x.shape, node.output_shape, strict=True))
    if any(output_size % size != 0 for size, output_size in size_pairs) or any(scale % 1 != 0 for scale in scales):
        raise UnsupportedOperatorError("a non-integer scale")

    # Insert an axis of size 1 after each resized axis, and tile it: (H, 1, W, 1) -> (H, factor, W, factor).
    unsqueezed_shape = []
    tiled_shape = []
    for size, output_size in size_pairs:
        unsqueezed_shape.append(size)
        tiled_shape.append(size)
        if output_size > size:
            unsqueezed_shape.append(1)
            tiled_shape.append(output_size // size)
    return tile_to_shape(x.reshape(tuple(unsqueezed_shape)), tuple(tiled_shape)).reshape(node.output_shape)
