"""Recognizing a final row of totals."""

import logging
import math

import numpy as np

from mlcli.data.sources.tabular import dates, numbers
from mlcli.data.sources.tabular.table import Table, sample_values

_MARKERS = ("total", "totals", "grand total", "sum", "summe", "gesamt", "合计", "总计", "合計", "總計")

logger = logging.getLogger(__name__)


def drop_total_row(table: Table) -> Table:
    """Drop the last row, with a warning, if it starts with a word such as "Total" and is not a sample."""
    last_row = len(table) - 1
    if last_row == 0:
        return table
    columns = (table.get_cells(name) for name in table.column_names)
    cells = next((column for column in columns if column[last_row] is not None), None)
    if cells is None:
        return table
    first_value = cells[last_row]
    if first_value.lower().rstrip(":： ") not in _MARKERS or (cells == first_value).sum() > 1:
        return table
    if not table.options.is_format_1 and _is_sample(table, cells.name):
        return table
    logger.warning("%s: the last row begins with %r, so it is dropped.", table.get_location(last_row), first_value)
    return table.filter_rows(np.arange(len(table)) < last_row)


def _is_sample(table: Table, marker_column: str) -> bool:
    """Return whether the last row is mostly filled, has its marker in a column of text, and holds no column's sum."""
    other_values = sample_values(table.get_cells(marker_column).head(-1))
    if (numbers.find_numbers(other_values) | dates.find_dates(other_values)).all():
        return False
    empty_count = 0
    for name in table.column_names:
        cells = table.get_cells(name)
        if cells[-1] is None:
            empty_count += cells.count() > 0
        elif numbers.find_numbers(cells.tail(1)).all():
            digits, _ = numbers.split_units(cells)
            for values in (numbers.convert_digits(digits, "."), numbers.convert_digits(digits, ",")):
                addends = values.head(-1)
                if values[-1] and (addends != 0).sum() > 1 and math.isclose(addends.sum(), values[-1], rel_tol=1e-3):
                    return False
    return 2 * empty_count < len(table.column_names) - 1
