"""Batched inference on a dataset of any size."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mlcli.data.dataset import Dataset
from mlcli.graph.network import Network
from mlcli.layers.base import ValueId
from mlcli.utils import progress

EVALUATION_BATCH_SIZE = 256


def iterate_batches(
    network: Network, values: Sequence[ValueId], dataset: Dataset, batch_size: int = EVALUATION_BATCH_SIZE
) -> Iterator[list[np.ndarray]]:
    """Compute graph `values` in evaluation mode, and yield one array for each, batch by batch in sample order.

    If a layer mixes the samples of a batch, all samples run as one batch, whatever `batch_size` is.
    """
    dataset = replace(dataset, labels=None, lengths=None)
    if _is_single_batch(network, values, dataset, batch_size):
        yield network.compute_values(values, dataset.get_batch(slice(None)))
        return
    for indices in progress.track_items("Predicting", dataset.create_batch_indices(batch_size)):
        yield network.compute_values(values, dataset.get_batch(indices))


def compute_in_batches(
    network: Network, values: Sequence[ValueId], dataset: Dataset, batch_size: int = EVALUATION_BATCH_SIZE
) -> list[np.ndarray]:
    """Like `iterate_batches`, but return one (len(dataset), ...) array for each of `values`."""
    batches = iterate_batches(network, values, dataset, batch_size)
    if _is_single_batch(network, values, dataset, batch_size):
        return next(batches)
    outputs: list[np.ndarray] = []
    for start, batch_outputs in zip(range(0, len(dataset), batch_size), batches, strict=True):
        if not outputs:
            outputs = [np.empty((len(dataset), *array.shape[1:]), array.dtype) for array in batch_outputs]
        for output, batch_output in zip(outputs, batch_outputs, strict=True):
            output[start : start + batch_size] = batch_output
    return outputs


def _is_single_batch(network: Network, values: Sequence[ValueId], dataset: Dataset, batch_size: int) -> bool:
    return len(dataset) <= batch_size or not network.graph.has_independent_samples(values)
