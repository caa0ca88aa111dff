"""Max pooling kernels for channels-last images, vectorized over channels.

Tap t of window w is `x[window_offsets[w] + tap_offsets[t] + channel]`, and `tap_offsets[0]` is 0. `y`, `dy` and
`argmax_indices` are contiguous, with shape (window_count, channels).
"""

from dataclasses import dataclass

import numpy as np

from mlcli.backends.cpu.jit.kernel import Kernel
from mlcli.backends.cpu.jit.language import Pointer, Specialization
from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.kernels.simd import add, load, load_invariant, splat, store, vectorize


@dataclass(frozen=True)
class PoolSpec(Specialization):
    tap_count: int
    return_indices: bool = False  # forward: store the tap index of each maximum
    accumulate: bool = False  # backward: add to dx, because windows overlap


# The first of equal values is the maximum, and NaN (value != value) is greater than everything.
_where_greater = vectorize(
    lambda value, max_value, if_true, if_false: np.where((value > max_value) | (value != value), if_true, if_false)
)
_where_equal = vectorize(lambda left, right, value: np.where(left == right, value, 0))


@Kernel
def max_pool_forward(
    spec: PoolSpec,
    x: Pointer, window_offsets: Pointer, tap_offsets: Pointer,
    y: Pointer, argmax_indices: Pointer,
    window_count: int, channels: int,
) -> None:  # fmt: skip
    for window in range(window_count):
        for channel in range(0, channels, LANES):
            lane_count = channels - channel
            first_tap = x + (load_invariant(window_offsets, window) + channel)
            max_value = load(first_tap, lane_count)
            argmax = splat(0)
            for tap in range(1, spec.tap_count):
                value = load(first_tap + load_invariant(tap_offsets, tap), lane_count)
                argmax = _where_greater(value, max_value, tap, argmax)
                max_value = _where_greater(value, max_value, value, max_value)
            store(y + (window * channels + channel), max_value, lane_count)
            if spec.return_indices:
                store(argmax_indices + (window * channels + channel), argmax, lane_count)


@Kernel
def max_pool_backward(
    spec: PoolSpec,
    dx: Pointer, window_offsets: Pointer, tap_offsets: Pointer,
    dy: Pointer, argmax_indices: Pointer,
    window_count: int, channels: int,
) -> None:  # fmt: skip
    """Write `dy` to the argmax tap of each window of `dx`, and zero to the other taps."""
    for window in range(window_count):
        for channel in range(0, channels, LANES):
            lane_count = channels - channel
            first_tap = dx + (load_invariant(window_offsets, window) + channel)
            gradient = load(dy + (window * channels + channel), lane_count)
            argmax = load(argmax_indices + (window * channels + channel), lane_count)
            for tap in range(spec.tap_count):
                tap_gradient = _where_equal(argmax, tap, gradient)
                if spec.accumulate:
                    tap_gradient = add(tap_gradient, load(first_tap + load_invariant(tap_offsets, tap), lane_count))
                store(first_tap + load_invariant(tap_offsets, tap), tap_gradient, lane_count)
