"""Decimal marks, units and mixed columns, in training and with the stored schema."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlcli.errors import InputError
from tests.data.sources.tabular.helpers import (
    encode_text,
    fit_metadata,
    format_columns,
    format_feature,
    read_first_feature,
)

GERMAN_TABLE = "km;liters;y\n" + "".join(f"{n + 10}.500;{n % 5 + 4},5;{'ab'[n % 2]}\n" for n in range(30))


@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=2, max_size=8, unique=True),
    st.sampled_from([",.", ".,", " ,", "\u202f,", "'."]),
    st.sampled_from(["{}", "${}", "{} €", "CHF {}", "₹{}", "{} m²", "{}%", "{}km/h", "{} °C"]),
)
def test_numbers_formatted_by_python_are_read_back(cents, marks, template):
    cells = [template.format(f"{value / 100:,.2f}".translate(str.maketrans(",.", marks))) for value in cents]
    assert read_first_feature(format_feature(cells, ";")) == [value / 100 for value in cents]


def test_spreadsheet_notations_are_parsed():
    cells = ["$1,234.50", "(5)", "($6)", "7-", "-$8", "−9", "1e3", "１２", "12,34,567"]
    assert read_first_feature(format_feature(cells)) == [1234.5, -5, -6, -7, -8, -9, 1000, 12, 1234567]


@pytest.mark.parametrize("cells", [["5'11", "6'2"], ["12 34", "56 78"], ["1", "2", "3+"], ["1st", "2nd"], ["C1", "C2"]])
def test_codes_with_digits_are_categories(cells):
    assert fit_metadata(format_feature(cells * 6)).table_encoder.columns[0].categories == cells


@pytest.mark.parametrize("separator", "\t;|")
def test_ambiguous_decimal_mark_raises_input_error_unless_it_is_stated(separator):
    text = format_feature(["31.690", "17.594"], separator)
    with pytest.raises(InputError, match=r"line 2: '31\.690' in column 'x' may be 31\.69 or 31690.*data\.decimal"):
        fit_metadata(text)
    assert read_first_feature(text, decimal=",") == [31690, 17594]
    assert read_first_feature(text, decimal=".") == [31.69, 17.594]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,y\n31.690,a\n", 31.69),
        ('x,y\n"31,690",a\n', 31690),
        ("x\ty\n31.690\ta\n0.125\tb\n", 31.69),
        ("x\tz\ty\n31.690\t1,5\ta\n", 31690),
        ('x,z,y\n31.690,"1,5",a\n', 31690),
    ],
)
def test_separator_or_other_cells_settle_the_decimal_mark(text, expected):
    assert read_first_feature(text)[0] == expected


@pytest.mark.parametrize("text", ["km,liters\n80.000,5\n", "km\tliters\n80.000\t5,0\n", "km,liters\n80000.0,5.0\n"])
def test_stored_decimal_comma_applies_unless_the_column_shows_a_point(text):
    assert encode_text(fit_metadata(GERMAN_TABLE), text).tolist() == [[80000, 5]]


def test_stored_decimal_point_applies_to_thousands_commas():
    metadata = fit_metadata(format_feature(["1,307,319", "752,903"]))
    assert encode_text(metadata, "x;note\n52,000;\n").tolist() == [[52000]]


def test_ambiguous_cell_in_a_file_with_the_other_decimal_mark_raises_input_error():
    with pytest.raises(InputError, match=r"line 2: '80\.000' .* other columns here have another"):
        encode_text(fit_metadata(GERMAN_TABLE), "km,liters\n80.000,5.5\n")


@pytest.mark.parametrize(
    ("training_cells", "cell", "expected"),
    [
        (["10%", "90%"], "50 %", 50),
        (["10%", "90%"], "50", 50),
        (["10%", "90%"], "0", 0),
        (["10 EUR", "90 EUR"], "€50", 50),
        (["1 year", "9 years"], "5", 5),
        (["10", "90"], "$50", 50),
    ],
)
def test_cell_may_omit_or_respell_the_unit(training_cells, cell, expected):
    assert encode_text(fit_metadata(format_feature(training_cells)), f"x\n{cell}\n").tolist() == [[expected]]


@pytest.mark.parametrize(
    ("training_cells", "cell", "expected_message"),
    [
        (["10%", "90%"], "0.5", "'0.5' is ambiguous"),
        (["10%", "250%"], "1.5", "'1.5' is ambiguous"),
        (["10k", "90k"], "50000", "'50000' is ambiguous"),
        (["0.1", "0.9"], "50%", "numbers, but holds '50%'"),
        (["10 kg", "90 kg"], "500 g", "numbers in kg, but holds '500 g'"),
        (["$10", "$90"], "€50", "numbers in USD, but holds '€50'"),
        (["10", "90"], "5'11", 'holds "5\'11"'),
        (["10", "90"], "inf", "holds 'inf'"),
    ],
)
def test_cell_in_another_unit_raises_input_error(training_cells, cell, expected_message):
    with pytest.raises(InputError, match=f"line 2: .*{expected_message}"):
        encode_text(fit_metadata(format_feature(training_cells)), f"x\n{cell}\n")


@pytest.mark.parametrize("typo", ["three", "12k", "1.2.3"])
def test_typo_in_a_numeric_column_raises_input_error_with_its_line(typo):
    with pytest.raises(InputError, match=f"line 32: 'x' is a column of numbers, but holds '{typo}'"):
        fit_metadata(format_feature([*np.arange(30) / 4, typo]))


def test_repeated_placeholder_is_a_missing_value():
    metadata = fit_metadata(format_feature([*np.arange(41) / 4, *["unknown"] * 9]))
    assert encode_text(metadata, "x\n2\nunknown\nN/A\n").tolist() == [[2, 0], [5, 1], [5, 1]]


def test_column_may_have_several_placeholders():
    cells = [*range(0, 300, 3), *["unknown", "refused"] * 6]
    assert encode_text(fit_metadata(format_feature(cells)), "x\n7\nrefused\nunknown\n")[:, 1].tolist() == [0, 1, 1]
    with pytest.raises(InputError, match=r"line 114: .*'refuzed'"):
        fit_metadata(format_feature([*cells, "refuzed"]))


def test_letter_after_some_values_of_an_enumeration_is_not_a_unit():
    (column,) = fit_metadata(format_feature(["1", "1A", "2", "2A", "3"] * 6)).table_encoder.columns
    assert column.one_hot_values == ["1", "1A", "2", "2A", "3"]


def test_column_of_numbers_and_codes_is_an_identifier():
    tickets = [f"A/{n}" if n % 4 == 0 else f"{3000 + 17 * n}" for n in range(40)]
    metadata = fit_metadata(format_columns(ticket=tickets, fare=np.arange(40) / 2, y=[0, 1] * 20))
    assert metadata.table_encoder.ignored_columns == {"ticket": "identifier or free text"}
