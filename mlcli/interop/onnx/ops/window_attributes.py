"""The kernel, stride, padding and dilation attributes that convolution and pooling share.

mlcli has only 2-D layers of these kinds, so a 1-D operator is imported as a 2-D one on images of height 1.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mlcli.backends.window import Window
from mlcli.interop.ir import LayerOutput, UnsupportedOperatorError
from mlcli.interop.onnx.node import OnnxNode
from mlcli.interop.onnx.tensor_views import AxisMap, TensorView
from mlcli.layers.padding import resolve_padding
from mlcli.utils.shapes import Shape


def get_window_attributes(window: Window) -> dict[str, Any]:
    """Return the ONNX attributes of `window`, except `dilations` and `group`."""
    top, bottom, left, right = window.padding
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": [top, left, bottom, right]}


def extend_to_2d(sizes: Sequence[int], fill_value: int = 1) -> tuple[int, int]:
    """Convert per-axis sizes to (height, width), with `fill_value` for missing leading axes."""
    if len(sizes) > 2:
        raise UnsupportedOperatorError(f"{len(sizes)} spatial axes")
    height, width = [fill_value, fill_value, *sizes][-2:]
    return height, width


def parse_window(node: OnnxNode, kernel_shape: Sequence[int], spatial_shape: Shape) -> Window:
    """Read the node's window. `spatial_shape` is that of the padded tensor: the input, or ConvTranspose's output."""
    window = Window(
        kernel=extend_to_2d(kernel_shape),
        stride=extend_to_2d(node.get_attribute("strides", ())),
        dilation=extend_to_2d(node.get_attribute("dilations", ())),
    )
    auto_pad = node.require_attribute("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = node.get_attribute("pads", ())  # the start of each axis, then the end of each axis
    top, left = extend_to_2d(pads[: len(kernel_shape)], fill_value=0)
    bottom, right = extend_to_2d(pads[len(kernel_shape) :], fill_value=0)
    if auto_pad == "SAME_UPPER":
        top, bottom, left, right = resolve_padding("same", extend_to_2d(spatial_shape), window)
    elif auto_pad == "SAME_LOWER":  # an odd total has its extra element at the start
        bottom, top, right, left = resolve_padding("same", extend_to_2d(spatial_shape), window)
    return replace(window, padding=(top, bottom, left, right))


def apply_2d_layer(x: TensorView, apply_to_images: Callable[[LayerOutput], LayerOutput]) -> TensorView:
    """Apply a function of (N, C, H, W) images to `x`, which is (N, C, H, W) or (N, C, W)."""
    spatial_rank = x.ndim - 2
    images = x.reshape((*x.shape[:2], *extend_to_2d(x.shape[2:])))
    axis_map = AxisMap(images, operator_axes=[1, 2, 3])
    y = axis_map.create_view(apply_to_images(axis_map.materialize_view(images)))
    return y.reshape((*y.shape[:2], *y.shape[-spatial_rank:]))
