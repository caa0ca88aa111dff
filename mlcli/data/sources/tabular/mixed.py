"""Deciding what a column is when only some of its cells parse as numbers, dates or times."""

import enum

import polars as pl

from mlcli.data.sources.tabular.formats import MIN_VALUE_COUNT

MAX_CODE_COUNT = 20  # a column with at most this many distinct values may be an enumeration, such as 1, 2, 3+
_MAX_TYPO_FRACTION = 0.02
_MAX_PLACEHOLDER_COUNT = 3


class Failures(enum.Enum):
    """What the cells are that do not parse."""

    NONE = enum.auto()
    TYPOS = enum.auto()  # a few, which the user must correct
    PLACEHOLDERS = enum.auto()  # a few repeated values, such as "unknown", that stand for a missing one
    TEXT = enum.auto()  # regular values of a column of text


def classify_failures(cells: pl.Series, values: pl.Series) -> tuple[Failures, list[str]]:
    """Classify the non-null `cells` whose `values` are null, and return the placeholders among them."""
    if values.count() == cells.count():
        return Failures.NONE, []
    failed_cells = cells.filter(values.is_null()).drop_nulls()
    counts = failed_cells.rename("value").value_counts()
    if len(counts) < len(failed_cells) and cells.n_unique() <= MAX_CODE_COUNT:
        return Failures.TEXT, []
    is_frequent = counts["count"] >= MIN_VALUE_COUNT
    placeholders = sorted(counts["value"].filter(is_frequent))
    typo_count = int(counts["count"].filter(~is_frequent).sum())
    if len(placeholders) > _MAX_PLACEHOLDER_COUNT or typo_count > max(1, _MAX_TYPO_FRACTION * cells.count()):
        return Failures.TEXT, []
    return Failures.TYPOS if typo_count else Failures.PLACEHOLDERS, placeholders
