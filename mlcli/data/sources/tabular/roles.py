"""Choosing the feature columns of a table, and leaving out row counters, identifiers and columns without values."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from mlcli.data import cache
from mlcli.data.sources.tabular import categories, dates, numbers
from mlcli.data.sources.tabular.columns import CategoryColumn, Column
from mlcli.data.sources.tabular.continuous import DateColumn, NumberColumn, TimeColumn
from mlcli.data.sources.tabular.formats import MIN_VALUE_COUNT
from mlcli.data.sources.tabular.table import SAMPLE_ROWS, Table
from mlcli.errors import InputError

# In the order in which they are tried. Dates precede numbers because of 20240131, and any column fits the last type.
COLUMN_TYPES: tuple[type[Column], ...] = (DateColumn, NumberColumn, TimeColumn, CategoryColumn)

ROW_COUNTER = "row counter"
IDENTIFIER = "identifier or free text"
EXCLUDED = "excluded by the config"
EMPTY = "no values"
UNINFORMATIVE = "constant, or no frequent value"

_IDENTIFIER_NAME = re.compile(r"(?i:^(id|index|uuid|column 1|unnamed: 0)$|[ _.-]id$|^id[ _])|[a-z]I[dD]$|编号$")
_MIN_ROW_COUNT = 20  # with fewer rows, distinct values are no evidence
_MIN_LONG_COUNTER_LENGTH = 100
_MIN_DISTINCT_FRACTION = 0.9  # of a counter's cells, since some rows may be duplicated
# Consecutive integers in these ranges are features: ages or percentages, years, and Unix times.
_MEASUREMENT_RANGES = (range(5, 101), range(1800, 2101), range(10**9, 2 * 10**9))


class ColumnSelection(NamedTuple):
    """The columns that may be features, and those of them that the config lists in `categorical` and `keep`."""

    names: Sequence[str]
    categorical_names: Collection[str]
    kept_names: Collection[str]


def fit_columns(table: Table, selection: ColumnSelection, rows: np.ndarray) -> tuple[list[Column], dict[str, str]]:
    """Return the encoders of the feature columns, fitted on `rows`, and why each other column is left out."""
    columns = []
    reasons = {}
    for name in cache.track_progress(selection.names, len(selection.names)):
        result = fit_column(table, name, selection, rows)
        if isinstance(result, str):
            reasons[name] = result
        else:
            columns.append(result)
    counter_names = [name for name, reason in reasons.items() if reason == ROW_COUNTER]
    if counter_names and not columns:  # the table is a function of this column, as with x = 1, 2, 3
        return fit_columns(table, selection._replace(kept_names=[*selection.kept_names, *counter_names]), rows)
    return columns, reasons


def fit_column(table: Table, name: str, selection: ColumnSelection, rows: np.ndarray) -> Column | str:
    """Return the encoder of a column, or the reason to leave it out."""
    is_categorical = name in selection.categorical_names
    is_forced = is_categorical or name in selection.kept_names
    if not is_categorical and len(table.sample_values(name)) == 0:
        return EMPTY
    if not is_forced and (reason := _find_index_reason(table, name)):
        return reason

    column_types = (CategoryColumn,) if is_categorical else COLUMN_TYPES
    for column_type in column_types:
        if column_type is CategoryColumn and not is_forced and _has_mostly_distinct_values(table, name):
            return IDENTIFIER
        if column := column_type.fit(table, name, rows):
            break
    assert column is not None
    if column.one_hot_values is not None and (not column.one_hot_values or table.get_cells(name).n_unique() == 1):
        return UNINFORMATIVE
    return column


def find_exclusion_reason(table: Table, name: str) -> str:
    """Return why a column that the config excludes would be left out anyway, or else `EXCLUDED`."""
    try:
        result = fit_column(table, name, ColumnSelection([name], (), ()), np.arange(len(table)))
    except InputError:
        return EXCLUDED
    return result if isinstance(result, str) else EXCLUDED


def iterate_feature_keys(table: Table, selection: ColumnSelection) -> Iterator[np.ndarray]:
    """Yield an array for each feature column that is equal for equal cells: floats for numbers, otherwise integers."""
    for name in selection.names:
        is_forced = name in selection.categorical_names or name in selection.kept_names
        if not is_forced and _find_index_reason(table, name):
            continue
        cells = table.get_cells(name)
        values = cells.cast(pl.Float64, strict=False)
        if values.count() == cells.count() and name not in selection.categorical_names:
            yield values.to_numpy()
            continue
        column = None
        if name not in selection.categorical_names and not dates.has_dates(table, name):
            column = NumberColumn.fit(table, name, np.arange(len(table)))
        if column:
            yield column.parse_column(table)
        elif is_forced or not _is_free_text(table, name):
            yield categories.hash_values(cells)


def _is_free_text(table: Table, name: str) -> bool:
    has_times = dates.has_dates(table, name) or dates.has_clock_times(table, name)
    return not has_times and _has_mostly_distinct_values(table, name)


def _find_index_reason(table: Table, name: str) -> str | None:
    """Return why a column only numbers or names the rows, if it does."""
    if _IDENTIFIER_NAME.search(name) and _holds_identifiers(table, name):
        return IDENTIFIER
    first_cells = table.get_cells(name).head(_MIN_LONG_COUNTER_LENGTH)
    if first_cells.n_unique() < _MIN_DISTINCT_FRACTION * first_cells.count() or dates.has_dates(table, name):
        return None
    cells = table.get_cells(name).drop_nulls()
    return ROW_COUNTER if 2 * len(cells) > len(table) and _is_row_counter(cells) else None


def _holds_identifiers(table: Table, name: str) -> bool:
    """Return whether the values of a column are too rare to be categories, and are neither dates nor fractions."""
    sample = table.sample_values(name)
    has_fractions = sample.str.contains(r"^-?\d+[.,]\d*[1-9]$").sum() > len(sample) / 2
    if has_fractions or dates.has_dates(table, name):
        return False
    cells = table.get_cells(name).drop_nulls()
    distinct_count = cells.n_unique()
    has_rare_values = distinct_count >= max(_MIN_ROW_COUNT, len(cells) / MIN_VALUE_COUNT)
    return has_rare_values or distinct_count == len(cells) > 1


def _has_mostly_distinct_values(table: Table, name: str) -> bool:
    cells = table.get_cells(name)
    first_cells = cells.head(SAMPLE_ROWS)
    if len(cells) < _MIN_ROW_COUNT or first_cells.n_unique() < len(first_cells) / 100:  # spares a pass over all rows
        return False
    return cells.n_unique() > len(cells) / 2


def _is_row_counter(cells: pl.Series) -> bool:
    """Return whether `cells` are distinct integers that fill their range too densely to be measurements.

    Rows may have been shuffled or filtered since they were numbered.
    """
    if len(cells) < _MIN_ROW_COUNT or _parse_integers(cells.head(_MIN_ROW_COUNT)) is None:
        return False
    values = _parse_integers(cells)
    if values is None:
        return False
    steps = np.diff(values)
    is_sorted = bool((steps > 0).all() or (steps < 0).all())
    gaps = np.abs(steps) if is_sorted else np.diff(np.unique(values))
    if len(gaps) + 1 < _MIN_DISTINCT_FRACTION * len(values) or gaps.min() > 1:  # repeated values, or a grid
        return False
    low = int(values.min())
    high = int(values.max())
    if any(low in measurements and high in measurements for measurements in _MEASUREMENT_RANGES):
        return False
    mean_gap = (high - low) / len(values)
    if mean_gap < 2:
        return True
    # Sorted measurements are as sparse as a filtered counter, but neither start near 0 nor have a large offset.
    has_counter_offset = low <= 3 * mean_gap or low > high - low
    return is_sorted and len(values) >= _MIN_LONG_COUNTER_LENGTH and mean_gap < 10 and has_counter_offset


def _parse_integers(cells: pl.Series) -> np.ndarray | None:
    """Return `cells` as float64 if all are integers, which may have thousands commas, and otherwise None."""
    values = cells.cast(pl.Float64, strict=False)
    if values.has_nulls():
        values = numbers.convert_digits(cells, ".")
    array = values.to_numpy()
    return array if np.isfinite(array).all() and (array == np.rint(array)).all() else None
