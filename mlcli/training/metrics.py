"""Metrics, their aggregation over batches, and the ranking of epochs and runs by them.

`mlcli runs` formats scores with this module, so it must not import NumPy or pydantic at run time. For that reason
metrics have a registry of their own, not the pydantic-based one of layers and optimizers.
"""

import enum
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mlcli.utils.formatting import MISSING_VALUE

if TYPE_CHECKING:
    from mlcli.backends.base import Backend, ElementwiseFunction
    from mlcli.data.normalization import TargetScaler
    from mlcli.layers.sharding import BatchShard
    from mlcli.training.losses import Loss, LossResult
    from mlcli.utils.shapes import Array

LOSS = "loss"  # the name of the weighted sum of all losses among the scores
VALIDATION_PREFIX = "val_"

# The means behind each score, by score name: a float, or a list of floats for a metric that needs several.
type Statistics = dict[str, Any]

_DEFAULT_METRICS = {"classify": ("accuracy",), "regress": ("mae",), "language_modeling": ("perplexity",)}
_MAX_EXPONENT = 700  # math.exp overflows above 709


class Selection(enum.IntEnum):
    """A metric's role in choosing the best epoch. Where roles conflict, the one defined first takes precedence."""

    BY_LOSS = enum.auto()  # the validation loss alone decides
    BY_VALUE = enum.auto()  # the metric decides, and the validation loss breaks ties
    IGNORED = enum.auto()


@dataclass(frozen=True)
class MetricBatch:
    """The arrays of one batch, on the backend, that a metric is computed from.

    Attributes:
        ops: The backend. The step is captured and replayed, so all arithmetic must go through it.
        shard: This process's part of the batch.
        loss_result: What the loss has already computed.
        output: The model's output, (N, ...). None unless the metric sets `uses_output`.
        target: The loss's target: class indices, or values with as many elements as `output`.
        target_scaler: The standardization that was applied to `target`, if any.
    """

    ops: Backend
    shard: BatchShard
    loss_result: LossResult
    output: Array
    target: Array
    target_scaler: TargetScaler | None

    def compute_mean(self, function: ElementwiseFunction, *operands: Array, axes: Sequence[int] | None = None) -> Array:
        """Return this shard's term of the batch mean of `function(*operands)`.

        Args:
            function: An elementwise function with one result.
            operands: Arrays that broadcast to the shape of the first.
            axes: The axes to average over, which must include axis 0. Defaults to all.
        """
        from mlcli.training.losses import compute_batch_mean

        return compute_batch_mean(self.ops, self.shard, function, *operands, axes=axes)

    def compute_mean_error(self, function: Callable[[Array], Array]) -> Array:
        """Return this shard's term of the batch mean of `function(output - target)`, in the target's original units."""
        target = self.ops.reshape(self.target, self.output.shape)
        if self.target_scaler is None:
            return self.compute_mean(lambda y, t: function(y - t), self.output, target)
        std = self._create_column_constants(self.target_scaler.std)
        return self.compute_mean(lambda y, t, std: function(y * std - t * std), self.output, target, std)

    def unscale(self, values: Array) -> Array:
        """Return `output` or `target` in the target's original units, with the shape of `output`."""
        values = self.ops.reshape(values, self.output.shape)
        if self.target_scaler is None:
            return values
        std = self._create_column_constants(self.target_scaler.std)
        mean = self._create_column_constants(self.target_scaler.mean)
        return self.ops.map(lambda value, std, mean: value * std + mean, values, std, mean)

    def _create_column_constants(self, values: Sequence[float]) -> Array:
        return self.ops.constant(values).reshape(1, *self.output.shape[1:])


class Metric:
    """Base class of metrics. A subclass that sets `name` can be listed in `train.metrics` and `Model.compile`.

    A metric is computed in two stages. `compute_statistics` reduces one batch to a fixed number of means on the
    backend. These are averaged over batches and workers, weighted by the number of samples or tokens, and
    `compute_result` turns the averages into the reported value. RMSE, for example, averages squared errors and takes
    the square root last.

    Attributes:
        name: The metric's name in configs and scores. It replaces a registered metric of the same name.
        higher_is_better: The direction in which the metric improves.
        selection: The metric's role in choosing the best epoch.
        allows_log_scale: Whether a chart may use a logarithmic axis, if the values span a wide range.
        uses_output: If False, `MetricBatch.output` is None, which saves computing a final softmax or sigmoid.
    """

    registry: ClassVar[dict[str, Metric]] = {}

    name: ClassVar[str]
    higher_is_better: ClassVar[bool] = False
    selection: ClassVar[Selection] = Selection.IGNORED
    allows_log_scale: ClassVar[bool] = False
    uses_output: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        if "name" not in cls.__dict__:
            return
        if cls.name == LOSS or cls.name.startswith(VALIDATION_PREFIX):
            raise ValueError(f"A metric's name must not be '{LOSS}' or start with 'val_'; got name={cls.name!r}.")
        Metric.registry[cls.name] = cls()

    def applies_to(self, loss: Loss) -> bool:
        """Return whether the metric is defined on the output and target of `loss`. It uses the first such loss."""
        return True

    def compute_statistics(self, batch: MetricBatch) -> Sequence[Array]:
        """Return the batch means that the metric depends on.

        Args:
            batch: The backend and the batch's arrays.

        Returns:
            Arrays from `batch.compute_mean`, whose sizes do not depend on the batch size.
        """
        raise NotImplementedError

    def compute_result(self, means: Sequence[float]) -> float:
        """Return the reported value.

        Args:
            means: The elements of the arrays from `compute_statistics`, in order, averaged over the batches.
        """
        return means[0]

    def format_value(self, value: float) -> str:
        """Return a reported value as text for terminals and reports."""
        if 1000 <= abs(value) < 1e9:
            return f"{value:,.0f}"
        if 1e-3 <= abs(value) < 100:
            return f"{value:.4f}"
        return f"{value:.4g}"

    def format_tick(self, value: float) -> str:
        """Return a value as the label of a chart's axis, without trailing zeros."""
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e6 else f"{value:.4g}"


class Accuracy(Metric):
    """The fraction of labels that are predicted correctly, not counting padding."""

    name = "accuracy"
    higher_is_better = True
    selection = Selection.BY_VALUE
    uses_output = False

    def applies_to(self, loss: Loss) -> bool:
        return loss.is_classification

    def compute_statistics(self, batch: MetricBatch) -> Sequence[Array]:
        return [batch.loss_result.accuracy]

    def compute_result(self, means: Sequence[float]) -> float:
        return round(means[0], 6)  # float32 sums leave rounding error in a ratio of integers

    def format_value(self, value: float) -> str:
        return f"{value:.2%}"

    def format_tick(self, value: float) -> str:
        return f"{value * 100:.4g}%"


class Perplexity(Metric):
    """exp(mean cross-entropy per token)"""

    name = "perplexity"
    selection = Selection.BY_LOSS
    allows_log_scale = True
    uses_output = False

    def applies_to(self, loss: Loss) -> bool:
        return loss.is_categorical_nll

    def compute_statistics(self, batch: MetricBatch) -> Sequence[Array]:
        return [batch.loss_result.loss]

    def compute_result(self, means: Sequence[float]) -> float:
        return math.exp(min(means[0], _MAX_EXPONENT))

    def format_value(self, value: float) -> str:
        return f"{value:.1f}" if value < 1e6 else super().format_value(value)


class MeanAbsoluteError(Metric):
    """mean(|output - target|), in the target's original units"""

    name = "mae"

    def applies_to(self, loss: Loss) -> bool:
        return loss.has_elementwise_target

    def compute_statistics(self, batch: MetricBatch) -> Sequence[Array]:
        return [batch.compute_mean_error(abs)]


class MeanSquaredError(Metric):
    """mean((output - target)²), in the target's original units"""

    name = "mse"

    def applies_to(self, loss: Loss) -> bool:
        return loss.has_elementwise_target

    def compute_statistics(self, batch: MetricBatch) -> Sequence[Array]:
        return [batch.compute_mean_error(lambda error: error * error)]


_BASE_METRIC = Metric()


def get_metric(name: str) -> Metric:
    """Return the metric of a score such as "accuracy" or "val_accuracy".

    The loss and unregistered names get the base class's behavior: a stored run may have scores of a metric that only
    its author's script defines.
    """
    return Metric.registry.get(name.removeprefix(VALIDATION_PREFIX), _BASE_METRIC)


def get_default_metrics(task: str | None) -> tuple[str, ...]:
    """Return the metric names for a `Task` if the config lists none."""
    return _DEFAULT_METRICS.get(task or "", ())


def format_score(name: str, value: float) -> str:
    """Format the value of a score such as "loss" or "val_accuracy". NaN stands for an undefined score."""
    return MISSING_VALUE if math.isnan(value) else get_metric(name).format_value(value)


def format_scores(scores: Mapping[str, float]) -> str:
    """Format scores on one line, as in "loss 0.0312  accuracy 99.02%"."""
    return "  ".join(f"{name} {format_score(name, value)}" for name, value in scores.items())


def get_main_score_name(names: Collection[str]) -> str | None:
    """Return the score that best summarizes a run: the metric with the leading selection role, or else the loss."""
    metrics = [metric for name, metric in Metric.registry.items() if name in names]
    if not metrics:
        return LOSS if LOSS in names else None
    metric = min(metrics, key=lambda metric: metric.selection)
    return get_selection_metric(names) if metric.selection is Selection.BY_VALUE else metric.name


def get_selection_metric(names: Collection[str]) -> str | None:
    """Return the first of the scores `names` that ranks epochs by its own value."""
    return next((name for name in names if get_metric(name).selection is Selection.BY_VALUE), None)


def to_cost(name: str, value: float) -> float:
    """Return the value of a score with its sign chosen so that lower is better. An undefined score is the worst."""
    if math.isnan(value):
        return math.inf
    return -value if get_metric(name).higher_is_better else value


def get_selection_key(scores: Mapping[str, float]) -> tuple[float, float]:
    """Return the sort key of an epoch's validation scores. The best epoch has the lowest."""
    loss = scores.get(LOSS, 0)
    name = get_selection_metric(scores)
    if name is None or any(get_metric(other).selection is Selection.BY_LOSS for other in scores):
        return 0, loss
    return to_cost(name, scores[name]), loss


def compute_scores(statistics: Statistics) -> dict[str, float]:
    """Return the reported value of the loss and of each metric that has statistics, which a `SplitMetric` lacks."""
    return {name: get_metric(name).compute_result(_as_list(means)) for name, means in statistics.items() if means != []}


class MetricAccumulator:
    """Weighted means of statistics over batches.

    Attributes:
        count: The sum of the weights, usually a number of samples or tokens.
        sums: The weighted sum of each statistic.
    """

    def __init__(self, count: float = 0.0, sums: Statistics | None = None) -> None:
        self.count = count
        self.sums: Statistics = dict(sums or {})

    def add(self, statistics: Statistics, count: float) -> None:
        """Add the means of one batch, with weight `count`."""
        self.count += count
        for name, means in statistics.items():
            if isinstance(means, list):
                totals = self.sums.get(name) or [0.0] * len(means)
                self.sums[name] = [total + mean * count for total, mean in zip(totals, means, strict=True)]
            else:
                self.sums[name] = self.sums.get(name, 0.0) + means * count

    def decay(self, factor: float) -> None:
        """Multiply the weight of all batches so far by `factor`, for an exponential moving average."""
        self.count *= factor
        for name, totals in self.sums.items():
            self.sums[name] = [total * factor for total in totals] if isinstance(totals, list) else totals * factor

    def compute_means(self) -> Statistics:
        """Return the averaged statistics, which can be added to another accumulator with weight `count`."""
        count = self.count or 1
        means: Statistics = {}
        for name, totals in self.sums.items():
            means[name] = [total / count for total in totals] if isinstance(totals, list) else totals / count
        return means

    def compute_scores(self) -> dict[str, float]:
        """Return the reported value of the loss and of each metric."""
        return compute_scores(self.compute_means())


def _as_list(means: float | list[float]) -> list[float]:
    return means if isinstance(means, list) else [means]
