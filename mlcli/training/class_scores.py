"""Scores that are computed from the predictions of all samples: per class, per label, and the AUC.

The definitions are those of scikit-learn. A score that is undefined is None in `ClassScores`, and otherwise NaN.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class ClassScores(NamedTuple):
    """The scores of one class. A ratio is None where it would be 0 / 0."""

    label: Any
    sample_count: int
    precision: float | None
    recall: float | None
    f1: float | None


class LabelScores(NamedTuple):
    """The scores of one regression target, or of one label of a multi-label classifier. NaN is undefined.

    Attributes:
        name: The target column, or `output N`.
        scores: `mae`, `rmse` and `r2`; or `accuracy`, `precision`, `recall`, `f1` and `auc`.
        baseline: The same scores for the label's mean in the training split. Empty if that is unknown.
    """

    name: str
    scores: dict[str, float]
    baseline: dict[str, float]


def compute_class_scores(
    labels: Sequence[Any], true_classes: np.ndarray, predicted_classes: np.ndarray
) -> list[ClassScores]:
    """Compute precision, recall and F1 for each class.

    Args:
        labels: The K class labels.
        true_classes: (N,) class indices.
        predicted_classes: (N,) class indices. K or more is an output unit that has no class.
    """
    sample_counts = np.bincount(true_classes, minlength=len(labels)).tolist()
    predicted_counts = np.bincount(predicted_classes, minlength=len(labels)).tolist()
    correct_counts = np.bincount(true_classes[true_classes == predicted_classes], minlength=len(labels)).tolist()
    scores = []
    for index, label in enumerate(labels):
        precision = _divide(correct_counts[index], predicted_counts[index])
        recall = _divide(correct_counts[index], sample_counts[index])
        f1 = _divide(2 * correct_counts[index], sample_counts[index] + predicted_counts[index])
        scores.append(ClassScores(label, sample_counts[index], precision, recall, f1))
    return scores


def compute_macro_f1(true_classes: np.ndarray, predicted_classes: np.ndarray) -> float:
    """Return the mean F1 of the classes that occur in either of the (N,) arrays."""
    class_count = max(true_classes.max(), predicted_classes.max()) + 1
    scores = compute_class_scores(range(class_count), true_classes, predicted_classes)
    return float(np.mean([score.f1 for score in scores if score.f1 is not None]))


def compute_log_odds(logits: np.ndarray) -> np.ndarray:
    """Return the (N,) log-odds of class 1 against class 0. Unlike probabilities, they do not saturate into ties."""
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]


def compute_auc(is_positive: np.ndarray, logits: np.ndarray) -> float:
    """Return the area under the ROC curve: the fraction of (positive, negative) pairs in order. A tie counts half."""
    positive_logits = logits[is_positive]
    negative_logits = np.sort(logits[~is_positive])
    pair_count = len(positive_logits) * len(negative_logits)
    if pair_count == 0:
        return math.nan
    lower_count = np.searchsorted(negative_logits, positive_logits, "left").sum()
    lower_or_equal_count = np.searchsorted(negative_logits, positive_logits, "right").sum()
    return float((lower_count + lower_or_equal_count) / (2 * pair_count))


def compute_binary_scores(targets: np.ndarray, logits: np.ndarray, /) -> dict[str, float]:
    """Score one label, given its (N,) `targets` from 0 to 1."""
    is_positive = targets > 0.5
    is_predicted = logits > 0
    _, positive = compute_class_scores([0, 1], is_positive.astype(np.intp), is_predicted.astype(np.intp))
    ratios = {"precision": positive.precision, "recall": positive.recall, "f1": positive.f1}
    return {
        "accuracy": float(np.mean(is_positive == is_predicted)),
        **{name: math.nan if ratio is None else ratio for name, ratio in ratios.items()},
        "auc": compute_auc(is_positive, logits),
    }


def compute_regression_scores(targets: np.ndarray, predictions: np.ndarray, /) -> dict[str, float]:
    """Score one target, given (N,) arrays. R² = 1 - mean squared error / variance of `targets`."""
    errors = predictions - targets
    mean_squared_error = float(np.mean(errors**2))
    variance = float(np.var(targets - targets[0]))  # the shift makes it exactly 0 for a constant
    return {
        "mae": float(np.mean(np.abs(errors))),
        "rmse": math.sqrt(mean_squared_error),
        "r2": 1 - mean_squared_error / variance if variance else math.nan,
    }


def average_scores(label_scores: Sequence[dict[str, float]], names: Sequence[str]) -> dict[str, float]:
    """Return the unweighted mean of each score in `names`, over the labels for which it is defined."""
    averages = {}
    for name in names:
        values = [scores[name] for scores in label_scores if not math.isnan(scores[name])]
        averages[name] = sum(values) / len(values) if values else math.nan
    return averages


def _divide(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None
