import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.backends.cpu.helpers import (
    REFERENCE,
    assert_padding_untouched,
    axis_sizes,
    cpu_backends,
    create_strided_array,
    rngs,
)
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("guard_pages")


@given(cpu_backends, rngs, axis_sizes, axis_sizes, st.sampled_from([0, 0.1]))
def test_cross_entropy_matches_reference(ops, rng, row_count, class_count, label_smoothing):
    logits = create_strided_array(rng, row_count, class_count)
    labels = create_strided_array(rng, row_count)
    row_weights = create_strided_array(rng, row_count)
    logits[...] = np.rint(5 * logits)  # integers, so that the argmax has ties
    labels[...] = rng.integers(0, class_count, row_count)

    expected_outputs = REFERENCE.cross_entropy(logits.astype(float), labels, label_smoothing, row_weights)
    actual_outputs = ops.cross_entropy(logits, labels, label_smoothing, row_weights)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert_close(actual, expected, 1e-5)

    losses_without_gradient, _, _ = ops.cross_entropy(logits, labels, label_smoothing, None)
    assert_close(losses_without_gradient, expected_outputs[0], 1e-5)


@given(cpu_backends, rngs, axis_sizes, axis_sizes, axis_sizes)
def test_gather_and_scatter_add_match_reference(ops, rng, table_row_count, row_length, index_count):
    table = create_strided_array(rng, table_row_count, row_length)
    indices = create_strided_array(rng, index_count)
    rows = create_strided_array(rng, index_count, row_length)
    indices[...] = rng.integers(0, table_row_count, index_count)
    np.testing.assert_array_equal(ops.take_rows(table, indices), REFERENCE.take_rows(table, indices))

    expected_table = table.astype(float)
    REFERENCE.add_rows(expected_table, indices, rows)
    ops.add_rows(table, indices, rows)
    assert_close(table, expected_table, 1e-5)
    assert_padding_untouched(table)
