"""A table of text cells, which every file format is read into."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import polars as pl

from mlcli.data.cache import FileCache
from mlcli.data.normalization import MAX_MAGNITUDE
from mlcli.data.sources.tabular.formats import ReadOptions, normalize_name
from mlcli.errors import InputError, Location, suggest_names

SAMPLE_ROWS = 10_000  # rows examined to infer a column's type
_MAX_SAMPLE_VALUES = 500
_MISSING_VALUE_MARKERS = {"na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "none", "?", "-", "--", "."}

ColumnLoader = Callable[[], pl.Series]  # returns a column's cells as strings, with null for empty cells


@dataclass(frozen=True)
class Table:
    """Named columns of text cells.

    Only the most recently used column of a large table is in memory, so process one column at a time.

    Attributes:
        file_cache: The cache of the file that the table was read from.
        column_loaders: A loader for each column, by name.
        line_numbers: The line of each row in the file, for messages and for the names of predictions.
        options: What the table was read with.
        separator: The cell separator of a delimited file.
        encoding: The encoding of a delimited file.
        defaults_to_point: Whether the format implies a decimal point, unless cells show a decimal comma.
        header_line: The last line of the header, or None if the format has no header.
        typed_names: The columns that the file stores as numbers. Their decimal mark is ".", whatever else is known.
        is_training_data: Whether this is the table at `data.path`, with its labels.
        row_mask: For each row that the loaders return, whether it belongs to this table. None selects all.
    """

    file_cache: FileCache
    column_loaders: dict[str, ColumnLoader]
    line_numbers: np.ndarray
    options: ReadOptions
    separator: str | None = None
    encoding: str | None = None
    defaults_to_point: bool = False
    header_line: int | None = None
    typed_names: frozenset[str] = frozenset()
    is_training_data: bool = False
    row_mask: pl.Series | None = None
    _loaded_column: dict[str, pl.Series] = field(default_factory=dict, init=False)  # has at most one entry
    _results: dict[object, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if len(self) == 0:
            raise InputError("The table has no rows. Add them below the header.", self.get_location())

    def __len__(self) -> int:
        return len(self.line_numbers)

    @property
    def column_names(self) -> list[str]:
        return list(self.column_loaders)

    @property
    def cache_key(self) -> tuple[object, ...]:
        """Everything but the file that the cells and their interpretation depend on."""
        options = self.options
        return len(self), self.encoding, options.decimal_mark, options.date_order, options.sheet, options.is_format_1

    def get_location(self, row: int | None = None) -> Location:
        """Return the location of `row` in the file, or of the file itself."""
        line_number = None if row is None else int(self.line_numbers[row])
        return Location(str(self.file_cache.path), line_number)

    def find_skipped_lines(self) -> np.ndarray:
        """Return the first line of each gap before a row, such as a blank line."""
        rows = np.flatnonzero(np.diff(self.line_numbers) > 1)
        next_lines = self.line_numbers[rows] + 1
        if len(rows) and self.separator:  # only in a delimited file may a row span lines
            for name in self.column_names:
                next_lines += self.get_cells(name).gather(rows).str.count_matches("\n").fill_null(0).to_numpy()
        skipped_lines = next_lines[next_lines < self.line_numbers[rows + 1]]
        if self.header_line is not None and self.line_numbers[0] > self.header_line + 1:
            return np.insert(skipped_lines, 0, self.header_line + 1)
        return skipped_lines

    def resolve_column_name(self, name: str) -> str:
        """Return `name` if it is a column, and otherwise its unique match after `normalize_name`."""
        if name in self.column_loaders:
            return name
        matches = [candidate for candidate in self.column_loaders if candidate.casefold() == name.casefold()]
        matches = matches or [other for other in self.column_loaders if normalize_name(other) == normalize_name(name)]
        if len(matches) != 1:
            message = f"The table has no column {name!r}. {suggest_names(name, self.column_names)}"
            raise InputError(message, self.get_location())
        return matches[0]

    def get_cells(self, name: str) -> pl.Series:
        """Return a column's cells as strings, with null for empty cells."""
        if name not in self._loaded_column:
            self._loaded_column.clear()
            load_column = self.column_loaders[self.resolve_column_name(name)]
            cells = load_column().rename(name)
            if self.row_mask is not None:
                cells = cells.filter(self.row_mask)
            self._loaded_column[name] = cells
        return self._loaded_column[name]

    def get_text_columns(self) -> Mapping[str, Sequence[str]]:
        """Return the cells of each column as they are written. A column is loaded when it is accessed."""
        return _TextColumns(self)

    def sample_values(self, name: str) -> pl.Series:
        """Return the first distinct cells of a column, without markers of missing values."""
        return self.memoize(("sample", name), lambda: sample_values(self.get_cells(name)))

    def memoize[Result](self, key: object, compute: Callable[[], Result]) -> Result:
        """Return the result of `compute`, which is called once for each `key`."""
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]

    def filter_rows(self, is_kept: np.ndarray) -> Self:
        """Return the table of the rows for which `is_kept` is True."""
        if self.row_mask is None:
            row_mask = pl.Series(is_kept)
        else:
            row_mask = self.row_mask.clone().scatter(self.row_mask.arg_true(), is_kept)
        return replace(self, row_mask=row_mask, line_numbers=self.line_numbers[is_kept])

    def require_parsed(self, cells: pl.Series, values: pl.Series, type_description: str) -> np.ndarray:
        """Return `values` as an array, or raise InputError for the first cell that is unparsed or out of range."""
        array = values.to_numpy()
        is_out_of_range = np.abs(array) >= MAX_MAGNITUDE
        if values.count() < cells.count() or is_out_of_range.any():
            is_unparsed = (values.is_null() & cells.is_not_null()).to_numpy()
            row = int(np.argmax(is_unparsed | is_out_of_range))
            hint = "Correct or clear the cell"
            if not self.options.column_names:  # the schema is not fitted yet
                hint += ", or add the column to data.categorical or data.drop"
            message = f"{cells.name!r} is a column of {type_description}, but holds {cells[row][:100]!r}. {hint}."
            raise InputError(message, self.get_location(row))
        return array


class _TextColumns(Mapping[str, Sequence[str]]):
    def __init__(self, table: Table) -> None:
        self._table = table

    def __getitem__(self, name: str) -> Sequence[str]:
        if name not in self:
            raise KeyError(name)
        return self._table.get_cells(name).fill_null("").to_list()

    def __contains__(self, name: object) -> bool:
        return name in self._table.column_loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.column_loaders)

    def __len__(self) -> int:
        return len(self._table.column_loaders)


def clean_cells(cells: pl.Expr, is_ascii: bool = False) -> pl.Expr:
    """Trim spaces and NUL padding, compose accents, and replace empty cells with null."""
    cells = cells.str.strip_chars().str.strip_chars_end("\0 ").replace("", None)
    return cells if is_ascii else cells.str.normalize("NFC")


def nullify_missing(cells: pl.Series, placeholders: Sequence[str] = ()) -> pl.Series:
    """Replace markers of a missing number or date, such as NA, and the column's own `placeholders`, with null."""
    short_cells = cells.filter(cells.str.len_bytes() <= max(map(len, _MISSING_VALUE_MARKERS))).unique()
    markers = [cell for cell in short_cells.to_list() if cell.lower() in _MISSING_VALUE_MARKERS]
    markers.extend(placeholders)
    return cells.set(cells.is_in(markers).fill_null(False), None) if markers else cells


def sample_values(cells: pl.Series) -> pl.Series:
    """Return the first distinct `cells`, without markers of missing values."""
    filled_cells = cells.drop_nulls() if cells.has_nulls() else cells
    values = _list_present_values(filled_cells.head(SAMPLE_ROWS))
    if not values and len(filled_cells) > SAMPLE_ROWS:
        values = _list_present_values(filled_cells)
    return pl.Series(values, dtype=pl.String)


def _list_present_values(cells: pl.Series) -> list[str]:
    distinct_cells = cells.unique(maintain_order=True).head(_MAX_SAMPLE_VALUES).to_list()
    return [cell for cell in distinct_cells if cell.lower() not in _MISSING_VALUE_MARKERS]


def map_distinct(cells: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Apply a slow conversion to Float64 once for each distinct cell."""
    distinct_cells = cells.unique().drop_nulls()
    return cells.replace_strict(distinct_cells, convert(distinct_cells), default=None, return_dtype=pl.Float64)
