import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlcli.backends.cpu.backend import CpuBackend
from tests.backends.cpu.helpers import REFERENCE, axis_sizes, cpu_backends, create_strided_array, rngs
from tests.helpers import assert_close


def run_recurrence(ops, x, weight, reverse):
    """Return every h of h = tanh(x[t] + h @ weight), and their sum."""
    y = ops.empty(x.shape)
    carry = ops.fill(ops.empty((1, 2, *x.shape[1:])), 0)

    def run_step(x, y, carry):
        h, total = carry
        ops.map(lambda x, projection: np.tanh(x + projection), x, ops.matmul(h, weight), out=h)
        ops.map(np.add, total, h, out=total)
        ops.copy(h, y)

    ops.loop(run_step, x, y, carry, reverse=reverse)
    return y, carry[0, 1]


@pytest.mark.usefixtures("guard_pages")
@given(cpu_backends, rngs, st.sampled_from([1, 2, 3, 20]), st.sampled_from([1, 5, 33]), axis_sizes, st.booleans())
def test_loop_and_its_replay_match_numpy(ops, rng, step_count, row_count, width, reverse):
    x = create_strided_array(rng, step_count, row_count, width)
    weight = create_strided_array(rng, width, width)
    weight /= 2 * np.sqrt(width)
    replay = ops.capture(lambda: run_recurrence(ops, x, weight, reverse))
    for _ in range(3):
        x[...] = rng.standard_normal(x.shape)
        for actual, expected in zip(replay(), run_recurrence(REFERENCE, x, weight, reverse), strict=True):
            assert_close(actual, expected)


def test_weight_that_the_body_caches_is_packed_before_the_loop(rng):
    ops = CpuBackend(2)
    x = create_strided_array(rng, 20, 40, 64)
    weight = ops.persistent((64, 64))
    replay = ops.capture(lambda: run_recurrence(ops, x, weight.T, reverse=False), inference_only=True)
    for _ in range(2):
        weight[...] = rng.standard_normal(weight.shape) / 16
        ops.invalidate_weight_cache(weight)
        assert_close(replay()[0], run_recurrence(REFERENCE, x, weight.T, reverse=False)[0])


def test_body_is_called_once_whatever_the_length():
    ops = CpuBackend(1)
    values = np.zeros((1000, 1, 3), np.float32)
    calls = []
    ops.loop(lambda row: calls.append(ops.fill(row, 1)), values)
    assert len(calls) == 1
    assert values.all()


@pytest.mark.parametrize("ops", [REFERENCE, CpuBackend(1)], ids=["numpy", "cpu"])
def test_sequences_of_different_lengths_raise_value_error(ops):
    with pytest.raises(ValueError, match="shape mismatch"):
        ops.loop(ops.copy, ops.empty((3, 1, 4)), ops.empty((2, 1, 4)))
