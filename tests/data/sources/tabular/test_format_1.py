"""Runs of format 1 keep the rules of the release that wrote them."""

from pathlib import Path

import numpy as np
import pytest

from mlcli.data.config import CsvSource
from tests.data.sources.tabular.helpers import METADATA_ADAPTER, encode_text


def create_metadata(columns, feature_count, classes=None, **table_keys):
    scaler = {"pixels": False, "mean": [0.0], "std": [1.0]}
    table = {"columns": columns, "labels": ["y"], **table_keys}
    stored = {"input": [feature_count], "label": [], "classes": classes, "preprocessing": scaler, "table": table}
    return METADATA_ADAPTER.validate_python(stored | {"fingerprint": "0"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('x,y\n"$1,234.50",a\n(5),a\n5-,a\n12%,a\n0.5,a\n5\'11,a\nn/a,a\n', [1234.5, -5, -5, 12, 0.5, 511, 7]),
        ("x\ty\n31.690\ta\n", [31.69]),
        ("x;y\n31.690;1,5\n", [31690]),
        ("x,y\n1\n2,a\n", [1, 2]),
    ],
)
def test_numbers_are_parsed_as_in_the_release(text, expected):
    assert encode_text(create_metadata([{"name": "x", "median": 7}], 1), text).ravel().tolist() == expected


def test_two_digit_years_start_in_1970():
    metadata = create_metadata([{"name": "x", "cycles": [7.0], "date_order": "month"}], 3)
    expected = np.array(["2069-06-15", "1970-06-15"], "datetime64[D]").astype(float)
    np.testing.assert_array_equal(encode_text(metadata, "x\n06/15/69\n06/15/70\n")[:, 0], expected)


def test_categories_match_exactly_without_the_key_any_case():
    metadata = create_metadata(
        [{"name": "day", "categories": ["2024-01-02"]}, {"name": "x", "categories": ["Rome"]}], 2
    )
    assert encode_text(metadata, "day,x\n2024-01-02,ROME\n").tolist() == [[1, 0]]
    assert metadata.table_encoder.may_hold_rare_values


@pytest.mark.parametrize("file_encoding", ["shift_jis", "utf-8"])
def test_text_that_the_release_garbled_matches_its_stored_categories(file_encoding):
    category = "天気".encode(file_encoding).decode("gb18030")
    metadata = create_metadata([{"name": "x", "categories": [category]}], 1)
    assert encode_text(metadata, "x,note\n天気,曇り\n", file_encoding).tolist() == [[1]]


def test_total_row_is_kept_only_in_labeled_data_without_the_key_skips_total():
    metadata = create_metadata([{"name": "x", "categories": ["a"]}], 1)
    assert len(encode_text(metadata, "x,y\na,1\nTotal,2\n")) == 1
    assert len(CsvSource(path="train.csv").load_evaluation_data(Path("new.csv"), metadata, "test")) == 2


def test_labels_with_leading_zeros_are_the_stored_integers():
    metadata = create_metadata([{"name": "x"}], 1, classes=[1, 7])
    Path("new.csv").write_text("x,y\n1,007\n2,01\n")
    source = CsvSource(path="train.csv", categorical="Y")
    assert source.load_evaluation_data(Path("new.csv"), metadata, "test").labels.tolist() == [1, 0]
