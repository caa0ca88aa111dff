import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlcli.backends.cpu.backend import CpuBackend
from mlcli.backends.cpu.runtime import arena
from tests.backends.cpu.helpers import (
    FLOAT_BYTES,
    REFERENCE,
    assert_padding_untouched,
    axis_sizes,
    cpu_backends,
    create_strided_array,
    rngs,
)
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("guard_pages")


def compute_two_outputs(x, y):
    return np.where(x > y, x * y, x - 2.5), np.abs(x)


@given(cpu_backends, rngs, st.lists(st.integers(1, 4), max_size=4), axis_sizes)
def test_map_reduce_and_copy_match_reference(ops, rng, short_axis_sizes, long_axis_size):
    shape = rng.permutation([*short_axis_sizes, long_axis_size]).tolist()
    x = create_strided_array(rng, *shape)
    broadcast_shape = [size if rng.random() < 0.5 else 1 for size in shape]
    y = create_strided_array(rng, *broadcast_shape)
    axes = [axis for axis in range(len(shape)) if rng.random() < 0.5]

    for actual, expected in zip(ops.map(compute_two_outputs, x, y), compute_two_outputs(x, y), strict=True):
        assert_close(actual, expected, 1e-6)

    for reduction in ("add", "maximum"):
        actual_outputs = ops.reduce(reduction, compute_two_outputs, x, y, axes=axes)
        expected_outputs = REFERENCE.reduce(reduction, compute_two_outputs, x, y, axes=axes)
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            assert_close(actual, expected, 1e-5)

    out = create_strided_array(rng, *shape)
    np.testing.assert_array_equal(ops.copy(x, out), x)
    assert_padding_untouched(out)


def test_scaled_sum_of_short_rows_does_not_read_out_of_bounds():
    x = arena.allocate_aligned(FLOAT_BYTES * 120 * 3).view(np.float32).reshape(120, 3)
    x[...] = 2
    assert_close(CpuBackend(1).reduce("add", lambda x: x * 0.25, x, axes=[1]), np.full((120, 1), 1.5))


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [(np.exp, -86, 88), (np.expm1, -30, 80), (np.tanh, -30, 30), (np.log, 0, 3e38), (np.log1p, -0.999, 1e30)],
)
def test_transcendental_function_is_within_relative_error_bound(function, low, high):
    magnitudes = np.geomspace(1e-30, 3e38, 200_000)
    near_zero = np.linspace(max(low, -90), min(high, 90), 200_000)
    x = np.concatenate([-magnitudes, magnitudes, near_zero]).astype(np.float32)
    x = x[(x > low) & (x < high)]
    np.testing.assert_allclose(CpuBackend(2).map(function, x), function(x.astype(float)), rtol=3e-7)
