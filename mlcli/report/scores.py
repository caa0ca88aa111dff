"""The columns of score tables and confusion matrices, for both the terminal and the HTML report."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mlcli.training.metrics import format_score
from mlcli.utils.formatting import MISSING_VALUE

if TYPE_CHECKING:
    import numpy as np

    from mlcli.runs.summary import RunSummary
    from mlcli.training.class_scores import LabelScores

NO_CLASS_NAME = "none"

_PERCENTAGE_SCORES = ("precision", "recall", "f1")


def format_score_columns(runs: Sequence[RunSummary]) -> dict[str, list[str]]:
    """Tabulate every score that at least one run has, as a mapping from "test loss" and so on to one cell per run."""
    scores_by_prefix = {
        "validation": [run.validation for run in runs],
        "test": [run.test for run in runs],
        "baseline": [run.baseline for run in runs],
    }
    columns = {}
    for prefix, scores_per_run in scores_by_prefix.items():
        metric_names = dict.fromkeys(name for scores in scores_per_run for name in scores)
        for name in metric_names:
            columns[f"{prefix} {name}"] = [
                format_score(name, scores[name]) if name in scores else MISSING_VALUE for scores in scores_per_run
            ]
    return columns


def format_label_cells(label: LabelScores) -> list[str]:
    """Format each score of one label, followed by its baseline in parentheses."""
    cells = []
    for name, value in label.scores.items():
        format_value = functools.partial(format_score, "accuracy" if name in _PERCENTAGE_SCORES else name)
        baseline = f" ({format_value(label.baseline[name])})" if name in label.baseline else ""
        cells.append(format_value(value) + baseline)
    return cells


def get_confusion_column_names(classes: Sequence[int | str], predicted_classes: np.ndarray) -> list[str]:
    """Return the names of the columns to display of a (C, C + 1) confusion matrix.

    The last column counts predictions of an output unit that has no class, and is displayed only if there are any.
    """
    names = [str(label) for label in classes]
    if predicted_classes.max() >= len(classes):
        names.append(NO_CLASS_NAME)
    return names
