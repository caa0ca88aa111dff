"""The feature matrix of a table, which stores one-hot features as one index per column."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mlcli.data.sources.tabular.columns import Column


class FeatureLayout:
    """Converts parsed values to compact records, and those to features.

    A record has the fields `dense`, the features of the columns that are not one-hot, and `hot`, the index of the
    nonzero feature of each other column, or `feature_count` if it has none.
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns
        widths = [len(column.continuous_mask) for column in columns]
        self.feature_count = sum(widths)
        self._is_one_hot = np.array([column.one_hot_values is not None for column in columns])
        self._one_hot_offsets = (np.cumsum(widths) - widths)[self._is_one_hot]
        self._dense_indices = np.flatnonzero(np.repeat(~self._is_one_hot, widths))
        dense_field = ("dense", np.float64, (len(self._dense_indices),))
        hot_field = ("hot", np.min_scalar_type(self.feature_count), (len(self._one_hot_offsets),))
        self.record_dtype = np.dtype([dense_field, hot_field], align=True)

    def create_records(self, values: np.ndarray) -> np.ndarray:
        """Convert the results of `Column.parse_column`, of shape (columns, rows), to records (rows,)."""
        records = np.zeros(values.shape[1], self.record_dtype)
        features = [
            column.compute_features(column_values)
            for column, column_values in zip(self.columns, values, strict=True)
            if column.one_hot_values is None
        ]
        if features:
            records["dense"] = np.concatenate(features).T
        category_indices = values[self._is_one_hot].T
        records["hot"] = np.where(category_indices >= 0, category_indices + self._one_hot_offsets, self.feature_count)
        return records

    def expand_records(self, records: np.ndarray) -> np.ndarray:
        """Convert records (rows,) to features (rows, feature_count)."""
        if not self._is_one_hot.any():
            return records["dense"]
        features = np.zeros((len(records), self.feature_count + 1))  # the extra column absorbs the absent indices
        features[:, self._dense_indices] = records["dense"]
        features[np.arange(len(records))[:, None], records["hot"]] = 1
        return features[:, :-1]


@dataclass(frozen=True)
class CompactFeatures:
    """A read-only float64 array (rows, features) that expands its records when rows are selected."""

    records: np.ndarray
    layout: FeatureLayout

    ndim = 2
    dtype = np.dtype(np.float64)
    flags = SimpleNamespace(c_contiguous=False)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.records), self.layout.feature_count

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, rows: int | slice | np.ndarray) -> np.ndarray:
        if isinstance(rows, int | np.integer):
            return self[np.array([rows])][0]
        records = self.records[rows] if isinstance(rows, slice) else self.records.take(rows)
        return self.layout.expand_records(records)

    def __array__(self, dtype: DTypeLike | None = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def min(self) -> float:
        return float(self.records["dense"].min(initial=0))

    def max(self) -> float:
        return float(self.records["dense"].max(initial=1))
