"""The `padding` field and the output size computation that convolution and pooling layers share."""

from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from mlcli.backends.window import Pair, Window
from mlcli.layers.base import ShapeError
from mlcli.utils.shapes import Shape

ExplicitPadding = tuple[int, int, int, int]  # top, bottom, left, right
Padding = Literal["same"] | ExplicitPadding

NO_PADDING: ExplicitPadding = (0, 0, 0, 0)
PADDING_DESCRIPTION = "`valid`, `same`, one number, [height, width] or [top, bottom, left, right]."


def _parse_padding(value: Any) -> Padding:
    if isinstance(value, str) and value.lower() == "same":
        return "same"
    if isinstance(value, str) and value.lower() == "valid":
        return NO_PADDING
    sizes = list(value) if isinstance(value, list | tuple) else [value]
    if all(_is_valid_size(size) for size in sizes):
        match [int(size) for size in sizes]:
            case [size]:
                return size, size, size, size
            case [vertical, horizontal]:
                return vertical, vertical, horizontal, horizontal
            case [top, bottom, left, right]:
                return top, bottom, left, right
    raise ValueError("must be valid, same, a number, [height, width] or [top, bottom, left, right]")


def _is_valid_size(size: Any) -> bool:
    """Accept non-negative integers of Python and NumPy. `padding: false` is 0, but `true` is ambiguous."""
    return hasattr(size, "__index__") and size is not True and size >= 0


PaddingField = Annotated[
    Padding, PlainValidator(_parse_padding, json_schema_input_type=Literal["valid", "same"] | int | list[int])
]


def resolve_padding(padding: Padding, image_size: Shape, window: Window) -> ExplicitPadding:
    """Return `padding` as (top, bottom, left, right) for images of `image_size` (H, W).

    "same" gives an output size of ceil(size / stride). An odd pixel goes to the bottom or right.
    """
    if padding != "same":
        return padding
    height, width = image_size
    top, bottom = _compute_same_padding(height, window.stride[0], window.dilated_kernel[0])
    left, right = _compute_same_padding(width, window.stride[1], window.dilated_kernel[1])
    return top, bottom, left, right


def _compute_same_padding(size: int, stride: int, dilated_kernel: int) -> Pair:
    output_size = (size + stride - 1) // stride
    total_padding = max((output_size - 1) * stride + dilated_kernel - size, 0)
    leading_padding = total_padding // 2
    return leading_padding, total_padding - leading_padding


def compute_output_size(window: Window, input_shape: Shape) -> Pair:
    """Return the output's (H, W), or raise `ShapeError` if the window is larger than the padded image."""
    height, width = input_shape[2:]
    output_size = window.compute_output_size(height, width)
    if min(output_size) < 1:
        window_height, window_width = window.dilated_kernel
        padded_height, padded_width = window.compute_padded_size(height, width)
        raise ShapeError(
            f"the {window_height}×{window_width} window does not fit the {padded_height}×{padded_width} padded images "
            f"of the input {input_shape}. Use a smaller kernel, add padding, or pool less before this layer."
        )
    return output_size
