"""The base class of column types, and categories. A type recognizes a column, holds its fit, and computes features.

A run stores the fields of these classes under their names. To add a type, add its class to `roles.COLUMN_TYPES` and
to `encoder.StoredColumn`.
"""

import logging
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from mlcli.data.sources.tabular.formats import MIN_VALUE_COUNT
from mlcli.errors import InputError
from mlcli.utils.formatting import format_count

if TYPE_CHECKING:
    from mlcli.data.sources.tabular.table import Table

MAX_CATEGORIES = 100
# Categories with fewer than `MIN_VALUE_COUNT` rows are encoded only if they make up more of a column than this.
_MAX_RARE_FRACTION = 0.2

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Column:
    """The encoder of one feature column, which has the `name` in the header."""

    name: str

    @classmethod
    def fit(cls, table: Table, name: str, train_rows: np.ndarray) -> Self | None:
        """Infer the format from all rows and fit on `train_rows`. Return None if the column is not of this type."""
        raise NotImplementedError

    @property
    def one_hot_values(self) -> list[str] | None:
        """The value that each feature stands for if the features are one-hot, and otherwise None."""
        return None

    @property
    def known_values(self) -> list[str]:
        """The text that this column is known to hold, by which a reader recognizes a sample."""
        return self.one_hot_values or []

    @property
    def continuous_mask(self) -> list[bool]:
        """For each feature, whether it is an unbounded value that needs scaling."""
        return [False] * len(self.one_hot_values or ())

    def parse_column(self, table: Table) -> np.ndarray:
        """Return one float64 per row, NaN if missing. For one-hot features it is the index, or -1 if unknown."""
        raise NotImplementedError

    def compute_features(self, values: np.ndarray) -> np.ndarray:
        """Convert parsed values (rows,) to features (features, rows). Not called for one-hot features."""
        raise NotImplementedError

    def warn_unusual_values(self, table: Table, values: np.ndarray) -> None:
        """Log the parsed `values` of a table other than the training table that the model has not seen."""
        if self.one_hot_values is not None:
            self._warn_rows(table, values < 0, "is new or was rare in training, so it is encoded as an empty cell")

    @property
    def may_hold_rare_values(self) -> bool:
        """Whether a field may hold a cell that fewer than `MIN_VALUE_COUNT` training rows have."""
        return False

    def redact_categories(self, is_rare: np.ndarray) -> Self:
        """Return a copy without the categories of the features for which `is_rare` is True."""
        return self

    def describe_type(self) -> str:
        """Return the type and its format, for `init`."""
        raise NotImplementedError

    def _warn_rows(self, table: Table, is_affected: np.ndarray, predicate: str) -> None:
        if is_affected.any():
            row = int(is_affected.argmax())
            cell = (table.get_cells(self.name)[row] or "")[:100]
            location = table.get_location(row)
            row_count = format_count(int(is_affected.sum()), "row")
            logger.warning("%s: %r in column %r %s (%s).", location, cell, self.name, predicate, row_count)


@dataclass(frozen=True)
class CategoryColumn(Column):
    """Any values, one-hot encoded. All features are zero for an empty cell or a value that is not in `categories`.

    Attributes:
        categories: The most frequent values.
        has_rare_categories: Whether any has fewer than `MIN_VALUE_COUNT` training rows.
    """

    type: Literal["category"] = "category"
    categories: list[str] = field(default_factory=list)
    has_rare_categories: bool = False

    def __post_init__(self) -> None:
        require_distinct_categories(self.name, self.categories)

    @classmethod
    def fit(cls, table: Table, name: str, train_rows: np.ndarray) -> Self:
        from mlcli.data.sources.tabular import categories

        value_counts = categories.count_values(table.get_cells(name).gather(train_rows))
        counts = value_counts["count"].to_numpy()
        is_rare = (counts > 1) & (counts < MIN_VALUE_COUNT)
        keeps_rare = counts[is_rare].sum() > _MAX_RARE_FRACTION * len(train_rows)
        is_encoded = (counts >= MIN_VALUE_COUNT) | (is_rare & keeps_rare)
        if is_encoded.sum() > MAX_CATEGORIES:
            message = "Column %r has %d distinct values; only the %d most frequent are encoded."
            logger.warning(message, name, len(counts), MAX_CATEGORIES)
        category_count = min(int(is_encoded.sum()), MAX_CATEGORIES)
        values = value_counts["value"].head(category_count).to_list()
        categories.warn_case_variants(name, values)
        return cls(name, categories=sorted(values), has_rare_categories=bool(is_rare[:category_count].any()))

    @property
    def one_hot_values(self) -> list[str]:
        return self.categories

    def parse_column(self, table: Table) -> np.ndarray:
        from mlcli.data.sources.tabular.categories import match_categories

        return match_categories(table.get_cells(self.name), self.categories, ignore_case=True, ignore_zeros=True)

    @property
    def may_hold_rare_values(self) -> bool:
        return self.has_rare_categories

    def redact_categories(self, is_rare: np.ndarray) -> Self:
        return replace(self, categories=redact_values(self.categories, is_rare), has_rare_categories=False)

    def describe_type(self) -> str:
        return f"category ({len(self.categories)})"


def require_distinct_categories(name: str, categories: list[str]) -> None:
    """Validate stored categories, since they may come from a damaged file."""
    if len(set(categories)) < len(categories):
        raise InputError(f"the categories of column {name!r} must differ")


def redact_values(values: list[str], is_rare: np.ndarray) -> list[str]:
    """Replace rare values with placeholders. No cell matches those, because cells have no surrounding spaces."""
    return [f" redacted {index} " if is_rare[index] else value for index, value in enumerate(values)]
