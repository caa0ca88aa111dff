"""Evaluating a run on labeled data."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlcli.data.config import detect_source_class
from mlcli.data.dataset import Dataset, require_finite
from mlcli.data.metadata import ClassLabels
from mlcli.data.splits import SPLIT_NAMES
from mlcli.errors import InputError, suggest_names
from mlcli.model import Model
from mlcli.training import class_scores as scoring
from mlcli.training.class_scores import ClassScores, LabelScores
from mlcli.training.objective import LossTerm
from mlcli.workflows.baseline import fit_label_means, score_baseline
from mlcli.workflows.load import LoadedRun, open_run, require_single_batched_input
from mlcli.workflows.outputs import convert_outputs, find_label_term, name_outputs


@dataclass(frozen=True)
class ClassifiedSamples:
    """A classifier's result for each sample, as (N,) arrays."""

    true_classes: np.ndarray
    predicted_classes: np.ndarray  # the number of classes stands for any output unit that has no class
    true_probabilities: np.ndarray  # of the true class
    predicted_probabilities: np.ndarray  # of the predicted class
    compute_probabilities: Callable[[], np.ndarray]  # another pass, for those of all classes


@dataclass(frozen=True)
class Evaluation:
    """The result of evaluating a model on one dataset.

    Attributes:
        split: The name of the split, or the path of the data.
        sample_count: The number of samples.
        scores: The loss and the run's metrics, by name.
        baseline: `scores` and `additional_scores` for a model that always predicts the training split's most frequent
            class, or its mean. Empty if the run has no such statistic, as after an import.
        additional_scores: `auc` for two classes and for a multi-label classifier; `rmse` and `r2` for a regression.
            Each is the mean over the labels, and NaN if it is undefined.
        label_scores: The scores of each regression target, or of each label of a multi-label classifier.
        classes: The class labels, or None if the model is not a classifier.
    """

    split: str
    sample_count: int
    scores: dict[str, float]
    baseline: dict[str, float]
    additional_scores: dict[str, float] = field(default_factory=dict)
    label_scores: list[LabelScores] = field(default_factory=list)
    classes: ClassLabels | None = None
    samples: ClassifiedSamples | None = field(default=None, repr=False)

    @property
    def class_scores(self) -> list[ClassScores]:
        """The precision, recall and F1 of each class. Empty if the model is not a classifier."""
        if self.classes is None or self.samples is None:
            return []
        return scoring.compute_class_scores(self.classes, self.samples.true_classes, self.samples.predicted_classes)

    @functools.cached_property
    def confusion(self) -> np.ndarray | None:
        """For a classifier, counts of shape (classes, classes + 1), indexed by [true, predicted].

        The last column counts predictions of surplus output units, which have no class. It is built on first access.
        """
        if self.classes is None or self.samples is None:
            return None
        confusion = np.zeros((len(self.classes), len(self.classes) + 1), np.int64)
        np.add.at(confusion, (self.samples.true_classes, self.samples.predicted_classes), 1)
        return confusion

    @functools.cached_property
    def probabilities(self) -> np.ndarray | None:
        """For a classifier, the probabilities (samples, output units). They are computed on first access."""
        return None if self.samples is None else self.samples.compute_probabilities()


def evaluate(
    run: str | Path,
    split: str = "test",
    *,
    data: str | Path | None = None,
    checkpoint: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Evaluation:
    """Evaluate a run on one of its splits, or on other labeled data.

    Args:
        run: The run directory, or a checkpoint file in it.
        split: "train", "validation" (or "val") or "test". A run without a test split uses its validation split.
        data: A file or directory in the format of the training data, to evaluate instead of the run's own data.
        checkpoint: "best" or "last". The default is the best.
        device: The backend to compute on.
        threads: The number of CPU threads, or None for the default.

    Raises:
        InputError: If the run or the data is invalid, or the training data has changed.
    """
    if split == "val":
        split = "validation"
    if split not in SPLIT_NAMES:
        raise InputError(f"Unknown split '{split}'. {suggest_names(split, SPLIT_NAMES)}")
    loaded_run = open_run(Path(run), checkpoint, device, threads)
    model, config, metadata = loaded_run
    require_single_batched_input(config)
    source = config.require_data()
    if data is None:
        if split == "test":
            split = metadata.held_out_split or split
        return evaluate_model(model, loaded_run.load_split(split), split, find_label_means(loaded_run))

    data_path = Path(data)
    # A named dataset is not downloaded just for the baseline.
    label_means = find_label_means(loaded_run, may_read_data=source.path is not None)
    if metadata.is_imported and data_path.exists():  # an imported run has no data format of its own
        source = detect_source_class(data_path).from_mapping({"path": data_path})
    return evaluate_model(model, source.load_evaluation_data(data_path, metadata, split), str(data), label_means)


def find_label_means(run: LoadedRun, may_read_data: bool = True) -> list[float] | None:
    """Return the baseline's prediction. If the run has none stored, fit it if the training split can be read."""
    label_means = run.label_means
    if label_means is None and may_read_data and find_label_term(run.model):
        with contextlib.suppress(InputError, OSError):
            label_means = fit_label_means(run.model, run.load_split("train"))
    return label_means


def evaluate_model(
    model: Model, dataset: Dataset, split: str, label_means: Sequence[float] | None = None
) -> Evaluation:
    """Evaluate `model` on `dataset` in one pass, beside the baseline that predicts `label_means`."""
    require_finite(dataset)
    term = find_label_term(model)
    labels = dataset.labels
    if term and labels is not None and term.loss.is_classification and model.classes:
        evaluation = _evaluate_classes(model, term, dataset, split)
    elif term and labels is not None and term.loss.has_elementwise_target and labels.ndim <= 2:
        evaluation = _evaluate_labels(model, term, dataset, split, label_means)
    else:
        evaluation = Evaluation(split, len(dataset), model.evaluate(dataset), {})

    def omit_metrics(scores: dict[str, float]) -> dict[str, float]:
        """A metric of the run takes precedence over an additional score of the same name."""
        return {name: value for name, value in scores.items() if name not in evaluation.scores}

    baseline = score_baseline(model, dataset, label_means)
    if baseline:
        baseline |= omit_metrics(evaluation.baseline)
    return replace(evaluation, baseline=baseline, additional_scores=omit_metrics(evaluation.additional_scores))


def _score_and_collect(
    model: Model, term: LossTerm, dataset: Dataset, reduce_batch: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> tuple[dict[str, float], np.ndarray]:
    """Return the scores, and the rows of `reduce_batch(outputs, targets)` for all batches, in sample order."""
    batches = model.trainer.get_evaluation_batches(dataset)
    results: list[np.ndarray] = []

    def collect_batch(values: Any) -> None:
        outputs = model.ops.to_numpy(values[term.loss_input])
        results.append(reduce_batch(outputs.reshape(len(outputs), -1), model.ops.to_numpy(values[term.target])))

    scores = model.trainer.accumulate_metrics(dataset, batches, collect_batch).compute_scores()
    sample_indices = np.arange(len(dataset))
    batch_order = np.concatenate([sample_indices[batch] for batch in batches])  # sequences are bucketed by length
    return scores, np.concatenate(results)[np.argsort(batch_order)]


def _evaluate_classes(model: Model, term: LossTerm, dataset: Dataset, split: str) -> Evaluation:
    """Keep five numbers per sample, so that memory does not grow as samples × classes."""
    classes = model.classes or []

    def reduce_batch(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        probabilities = convert_outputs(model, term, logits)
        true_classes = targets.ravel().astype(np.intp)
        predicted_classes = np.minimum(probabilities.argmax(axis=1), len(classes))
        true_probabilities = probabilities[np.arange(len(logits)), true_classes]
        log_odds = scoring.compute_log_odds(logits)
        top_probabilities = probabilities.max(axis=1)
        return np.column_stack([true_classes, predicted_classes, true_probabilities, top_probabilities, log_odds])

    def compute_probabilities() -> np.ndarray:
        return _score_and_collect(model, term, dataset, lambda logits, _: convert_outputs(model, term, logits))[1]

    scores, rows = _score_and_collect(model, term, dataset, reduce_batch)
    true_classes, predicted_classes = rows[:, :2].T.astype(np.intp)
    true_probabilities, predicted_probabilities, log_odds = rows[:, 2:].T
    samples = ClassifiedSamples(
        true_classes, predicted_classes, true_probabilities, predicted_probabilities, compute_probabilities
    )
    additional_scores = {}
    baseline = {}
    if len(classes) == 2:
        additional_scores["auc"] = scoring.compute_auc(true_classes == 1, log_odds)
        baseline["auc"] = scoring.compute_auc(true_classes == 1, np.zeros(len(dataset)))
    return Evaluation(split, len(dataset), scores, baseline, additional_scores, classes=classes, samples=samples)


def _evaluate_labels(
    model: Model, term: LossTerm, dataset: Dataset, split: str, label_means: Sequence[float] | None
) -> Evaluation:
    """Score each regression target, or each label of a multi-label classifier."""
    assert dataset.labels is not None
    scores, outputs = _score_and_collect(model, term, dataset, lambda outputs, _: outputs)
    targets = dataset.take_rows(dataset.labels).reshape(outputs.shape).astype(np.float64)
    score_label = scoring.compute_binary_scores
    averaged_names = ["auc"]
    threshold = 0.5  # a mean above it stands for a positive logit
    if not term.loss.is_classification:
        outputs = convert_outputs(model, term, outputs)
        score_label = scoring.compute_regression_scores
        averaged_names = ["rmse", "r2"]
        threshold = 0.0

    if label_means is None or len(label_means) != outputs.shape[1]:
        label_means = []
    label_scores = []
    for index, name in enumerate(name_outputs(model, outputs.shape[1])):
        label_baseline = {}
        if label_means:
            label_baseline = score_label(targets[:, index], np.full(len(dataset), label_means[index] - threshold))
        label_scores.append(LabelScores(name, score_label(targets[:, index], outputs[:, index]), label_baseline))
    additional_scores = scoring.average_scores([label.scores for label in label_scores], averaged_names)
    baseline = scoring.average_scores([label.baseline for label in label_scores], averaged_names) if label_means else {}
    return Evaluation(split, len(dataset), scores, baseline, additional_scores, label_scores)
