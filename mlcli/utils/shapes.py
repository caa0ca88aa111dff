"""Shapes, strides and memory orders. A memory order lists an array's axes from the slowest to the fastest."""

import sys
from collections.abc import Sequence
from typing import Any

Array = Any  # a NumPy or CuPy array
Shape = tuple[int, ...]

CHANNELS_LAST = (0, 2, 3, 1)  # (N, C, H, W) -> (N, H, W, C), the memory order of images
CHANNELS_FIRST = (0, 3, 1, 2)  # (N, H, W, C) -> (N, C, H, W)
FILTERS_LAST = (2, 3, 1, 0)  # (F, C, KH, KW) -> (KH, KW, C, F), the memory order of convolution weights


class BatchSize(int):
    """Marks the batch axis during shape inference. Arithmetic on it gives a plain int, which is not a batch axis."""

    def __repr__(self) -> str:
        return "N"


N = BatchSize(5040)  # the symbolic batch size: divisible by 1 to 10, so that layers can slice or reshape that axis


def get_array_module(array: Array) -> Any:
    """Return the module that `array` belongs to: numpy or cupy."""
    return sys.modules["cupy" if type(array).__module__.startswith("cupy") else "numpy"]


def is_batched(shape: Shape) -> bool:
    return len(shape) > 0 and isinstance(shape[0], BatchSize)


def invert_permutation(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def view_in_order(flat: Array, shape: Shape, order: Sequence[int] | None = None) -> Array:
    """View `flat` as an array of `shape` with the memory order `order`, by default row-major."""
    if order is None:
        return flat.reshape(shape)
    return flat.reshape([shape[axis] for axis in order]).transpose(invert_permutation(order))


def get_memory_order(array: Array) -> tuple[int, ...]:
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))


def get_element_strides(array: Array, ndim: int | None = None) -> Shape:
    """Return strides in elements, with 0 on axes of size 1. `ndim` prepends such axes, as broadcasting does."""
    item_size = array.itemsize
    axes = zip(array.shape, array.strides, strict=True)
    strides = tuple(stride // item_size if size > 1 else 0 for size, stride in axes)
    if ndim is None:
        return strides
    return (0,) * (ndim - len(strides)) + strides


def index_along(axis: int, index: slice | int) -> tuple[slice | int, ...]:
    """Return the subscript that applies `index` to the non-negative `axis`."""
    return (*[slice(None)] * axis, index)
