"""Strategies and operands for comparing the CPU backend with the NumPy backend, and a subprocess runner."""

import math
import os
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

from mlcli.backends import NumpyBackend
from mlcli.backends.cpu.backend import CpuBackend
from mlcli.backends.cpu.runtime import arena
from mlcli.backends.window import Window
from mlcli.utils.shapes import view_in_order
from tests.strategies import integer_pairs

FLOAT_BYTES = 4
REFERENCE = NumpyBackend(np.float64)

# Trains for two steps, and prints the backend's name, whether Numba was imported, and the loss.
TRAINING_SCRIPT = """
import logging, sys, numpy as np, mlcli
logging.basicConfig(level=logging.INFO)
model = mlcli.Sequential([{"dense": 3}]).compile()
model.train_step(np.ones((2, 4)), [0, 1])
print(model.ops.name, sys.modules.get("numba") is not None, model.train_step(np.ones((2, 4)), [0, 1]))
"""

requires_bf16 = pytest.mark.skipif(not CpuBackend.has_bf16, reason="requires AVX-512 BF16")

cpu_backends = st.builds(CpuBackend, st.integers(1, 3), st.booleans())  # (thread count, use Winograd)
rngs = st.integers(0, 2**32).map(np.random.default_rng)
# These sizes reach partial vectors, edge micro-tiles, several cache blocks and several threads.
axis_sizes = st.one_of(st.integers(1, 20), st.sampled_from([33, 64, 130, 600]))


class ConvCase(NamedTuple):
    window: Window
    input_shape: tuple[int, int, int, int]
    weight_shape: tuple[int, int, int, int]


@st.composite
def conv_cases(draw):
    groups = draw(st.sampled_from([1, 1, 1, 2, 4, 24]))
    group_channel_counts = st.sampled_from([1, 2] if groups > 4 else [1, 3, 8, 16, 20, 32, 70])
    kernel = tuple(draw(integer_pairs(1, 4)))
    stride = tuple(draw(integer_pairs(1, 2)))
    dilation = tuple(draw(integer_pairs(1, 2)))
    padding = tuple(draw(integer_pairs(0, 2)) + draw(integer_pairs(0, 2)))
    is_winograd_shape = draw(st.booleans())
    if is_winograd_shape:
        kernel_size = draw(st.integers(3, 5))
        kernel = (kernel_size, kernel_size)
        stride = (1, 1)
    image_size = draw(st.one_of(integer_pairs(11, 16), st.just([45, 38])))
    batch_size = draw(st.sampled_from([1, 2, 9]))
    group_in_channels = draw(group_channel_counts)
    group_out_channels = draw(group_channel_counts)
    return ConvCase(
        Window(kernel, stride, padding, dilation, groups),
        input_shape=(batch_size, groups * group_in_channels, *image_size),
        weight_shape=(groups * group_out_channels, group_in_channels, *kernel),
    )


def create_strided_array(rng, *shape):
    """Return normal random values with a random axis order and, half of the time, padding between the rows."""
    axis_order = rng.permutation(len(shape))
    padded_shape = np.add(shape, rng.integers(0, 2))
    strides = view_in_order(np.empty(math.prod(padded_shape), np.float32), padded_shape, axis_order).strides
    buffer = arena.allocate_aligned(FLOAT_BYTES * _count_spanned_floats(shape, strides))
    array = np.ndarray(shape, np.float32, buffer, strides=strides)
    array[...] = rng.standard_normal(shape, np.float32)
    return array


def assert_padding_untouched(array):
    """A write between the rows reaches no guard page, but replaces a NaN that the guarded allocator left there."""
    spanned_memory = as_strided(array, [_count_spanned_floats(array.shape, array.strides)], [FLOAT_BYTES])
    assert np.isfinite(spanned_memory).sum() == array.size


def _count_spanned_floats(shape, strides):
    last_offset = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 1 + last_offset // FLOAT_BYTES


def round_to_bf16_in_place(array):
    bits = array.view(np.uint32)
    bits[...] = (bits + 0x8000) & 0xFFFF0000
    return array


def run_python(*arguments, **environment):
    """Run the interpreter with extra environment variables, and assert that it succeeds."""
    process = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process
