import numpy as np
import pytest

from mlcli.report.analysis import analyze_run
from tests.cli.helpers import train_run
from tests.helpers import write_digits


@pytest.mark.parametrize("overrides", [[], ["train.loss=bce", "model.layers.head.units=1"]], ids=["softmax", "bce"])
def test_misclassifications_match_the_confusion_matrix(overrides, workspace):
    write_digits(workspace / "digits", lambda labels: (np.arange(len(labels)) % 2).astype(np.uint8))
    analysis = analyze_run(train_run("train.epochs=1", *overrides), "numpy", 1)
    assert analysis.misclassifications

    confusion = analysis.evaluation.confusion
    reconstructed = np.zeros_like(confusion)
    np.fill_diagonal(reconstructed, confusion.diagonal())
    for misclassification in analysis.misclassifications:
        reconstructed[misclassification.true_index, misclassification.predicted_index] += 1
    assert reconstructed.tolist() == confusion.tolist()
