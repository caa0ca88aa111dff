"""The baseline: the scores of a model that ignores its input, and predicts the mean label of the training split.

For classes, the mean label is the vector of class frequencies, so the predicted class is the most frequent one.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mlcli.backends import NumpyBackend
from mlcli.data.dataset import IGNORE_INDEX, Dataset
from mlcli.layers.sharding import FULL_BATCH
from mlcli.model import Model
from mlcli.training.losses import CrossEntropy
from mlcli.training.metrics import LOSS, MetricBatch, Statistics, get_metric
from mlcli.training.objective import LossTerm
from mlcli.training.split_metrics import SplitAccumulator
from mlcli.workflows.outputs import find_label_term

_VALUES_PER_BATCH = 1_000_000
_MIN_CLASS_COUNT = 0.5  # for a class without training samples, whose cross-entropy would be infinite
_MIN_PROBABILITY = 1e-7


def fit_label_means(model: Model, train_set: Dataset) -> list[float] | None:
    """Return the frequency of each output unit's class, or the mean of each label. None if no loss reads labels.

    Labels with several axes, such as images, have one mean for all elements.
    """
    term = find_label_term(model)
    if term is None or train_set.labels is None:
        return None
    if isinstance(term.loss, CrossEntropy):
        counts = np.maximum(_count_classes(train_set, _count_units(model, term)), _MIN_CLASS_COUNT)
        return (counts / counts.sum()).tolist()
    sums = sum(labels.sum(axis=0, dtype=np.float64) for labels in _iterate_labels(train_set))
    means = np.asarray(sums) / len(train_set)
    return [float(means.mean())] if means.ndim > 1 else means.ravel().tolist()


def score_baseline(model: Model, dataset: Dataset, label_means: Sequence[float] | None) -> dict[str, float]:
    """Return the model's loss and metrics on `dataset` for the constant prediction `label_means`.

    A score that depends on anything but the labels and their prediction is omitted, as is a sum of several losses.
    """
    term = find_label_term(model)
    if term is None or not label_means or dataset.labels is None:
        return {}
    means = np.array(label_means)
    is_categorical = isinstance(term.loss, CrossEntropy)
    expected_sizes = [_count_units(model, term)] if is_categorical else [1, dataset.labels[0].size]
    if len(means) not in expected_sizes:  # they were fitted for another model
        return {}

    accumulator = SplitAccumulator()
    with np.errstate(all="ignore"):
        batches = _iterate_class_batches(dataset, means) if is_categorical else _iterate_value_batches(dataset, means)
        for predictions, targets, weight in batches:
            _score_batch(model, term, predictions, targets, weight, accumulator)
    return accumulator.compute_scores()


def _count_units(model: Model, term: LossTerm) -> int:
    shape = model.network.graph.shapes[term.loss_input]
    return shape[CrossEntropy.get_class_axis(shape)]


def _iterate_labels(dataset: Dataset) -> Iterator[np.ndarray]:
    assert dataset.labels is not None
    batch_size = math.ceil(_VALUES_PER_BATCH / dataset.labels[0].size)
    for start in range(0, len(dataset), batch_size):
        yield dataset.take_rows(dataset.labels, slice(start, start + batch_size))


def _count_classes(dataset: Dataset, unit_count: int) -> np.ndarray:
    """Return the number of labels of each class, without padding. The loss has already validated them."""
    counts = np.zeros(unit_count, np.int64)
    for labels in _iterate_labels(dataset):
        counts += np.bincount(labels[labels != IGNORE_INDEX].astype(np.intp), minlength=unit_count)
    return counts


def _iterate_class_batches(dataset: Dataset, frequencies: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Yield (predictions, targets, weight) with one row per class, since all samples of a class score the same."""
    counts = _count_classes(dataset, len(frequencies))
    batch_size = math.ceil(_VALUES_PER_BATCH / len(frequencies))
    for count in np.unique(counts[counts > 0]).tolist():
        classes = np.flatnonzero(counts == count)
        for start in range(0, len(classes), batch_size):
            targets = classes[start : start + batch_size]
            yield np.tile(frequencies, (len(targets), 1)), targets, count * len(targets)


def _iterate_value_batches(dataset: Dataset, means: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Yield (predictions, targets, weight), standardized like the labels in training."""
    for labels in _iterate_labels(dataset):
        targets = labels.reshape(len(labels), -1)
        predictions = np.broadcast_to(means, targets.shape)
        if dataset.target_scaler:
            predictions = dataset.target_scaler.transform(predictions)
            targets = dataset.target_scaler.transform(targets)
        yield predictions, targets, len(targets)


def _score_batch(
    model: Model,
    term: LossTerm,
    predictions: np.ndarray,
    targets: np.ndarray,
    weight: int,
    accumulator: SplitAccumulator,
) -> None:
    """Compute one batch with NumPy, which compiles nothing. For a classifier, `predictions` are probabilities."""
    ops = NumpyBackend(np.float64)
    objective = model.trainer.objective
    loss_input = predictions
    if isinstance(term.loss, CrossEntropy):
        loss_input = np.log(predictions)
    elif term.loss.is_classification:
        probabilities = predictions.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        loss_input = np.log(probabilities / (1 - probabilities))
    output = loss_input if term.output == term.loss_input else predictions
    target = ops.constant(targets)
    result = term.loss.compute_batch(ops, ops.constant(loss_input), target, with_gradient=False)

    statistics: Statistics = {}
    if len(objective.terms) == 1:
        statistics[LOSS] = term.loss.weight * result.loss.item()
    batch = MetricBatch(ops, FULL_BATCH, result, ops.constant(output), target, model.target_scaler)
    for name in objective.score_names[1:]:
        metric = get_metric(name)
        metric_term = next(candidate for candidate in objective.terms if metric.applies_to(candidate.loss))
        if metric_term is term:
            statistics[name] = [mean for array in metric.compute_statistics(batch) for mean in array.ravel().tolist()]
    accumulator.add(statistics, weight)
    samples = objective.collect_samples(term, loss_input, targets)
    accumulator.add_samples({name: rows.repeat(weight // len(targets), axis=0) for name, rows in samples.items()})
