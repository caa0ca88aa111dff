"""Counting the values of a column, and matching cells to categories."""

import logging
from collections.abc import Sequence

import numpy as np
import polars as pl

from mlcli.data.sources.tabular.table import map_distinct

logger = logging.getLogger(__name__)


def count_values(cells: pl.Series) -> pl.DataFrame:
    """Return each distinct `value` and its `count`, most frequent first. 1 and 1.0 are one value."""
    counts = cells.drop_nulls().rename("value").value_counts()
    counts = counts.group_by(pl.col("value").str.replace(r"^(-?\d+)\.0+$", "${1}")).sum()
    return counts.sort(["count", "value"], descending=True)


def normalize_text(cells: pl.Series) -> pl.Series:
    """Apply NFKC, lowercase, and strip trailing dots, so that Köln, KÖLN and "köln." compare equal."""
    return cells.str.normalize("NFKC").str.to_lowercase().str.strip_chars_end(".")


def normalize_numbers(cells: pl.Series) -> pl.Series:
    """Remove the leading and trailing zeros of numbers, so that 7, 007, 7.0 and 7,0 compare equal. `true` is 1."""
    cells = cells.replace({"false": "0", "true": "1"})
    cells = cells.str.replace(r"^(-?\d+)[.,]0{1,2}$", "${1}").str.replace(r"^(-?\d+)\.0+$", "${1}")
    return cells.str.replace(r"^(-?\d+\.\d*[1-9])0+$", "${1}").str.replace(r"^0+(\d+)$", "${1}")


def match_categories(cells: pl.Series, categories: Sequence[str], ignore_case: bool, ignore_zeros: bool) -> np.ndarray:
    """Return each cell's index in `categories` as float64: NaN for an empty cell, and -1 for an unknown value.

    Args:
        cells: The column.
        categories: Distinct values.
        ignore_case: Whether cells without an exact match are compared after `normalize_text`.
        ignore_zeros: Whether they are also compared after `normalize_numbers`.
    """

    def normalize(values: pl.Series) -> pl.Series:
        return normalize_numbers(normalize_text(values)) if ignore_zeros else normalize_text(values)

    def match_normalized(values: pl.Series) -> pl.Series:
        index_by_text = {text: index for index, text in enumerate(normalize(category_series))}
        return normalize(values).replace_strict(index_by_text, default=None, return_dtype=pl.Float64)

    category_series = pl.Series(categories, dtype=pl.String)
    indices = cells.cast(pl.Enum(category_series), strict=False).to_physical().cast(pl.Float64)
    unmatched_rows = (indices.is_null() & cells.is_not_null()).arg_true()
    if ignore_case and len(unmatched_rows):
        indices = indices.scatter(unmatched_rows, map_distinct(cells[unmatched_rows], match_normalized))
    return indices.set(indices.is_null() & cells.is_not_null(), -1).to_numpy()


def warn_case_variants(column_name: str, categories: Sequence[str]) -> None:
    """Warn about the first two `categories` that are equal after `normalize_text`."""
    normalized_categories = normalize_text(pl.Series(categories, dtype=pl.String))
    first_variants: dict[str, str] = {}
    for category, normalized in zip(categories, normalized_categories, strict=True):
        first_variant = first_variants.setdefault(normalized, category)
        if first_variant != category:
            logger.warning(
                "In column %r, %r and %r are separate categories. To merge them, spell them identically.",
                column_name,
                first_variant,
                category,
            )
            return


def hash_values(cells: pl.Series) -> np.ndarray:
    """Return a 64-bit hash of each cell. Only their equality is stable across versions of Polars."""
    return cells.fill_null("").hash().to_numpy()
