"""Convolution and transposed convolution."""

from dataclasses import replace

import numpy as np

from mlcli.backends.window import Window
from mlcli.interop.ir import UnsupportedOperatorError
from mlcli.interop.onnx.node import OnnxNode, register_reader
from mlcli.interop.onnx.ops.window_attributes import apply_2d_layer, extend_to_2d, get_window_attributes, parse_window
from mlcli.interop.onnx.tensor_views import TensorView
from mlcli.interop.onnx.writer import Writer, writes
from mlcli.layers import Conv2D, Deconv2D
from mlcli.layers.convolution import Convolution
from mlcli.utils.shapes import Shape


@writes(Conv2D)
def write_conv(writer: Writer, layer: Conv2D, x: str) -> str:
    return _write_convolution(writer, "Conv", layer.get_window(writer.shapes[0][2:]), x)


@writes(Deconv2D)
def write_conv_transpose(writer: Writer, layer: Deconv2D, x: str) -> str:
    output_size = writer.result_shapes[0][2:]
    window = layer.get_window(output_size)
    output_padding = window.compute_padded_size(*output_size) - _compute_full_output_size(writer.shapes[0][2:], window)
    return _write_convolution(writer, "ConvTranspose", window, x, output_padding=output_padding.tolist())


@register_reader("Conv")
def read_conv(node: OnnxNode) -> TensorView:
    weight = node.get_constant(1)  # (filters, channels / groups, *kernel)
    window = parse_window(node, weight.shape[2:], node.get_view().shape[2:])
    return _apply_convolution(node, Conv2D, len(weight), window)


@register_reader("ConvTranspose")
def read_conv_transpose(node: OnnxNode) -> TensorView:
    weight = node.get_constant(1)  # (channels, filters / groups, *kernel)
    output_size = extend_to_2d(node.output_shape[2:])
    output_padding = extend_to_2d(node.get_attribute("output_padding", ()), fill_value=0)
    window = parse_window(node, weight.shape[2:], output_size)

    auto_pad = node.get_attribute("auto_pad")
    if node.get_attribute("output_shape") or auto_pad.startswith("SAME"):
        # The output size is given, and determines the padding.
        input_size = extend_to_2d(node.get_view().shape[2:])
        excess = _compute_full_output_size(input_size, window) + output_padding - output_size
        total_padding = np.maximum(excess, 0)
        start_padding = total_padding // 2 if auto_pad == "SAME_UPPER" else total_padding - total_padding // 2
        top, left = start_padding
        bottom, right = total_padding - start_padding
        window = replace(window, padding=(top, bottom, left, right))
        output_padding = extend_to_2d((np.maximum(-excess, 0) + output_padding).tolist())

    filter_count = weight.shape[1] * node.get_attribute("group")
    y = _apply_convolution(node, Deconv2D, filter_count, window, output_padding=output_padding)
    if y.shape != node.output_shape:
        raise UnsupportedOperatorError(f"the output shape {node.output_shape}, although its attributes give {y.shape}")
    return y


def _compute_full_output_size(input_size: Shape, window: Window) -> np.ndarray:
    """Return the (height, width) of a transposed convolution's output without padding or output padding."""
    return (np.array(input_size) - 1) * window.stride + window.dilated_kernel


def _write_convolution(writer: Writer, operator: str, window: Window, x: str, **extra_attributes: list[int]) -> str:
    attributes = get_window_attributes(window) | {"dilations": window.dilation, "group": window.groups}
    return writer.op(operator, x, writer.weight("weight"), writer.weight("bias"), **attributes, **extra_attributes)


def _apply_convolution(
    node: OnnxNode, layer_type: type[Convolution], filter_count: int, window: Window, **extra_fields: tuple[int, int]
) -> TensorView:
    weight = node.get_constant(1)
    bias = node.get_optional_constant(2)
    node.require_attribute("kernel_shape", list(weight.shape[2:]))
    fields = {
        "filters": filter_count,
        "groups": node.get_attribute("group"),
        "bias": bias is not None,
        "kernel": window.kernel,
        "stride": window.stride,
        "padding": window.padding,
        "dilation": window.dilation,
    }
    layer = layer_type.from_mapping(fields | extra_fields)
    weight_2d = weight.reshape(*weight.shape[:2], *window.kernel)
    return apply_2d_layer(
        node.get_view(), lambda images: node.apply_named_layer(layer, images, weight=weight_2d, bias=bias)
    )
