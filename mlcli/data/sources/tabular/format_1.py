"""The columns of runs of format 1, whose fingerprints and predictions depend on these rules.

Such a run stores no number format, so the decimal mark is inferred from each file, and symbols such as % are ignored.
"""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
from pydantic import Field, with_config

from mlcli.data.sources.tabular.columns import Column, redact_values, require_distinct_categories
from mlcli.data.sources.tabular.continuous import Period, Value, compute_continuous_features
from mlcli.data.sources.tabular.formats import DateFormat, DateOrder

if TYPE_CHECKING:
    from mlcli.data.sources.tabular.table import Table

FORMAT_1_ENCODINGS = ("cp1252", "gb18030")  # besides Unicode; the run does not store which one it read


@with_config(serialize_by_alias=True, validate_by_name=True, extra="forbid")
@dataclass(frozen=True)
class Format1Column(Column):
    """A column of categories, of dates if it has `periods`, or else of numbers.

    The aliases are the stored keys. A field's default reproduces the behavior of the runs that lack its key.

    Attributes:
        categories: The categories of a categorical column, and otherwise None.
        median: Imputed for a missing number or date.
        has_missing_indicator: Whether a 0/1 feature marks missing values.
        ignores_case: Whether an unknown value such as PARIS matches the category Paris.
        periods: The periods of a date's cyclic features, in days.
        date_order: The order of ambiguous dates, or None if the training data had none.
    """

    categories: list[str] | None = None
    median: Value = 0.0
    has_missing_indicator: Annotated[bool, Field(alias="marks_missing")] = False
    ignores_case: Annotated[bool, Field(alias="any_case")] = False
    periods: Annotated[list[Period], Field(alias="cycles")] = field(default_factory=list)
    date_order: DateOrder | None = None

    def __post_init__(self) -> None:
        require_distinct_categories(self.name, self.categories or [])

    @property
    def one_hot_values(self) -> list[str] | None:
        return self.categories

    @property
    def continuous_mask(self) -> list[bool]:
        if self.categories is not None:
            return super().continuous_mask
        return [True] + [False] * (2 * len(self.periods) + self.has_missing_indicator)

    def parse_column(self, table: Table) -> np.ndarray:
        from mlcli.data.sources.tabular import categories, dates, numbers

        if self.categories is not None:
            cells = table.get_cells(self.name)
            return categories.match_categories(cells, self.categories, self.ignores_case, ignore_zeros=False)
        if self.periods:
            return dates.parse_dates(table, self.name, DateFormat(self.date_order, first_year=1970))
        return numbers.parse_format_1_numbers(table, self.name)

    def compute_features(self, values: np.ndarray) -> np.ndarray:
        return compute_continuous_features(values, self.median, self.periods, self.has_missing_indicator)

    @property
    def may_hold_rare_values(self) -> bool:
        return bool(self.categories)

    def redact_categories(self, is_rare: np.ndarray) -> Self:
        return replace(self, categories=self.categories and redact_values(self.categories, is_rare))

    def describe_type(self) -> str:
        if self.categories is not None:
            return f"category ({len(self.categories)})"
        return "date" if self.periods else "number"
