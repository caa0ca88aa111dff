"""Offset tables, through which kernels address a strided view with any number of axes. Offsets are in elements."""

import functools

import numpy as np

from mlcli.utils.shapes import Shape, get_element_strides


@functools.lru_cache(maxsize=4096)
def build_offset_table(shape: Shape, strides: Shape) -> np.ndarray:
    """Return the int64 offset of each element of a view, in row-major order."""
    table = np.zeros(1, np.int64)
    for size, stride in zip(shape, strides, strict=True):
        table = np.add.outer(table, np.arange(size, dtype=np.int64) * stride).ravel()
    return table


def build_split_offset_tables(array: np.ndarray, split_axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Return one offset table for the axes before `split_axis`, and one for the remaining axes."""
    strides = get_element_strides(array)
    outer_offsets = build_offset_table(array.shape[:split_axis], strides[:split_axis])
    inner_offsets = build_offset_table(array.shape[split_axis:], strides[split_axis:])
    return outer_offsets, inner_offsets


def has_contiguous_rows(array: np.ndarray) -> bool:
    return array.shape[-1] == 1 or array.strides[-1] == array.itemsize
