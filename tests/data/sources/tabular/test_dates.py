"""Date formats, the order of day and month, centuries, and times of day."""

import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlcli.errors import InputError
from tests.data.sources.tabular.helpers import encode_text, fit_metadata, format_feature, read_first_feature

DATE_FORMATS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%m-%d-%y", "%d.%m.%Y", "%d.%m.%y", "%d-%b-%y"),
    *("%B %d, %Y", "%d %b %Y", "%Y年%m月%d日", "%Y-%m-%dT%H:%M:%S.000+08:00", "%m/%d/%Y %I:%M %p", "%Y-%m-%d %H:%MZ"),
]


def count_days(*dates):
    return (np.array(dates, "datetime64[s]").astype(float) / 86_400).tolist()


@pytest.mark.parametrize("date_format", DATE_FORMATS)
def test_dates_formatted_by_python_are_read_back(date_format):
    start = datetime.datetime(2024, 3, 25, 0, 30)
    cells = [(start + datetime.timedelta(days=41 * n, hours=n)).strftime(date_format) for n in range(24)]
    expected = [datetime.datetime.strptime(cell, date_format).replace(tzinfo=None) for cell in cells]
    assert read_first_feature(format_feature(cells)) == pytest.approx(count_days(*expected), rel=1e-12)


@pytest.mark.parametrize("cells", [["2024-01", "2024-02"], ["01/2024", "02/2024"], ["Jan 2024", "February 2024"]])
def test_months_are_dates(cells):
    assert read_first_feature(format_feature(cells)) == count_days("2024-01-01", "2024-02-01")


@pytest.mark.parametrize(
    "template",
    [
        "{0:%b-%y}",
        "{0:%Y%m}",
        "{0.month}/1/{0.year}",
        "1/{0.month}/{0.year}",
        "{0:%A, %B %d, %Y}",
        "{0.year}Q{1}",
        "Q{1} {0.year}",
    ],
)
def test_first_days_of_quarters_are_read_back(template):
    days = [datetime.date(2010 + index // 4, 3 * (index % 4) + 1, 1) for index in range(24)]
    cells = [template.format(day, day.month // 3 + 1) for day in days]
    assert sorted(read_first_feature(format_feature(cells))) == [(day - datetime.date(1970, 1, 1)).days for day in days]


def test_durations_may_omit_the_hours():
    metadata = fit_metadata(format_feature(["45:00", "59:30", "1:02:00", "1:30:00"] * 3))
    assert encode_text(metadata, "x\n15:00\n1:15:00\n").tolist() == [[0.25], [1.25]]


def test_times_of_day_are_hours_with_a_daily_cycle():
    metadata = fit_metadata(format_feature(["06:00", "22:30:00"]))
    assert encode_text(metadata, "x\n6:00 AM\n6:00 pm\n").tolist() == [[6, 1, 0], [18, -1, 0]]


@given(st.integers(1940, 2010), st.integers(1, 50), st.sampled_from(["%m/%d/%y", "%Y-%m-%d"]))
def test_both_spellings_of_a_year_in_the_training_range_agree(first_year, year_count, training_format):
    dates = [datetime.date(year, 6, 15) for year in range(first_year, first_year + year_count + 1)]
    metadata = fit_metadata(format_feature([date.strftime(training_format) for date in dates]))
    cells = [date.strftime(date_format) for date_format in ("%m/%d/%y", "%Y-%m-%d") for date in dates]
    assert encode_text(metadata, format_feature(cells))[:, 0].tolist() == count_days(*dates, *dates)


@pytest.mark.parametrize(("training_cell", "expected"), [("25/03/2024", "2024-02-01"), ("03/25/2024", "2024-01-02")])
def test_stored_date_order_is_applied(training_cell, expected):
    metadata = fit_metadata(format_feature([training_cell, "01/01/2024"]))
    assert encode_text(metadata, "x\n01/02/2024\n")[:, 0].tolist() == count_days(expected)


@pytest.mark.parametrize(
    ("training_cell", "cell", "expected_message"),
    [("2024-03-25", "01/02/2024", "day or the month"), ("25/03/2024", "03/25/2024", "with the day first")],
)
def test_date_that_the_stored_order_cannot_read_raises_input_error(training_cell, cell, expected_message):
    with pytest.raises(InputError, match=expected_message):
        encode_text(fit_metadata(format_feature([training_cell, "2024-01-01"])), f"x\n{cell}\n")


def test_ambiguous_dates_are_categories_unless_the_order_is_stated(log_records):
    text = format_feature(["1/2/2024", "3/4/2024"] * 6)
    assert fit_metadata(text).table_encoder.columns[0].categories == ["1/2/2024", "3/4/2024"]
    assert "data.date_order" in log_records.text
    assert read_first_feature(text, date_order="day")[:2] == count_days("2024-02-01", "2024-04-03")


def test_version_numbers_are_categories_without_warning(log_records):
    metadata = fit_metadata(format_feature(["1.2.10", "1.3.11"] * 6))
    assert metadata.table_encoder.columns[0].categories == ["1.2.10", "1.3.11"]
    assert not log_records.text


def test_invalid_date_raises_input_error_with_its_line():
    with pytest.raises(InputError, match="line 30: 'x' is a column of dates, but holds '2023-02-29'"):
        fit_metadata(format_feature([f"2023-02-{day:02}" for day in range(1, 30)]))
