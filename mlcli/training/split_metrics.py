"""Metrics that are computed on the host from the predictions of a whole split: `auc`, `f1`, `rmse` and `r2`.

Like `metrics`, this module imports NumPy lazily. The formulas are in `class_scores`, which `eval` shares.
"""

import collections
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from mlcli.training.metrics import Metric, MetricAccumulator, MetricBatch, Selection

if TYPE_CHECKING:
    import numpy as np

    from mlcli.data.normalization import TargetScaler
    from mlcli.training.losses import Loss


class HostBatch(NamedTuple):
    """One batch of a loss's arguments, on the host."""

    loss_input: np.ndarray  # logits for a classification loss
    target: np.ndarray
    class_count: int | None  # for cross-entropy; it excludes output units that have no class
    target_scaler: TargetScaler | None

    def pair_elements(self) -> np.ndarray:
        """Return (rows, 2, labels) targets and outputs in their original units. Images and sequences are one label."""
        import numpy as np

        target = self.target.reshape(len(self.loss_input), -1).astype(np.float64)
        output = self.loss_input.reshape(target.shape).astype(np.float64)
        if self.target_scaler:
            target = self.target_scaler.inverse_transform(target)
            output = self.target_scaler.inverse_transform(output)
        label_count = target.shape[1] if self.target.ndim <= 2 else 1
        return np.stack([target.reshape(-1, label_count), output.reshape(-1, label_count)], axis=1)

    def flatten_classes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (rows,) class indices and the (rows, units) logits of cross-entropy, without padding."""
        import numpy as np

        from mlcli.data.dataset import IGNORE_INDEX
        from mlcli.training.losses import CrossEntropy

        logits = np.moveaxis(self.loss_input, CrossEntropy.get_class_axis(self.loss_input.shape), -1)
        labels = self.target.ravel()
        is_label = labels != IGNORE_INDEX
        return labels[is_label], logits.reshape(len(labels), -1)[is_label]


class SplitMetric(Metric):
    """A metric that is not a function of batch means. It has no value for a single training step."""

    selection = Selection.BY_VALUE
    uses_output = False
    max_class_count: ClassVar[float] = math.inf

    def compute_statistics(self, batch: MetricBatch) -> list[Any]:
        return []

    def collect_samples(self, batch: HostBatch) -> np.ndarray:
        """Return the rows that `score_samples` needs from one batch."""
        return batch.pair_elements()

    def score_samples(self, samples: np.ndarray) -> float:
        """Return the reported value for the rows of all batches, or NaN. The default is the mean over the labels."""
        from mlcli.training.class_scores import average_scores

        label_scores = [self.score_label(targets, outputs) for targets, outputs in samples.T]
        return average_scores(label_scores, [self.name])[self.name]

    def score_label(self, targets: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        """Return the scores of one label by name, which include this metric."""
        raise NotImplementedError


class _ClassificationMetric(SplitMetric):
    higher_is_better = True

    def applies_to(self, loss: Loss) -> bool:
        return loss.is_classification

    def score_label(self, targets: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        from mlcli.training.class_scores import compute_binary_scores

        return compute_binary_scores(targets, outputs)


class _RegressionMetric(SplitMetric):
    def applies_to(self, loss: Loss) -> bool:
        return loss.has_elementwise_target and not loss.is_classification

    def score_label(self, targets: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        from mlcli.training.class_scores import compute_regression_scores

        return compute_regression_scores(targets, outputs)


class AreaUnderCurve(_ClassificationMetric):
    """The area under the ROC curve of two classes, or its mean over several labels."""

    name = "auc"
    max_class_count = 2

    def collect_samples(self, batch: HostBatch) -> np.ndarray:
        import numpy as np

        from mlcli.training.class_scores import compute_log_odds

        if batch.class_count is None:
            return batch.pair_elements()
        labels, logits = batch.flatten_classes()
        return np.column_stack([labels, compute_log_odds(logits)])[..., None]


class F1(_ClassificationMetric):
    """The F1 score of the second of two classes, or its mean over more classes or over several labels."""

    name = "f1"

    def collect_samples(self, batch: HostBatch) -> np.ndarray:
        """For more than two classes, return (rows, 2) true and predicted class indices."""
        import numpy as np

        if batch.class_count is None:
            return batch.pair_elements()
        labels, logits = batch.flatten_classes()
        pairs = np.column_stack([labels, logits.argmax(axis=1)]).astype(np.intp)
        return pairs if batch.class_count > 2 else (pairs == 1)[..., None]

    def score_samples(self, samples: np.ndarray) -> float:
        from mlcli.training.class_scores import compute_macro_f1

        return compute_macro_f1(*samples.T) if samples.ndim == 2 else super().score_samples(samples)


class RootMeanSquaredError(_RegressionMetric):
    """√mean((output - target)²) in the target's original units, or its mean over several targets."""

    name = "rmse"


class RSquared(_RegressionMetric):
    """1 - mean squared error / variance of the target, or its mean over several targets."""

    name = "r2"
    higher_is_better = True


class SplitAccumulator(MetricAccumulator):
    """Accumulates batch means, and also the samples of each `SplitMetric`."""

    def __init__(self) -> None:
        super().__init__()
        self._samples: dict[str, list[np.ndarray]] = collections.defaultdict(list)

    def add_samples(self, samples_by_name: Mapping[str, np.ndarray]) -> None:
        for name, samples in samples_by_name.items():
            if len(samples):
                self._samples[name].append(samples)

    def serialize(self) -> list[Any]:
        """Return the content as JSON values, for `merge_serialized` in another process."""
        samples = {name: [batch.tolist() for batch in batches] for name, batches in self._samples.items()}
        return [self.compute_means(), self.count, samples]

    def merge_serialized(self, content: list[Any]) -> None:
        import numpy as np

        means, count, samples = content
        self.add(means, count)
        for name, batches in samples.items():
            self._samples[name] += map(np.array, batches)

    def compute_scores(self) -> dict[str, float]:
        import numpy as np

        scores = super().compute_scores()
        for name in self.sums.keys() - scores.keys():
            metric = Metric.registry[name]
            assert isinstance(metric, SplitMetric)
            batches = self._samples.get(name)
            scores[name] = metric.score_samples(np.concatenate(batches)) if batches else math.nan
        return {name: scores[name] for name in self.sums}  # their order decides which one selects the best epoch
