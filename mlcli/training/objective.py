"""A model's losses and metrics, bound to the values of its graph."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlcli.backends import Backend
from mlcli.config.validation import format_value
from mlcli.data.dataset import Dataset
from mlcli.data.normalization import TargetScaler
from mlcli.errors import InputError
from mlcli.graph.ir import Graph, Node
from mlcli.layers.base import ValueId
from mlcli.layers.sharding import FULL_BATCH, BatchShard
from mlcli.training.class_weights import ClassLayout
from mlcli.training.config import TrainConfig
from mlcli.training.losses import CrossEntropy, Loss, LossResult
from mlcli.training.metrics import LOSS, Metric, MetricBatch, Perplexity, Statistics, get_default_metrics
from mlcli.training.split_metrics import HostBatch, SplitMetric
from mlcli.utils.shapes import Array, Shape


class LossTerm(NamedTuple):
    """A loss, and the graph values that it compares."""

    loss: Loss
    output: ValueId
    loss_input: ValueId  # `output`, or the input of a final softmax or sigmoid that the loss fuses
    target: ValueId


class BatchStatistics(NamedTuple):
    """The statistics of one batch, as one-element arrays on the backend."""

    arrays: Sequence[Array]  # the first is the number of samples or tokens that the others are means over
    layout: Mapping[str, int | slice]  # the position in `arrays` of each score's statistics

    def read(self, ops: Backend) -> tuple[Statistics, float]:
        """Copy the statistics and their count to the host. On a GPU this waits for the queued kernels."""
        values = ops.read_scalars(self.arrays)
        return {name: values[index] for name, index in self.layout.items()}, values[0]


class Objective:
    """The weighted sum of a config's losses, and its metrics.

    Attributes:
        terms: One entry for each loss.
        score_names: "loss", followed by the names of the metrics.
        split_metrics: The loss term of each metric that needs the predictions of a whole split.
        required_values: The graph values that `compute_batch` needs.
        class_weights: The weight of each class in training. None without `train.class_weights`, or until it is fitted.
    """

    def __init__(
        self,
        graph: Graph,
        config: TrainConfig,
        target_scaler: TargetScaler | None = None,
        class_names: Sequence[Any] | None = None,
        label_names: Sequence[str] | None = None,
    ) -> None:
        """Metrics undo `target_scaler`. `train.class_weights` refers to `class_names`, or to several `label_names`."""
        self._graph = graph
        self._config = config
        self._target_scaler = target_scaler
        self._class_names = class_names
        self.terms = [_bind_loss(graph, loss, config) for loss in config.loss]

        metric_names = self._get_default_metrics() if config.metrics is None else config.metrics
        metrics = [Metric.registry[name] for name in metric_names]
        self._term_index_by_metric = {metric: self._find_term_index(metric) for metric in metrics}
        self.score_names = [LOSS, *(metric.name for metric in self._term_index_by_metric)]
        self.split_metrics = {
            metric: self.terms[index]
            for metric, index in self._term_index_by_metric.items()
            if isinstance(metric, SplitMetric)
        }
        self._check_class_counts()

        values = [value for term in self.terms for value in (term.loss_input, term.target)]
        for metric, index in self._term_index_by_metric.items():
            if metric.uses_output:
                values.append(self.terms[index].output)
        self.required_values = list(dict.fromkeys(values))

        self._weighted_term = self._find_weighted_term() if config.class_weights else None
        self.class_weights: Sequence[float] | None = None
        if isinstance(config.class_weights, dict):
            layout = self._get_class_layout()
            names = label_names if layout.is_multi_label else class_names
            location = config.get_location("class_weights")
            self.class_weights = layout.resolve_names(config.class_weights, names, location)

    @property
    def has_unfitted_class_weights(self) -> bool:
        return self._weighted_term is not None and self.class_weights is None

    def fit_class_weights(self, dataset: Dataset) -> None:
        """Compute `balanced` class weights from the labels of `dataset`, unless they are known already."""
        if self.has_unfitted_class_weights and dataset.labels is not None:
            labels = dataset.take_rows(dataset.labels)
            self.class_weights = self._get_class_layout().compute_balanced_weights(labels)

    def restore_class_weights(self, weights: Sequence[float]) -> None:
        """Set the class weights that a run stored. Raise an InputError unless each class has a positive one."""
        weight_count = self._get_class_layout().weight_count
        if len(weights) != weight_count or not all(0 < weight < math.inf for weight in weights):
            raise InputError(
                f"The run's class_weights must be {weight_count} positive numbers, not {format_value(weights)}. "
                "Copy the run again."
            )
        self.class_weights = weights

    def check_shapes(self) -> None:
        """Raise an InputError if a loss rejects its shapes. The graph must be built with the labels' real shape."""
        shapes = self._graph.shapes
        for term in self.terms:
            try:
                self._check_term_shapes(term, shapes[term.loss_input], shapes[term.target])
            except InputError as error:
                location = term.loss.get_location() or self._config.get_location("loss")
                raise InputError(error.message, location) from None

    def compute_batch(
        self,
        ops: Backend,
        arrays: Sequence[Array],
        sample_count: int,
        with_gradient: bool,
        shard: BatchShard = FULL_BATCH,
    ) -> tuple[BatchStatistics, list[tuple[ValueId, Array]]]:
        """Compute the loss and the metrics' statistics on one batch.

        Args:
            ops: The backend.
            arrays: One array for each of `required_values`.
            sample_count: The number of samples in `arrays`.
            with_gradient: Whether to compute gradients, as in training. Only then are classes weighted.
            shard: This process's part of the batch.

        Returns:
            The statistics, and the (value, gradient) pairs that start the backward pass.
        """
        array_by_value = dict(zip(self.required_values, arrays, strict=True))
        results = []
        for term in self.terms:
            loss_input = array_by_value[term.loss_input]
            target = array_by_value[term.target]
            self._check_term_shapes(term, loss_input.shape, target.shape)
            if with_gradient and self.class_weights and term is self._weighted_term:
                results.append(term.loss.compute_weighted_batch(ops, loss_input, target, self.class_weights, shard))
            else:
                results.append(term.loss.compute_batch(ops, loss_input, target, with_gradient, shard))

        elements = [_get_batch_weight(ops, results, sample_count), self._sum_losses(ops, results)]
        layout: dict[str, int | slice] = {LOSS: 1}
        for metric, index in self._term_index_by_metric.items():
            term = self.terms[index]
            batch = MetricBatch(
                ops,
                shard,
                loss_result=results[index],
                output=array_by_value[term.output] if metric.uses_output else None,
                target=array_by_value[term.target],
                target_scaler=self._get_target_scaler(term),
            )
            start = len(elements)
            for array in metric.compute_statistics(batch):
                elements += _split_into_elements(ops, array)
            layout[metric.name] = start if len(elements) == start + 1 else slice(start, len(elements))

        gradients = [(term.loss_input, result.gradient) for term, result in zip(self.terms, results, strict=True)]
        return BatchStatistics(elements, layout), gradients

    def collect_samples(self, term: LossTerm, loss_input: np.ndarray, target: np.ndarray) -> dict[str, np.ndarray]:
        """Return the rows that each of the `split_metrics` of `term` needs from one batch on the host."""
        batch = HostBatch(loss_input, target, self._count_classes(term), self._get_target_scaler(term))
        metrics = [metric for metric, metric_term in self.split_metrics.items() if metric_term is term]
        return {metric.name: metric.collect_samples(batch) for metric in metrics}

    def _get_target_scaler(self, term: LossTerm) -> TargetScaler | None:
        return self._target_scaler if term.target == self._graph.label else None

    def _count_classes(self, term: LossTerm) -> int | None:
        """None unless the targets are class indices."""
        if not isinstance(term.loss, CrossEntropy):
            return None
        if self._class_names and term.target == self._graph.label:
            return len(self._class_names)
        return ClassLayout.from_loss(term.loss, self._graph.shapes[term.loss_input]).weight_count

    def _check_class_counts(self) -> None:
        for metric, term in self.split_metrics.items():
            class_count = self._count_classes(term) or 0
            if class_count > metric.max_class_count:
                raise InputError(
                    f"The metric {metric.name} needs {metric.max_class_count} classes, but there are {class_count}. "
                    "Use f1 or accuracy.",
                    self._config.get_location("metrics"),
                )

    def _get_default_metrics(self) -> tuple[str, ...]:
        """The defaults that follow from the losses alone. `RunConfig` sets those that depend on the data."""
        term = next((term for term in self.terms if term.loss.is_classification), None)
        if term is None or term.target in self._graph.inputs.values():  # an autoencoder has no accuracy
            return ()
        return get_default_metrics("classify")

    def _find_weighted_term(self) -> LossTerm:
        location = self._config.get_location("class_weights")
        if Perplexity.name in self.score_names:
            raise InputError("class_weights cannot be combined with the metric perplexity. Remove one.", location)
        for term in self.terms:
            if term.loss.is_classification and term.target == self._graph.label:
                return term
        raise InputError("class_weights needs the loss cross_entropy or bce, with `label` as its target.", location)

    def _get_class_layout(self) -> ClassLayout:
        assert self._weighted_term is not None
        return ClassLayout.from_loss(self._weighted_term.loss, self._graph.shapes[self._weighted_term.loss_input])

    def _find_term_index(self, metric: Metric) -> int:
        for index, term in enumerate(self.terms):
            if metric.applies_to(term.loss):
                return index
        loss_names = ", ".join(term.loss.kind for term in self.terms)
        message = f"The metric {metric.name} does not apply to {loss_names}. Remove it from 'metrics'."
        raise InputError(message, self._config.get_location("metrics"))

    def _check_term_shapes(self, term: LossTerm, input_shape: Shape, target_shape: Shape) -> None:
        output_shape = self._graph.shapes[term.output]
        if term.loss.has_elementwise_target and self._graph.shapes[term.loss_input] != output_shape:
            # A reshape follows the fused activation, and the target has the shape after it.
            input_shape = (*input_shape[:1], *output_shape[1:])
        term.loss.check_shapes(input_shape, target_shape)

    def _sum_losses(self, ops: Backend, results: Sequence[LossResult]) -> Array:
        weights = [term.loss.weight for term in self.terms]

        def compute_weighted_sum(*losses: Array) -> Array:
            return sum(map(operator.mul, losses, weights, strict=True))

        return ops.map(compute_weighted_sum, *(result.loss.reshape(1) for result in results))


def _get_batch_weight(ops: Backend, results: Sequence[LossResult], sample_count: int) -> Array:
    """The batch's weight in an epoch's means: its number of labels if a loss counts them, and otherwise of samples."""
    for result in results:
        if result.label_count is not None:
            return result.label_count
    return ops.constant(sample_count)


def _split_into_elements(ops: Backend, array: Array) -> list[Array]:
    if array.size == 1:
        return [array]
    flat = ops.reshape(array, (-1,))
    return [flat[index : index + 1] for index in range(flat.size)]


def _bind_loss(graph: Graph, loss: Loss, config: TrainConfig) -> LossTerm:
    location = loss.get_location() or config.get_location("loss")
    output = graph.get_value(loss.output, location) if loss.output else graph.outputs[0]
    target = graph.get_value(loss.target, location) if loss.uses_target else output

    last_node, rearranging_node = _find_last_computing_node(graph, output)
    if last_node is None:
        return LossTerm(loss, output, output, target)
    input_shape = graph.shapes[last_node.inputs[0]] if rearranging_node is None else None
    try:
        is_fused = loss.fuses_activation(last_node.layer, input_shape)
    except InputError as error:
        raise InputError(error.message, location) from None
    if not is_fused:
        return LossTerm(loss, output, output, target)
    if rearranging_node is not None:
        raise InputError(
            f"{loss.kind} applies the {last_node.layer.kind} itself, so {last_node.path} must be last. "
            f"Move it after {rearranging_node.path}, or remove it.",
            last_node.location,
        )
    return LossTerm(loss, output, last_node.inputs[0], target)


def _find_last_computing_node(graph: Graph, output: ValueId) -> tuple[Node | None, Node | None]:
    """Walk back from `output` through the layers that preserve values, to where a softmax or sigmoid could be.

    Returns:
        The last node that computes new values, and the first node after it that does more than reshape them.
    """
    node = graph.get_producer(output)
    rearranging_node = None
    while node and node.layer.preserves_values:
        if not node.layer.preserves_element_order:
            rearranging_node = node
        node = graph.get_producer(node.inputs[0])
    return node, rearranging_node
