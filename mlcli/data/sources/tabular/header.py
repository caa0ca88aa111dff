"""Finding the header among the first rows of a delimited file or a worksheet."""

import collections
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from mlcli.data.sources.tabular import dates, numbers
from mlcli.data.sources.tabular.formats import ReadOptions, normalize_name
from mlcli.data.sources.tabular.table import nullify_missing
from mlcli.errors import InputError, Location

DETECTION_ROWS = 200
INDEX_NAME = "column 1"  # of an unnamed first column
_MAX_EXAMINED_COLUMNS = 50
_MIN_YEAR = 1800
_MIN_GRID_STEPS = 4

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    """A row that is not blank."""

    last_line: int  # 1-based; a quoted cell may span lines
    cells: list[str]  # without surrounding spaces


class Header(NamedTuple):
    cells: list[str]  # one for each column; "" if it has no name
    last_line: int  # the data starts on the next line

    @property
    def names(self) -> list[str]:
        return [cell or f"column {index + 1}" for index, cell in enumerate(self.cells)]


def count_known_names(row: Row, options: ReadOptions) -> int:
    """Return how many of the training table's column names `row` holds."""
    if not options.column_names:
        return 0
    return len(set(map(normalize_name, row.cells)) & options.normalized_names)


def find_known_header(rows: Sequence[Row], options: ReadOptions) -> tuple[int, int]:
    """Return the index of the first row with the most column names of the training table, and their number."""
    best_index = 0
    best_count = 0
    for index, row in enumerate(rows):
        if len(row.cells) > best_count and (name_count := count_known_names(row, options)) > best_count:
            best_index = index
            best_count = name_count
    return best_index, best_count


def find_header(rows: Sequence[Row], width: int, path: Path, options: ReadOptions) -> Header:
    """Return the header, skipping titles and group names above it and a row of units below it.

    Args:
        rows: The first rows of the file.
        width: The most common number of cells in them.
        path: The file, for messages.
        options: Its `column_names` identify the header, if they are known.

    Raises:
        InputError: If there is no header, or it has a name twice.
    """
    index = _find_header_index(rows, width, path, options)
    row = rows[index]
    location = Location(str(path), row.last_line)
    body = rows[index + 1 :]
    header = Header(row.cells + [""] * (width - len(row.cells)), row.last_line)
    if not options.is_format_1:
        if len(row.cells) < width and any(any(data_row.cells[len(row.cells) :]) for data_row in body):
            header = _align_short_header(row, body, options)
        if count_known_names(row, options) == 0 and _is_data_row(header.cells, body):
            raise InputError("The first row holds values, not names. Add a header that names each column.", location)
        if body and _is_annotation(body[0].cells, body[1:], options):
            annotation_location = Location(str(path), body[0].last_line)
            logger.warning("%s: the row holds units or notes, so it is skipped.", annotation_location)
            header = header._replace(last_line=body[0].last_line)
    require_unique_names(header.names, location)
    return header


def require_unique_names(names: Sequence[str], location: Location) -> None:
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise InputError(f"Two columns are named {name!r}. Give each column a unique name.", location)


def _find_header_index(rows: Sequence[Row], width: int, path: Path, options: ReadOptions) -> int:
    if options.column_names and not options.is_format_1:
        index, name_count = find_known_header(rows, options)
        if name_count:
            return index

    # A title names fewer than half of the columns, whereas a header may omit only some names, such as an index's.
    used_columns = {index for row in rows for index, cell in enumerate(row.cells[:width]) if cell}
    candidates = [index for index, row in enumerate(rows) if _count_names(row) > len(used_columns) / 2]
    if not candidates:
        raise InputError("The table has no header. Start it with a row that names each column.", Location(str(path)))
    if options.is_format_1:
        return candidates[0]
    # Metadata and group names may pass that test too, but a row with more names follows them before the data.
    header_index = candidates[0]
    for index in candidates[1:10]:
        has_more_names = _count_names(rows[index]) > _count_names(rows[header_index])
        if has_more_names and _holds_names(rows[index].cells, rows[index + 1 :]):
            header_index = index
    return header_index


def _count_names(row: Row) -> int:
    return len(set(row.cells) - {""})


def _align_short_header(row: Row, body: Sequence[Row], options: ReadOptions) -> Header:
    """Name the first column if it is an index, for which R writes no cell. Other surplus cells are reported later."""
    first_cells = [data_row.cells[0] for data_row in body]
    has_one_more_cell = all(len(data_row.cells) == len(row.cells) + 1 for data_row in body)
    is_distinct = len(set(first_cells)) == len(first_cells)
    expects_index = not options.column_names or INDEX_NAME in options.column_names
    has_index = has_one_more_cell and is_distinct and expects_index and len(row.cells) > 1
    return Header(["", *row.cells] if has_index else row.cells, row.last_line)


def _find_values(cells: Sequence[str]) -> np.ndarray:
    """Return for each cell 1 if it is a number or a date, NaN if it is missing, and 0 if it is other text."""
    series = nullify_missing(pl.Series(cells, dtype=pl.String), placeholders=[""])
    is_value = numbers.find_numbers(series) | dates.find_dates(series)
    return np.where(series.is_null().to_numpy(), np.nan, is_value.to_numpy())


def _compare_with_columns(cells: Sequence[str], body: Sequence[Row]) -> np.ndarray:
    """Return `_find_values` of those `cells` that are above a column of numbers or dates."""
    width = min(len(cells), _MAX_EXAMINED_COLUMNS)
    grid = [(row + [""] * width)[:width] for row in (list(cells), *(row.cells for row in body[:10]))]
    kinds = _find_values([cell for row in grid for cell in row]).reshape(len(grid), width)
    is_value_column = (kinds[1:] == 1).sum(axis=0) > 4 * (kinds[1:] == 0).sum(axis=0)
    return kinds[0, is_value_column]


def _find_recurring_cells(cells: Sequence[str], body: Sequence[Row]) -> list[str]:
    """Return the `cells` that also occur below, in the same column of a different row."""
    other_rows = [row.cells for row in body if row.cells != cells]
    return [
        cell for index, cell in enumerate(cells) if cell and any(row[index : index + 1] == [cell] for row in other_rows)
    ]


def _holds_names(cells: Sequence[str], body: Sequence[Row]) -> bool:
    """Return whether `cells` has text above all the columns of numbers and dates, of which there must be one."""
    kinds = _compare_with_columns(cells, body)
    return bool((kinds == 0).any() and not (kinds == 1).any())


def _is_annotation(cells: Sequence[str], body: Sequence[Row], options: ReadOptions) -> bool:
    """Return whether `cells` is a row of units, as opposed to a sample with a typo or with missing values."""
    kinds = _compare_with_columns(cells, body)
    filled_cells = [cell for cell in cells if cell.strip("-")]
    if len(kinds) == 0 or (kinds == 1).any():
        return False
    if not set(filled_cells).isdisjoint([*options.known_values, *_find_recurring_cells(cells, body)]):
        return False
    text_count = (kinds == 0).sum()
    is_bracketed = all(re.fullmatch(r"[(\[].*[)\]]", cell) for cell in filled_cells)
    is_only_cell = text_count == len(filled_cells) < len(cells)
    return bool(text_count > 1 or is_bracketed or is_only_cell)


def _is_data_row(cells: Sequence[str], body: Sequence[Row]) -> bool:
    """Return whether the supposed header `cells` is a sample. Consecutive integers, years and grids are names."""
    kinds = _compare_with_columns(cells, body)
    if (kinds == 0).any():
        return False
    recurring_cells = _find_recurring_cells(cells, body)
    if not (kinds == 1).any():
        return 2 * len(recurring_cells) > len(cells)
    integers = np.array([int(cell) for cell in cells if re.fullmatch(r"[0-9]{1,4}", cell)])
    steps = np.diff(integers)
    is_numbering = len(integers) >= (kinds == 1).sum() and ((steps == 1).all() or integers.min() >= _MIN_YEAR)
    is_single_value = len(integers) == (kinds == 1).sum() == 1 and integers[0] > 1
    has_recurring_text = (_find_values(recurring_cells) == 0).any()
    is_only_grid = _is_grid(cells) and not _is_grid(body[0].cells)
    return bool(has_recurring_text or is_single_value or not (is_numbering or is_only_grid))


def _is_grid(cells: Sequence[str]) -> bool:
    """Return whether the numbers among `cells` are about evenly spaced, as the wavelengths of a spectrum are."""
    values = pl.Series(cells, dtype=pl.String).cast(pl.Float64, strict=False).to_numpy()
    steps = np.diff(values[np.isfinite(values)])
    return len(steps) >= _MIN_GRID_STEPS and steps[0] != 0 and np.allclose(steps[1:], steps[:-1], rtol=0.1, atol=0)
