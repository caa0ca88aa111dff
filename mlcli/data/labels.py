"""What labels are, judged by their values: classes, one-hot rows, independent binary labels or regression targets."""

from typing import Any

import numpy as np

from mlcli.data.cache import iterate_blocks
from mlcli.data.metadata import has_string_dtype


def are_discrete(labels: np.ndarray) -> bool:
    """Return whether all labels are strings, or integer values in the range of int64."""
    if has_string_dtype(labels):
        return True
    return all(
        (block == np.rint(block)).all() and np.abs(block.astype(float)).max() < 2**63
        for block in iterate_blocks(labels)
    )


def are_binary(labels: np.ndarray) -> bool:
    """Return whether every value is 0 or 1."""
    return not has_string_dtype(labels) and all(((block == 0) | (block == 1)).all() for block in iterate_blocks(labels))


def are_one_hot(labels: np.ndarray) -> bool:
    """Return whether `labels` has the shape (N, K) with K > 1, and each row is 1 in one column and otherwise 0."""
    return labels.ndim == 2 and labels.shape[1] > 1 and are_binary(labels) and bool((labels.sum(axis=1) == 1).all())


def list_classes(labels: np.ndarray) -> list[Any]:
    """Return the distinct discrete `labels` in ascending order, as Python strings or integers."""
    if not has_string_dtype(labels):
        labels = labels.astype(np.int64)
    return np.unique(labels).tolist()
