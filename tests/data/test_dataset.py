import numpy as np
import pytest

import mlcli
from mlcli.data.dataset import IGNORE_INDEX, Dataset

TOKENS = np.arange(24).reshape(4, 6)
LENGTHS = np.array([6, 2, 6, 2])


@pytest.mark.parametrize("labels", [np.arange(4), np.ones((4, 6))], ids=["class", "multi-label"])
def test_per_sequence_labels_are_not_truncated(labels):
    rows = np.array([1, 3])
    batch_inputs, batch_labels = Dataset([TOKENS], labels, lengths=LENGTHS).get_batch(rows)
    np.testing.assert_array_equal(batch_inputs, TOKENS[rows, :2])
    np.testing.assert_array_equal(batch_labels, labels[rows])


def test_sequence_labels_are_truncated_with_the_inputs():
    dataset = Dataset([TOKENS], TOKENS + 1, lengths=LENGTHS, has_sequence_labels=True)
    assert [array.shape for array in dataset.get_batch(np.array([1, 3]))] == [(2, 2), (2, 2)]


def test_shard_is_truncated_to_the_length_of_the_full_batch():
    (inputs,) = Dataset([TOKENS], lengths=LENGTHS).get_batch(slice(0, 2), shard=slice(1, 2))
    np.testing.assert_array_equal(inputs, TOKENS[1:2])


def test_batches_are_bucketed_by_length():
    batch_indices = Dataset([TOKENS], lengths=LENGTHS).create_batch_indices(4)
    assert [indices.tolist() for indices in batch_indices] == [[1, 3], [0, 2]]


def test_nested_subsets_index_the_shared_arrays():
    subset = Dataset([TOKENS]).select_subset(np.array([3, 1, 2])).select_subset(np.array([0, 2]))
    assert subset.inputs[0] is TOKENS
    np.testing.assert_array_equal(subset.get_batch(slice(None))[0], TOKENS[[3, 2]])


def test_ignored_labels_affect_no_loss_metric_or_gradient(device, rng):
    x, y = rng.integers(0, 5, (2, 4, 6))
    layers = [{"embedding": {"dim": 4, "vocab": 5}}, {"lstm": 5}]
    padded_model = mlcli.Sequential(layers, device=device).compile("sgd")
    truncated_model = mlcli.Sequential(layers, device=device).compile("sgd")
    padded_labels = np.where(np.arange(6) < 3, y, IGNORE_INDEX)

    expected_scores = truncated_model.evaluate(x[:, :3], y[:, :3])
    assert padded_model.evaluate(x, padded_labels, batch_size=3) == pytest.approx(expected_scores, abs=1e-6)
    assert padded_model.train_step(x, padded_labels) == pytest.approx(truncated_model.train_step(x[:, :3], y[:, :3]))
    np.testing.assert_allclose(
        padded_model.gradients()["lstm_0.weight_hh"], truncated_model.gradients()["lstm_0.weight_hh"], atol=1e-7
    )
