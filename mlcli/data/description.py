"""Reporting what was understood of a user's files: the sections that every source shares, and their type."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlcli.data.splits import Splits

_MAX_LISTED_CLASSES = 50


class DescriptionSection(NamedTuple):
    """A titled table of plain text, such as the type and role of each column. Rows may differ in length."""

    title: str
    rows: Sequence[Sequence[str]]


def describe_splits(splits: Splits) -> list[DescriptionSection]:
    """Return each class's sample counts if there are classes, and the size and origin of each split."""
    split_rows = []
    for name, dataset in splits.datasets.items():
        method = "" if name == "train" else splits.methods.get(name, "predefined")
        split_rows.append((name, f"{len(dataset):,} samples", method))
    sections = [DescriptionSection("Splits", split_rows)]
    if splits.metadata.classes:
        sections.insert(0, _describe_classes(splits, splits.metadata.classes))
    return sections


def _describe_classes(splits: Splits, classes: Sequence[object]) -> DescriptionSection:
    counts_by_split = {
        name: np.bincount(dataset.take_rows(dataset.arrays[-1]), minlength=len(classes))
        for name, dataset in splits.datasets.items()
    }
    total_counts = np.sum(list(counts_by_split.values()), axis=0)
    rows = []
    for index, label in enumerate(classes[:_MAX_LISTED_CLASSES]):
        split_counts = [f"{name} {counts[index]:,}" for name, counts in counts_by_split.items()]
        rows.append([str(label), f"{total_counts[index]:,}", *split_counts])
    if len(classes) > len(rows):
        rows.append([f"{len(classes) - len(rows):,} more", f"{total_counts[len(rows) :].sum():,}"])
    return DescriptionSection("Classes", rows)
