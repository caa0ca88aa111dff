"""Reading the label columns of a table, as numbers or as classes that stay as they are written."""

import logging
from collections.abc import Sequence

import numpy as np
import polars as pl

from mlcli.data.sources.tabular import categories, numbers
from mlcli.data.sources.tabular.formats import NumberFormat
from mlcli.data.sources.tabular.mixed import MAX_CODE_COUNT, Failures, classify_failures
from mlcli.data.sources.tabular.table import Table, nullify_missing
from mlcli.errors import InputError
from mlcli.utils.formatting import format_count

_MAX_LABEL_LENGTH = 500  # in a NumPy string array, every element takes the space of the longest
_CODE = r"^[+-]?(0\d+|\d{16,})$"  # an integer that float64 would change: with a leading zero, or beyond 2^53

logger = logging.getLogger(__name__)


def infer_label_formats(table: Table, names: Sequence[str], is_regression: bool) -> list[NumberFormat]:
    """Return the format of each label column, or an empty list if the only one holds classes as text."""
    if len(names) > 1:
        return [numbers.infer_number_format(table, name)[0] for name in names]
    (name,) = names
    if not numbers.has_numbers(table, name):
        return []
    number_format, cells, values = numbers.infer_number_format(table, name)
    if is_regression:
        return [number_format]
    failures, _ = classify_failures(cells, values)
    distinct_cells = cells.unique()
    if number_format.unit and len(distinct_cells) <= MAX_CODE_COUNT:
        return []
    has_codes = failures is Failures.NONE and distinct_cells.str.contains(_CODE).any()
    has_repeated_values = len(distinct_cells) <= max(MAX_CODE_COUNT, len(table) / 2)
    if (failures is Failures.TEXT or has_codes) and has_repeated_values:
        return []
    return [number_format]


def parse_numeric_labels(table: Table, names: Sequence[str], formats: Sequence[NumberFormat] | None) -> np.ndarray:
    """Return (N,) for one column, and (N, len(names)) for several. `formats` is None for a run of format 1."""
    if formats is None:
        columns = [numbers.parse_format_1_numbers(table, name) for name in names]
    else:
        columns = [numbers.parse_numbers(table, *column) for column in zip(names, formats, strict=True)]
    return columns[0] if len(names) == 1 else np.column_stack(columns)


def parse_string_labels(table: Table, name: str, class_names: Sequence[str] = ()) -> np.ndarray:
    """Return a column as strings. A cell that differs from one of `class_names` only in case is that class."""
    cells = table.get_cells(name)
    overlong_rows = (cells.str.len_chars() > _MAX_LABEL_LENGTH).arg_true()
    if len(overlong_rows):
        raise InputError(
            f"A label in column {name!r} may have at most {_MAX_LABEL_LENGTH} characters. "
            "Check data.label and the file's quotation marks.",
            table.get_location(overlong_rows[0]),
        )
    classes = cells.unique(maintain_order=True).to_list()
    categories.warn_case_variants(name, classes)
    class_indices = categories.match_categories(cells, classes, ignore_case=False, ignore_zeros=False)
    matches = categories.match_categories(pl.Series(classes), class_names, ignore_case=True, ignore_zeros=False)
    for index in np.flatnonzero(matches >= 0):
        classes[index] = class_names[int(matches[index])]
    return np.array(classes)[class_indices.astype(np.intp)]


def drop_unlabeled_rows(table: Table, names: Sequence[str], class_names: Sequence[str]) -> Table:
    """Return the rows that have a value in every label column, with a warning if any is dropped.

    In a numeric column, markers such as "none" count as missing, unless they are among `class_names`.
    """
    is_labeled = np.ones(len(table), bool)
    for name in names:
        cells = table.get_cells(name)
        has_value = cells.is_not_null()
        if numbers.has_numbers(table, name):
            has_value &= nullify_missing(cells).is_not_null() | cells.is_in(list(class_names))
        is_labeled &= has_value.to_numpy()
    if is_labeled.all():
        return table
    if not is_labeled.any():
        raise InputError(f"No row has a value for {', '.join(names)}. Check data.label.", table.get_location())
    first_location = table.get_location(int(is_labeled.argmin()))
    row_count = format_count(int((~is_labeled).sum()), "row")
    logger.warning("%s: rows without a label are dropped (%s).", first_location, row_count)
    return table.filter_rows(is_labeled)
