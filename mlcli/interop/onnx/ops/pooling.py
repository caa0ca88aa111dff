"""Pooling over sliding windows. Global pooling is in `reductions.py`."""

from dataclasses import replace

from mlcli.interop.ir import UnsupportedOperatorError, apply_layer
from mlcli.interop.onnx.node import OnnxNode, register_reader
from mlcli.interop.onnx.ops.window_attributes import apply_2d_layer, get_window_attributes, parse_window
from mlcli.interop.onnx.tensor_views import TensorView
from mlcli.interop.onnx.writer import Writer, writes
from mlcli.layers import AvgPool2D, Layer, MaxPool2D, StochasticPool2D
from mlcli.layers.padding import resolve_padding


@writes(MaxPool2D)
def write_max_pool(writer: Writer, layer: MaxPool2D, x: str) -> str:
    # The window expresses `ceil_mode` as extra padding, which has the same meaning in all ONNX versions.
    window = layer.get_window(writer.shapes[0][2:])
    return writer.op("MaxPool", x, **get_window_attributes(window))


@writes(AvgPool2D)
def write_average_pool(writer: Writer, layer: AvgPool2D, x: str) -> str:
    input_size = writer.shapes[0][2:]
    window = layer.get_window(input_size)  # its padding includes what `ceil_mode` adds
    explicit_padding = resolve_padding(layer.padding, input_size, window)
    counts_padding = layer.count_padding and any(explicit_padding)
    if not counts_padding or explicit_padding == window.padding:
        return writer.op("AveragePool", x, **get_window_attributes(window), count_include_pad=int(counts_padding))

    # The divisor includes the explicit padding but not that of `ceil_mode`, so the former needs a Pad node.
    top, bottom, left, right = explicit_padding
    padded = writer.op("Pad", x, [0, 0, top, left, 0, 0, bottom, right])
    ceil_mode_padding = (0, window.padding[1] - bottom, 0, window.padding[3] - right)
    return writer.op("AveragePool", padded, **get_window_attributes(replace(window, padding=ceil_mode_padding)))


@writes(StochasticPool2D)
def write_stochastic_pool(writer: Writer, layer: StochasticPool2D, x: str) -> str:
    """Export the inference form: Σx² / Σx over each window, or 0 where Σx = 0."""
    attributes = get_window_attributes(layer.get_window(writer.shapes[0][2:]))
    mean_square = writer.op("AveragePool", writer.op("Mul", x, x), **attributes)
    mean = writer.op("AveragePool", x, **attributes)
    is_zero = writer.op("Equal", mean, 0.0)
    return writer.op("Where", is_zero, 0.0, writer.op("Div", mean_square, mean))


@register_reader("MaxPool", "AveragePool")
def read_pool(node: OnnxNode) -> TensorView:
    x = node.get_view()
    window = parse_window(node, node.get_attribute("kernel_shape"), x.shape[2:])
    if window.dilated_kernel != window.kernel:
        raise UnsupportedOperatorError(f"dilations={node.get_attribute('dilations')}")
    node.ignore_attributes("storage_order")  # affects only the Indices output, which is unsupported
    fields = {
        "kernel": window.kernel,
        "stride": None if window.stride == window.kernel else window.stride,
        "padding": window.padding,
        "ceil_mode": bool(node.get_attribute("ceil_mode")) and node.get_attribute("auto_pad") == "NOTSET",
    }
    layer: Layer
    if node.operator == "MaxPool":
        layer = MaxPool2D.from_mapping(fields)
    else:
        # Without padding, `count_padding` has no effect and keeps its default.
        count_padding = bool(node.get_attribute("count_include_pad")) or not any(window.padding)
        layer = AvgPool2D.from_mapping(fields | {"count_padding": count_padding})
    return apply_2d_layer(x, lambda images: apply_layer(layer, images))
