"""Parquet, Excel and JSON Lines files, and DataFrames, against the same table as CSV."""

import datetime
import gzip
import json
import math
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

import mlcli
from mlcli.data.config import CsvSource, DataSource, detect_source_class
from mlcli.errors import InputError
from tests.data.helpers import load_classification_splits
from tests.data.sources.tabular.helpers import fit_metadata, load_all_rows

FRAME = pl.DataFrame(
    {
        "id": range(100, 130),
        "mass": [None if n == 4 else float(f"{n + 1}.25e-12") for n in range(30)],
        "ratio": [n + 1.125 for n in range(30)],
        "day": [datetime.date(2024, 1, n + 1) for n in range(30)],
        "start": [datetime.time(n % 24, 30) for n in range(30)],
        "town": ["Köln", "北京", None] * 10,
        "is_new": [True, False] * 15,
        "kind": ["007", "010"] * 15,
    }
)
WRITERS = {
    "table.parquet": ("parquet", FRAME.write_parquet),
    "table.XLSX": ("excel", FRAME.write_excel),
    "table.jsonl": ("jsonl", FRAME.write_ndjson),
    "table.jsonl.gz": ("jsonl", lambda path: Path(path).write_bytes(gzip.compress(FRAME.write_ndjson().encode()))),
    "table.csv.gz": ("csv", lambda path: Path(path).write_bytes(gzip.compress(FRAME.write_csv().encode()))),
    "table.txt": ("csv", lambda path: FRAME.write_csv(path, separator="\t")),
}


@pytest.mark.parametrize("file_name", WRITERS)
def test_file_gives_the_same_data_as_csv_in_training_and_prediction(file_name):
    source_name, write_file = WRITERS[file_name]
    write_file(file_name)
    assert detect_source_class(Path(file_name)).kind == source_name
    expected = load_all_rows(FRAME.write_csv())
    splits = load_classification_splits(source_name, file_name, test=0, validation=0)
    assert splits.metadata.classes == ["007", "010"]
    np.testing.assert_array_equal(splits.train.inputs[0], expected.train.inputs[0])

    inputs = CsvSource(path="train.csv").load_prediction_inputs(Path(file_name), expected.metadata)
    np.testing.assert_array_equal(inputs.dataset.inputs[0], expected.train.inputs[0])
    assert inputs.columns["id"][:2] == ["100", "101"]


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.select(reversed(frame.columns)),
        lambda frame: pd.DataFrame(frame.to_dict(as_series=False)).set_index("ratio"),
        lambda frame: pd.DataFrame(frame.to_dict(as_series=False)).convert_dtypes().astype({"town": "category"}),
        lambda frame: pd.DataFrame(frame.to_dict(as_series=False), dtype=object).astype({"day": "datetime64[ns]"}),
    ],
    ids=["polars", "pandas with an index", "pandas extension types", "pandas objects"],
)
def test_data_frame_is_encoded_by_column_name(convert):
    expected = load_all_rows(FRAME.write_csv())
    features = expected.metadata.table_encoder.encode_frame(convert(FRAME))
    np.testing.assert_array_equal(features, expected.train.inputs[0])


def test_typed_numbers_ignore_a_stored_decimal_comma():
    encoder = fit_metadata("x;y\n1,5;a\n2.000;b\n").table_encoder
    assert encoder.encode_frame(pl.DataFrame({"x": [1.125]})).tolist() == [[1.125]]
    assert encoder.encode_frame(pl.DataFrame({"x": ["1.125"]})).tolist() == [[1125]]


def test_sheet_is_selected_and_its_title_and_blank_rows_are_skipped():
    with xlsxwriter.Workbook("book.xlsx") as workbook:
        workbook.add_worksheet("Notes").write(0, 0, "nothing")
        sheet = workbook.add_worksheet("Data")
        for row, cells in {0: ["Sales"], 2: ["x", "y"], 3: [1.5, "a"], 5: [2.5, "b"], 6: ["Total", None]}.items():
            sheet.write_row(row, 1, cells)
    for sheet_name in ("Data", None):
        table, labels = DataSource(source="excel", path="book.xlsx", sheet=sheet_name).read_training_data(None)
        assert (table.line_numbers.tolist(), labels.tolist()) == ([4, 6], ["a", "b"])
    with pytest.raises(InputError, match="no sheet 'Date'"):
        DataSource(source="excel", path="book.xlsx", sheet="Date").read_training_data(None)


@pytest.mark.parametrize(("source", "format_name"), [("parquet", "Parquet"), ("excel", "Excel")])
def test_file_in_another_format_raises_input_error(source, format_name):
    Path("table.dat").write_text("x,y\n1,2\n")
    with pytest.raises(InputError, match=f"not a readable {format_name} file"):
        load_classification_splits(source, "table.dat")


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ('{"x": Infinity, "y": "a"}', "Infinity is not JSON"),
        ("x,y", "not a JSON object"),
        ('{"x": "two", "y": "b"}', "'two'"),
    ],
)
def test_invalid_json_line_raises_input_error_with_its_number(line, expected_message):
    Path("table.jsonl").write_text(f'{{"x": 1, "y": "a"}}\n\n{line}\n')
    with pytest.raises(InputError, match=f"line 3: .*{expected_message}"):
        load_classification_splits("jsonl", "table.jsonl", test=0, validation=0)


def test_nan_in_json_lines_is_missing_and_numeric_strings_have_a_decimal_point():
    rows = [
        {"x": math.nan if index % 2 else 1.5, "z": "1.125", "y": 'a"NaN' if index % 2 else "NaN"} for index in range(10)
    ]
    Path("table.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    splits = load_classification_splits("jsonl", "table.jsonl", test=0, validation=0)
    assert splits.metadata.classes == ["NaN", 'a"NaN']
    assert np.unique(splits.train.inputs[0], axis=0).tolist() == [[1.5, 0, 1.125], [1.5, 1, 1.125]]


def test_decimal_column_is_not_read_with_a_stored_decimal_comma():
    encoder = fit_metadata("x;y\n" + "1,5;a\n2,5;b\n" * 5).table_encoder
    assert encoder.encode_frame(pd.DataFrame({"x": [Decimal("1.125"), None]})).tolist() == [[1.125], [2]]


def test_nested_column_is_skipped_with_warning(log_records):
    Path("table.jsonl").write_text('{"tags": ["p"], "x": 1, "y": "a"}\n{"x": 2.5, "y": "b"}\n')
    assert load_classification_splits("jsonl", "table.jsonl", test=0, validation=0).train.inputs[0].tolist() == [
        [1],
        [2.5],
    ]
    assert "column 'tags' is skipped" in log_records.text


def test_custom_format_only_supplies_a_data_frame(monkeypatch):
    monkeypatch.setattr(DataSource, "registry", dict(DataSource.registry))

    class ArrowSource(mlcli.TabularSource):
        kind = "arrow"

        def read_data_frame(self, path):
            return pl.read_ipc(path)

    FRAME.write_ipc("table.arrow")
    expected = load_all_rows(FRAME.write_csv()).metadata.fingerprint
    assert load_classification_splits("arrow", "table.arrow", test=0, validation=0).metadata.fingerprint == expected
