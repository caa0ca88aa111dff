import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from mlcli.training.class_scores import compute_auc, compute_class_scores, compute_regression_scores


def test_class_scores_count_predictions_without_a_class_and_have_none_for_empty_ratios():
    true_classes = np.array([0, 0, 0, 0, 1, 1])
    predicted_classes = np.array([0, 0, 0, 3, 0, 0])
    assert compute_class_scores(["a", "b", "c"], true_classes, predicted_classes) == [
        ("a", 4, 0.6, 0.75, 6 / 9),
        ("b", 2, None, 0.0, 0.0),
        ("c", 0, None, None, None),
    ]


@given(st.lists(st.tuples(st.booleans(), st.integers(-3, 3))))
def test_auc_with_ties_matches_scikit_learn(samples):
    is_positive, logits = np.array([(True, 0), (False, 1), *samples]).T
    assert compute_auc(is_positive == 1, logits) == pytest.approx(roc_auc_score(is_positive, logits))


def test_scores_of_a_constant_label_are_nan():
    assert np.isnan(compute_auc(np.ones(3, bool), np.arange(3.0)))
    assert np.isnan(compute_regression_scores(np.full(3, 0.1), np.arange(3.0))["r2"])
