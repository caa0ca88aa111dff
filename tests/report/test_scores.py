import numpy as np

from mlcli.report.scores import get_confusion_column_names


def test_column_without_a_class_is_named_only_if_it_has_counts():
    assert get_confusion_column_names([0, 1], np.array([0, 1])) == ["0", "1"]
    assert get_confusion_column_names([0, 1], np.array([0, 2, 1])) == ["0", "1", "none"]
