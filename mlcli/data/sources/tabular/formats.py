"""How a file and its cells are written. Training infers these formats, and a run stores them."""

import functools
import unicodedata
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

DecimalMark = Literal[".", ","]
DateOrder = Literal["day", "month"]  # the first component of a date such as 01/02/2024

MIN_VALUE_COUNT = 5  # a value with fewer training rows may identify a person, and must not leave in a pack or export


@dataclass(frozen=True)
class NumberFormat:
    """The format of a column of numbers.

    Attributes:
        decimal_mark: None if nothing in the training table showed it.
        unit: The column's currency or unit, such as "EUR", "kg" or "%". A cell may omit it.
        max_ambiguous_value: A nonzero cell up to this magnitude must have the unit: 0.5 may mean 0.5% or 50%.
    """

    decimal_mark: DecimalMark | None = None
    unit: str = ""
    max_ambiguous_value: float = 0.0


@dataclass(frozen=True)
class DateFormat:
    """The format of a column of dates.

    Attributes:
        order: None if the training table had no date whose meaning depends on it.
        first_year: A two-digit year is in the 100 years that start with this one.
    """

    order: DateOrder | None = None
    first_year: Annotated[int, Field(ge=-100, le=9999)] = 1970


@dataclass(frozen=True)
class ReadOptions:
    """What is known about a table before it is read, from the config and from a stored run.

    Attributes:
        encoding: The file's encoding, if it is stated.
        legacy_encodings: Otherwise, the run's encoding unless that is a Unicode one. Empty if unknown.
        column_names: The columns of the training table, by which the header is recognized. Empty if unknown.
        known_values: The categories, classes and placeholders of the training table.
        decimal_mark: `data.decimal`.
        date_order: `data.date_order`.
        sheet: `data.sheet`.
        is_format_1: Whether rows are read as for a run of format 1, which accepts any row with too few cells.
    """

    encoding: str | None = None
    legacy_encodings: tuple[str, ...] = ()
    column_names: tuple[str, ...] = ()
    known_values: tuple[str, ...] = ()
    decimal_mark: DecimalMark | None = None
    date_order: DateOrder | None = None
    sheet: str | None = None
    is_format_1: bool = False

    @functools.cached_property
    def normalized_names(self) -> frozenset[str]:
        return frozenset(map(normalize_name, self.column_names)) - {""}


def normalize_name(name: str) -> str:
    """Fold case and remove spaces and underscores, so that SaleDate, "sale date" and sale_date compare equal."""
    return unicodedata.normalize("NFKC", name).casefold().replace(" ", "").replace("_", "")
