"""Parsing dates as days since 1970-01-01, and clock times as hours."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from mlcli.data.sources.tabular.formats import DateFormat, DateOrder
from mlcli.data.sources.tabular.table import Table, map_distinct, nullify_missing
from mlcli.errors import InputError

_DATE_ORDERS: tuple[DateOrder, ...] = ("day", "month")
_CLOCK = r"^(?<hour>\d{1,4}):(?<minute>[0-5]\d)(?::(?<second>[0-6]\d(?:\.\d+)?))? ?(?<half>[ap]m)?$"
_TIME_ZONE = r" ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?)$"
_TRAILING_TIME = r"(?:t|,? +)\d{1,2}:\d\d.*$"
_MONTH_NAMES = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:length]: index + 1 for index, name in enumerate(_MONTH_NAMES) for length in (3, 4, 9)}
_MONTH_NUMBERS |= {f"q{index + 1}": 3 * index + 1 for index in range(4)}  # a quarter stands for its first month
_WEEKDAY = r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* +"

_YEAR = r"(?<year>\d{4}|\d\d)"
_FULL_YEAR = r"(?<year>\d{4})"
_MONTH = r"(?<month>\d\d?)"
_MONTH_NAME = r"(?<month>[a-z]{3,9})"
_QUARTER = "(?<month>q[1-4])"
_DAY = r"(?<day>\d\d?)"
_NO_DAY = "(?<day>)"
_GAP = "[-/., 年月]+"
_ORDERED_PATTERNS = {"day": f"{_DAY}[-/]{_MONTH}[-/]{_YEAR}", "month": f"{_MONTH}[-/]{_DAY}[-/]{_YEAR}"}
_UNAMBIGUOUS_PATTERNS = (
    rf"{_FULL_YEAR}{_GAP}(?<month>\d\d?|[a-z]{{3,9}}){_GAP}{_DAY}[日.]?",
    r"(?<year>(?:19|20)\d\d)(?<month>\d\d)(?<day>\d\d)",
    rf"{_DAY}\. ?{_MONTH}\. ?{_FULL_YEAR}",
    r"(?<day>\d\d)\.(?<month>\d\d)\.(?<year>\d\d)",  # excludes versions such as 1.2.10
    f"{_DAY}{_GAP}{_MONTH_NAME}{_GAP}{_YEAR}",
    f"{_MONTH_NAME}{_GAP}{_DAY}{_GAP}{_YEAR}",
    rf"(?<year>[12]\d{{3}})[-/年]{_MONTH}月?{_NO_DAY}",
    rf"{_MONTH}[-/](?<year>[12]\d{{3}}){_NO_DAY}",
    f"{_MONTH_NAME}{_GAP}{_FULL_YEAR}{_NO_DAY}",
    rf"{_MONTH_NAME}-(?<year>\d\d){_NO_DAY}",
    rf"(?<year>(?:19|20)\d\d)(?<month>\d\d){_NO_DAY}",
    f"{_FULL_YEAR}[- ]?{_QUARTER}{_NO_DAY}",
    f"{_QUARTER}[- ]?{_FULL_YEAR}{_NO_DAY}",
)
# A cheap test that every date passes.
_DATE_HINT = r"\d[-/年]|\d\. ?\d+\. ?\d|^(19|20)\d{4}(\d\d)?$|[a-zA-Z]{3}\W+\d\d|[qQ][1-4]"
_MIN_DATE_LENGTH = 6

# Two-digit years are assigned to the latest century in which the middle of their range is not after this year. It is
# a constant, because a run must not depend on the day on which it is trained.
_MAX_MIDDLE_YEAR = 2035
_MIN_YEAR_GAP = 10  # a shorter gap between two-digit years does not show where their range ends


def has_clock_times(table: Table, name: str) -> bool:
    """Return whether more than half of a column's distinct values are times such as 18:30 or 6:30 PM."""
    sample = table.sample_values(name)
    return 2 * sample.str.contains(f"(?i){_CLOCK}").sum() > len(sample)


def are_hours_omitted(table: Table, name: str) -> bool:
    """Return whether a column holds durations such as 55:10, whose first component exceeds that of any 1:02:30."""
    components = table.sample_values(name).str.extract_groups(_CLOCK).struct.unnest()
    first_components = components["hour"].cast(pl.Int32, strict=False).fill_null(0).to_numpy()
    has_seconds = components["second"].is_not_null().to_numpy()
    max_hour = first_components[has_seconds].max(initial=0)
    return bool(has_seconds.any() and max_hour < 24 < first_components[~has_seconds].max(initial=0))


def convert_clock_column(
    table: Table, name: str, omits_hours: bool, placeholders: Sequence[str] = ()
) -> tuple[pl.Series, pl.Series]:
    """Return a column's cells with null for missing ones, and their values in hours with null for failures."""
    cells = nullify_missing(table.get_cells(name), placeholders)
    hours = map_distinct(cells, lambda times: _convert_to_seconds(times.str.to_lowercase()) / 3600)
    if omits_hours:
        has_three_components = cells.str.count_matches(":") == 2
        hours = hours.zip_with(has_three_components, hours / 60)
    return cells, hours


def convert_dates(cells: pl.Series, date_format: DateFormat) -> pl.Series:
    """Convert cells to fractional days since 1970-01-01, ignoring time zones, with null for failures."""
    dates = _remove_times(cells)
    days = map_distinct(dates, lambda distinct_dates: _convert_calendar_dates(distinct_dates, date_format))
    if dates.equals(cells):
        return days
    times = cells.str.slice(dates.str.len_chars())
    return days + map_distinct(times, _convert_times_of_day)


def find_dates(cells: pl.Series) -> pl.Series:
    """Return whether each cell is a date, in either order."""
    has_hint = cells.str.contains(_DATE_HINT).fill_null(False)
    if not has_hint.any():
        return has_hint
    day_first, month_first = (convert_dates(cells, DateFormat(order)) for order in _DATE_ORDERS)
    return day_first.is_not_null() | month_first.is_not_null()


def has_dates(table: Table, name: str) -> bool:
    """Return whether more than half of a column's distinct values are dates."""

    def examine_sample() -> bool:
        sample = table.sample_values(name)
        if max(map(len, sample.to_list()), default=0) < _MIN_DATE_LENGTH:  # far cheaper than a regular expression
            return False
        return 2 * find_dates(sample).sum() > len(sample)

    return table.memoize(("has dates", name), examine_sample)


def infer_date_format(table: Table, cells: pl.Series) -> DateFormat:
    """Infer the order of day and month, and the century of two-digit years.

    Raises:
        InputError: If the order is ambiguous.
    """
    dates = _remove_times(cells).unique().drop_nulls()
    order = table.options.date_order or _infer_date_order(table, cells, dates)
    years = _extract_components(dates, order)["year"].drop_nulls()
    full_years = years.filter(years.str.len_bytes() == 4).cast(pl.Int32, strict=False).drop_nulls().to_numpy()
    short_years = years.filter(years.str.len_bytes() == 2).cast(pl.Int32, strict=False).drop_nulls().to_numpy()
    if len(full_years) >= len(short_years):
        middle_year = int(np.quantile(full_years, [0.02, 0.98]).mean()) if len(full_years) else _MAX_MIDDLE_YEAR
        return DateFormat(order, middle_year - 50)

    # On the circle of the years 00 to 99, the range of the column is the complement of the largest gap.
    short_years = np.unique(short_years)
    gaps = np.diff(short_years, append=short_years[0] + 100)
    if gaps.max() < _MIN_YEAR_GAP:
        return DateFormat(order, _MAX_MIDDLE_YEAR - 105)
    middle_year = int(short_years[gaps.argmax()] - (100 - gaps.max()) // 2)
    return DateFormat(order, _MAX_MIDDLE_YEAR - (_MAX_MIDDLE_YEAR - middle_year) % 100 - 50)


def parse_dates(table: Table, name: str, date_format: DateFormat, placeholders: Sequence[str] = ()) -> np.ndarray:
    """Return a column as days since 1970, with NaN for missing values.

    Raises:
        InputError: If a cell is not a date in `date_format`, or if that has no order and the cells do not show one.
    """
    cells = nullify_missing(table.get_cells(name), placeholders)
    order = date_format.order or _infer_date_order(table, cells, _remove_times(cells).unique().drop_nulls())
    days = convert_dates(cells, DateFormat(order, date_format.first_year))
    return table.require_parsed(cells, days, f"dates with the {order} first" if date_format.order else "dates")


def _infer_date_order(table: Table, cells: pl.Series, dates: pl.Series) -> DateOrder | None:
    """Return the order that converts more of the distinct `dates` of `cells`, or None if it makes no difference."""
    dates = dates.filter(~dates.str.contains(r"^\d{4}"))
    if len(dates) == 0:
        return None
    day_first, month_first = (_convert_calendar_dates(dates, DateFormat(order)) for order in _DATE_ORDERS)
    if day_first.count() != month_first.count():
        return "day" if day_first.count() > month_first.count() else "month"
    ambiguous_dates = dates.filter(day_first.ne_missing(month_first))
    if len(ambiguous_dates) == 0:
        return None
    # Monthly data has the first day of each month. Within one year, these might be the first days of January.
    for order in _DATE_ORDERS:
        days = _extract_components(dates, order)["day"].cast(pl.Int32, strict=False)
        if len(dates) > 12 and (days == 1).all():
            return order
    row = _remove_times(cells).is_in(ambiguous_dates.implode()).arg_true()[0]
    hint = "Write dates as 2024-01-31"
    if not table.options.column_names:  # the schema is not fitted yet
        hint += ", or set data.date_order"
    raise InputError(
        f"The date {cells[row]!r} in column {cells.name!r} may start with the day or the month. {hint}.",
        table.get_location(row),
    )


def _remove_times(cells: pl.Series) -> pl.Series:
    has_times = cells.str.contains(":", literal=True).any()
    return cells.str.replace(f"(?i){_TRAILING_TIME}", "") if has_times else cells


def _convert_times_of_day(times: pl.Series) -> pl.Series:
    """Convert what follows a date, such as "T18:30:00Z" or nothing, to a fraction of a day."""
    clock_times = times.str.to_lowercase().str.strip_chars_start("t, ").str.replace(_TIME_ZONE, "")
    return (_convert_to_seconds(clock_times) / 86_400).set(times == "", 0)


def _convert_to_seconds(cells: pl.Series) -> pl.Series:
    hour, minute, second = (pl.col(name).cast(pl.Float64, strict=False) for name in ("hour", "minute", "second"))
    half = pl.col("half")
    hour = pl.when(half.is_null()).then(hour).when(hour <= 12).then(hour % 12 + 12 * (half == "pm"))
    components = cells.str.extract_groups(_CLOCK).struct.unnest()
    return components.select(3600 * hour + 60 * minute + second.fill_null(0)).to_series()


def _extract_components(dates: pl.Series, order: DateOrder | None) -> pl.DataFrame:
    """Return the year, month and day of each date as text, by the first pattern that matches."""
    dates = dates.str.normalize("NFKC").str.to_lowercase().str.replace(r"(\d)(st|nd|rd|th)\b", "${1}")
    dates = dates.str.replace(_WEEKDAY, "")
    components = pl.DataFrame(schema=dict.fromkeys(("year", "month", "day"), pl.String)).clear(len(dates))
    for pattern in (_ORDERED_PATTERNS[order or "day"], *_UNAMBIGUOUS_PATTERNS):
        matches = dates.str.extract_groups(f"^{pattern}$").struct.unnest()
        components = components.select(pl.coalesce(name, matches[name]) for name in components.columns)
        if not components["year"].has_nulls():
            break
    return components


def _convert_calendar_dates(dates: pl.Series, date_format: DateFormat) -> pl.Series:
    first_year = date_format.first_year
    year = pl.col("year").cast(pl.Int32, strict=False)
    year = pl.when(pl.col("year").str.len_bytes() == 2).then(first_year + (year - first_year) % 100).otherwise(year)
    month = pl.col("month").replace({name: str(number) for name, number in _MONTH_NUMBERS.items()})
    iso_date = pl.concat_str(year.cast(pl.String).str.zfill(4), month, pl.col("day").replace("", "1"), separator="-")
    days = iso_date.str.to_date("%Y-%m-%d", strict=False).cast(pl.Float64)
    return _extract_components(dates, date_format.order).select(days).to_series()
