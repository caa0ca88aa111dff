"""Parsing numbers as spreadsheets write them: with either decimal mark, thousands separators and a unit."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from mlcli.data.normalization import MAX_MAGNITUDE
from mlcli.data.sources.tabular.formats import DecimalMark, NumberFormat
from mlcli.data.sources.tabular.mixed import MAX_CODE_COUNT
from mlcli.data.sources.tabular.table import Table, nullify_missing
from mlcli.errors import InputError

_DECIMAL_MARKS: tuple[DecimalMark, ...] = (".", ",")
_CURRENCY_CODES = {"$": "USD", "US$": "USD", "€": "EUR", "£": "GBP", "₹": "INR", "Rs": "INR", "元": "¥"}
_CURRENCY = r"[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|CNY|RMB|JPY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL|MXN|Rs\.?|Rp|kr\.?"
# Only a currency may precede the digits, since other prefixes belong to codes such as C85.
_QUANTITY = (
    rf"^(?<sign>[+-]?)(?<currency>{_CURRENCY})? ?"
    r"(?<digits>[+-]?[.,]?[0-9](?:[0-9.,' ]*[0-9])?[.,]?(?:[eE][+-]?[0-9]+)?)"
    r" ?(?<unit>[\p{L}\p{Sc}%‰°][\p{L}\p{Sc}/°^.23 ]*)?$"
)
_ACCOUNTING_NEGATIVE = r"^(?:([^\d(]*)\((.+)\)([^\d)]*)|(.*\d)-)$"  # (5) or 5-
_AMBIGUOUS_DIGITS = r"^\D*[1-9]\d{0,2}[.,]\d{3}(\D.*)?$"  # 1.234
_MARK_SAMPLE_ROWS = 1000
_MARK_SAMPLE_COLUMNS = 50
_MULTIPLIERS = ("k", "K", "M", "B", "mn", "bn", "万", "亿", "‰")  # 500 beside 12k is not 500k


def split_units(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Split cells into their signed digits and their unit, which is "" if absent. Both are null for a non-number."""
    digits = cells.clone()
    units = pl.repeat("", len(cells), eager=True)
    # Only the cells that are not plain numbers go through the slow regular expressions.
    is_plain = cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).is_not_null()
    rows = (~is_plain & cells.is_not_null()).arg_true()
    if len(rows) == 0:
        return digits, units
    text = cells[rows].str.normalize("NFKC").str.replace_many({"−": "-", "’": "'"})
    parts = text.str.replace(_ACCOUNTING_NEGATIVE, "-${1}${2}${3}${4}").str.extract_groups(_QUANTITY).struct.unnest()
    unit = pl.concat_str("currency", "unit", ignore_nulls=True).str.strip_chars_end(".").replace(_CURRENCY_CODES)
    singular_unit = unit.str.replace(r"^([a-z]{3,})s$", "${1}")
    parts = parts.select(digits=pl.col("sign") + pl.col("digits"), unit=singular_unit)
    return digits.scatter(rows, parts["digits"]), units.scatter(rows, parts["unit"])


def convert_digits(digits: pl.Series, decimal_mark: DecimalMark) -> pl.Series:
    """Convert to Float64, with null for failures. The other mark, a space or an apostrophe may separate thousands."""
    thousands_mark = "," if decimal_mark == "." else "."
    separator = f"[{thousands_mark} ']"
    is_grouped = digits.str.contains(separator).fill_null(False)
    if is_grouped.any():
        # The second alternative is the Indian grouping, as in 12,34,567.
        groups = rf"[1-9]\d{{0,2}}({separator}\d{{3}})+|[1-9]\d?({separator}\d\d)+{separator}\d{{3}}"
        has_valid_groups = digits.str.contains(rf"^[+-]?({groups})(\{decimal_mark}\d*)?$").fill_null(False)
        digits = digits.set(is_grouped & ~has_valid_groups, None).str.replace_all(separator, "")
    return digits.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def find_numbers(cells: pl.Series) -> pl.Series:
    """Return whether each cell is a number, with any unit and either decimal mark."""
    is_plain = cells.cast(pl.Float64, strict=False).is_not_null()
    if is_plain.all() or not cells.str.contains(r"\d").any():
        return is_plain
    digits, _ = split_units(cells)
    return convert_digits(digits, ".").is_not_null() | convert_digits(digits, ",").is_not_null()


def has_numbers(table: Table, name: str) -> bool:
    """Return whether at least half of a column's distinct values are numbers."""
    sample = table.sample_values(name)
    return 2 * find_numbers(sample).sum() >= len(sample)


def infer_number_format(table: Table, name: str) -> tuple[NumberFormat, pl.Series, pl.Series]:
    """Return a column's format, its cells with null for missing ones, and their values with null for failures."""
    cells = table.get_cells(name)
    values = _cast_plain_numbers(table, name, NumberFormat())
    if values is not None:
        if name in table.typed_names:
            return NumberFormat(), cells, values
        return NumberFormat("." if _has_points(table, name) else _infer_table_mark(table)), cells, values

    cells = nullify_missing(cells)
    digits, units = split_units(cells)
    decimal_mark = _choose_decimal_mark(table, cells, digits)
    values = convert_digits(digits, decimal_mark or ".")
    written_units = units.filter((units != "") & values.is_not_null())
    is_typo = len(written_units) <= 1 < cells.count()
    if is_typo or _are_code_suffixes(cells, written_units):
        return NumberFormat(decimal_mark), cells, values.set(units != "", None)
    unit = str(written_units.mode().min() or "")
    max_ambiguous_value = 0.0
    if unit in _MULTIPLIERS:
        max_ambiguous_value = MAX_MAGNITUDE
    elif unit == "%":
        max_percentage = min(np.nanmax(np.abs(values.to_numpy())), MAX_MAGNITUDE)
        max_ambiguous_value = float(max(1, math.ceil(max_percentage / 100)))
    values = values.set((units != "") & (units != unit), None)
    return NumberFormat(decimal_mark, unit, max_ambiguous_value), cells, values


def _are_code_suffixes(cells: pl.Series, written_units: pl.Series) -> bool:
    """Return whether only some values of an enumeration have a letter, as in 1, 1A, 2 or in 4, 5more."""
    is_partial = len(written_units) < cells.count()
    has_letters = written_units.str.contains(r"^\p{L}+$").all() and not written_units.str.contains(_CURRENCY).any()
    return is_partial and has_letters and cells.n_unique() <= MAX_CODE_COUNT


def parse_numbers(table: Table, name: str, number_format: NumberFormat, placeholders: Sequence[str] = ()) -> np.ndarray:
    """Return a column as float64, with NaN for missing values.

    Raises:
        InputError: If a cell is not a number, has another unit, or is ambiguous.
    """
    cells = table.get_cells(name)
    values = _cast_plain_numbers(table, name, number_format)
    if values is not None:
        return table.require_parsed(cells, values, "numbers")

    cells = nullify_missing(cells, placeholders)
    digits, units = split_units(cells)
    values = convert_digits(digits, _choose_decimal_mark(table, cells, digits, number_format.decimal_mark) or ".")
    unit = number_format.unit
    if not unit:  # a currency does not change the scale of plain numbers, as long as there is only one
        currencies = units.filter(units.str.contains(f"^({_CURRENCY})$"))
        unit = currencies[0] if len(currencies) else ""
    values = values.set((units != "") & (units != unit), None)

    ambiguous_rows = ((units == "") & (values != 0) & (values.abs() <= number_format.max_ambiguous_value)).arg_true()
    if len(ambiguous_rows):
        row = ambiguous_rows[0]
        raise InputError(
            f"{cells[row]!r} is ambiguous, because column {name!r} is in {unit!r}: it may be {values[row]:g}{unit} or "
            f"the plain number {values[row]:g}. Write every value with {unit!r}.",
            table.get_location(row),
        )
    return table.require_parsed(cells, values, f"numbers in {unit}" if unit else "numbers")


def parse_format_1_numbers(table: Table, name: str) -> np.ndarray:
    """Parse a column for a run of format 1, which ignores symbols and takes 1.234 for a fraction by default."""
    cells = table.get_cells(name)
    values = cells.cast(pl.Float64, strict=False)
    is_typed = table.resolve_column_name(name) in table.typed_names
    has_decimal_point = is_typed or (table.defaults_to_point and table.options.decimal_mark != ",")
    if has_decimal_point and values.count() == cells.count():
        return table.require_parsed(cells, values, "numbers")
    cells = nullify_missing(cells)
    digits = cells.str.normalize("NFKC").str.replace_all(r"[\s$€£¥%']", "").str.replace("−", "-", literal=True)
    digits = digits.str.replace(r"^(?:\(([\d.,]+)\)|([\d.,]+)-)$", "-${1}${2}")
    defaults_to_point = table.separator != ";" and not digits.str.contains(",", literal=True).any()
    decimal_mark = _choose_decimal_mark(table, cells, digits, defaults_to_point=defaults_to_point)
    return table.require_parsed(cells, convert_digits(digits, decimal_mark or "."), "numbers")


def _cast_plain_numbers(table: Table, name: str, number_format: NumberFormat) -> pl.Series | None:
    """The fast path: return a column's values if all are plain numbers whose decimal mark, if any, is a point."""
    if number_format.max_ambiguous_value:
        return None
    cells = table.get_cells(name)
    if (cells[0] or "").isdigit():  # integers are parsed three times as fast, and need no search for a point
        integers = cells.cast(pl.Int64, strict=False)
        if integers.count() == cells.count():
            table.memoize(("has points", name), lambda: False)  # the result of `_has_points`
            return integers.cast(pl.Float64)
    values = cells.cast(pl.Float64, strict=False)
    if values.count() < cells.count():
        return None
    if table.resolve_column_name(name) in table.typed_names:
        return values
    if table.options.decimal_mark:
        return values if table.options.decimal_mark == "." else None
    return values if not _has_points(table, name) or _find_decimal_mark(cells.head(_MARK_SAMPLE_ROWS)) else None


def _has_points(table: Table, name: str) -> bool:
    def search_cells() -> bool:
        cells = table.get_cells(name)
        return "." in (cells[0] or "") or bool(cells.str.contains(".", literal=True).any())

    return table.memoize(("has points", name), search_cells)


def _infer_table_mark(table: Table) -> DecimalMark | None:
    """Return the mark to store for a column of integers, whose cells in other files may have decimals."""
    default_mark: DecimalMark | None = "." if table.defaults_to_point else None

    def find_first_mark() -> DecimalMark | None:
        return next(_iterate_decimal_marks(table, table.column_names[:_MARK_SAMPLE_COLUMNS]), default_mark)

    return table.options.decimal_mark or table.memoize("first decimal mark", find_first_mark)


def _choose_decimal_mark(
    table: Table,
    cells: pl.Series,
    digits: pl.Series,
    stored_mark: DecimalMark | None = None,
    defaults_to_point: bool = False,
) -> DecimalMark | None:
    """Return the mark that is stated, or that the column, the run, other columns or the separator show, in that order.

    Returns None only if the column's values do not depend on the mark.
    """
    if table.resolve_column_name(cells.name) in table.typed_names:
        return "."
    if table.options.decimal_mark:
        return table.options.decimal_mark
    if column_mark := _find_decimal_mark(digits):
        return column_mark

    table_marks = table.memoize("decimal marks", lambda: set(_iterate_decimal_marks(table, table.column_names)))
    if stored_mark and (not table_marks or stored_mark in table_marks):
        return stored_mark
    if not stored_mark and len(table_marks) == 1:
        return next(iter(table_marks))
    if not stored_mark and (table.defaults_to_point or defaults_to_point):
        return "."

    ambiguous_rows = digits.str.contains(_AMBIGUOUS_DIGITS).arg_true()
    if len(ambiguous_rows) == 0:
        return stored_mark
    row = ambiguous_rows[0]
    point_value, comma_value = (convert_digits(digits[row : row + 1], mark).item() for mark in _DECIMAL_MARKS)
    message = f"{cells[row]!r} in column {cells.name!r} may be {point_value:g} or {comma_value:g}."
    if stored_mark:
        message += f" The training table's decimal mark is {stored_mark!r}, but other columns here have another."
    if table.options.column_names:
        message += " Write the number without a thousands separator, and with more or fewer than three decimals."
    else:
        message += ' Set data.decimal to "." or ",".'
    raise InputError(message, table.get_location(row))


def _find_decimal_mark(digits: pl.Series) -> DecimalMark | None:
    """Return the mark that converts more of `digits` than the other one, if either does."""
    marked_digits = digits.filter(digits.str.contains("[.,]"))
    point_count, comma_count = (convert_digits(marked_digits, mark).count() for mark in _DECIMAL_MARKS)
    if point_count == comma_count:
        return None
    return "." if point_count > comma_count else ","


def _iterate_decimal_marks(table: Table, names: Sequence[str]) -> Iterator[DecimalMark]:
    """Yield the marks that the numeric columns among `names` show in their first values."""
    for name in names:
        sample = table.sample_values(name)
        has_marks = not {".", ","}.isdisjoint("".join(sample.to_list()))
        if name in table.typed_names or not has_marks or not has_numbers(table, name):
            continue
        digits, _ = split_units(sample)
        if mark := _find_decimal_mark(digits):
            yield mark
