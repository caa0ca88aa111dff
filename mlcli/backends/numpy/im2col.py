"""Convolution as a matmul (im2col), and max pooling, both on a strided view of the images' windows."""

import itertools
import math

import numpy as np

from mlcli.backends.base import Backend
from mlcli.backends.window import Pair, Window
from mlcli.utils.memory import require_memory
from mlcli.utils.shapes import CHANNELS_FIRST, CHANNELS_LAST, Array

# Patches are (N, OH, OW, KH, KW, C).
_TAP_AXES = (3, 4)
_INSERT_TAP_AXES = np.s_[:, :, :, None, None]
_DROP_TAP_AXES = np.s_[:, :, :, 0, 0]


def conv2d(ops: Backend, x: Array, weight: Array, window: Window) -> Array:
    y = ops.matmul(_im2col(ops, x, window), _group_filters(weight, window).mT)  # (groups, pixels, F / groups)
    y = y.transpose(1, 0, 2).reshape(len(x), *window.compute_output_size(*x.shape[2:]), len(weight))
    return y.transpose(CHANNELS_FIRST)


def conv2d_input_gradient(ops: Backend, dy: Array, weight: Array, window: Window, size: Pair) -> Array:
    dcolumns = ops.matmul(_group_channels(dy, window), _group_filters(weight, window))  # shaped like im2col(x)
    patch_axes = (len(dy), *dy.shape[2:], *window.kernel)
    dpatches = np.moveaxis(dcolumns.reshape(window.groups, *patch_axes, -1), 0, -2).reshape(*patch_axes, -1)
    return _col2im(ops, dpatches, window, size)


def conv2d_weight_gradient(ops: Backend, x: Array, dy: Array, window: Window) -> Array:
    dfilters = ops.matmul(_group_channels(dy, window).mT, _im2col(ops, x, window))
    return dfilters.reshape(dy.shape[1], *window.kernel, -1).transpose(CHANNELS_FIRST)


def max_pool(ops: Backend, x: Array, window: Window, return_indices: bool) -> tuple[Array, Array | None]:
    """The argmax indices are (N, OH, OW, C), and hold values of `create_tap_ranks`."""

    def rank_maximum(value: Array, maximum: Array, rank: Array) -> Array:
        return np.where(value < maximum, 0, rank)

    patches = extract_patches(ops, x, window, -np.inf)
    maxima = ops.reduce("maximum", lambda value: value, patches, axes=_TAP_AXES)
    y = maxima[_DROP_TAP_AXES].transpose(CHANNELS_FIRST)
    if not return_indices:
        return y, None
    argmax_indices = ops.reduce("maximum", rank_maximum, patches, maxima, create_tap_ranks(ops, window), axes=_TAP_AXES)
    return y, argmax_indices[_DROP_TAP_AXES]


def max_pool_gradient(ops: Backend, dy: Array, argmax_indices: Array, window: Window, size: Pair) -> Array:
    def route_gradient(argmax_rank: Array, rank: Array, dy: Array) -> Array:
        return np.where(argmax_rank == rank, dy, 0)

    dy = dy.transpose(CHANNELS_LAST)
    operands = argmax_indices[_INSERT_TAP_AXES], create_tap_ranks(ops, window), dy[_INSERT_TAP_AXES]
    covers_each_pixel_once = window.is_tiling and size[0] % window.kernel[0] == 0 and size[1] % window.kernel[1] == 0
    if not covers_each_pixel_once:
        return _col2im(ops, ops.map(route_gradient, *operands), window, size)
    dx = ops.empty((len(dy), *size, dy.shape[-1]))
    ops.map(route_gradient, *operands, out=window.view_patches(dx))
    return dx.transpose(CHANNELS_FIRST)


def create_tap_ranks(ops: Backend, window: Window) -> Array:
    """Return (KH, KW, 1) ranks that count down to 1, so that a maximum over ranks selects the first of equal taps."""
    return ops.constant(np.arange(math.prod(window.kernel), 0, -1).reshape(*window.kernel, 1))


def extract_patches(ops: Backend, x: Array, window: Window, padding_value: float) -> Array:
    """x (N, C, H, W) -> a view (N, OH, OW, KH, KW, C) of the padded images."""
    batch_size, channel_count, height, width = x.shape
    padded_size = window.compute_padded_size(height, width)
    patch_pixel_count = math.prod(window.compute_output_size(height, width)) * math.prod(window.kernel)
    element_count = (math.prod(padded_size) + patch_pixel_count) * batch_size * channel_count
    hint = "Lower the batch size, the kernel size or the padding."
    require_memory(element_count * x.dtype.itemsize, "Unfolding one batch", hint)
    if not any(window.padding):
        return window.view_patches(x.transpose(CHANNELS_LAST))
    padded = ops.fill(ops.empty((batch_size, *padded_size, channel_count)), padding_value)
    ops.copy(x.transpose(CHANNELS_LAST), window.strip_padding(padded))
    return window.view_patches(padded)


def _im2col(ops: Backend, x: Array, window: Window) -> Array:
    """x (N, C, H, W) -> (groups, N · OH · OW, KH · KW · C / groups): one row for each output pixel's window."""
    patches = extract_patches(ops, x, window, 0)
    grouped = np.moveaxis(patches.reshape(*patches.shape[:-1], window.groups, -1), -2, 0)
    return ops.copy(grouped, ops.empty(grouped.shape)).reshape(window.groups, math.prod(patches.shape[:3]), -1)


def _col2im(ops: Backend, patches: Array, window: Window, size: Pair) -> Array:
    """The adjoint of `extract_patches`: each pixel receives the sum of its copies in `patches`."""
    padded = ops.fill(ops.empty((len(patches), *window.compute_padded_size(*size), patches.shape[-1])), 0)
    destination = window.view_patches(padded)
    # No two taps of a stride-sized block map to the same pixel, so one in-place pass can add a whole block.
    block_height, block_width = window.stride if window.dilation == (1, 1) else (1, 1)
    block_starts = itertools.product(range(0, window.kernel[0], block_height), range(0, window.kernel[1], block_width))
    for row, column in block_starts:
        block = np.s_[:, :, :, row : row + block_height, column : column + block_width]
        ops.map(np.add, destination[block], patches[block], out=destination[block])
    return window.strip_padding(padded).transpose(CHANNELS_FIRST)


def _group_filters(weight: Array, window: Window) -> Array:
    """weight (F, C / groups, KH, KW) -> (groups, F / groups, KH · KW · C / groups)"""
    return weight.transpose(CHANNELS_LAST).reshape(window.groups, len(weight) // window.groups, -1)


def _group_channels(dy: Array, window: Window) -> Array:
    """dy (N, F, OH, OW) -> (groups, N · OH · OW, F / groups)"""
    return dy.transpose(CHANNELS_LAST).reshape(-1, window.groups, dy.shape[1] // window.groups).transpose(1, 0, 2)
