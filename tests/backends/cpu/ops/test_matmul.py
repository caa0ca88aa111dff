import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlcli.backends import open_backend
from tests.backends.cpu.helpers import (
    REFERENCE,
    assert_padding_untouched,
    axis_sizes,
    cpu_backends,
    create_strided_array,
    requires_bf16,
    rngs,
    round_to_bf16_in_place,
)
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("guard_pages")

batch_shapes = st.sampled_from([(), (), (3,), (2, 1)])
bf16_sizes = st.sampled_from([32, 33, 130, 1101])


@given(cpu_backends, rngs, axis_sizes, axis_sizes, axis_sizes, batch_shapes, st.booleans())
def test_matmul_matches_reference(ops, rng, m, k, n, batch_shape, has_bias):
    a = create_strided_array(rng, *batch_shape, m, k)
    b = create_strided_array(rng, *batch_shape[1:], k, n)
    bias = create_strided_array(rng, n) if has_bias else None
    expected = REFERENCE.matmul(a.astype(float), b, bias)
    assert_close(ops.matmul(a, b, bias), expected, 1e-5)

    out = create_strided_array(rng, *expected.shape)
    assert_close(ops.matmul(a, b, bias, out=out), expected, 1e-5)
    assert_padding_untouched(out)

    if not batch_shape:
        assert_close(ops.matmul(a, ops.pack_matrix(b), bias), expected, 1e-5)


@pytest.mark.parametrize(("m", "k", "n"), [(33, 33, 96), (300, 1100, 117), (530, 513, 24)])
def test_transposed_left_operand_matches_reference_across_cache_blocks(m, k, n, rng):
    a = rng.standard_normal((k, m), np.float32).T
    b = create_strided_array(rng, k, n)
    bias = create_strided_array(rng, n)
    assert_close(open_backend("cpu", threads=1).matmul(a, b, bias), a.astype(float) @ b + bias, 1e-5)


@pytest.mark.parametrize("m", range(1, 41))
def test_every_row_count_is_covered_by_strips(m, rng):
    ops = open_backend("cpu", threads=1)
    a = rng.standard_normal((m, 9), np.float32)
    b = rng.standard_normal((9, 16), np.float32)
    assert_close(ops.matmul(a, b), a.astype(float) @ b, 1e-5)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 300, 700), (2, 301, 267), (3, 64, 999), (13, 260, 300), (40, 2048, 520)])
@pytest.mark.parametrize("transposes", ["nn", "nt", "tn", "tt"])
def test_skinny_and_aliased_operands_match_reference(m, k, n, transposes, rng):
    ops = open_backend("cpu", threads=2)
    a = np.asarray(rng.standard_normal((m, k), np.float32), order="F" if transposes[0] == "t" else "C")
    b = np.asarray(rng.standard_normal((k, n), np.float32), order="F" if transposes[1] == "t" else "C")
    bias = create_strided_array(rng, n)
    expected = a.astype(float) @ b
    assert_close(ops.matmul(a, b, bias), expected + bias, 1e-5)
    assert_close(ops.matmul(b.T, a.T), expected.T, 1e-5)


@requires_bf16
@given(cpu_backends, rngs, bf16_sizes, bf16_sizes, bf16_sizes)
def test_bf16_matmul_rounds_only_its_operands(ops, rng, m, k, n):
    a = create_strided_array(rng, m, k)
    b = create_strided_array(rng, k, n)
    bias = create_strided_array(rng, n)
    expected = round_to_bf16_in_place(a.copy()).astype(float) @ round_to_bf16_in_place(b.copy()) + bias
    with ops.use_precision("bf16"):
        assert_close(ops.matmul(a, b, bias), expected, 1e-5)
        assert_close(ops.matmul(a, ops.pack_matrix(b), bias), expected, 1e-5)
