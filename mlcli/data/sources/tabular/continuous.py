"""The column types whose features are continuous: numbers, dates and times."""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, with_config

from mlcli.data.normalization import MAX_MAGNITUDE, compute_median_and_spread
from mlcli.data.sources.tabular.columns import Column
from mlcli.data.sources.tabular.formats import MIN_VALUE_COUNT, DateFormat, NumberFormat
from mlcli.errors import InputError

if TYPE_CHECKING:
    import polars as pl

    from mlcli.data.sources.tabular.table import Table

# Periods of the cyclic date features, in days.
YEAR = 365.2425
WEEK = 7.0
DAY = 1.0

Value = Annotated[float, Field(gt=-MAX_MAGNITUDE, lt=MAX_MAGNITUDE)]
Period = Annotated[float, Field(ge=1, le=YEAR)]

logger = logging.getLogger(__name__)


@with_config(serialize_by_alias=True, validate_by_name=True)
@dataclass(frozen=True)
class ContinuousColumn(Column):
    """A column whose features are its value, a sine and a cosine for each period, and optionally a missing indicator.

    Attributes:
        median: Imputed for a missing value.
        bounds: The range of the training values with a margin. Equal if they are constant: no other is then encoded.
        has_missing_indicator: Whether a 0/1 feature marks missing values. True if a training row had one.
        placeholders: The column's own markers of a missing value, such as "unknown". The alias is the stored key.
        periods: The periods of the cyclic features.
    """

    median: Value = 0.0
    bounds: tuple[float, float] = (0.0, 0.0)
    has_missing_indicator: bool = False
    placeholders: Annotated[list[str] | None, Field(alias="placeholder")] = None
    periods: list[Period] = field(default_factory=list)

    @classmethod
    def infer_format(cls, table: Table, name: str) -> tuple[Self, pl.Series, pl.Series] | None:
        """Return an unfitted encoder, the cells with null for missing ones, and their values with null for failures.

        Return None if the column is not of this type.
        """
        raise NotImplementedError

    def choose_periods(self, values: np.ndarray) -> list[float]:
        """Return the periods of the cyclic features, given the training values that are present."""
        return []

    @classmethod
    def fit(cls, table: Table, name: str, train_rows: np.ndarray) -> Self | None:
        from mlcli.data.sources.tabular.mixed import Failures, classify_failures

        inferred = cls.infer_format(table, name)
        if inferred is None:
            return None
        column, cells, parsed_values = inferred
        failures, placeholders = classify_failures(cells, parsed_values)
        if failures is Failures.TEXT:
            return None
        column = replace(column, placeholders=placeholders or None)
        values = parsed_values.to_numpy()
        if failures is Failures.TYPOS or (np.abs(values) >= MAX_MAGNITUDE).any():
            values = column.parse_column(table)  # raises the error that names the cell

        values = values[train_rows]
        present_values = values[~np.isnan(values)]
        column = replace(column, has_missing_indicator=len(present_values) < len(values))
        if len(present_values) < min(MIN_VALUE_COUNT, len(values) / 2):  # any statistic would reveal the few cells
            return column
        median, _ = compute_median_and_spread(present_values)
        bounds = _compute_bounds(present_values)
        return replace(column, median=median, bounds=bounds, periods=column.choose_periods(present_values))

    @property
    def is_constant(self) -> bool:
        return self.bounds[0] == self.bounds[1]

    @property
    def known_values(self) -> list[str]:
        return self.placeholders or []

    @property
    def continuous_mask(self) -> list[bool]:
        return [True] + [False] * (2 * len(self.periods) + self.has_missing_indicator)

    def compute_features(self, values: np.ndarray) -> np.ndarray:
        if self.is_constant:  # the weights of a constant feature are untrained
            values = np.clip(values, *self.bounds)
        return compute_continuous_features(values, self.median, self.periods, self.has_missing_indicator)

    def warn_unusual_values(self, table: Table, values: np.ndarray) -> None:
        low, high = self.bounds
        is_outside = (values < low) | (values > high)
        if self.is_constant:
            self._warn_rows(table, is_outside, "is ignored, because the column was constant in training")
        else:
            self._warn_rows(table, is_outside, "is far outside the training range, so the prediction is unreliable")
        if not self.has_missing_indicator:
            self._warn_rows(table, np.isnan(values), "is missing, unlike in training, so the median is used")


@dataclass(frozen=True)
class NumberColumn(ContinuousColumn):
    """Numbers, in the column's own unit: 12% is 12."""

    type: Literal["number"] = "number"
    format: NumberFormat = field(default_factory=NumberFormat)

    @classmethod
    def infer_format(cls, table: Table, name: str) -> tuple[Self, pl.Series, pl.Series] | None:
        from mlcli.data.sources.tabular import numbers

        if not numbers.has_numbers(table, name):
            return None
        number_format, cells, values = numbers.infer_number_format(table, name)
        return cls(name, format=number_format), cells, values

    def parse_column(self, table: Table) -> np.ndarray:
        from mlcli.data.sources.tabular import numbers

        return numbers.parse_numbers(table, self.name, self.format, self.known_values)

    def describe_type(self) -> str:
        unit = f" in {self.format.unit}" if self.format.unit else ""
        decimal_mark = ", decimal comma" if self.format.decimal_mark == "," else ""
        placeholders = "".join(f", {placeholder!r} for missing" for placeholder in self.known_values)
        return f"number{unit}{decimal_mark}{placeholders}"


@dataclass(frozen=True)
class DateColumn(ContinuousColumn):
    """Dates or months, with an optional time, as days since 1970."""

    type: Literal["date"] = "date"
    format: DateFormat = field(default_factory=DateFormat)

    @classmethod
    def infer_format(cls, table: Table, name: str) -> tuple[Self, pl.Series, pl.Series] | None:
        from mlcli.data.sources.tabular import dates
        from mlcli.data.sources.tabular.table import nullify_missing

        if not dates.has_dates(table, name):
            return None
        cells = nullify_missing(table.get_cells(name))
        try:
            date_format = dates.infer_date_format(table, cells)
        except InputError as error:
            logger.warning("%s Until then, the column is treated as text.", error)
            return None
        return cls(name, format=date_format), cells, dates.convert_dates(cells, date_format)

    def choose_periods(self, values: np.ndarray) -> list[float]:
        if (values % 1 > 0).any():
            return [YEAR, WEEK, DAY]
        days = values[:10_000].astype(np.int64).astype("datetime64[D]")
        is_monthly = (days == days.astype("datetime64[M]")).all()
        return [YEAR] if is_monthly else [YEAR, WEEK]

    def parse_column(self, table: Table) -> np.ndarray:
        from mlcli.data.sources.tabular import dates

        return dates.parse_dates(table, self.name, self.format, self.known_values)

    def describe_type(self) -> str:
        return f"date, {self.format.order} first" if self.format.order else "date"


@dataclass(frozen=True)
class TimeColumn(ContinuousColumn):
    """Times of day or durations such as 18:30, as hours.

    Attributes:
        omits_hours: Whether a cell with two components is minutes and seconds, as 55:10 beside 1:02:30 is.
    """

    hours_per_day: ClassVar[float] = 24.0
    type: Literal["time"] = "time"
    omits_hours: Annotated[bool, Field(exclude_if=lambda omits_hours: not omits_hours)] = False

    @classmethod
    def infer_format(cls, table: Table, name: str) -> tuple[Self, pl.Series, pl.Series] | None:
        from mlcli.data.sources.tabular import dates

        if not dates.has_clock_times(table, name):
            return None
        omits_hours = dates.are_hours_omitted(table, name)
        return cls(name, omits_hours=omits_hours), *dates.convert_clock_column(table, name, omits_hours)

    def choose_periods(self, values: np.ndarray) -> list[float]:
        is_time_of_day = values.max() <= self.hours_per_day and not self.omits_hours
        return [self.hours_per_day] if is_time_of_day else []

    def parse_column(self, table: Table) -> np.ndarray:
        from mlcli.data.sources.tabular import dates

        cells, hours = dates.convert_clock_column(table, self.name, self.omits_hours, self.known_values)
        return table.require_parsed(cells, hours, "times")

    def describe_type(self) -> str:
        return "time"


def compute_continuous_features(
    values: np.ndarray, median: float, periods: list[float], has_missing_indicator: bool
) -> np.ndarray:
    """Return the features of `ContinuousColumn`, of shape (features, rows)."""
    is_missing = np.isnan(values)
    imputed = np.where(is_missing, median, values)
    features = [imputed]
    for period in periods:
        angle = 2 * np.pi * (imputed % period) / period
        for wave in (np.sin(angle), np.cos(angle)):
            # The last digits differ between CPUs and the fingerprint must not. Adding 0.0 converts -0.0 to 0.0.
            features.append(np.where(is_missing, 0, wave.round(4) + 0.0))
    if has_missing_indicator:
        features.append(is_missing)
    return np.stack(features)


def _compute_bounds(values: np.ndarray) -> tuple[float, float]:
    """Widen the range of `values` by half on each side, and round it outward so that it reveals no single value."""
    low = float(values.min())
    high = float(values.max())
    if low == high:
        return low, high
    margin = max((high - low) / 2, 1 / MAX_MAGNITUDE)
    step = 10.0 ** math.floor(math.log10(margin))
    return math.floor((low - margin) / step) * step, math.ceil((high + margin) / step) * step
