"""The geometry of a sliding window, shared by convolution and pooling."""

from dataclasses import dataclass

from mlcli.utils.shapes import Array, get_array_module

Pair = tuple[int, int]  # (height, width)


@dataclass(frozen=True)
class Window:
    """The kernel size, stride, padding and dilation of a convolution or pooling, and its channel groups."""

    kernel: Pair
    stride: Pair = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, bottom, left, right
    dilation: Pair = (1, 1)
    groups: int = 1

    @property
    def dilated_kernel(self) -> Pair:
        """The extent of a window from its first tap to its last: dilation · (kernel - 1) + 1."""
        return self.dilation[0] * (self.kernel[0] - 1) + 1, self.dilation[1] * (self.kernel[1] - 1) + 1

    @property
    def is_tiling(self) -> bool:
        """Whether the windows are adjacent, with no gap, overlap or padding."""
        return self.kernel == self.stride and self.dilation == (1, 1) and not any(self.padding)

    def compute_padded_size(self, height: int, width: int) -> Pair:
        top, bottom, left, right = self.padding
        return top + height + bottom, left + width + right

    def compute_output_size(self, height: int, width: int) -> Pair:
        return self._count_positions(*self.compute_padded_size(height, width))

    def strip_padding(self, padded: Array) -> Array:
        """View padded (N, H, W, C) images without their padding."""
        top, bottom, left, right = self.padding
        return padded[:, top : padded.shape[1] - bottom, left : padded.shape[2] - right]

    def view_patches(self, padded: Array) -> Array:
        """View padded (N, H, W, C) images as their windows, (N, OH, OW, KH, KW, C), without a copy."""
        batch_size, height, width, channel_count = padded.shape
        image_stride, row_stride, column_stride, channel_stride = padded.strides
        position_strides = row_stride * self.stride[0], column_stride * self.stride[1]
        tap_strides = row_stride * self.dilation[0], column_stride * self.dilation[1]
        shape = (batch_size, *self._count_positions(height, width), *self.kernel, channel_count)
        strides = (image_stride, *position_strides, *tap_strides, channel_stride)
        return get_array_module(padded).lib.stride_tricks.as_strided(padded, shape, strides)

    def _count_positions(self, padded_height: int, padded_width: int) -> Pair:
        kernel_height, kernel_width = self.dilated_kernel
        output_height = (padded_height - kernel_height) // self.stride[0] + 1
        output_width = (padded_width - kernel_width) // self.stride[1] + 1
        return output_height, output_width
