"""Dialects, headers, malformed rows and large files."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlcli.data.sources.tabular import roles
from mlcli.data.sources.tabular.csv_reader import read_csv
from mlcli.data.sources.tabular.features import FeatureLayout
from mlcli.data.sources.tabular.formats import ReadOptions
from mlcli.errors import InputError
from tests.data.helpers import (
    CLEAN_CSV,
    is_memory_mapped,
    list_cache_entries,
    load_classification_splits,
    load_csv_splits,
)
from tests.data.sources.tabular.helpers import (
    encode_text,
    fit_metadata,
    format_columns,
    list_feature_names,
    load_all_rows,
)

HEADER, BODY = CLEAN_CSV.split("\n", 1)
EQUIVALENT_TABLES = {
    "semicolons": (CLEAN_CSV.replace(",", ";").replace(".", ","), "utf-8"),
    "title and blank rows": ("Sales of 2024,,\n\n" + CLEAN_CSV.replace("\n", "\r\n\r\n,,\r\n"), "utf-8-sig"),
    "metadata rows": ("Exported by,Ann\nOn,2024-01-02\n\n" + CLEAN_CSV, "utf-8"),
    "group names": ("House,House,Result\n" + CLEAN_CSV, "utf-8"),
    "units row": (f"{HEADER}\n[m2],,\n{BODY}", "utf-8"),
    "units row of dashes": (f"{HEADER}\n-,-,\n{BODY}", "utf-8"),
    "code fence": (f"```csv\n{CLEAN_CSV}```\n", "utf-8"),
    "repeated header": (CLEAN_CSV.replace("\n20.5", f"\n\ufeff{HEADER}\n20.5"), "utf-8"),
    "separator after each row": (f"{HEADER}\n" + BODY.replace("\n", ",\n"), "utf-8"),
    "separator after the header": (f"{HEADER},\n{BODY}", "utf-8"),
    "carriage returns": (CLEAN_CSV.replace("\n", "\r"), "utf-8"),
    "tabs": (CLEAN_CSV.replace(",", "\t"), "utf-16"),
    "gbk": (CLEAN_CSV, "gbk"),
}


def create_multiline_csv():
    """Only the last row shows the decimal mark, and only the early rows show the date order."""
    rows = []
    for n in range(300):
        label = "" if n == 7 else "ab"[n % 2]
        rows.append(f'{n % 9 + 1}.000;{28 - n // 11}/3/2024;"北京市海淀区\n{n % 3}";{label}')
    return "\r\n".join(["sum;day;town;kind", *rows, "1,5;;;a"])


@pytest.mark.parametrize(("text", "encoding"), EQUIVALENT_TABLES.values(), ids=EQUIVALENT_TABLES)
def test_layout_and_encoding_do_not_change_the_data(text, encoding):
    expected = load_all_rows(CLEAN_CSV)
    metadata = fit_metadata(text, file_encoding=encoding)
    assert metadata.fingerprint == expected.metadata.fingerprint
    assert list_feature_names(metadata) == ["size", "town"]
    np.testing.assert_array_equal(encode_text(expected.metadata, text, encoding), expected.train.inputs[0])


@given(st.data(), st.sampled_from(",;\t|"))
def test_cells_written_by_the_csv_module_are_read_back(data, separator):
    cells = st.text('a1é ,;|"\n', max_size=5).map(lambda text: f"<{text}>") | st.just("")
    rows = data.draw(st.lists(st.tuples(cells, cells), min_size=1, max_size=8))
    columns = {
        "n": [f"{row}" for row in range(len(rows))],
        "p": [row[0] for row in rows],
        "q": [row[1] for row in rows],
    }
    Path("table.csv").write_text(format_columns(separator, **columns), "utf-8")
    assert dict(read_csv(Path("table.csv"), ReadOptions(encoding="utf-8")).get_text_columns()) == columns


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        pytest.param(CLEAN_CSV.replace("\n3.5", "\n3,5"), "line 5: The row has more", id="extra cell"),
        pytest.param(CLEAN_CSV.replace("\n3.5,上海", "\n3.5"), "line 5: The row has 2 of the header's 3", id="short"),
        pytest.param(
            CLEAN_CSV.replace("北京", '"北,\n京"').replace("\n3.5,上海", "\n3.5"),
            "line 7: The row has 2",
            id="multiline",
        ),
        pytest.param(
            CLEAN_CSV.replace("\n3.5,", '\n3.5,"').replace("\n9.5,上海", '\n9.5,上海"'),
            "line 5: A quotation mark opens here",
            id="two stray quotes",
        ),
        pytest.param(CLEAN_CSV.replace("\n3.5,", '\n3.5,"'), "line 5: A quotation mark", id="one stray quote"),
        pytest.param(CLEAN_CSV + "town,size,kind\n北京,1,a\n", "line 42: .*another order", id="reordered header"),
        pytest.param(BODY, "line 1: .*Add a header", id="no header"),
        pytest.param("7,red,a\n8,red,b\n3,blue,a\n", "line 1: .*Add a header", id="no header, integers"),
        pytest.param("red,a\nred,b\nblue,a\n", "line 1: .*Add a header", id="no header, text"),
        pytest.param("x,x,y\n1,2,a\n", "Two columns are named 'x'", id="repeated name"),
        pytest.param("x,y\n", "no rows", id="no rows"),
    ],
)
def test_malformed_table_raises_input_error(text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_csv_splits(text)


@pytest.mark.parametrize("header", ["0,1,2", "2019,2021,kind", "400.5,410.5,0 or 1"])
def test_numbers_can_be_column_names(header):
    metadata = fit_metadata(f"{header}\n" + "".join(f"{n / 3},{n % 7},{n % 2}\n" for n in range(30)))
    assert list_feature_names(metadata) == header.split(",")[:2]


def test_first_column_is_an_index_if_the_header_is_one_name_short():
    text = '"dose","response"\n' + "".join(f'"{7 * n}",{n % 9}.5,{n / 4}\n' for n in range(30))
    splits = load_all_rows(text, "regress")
    assert list_feature_names(splits.metadata) == ["dose"]
    assert splits.train.labels.tolist() == [n / 4 for n in range(30)]
    assert encode_text(splits.metadata, text)[:, 0].tolist() == [n % 9 + 0.5 for n in range(30)]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("size,town\n1,北京\n北京\n", "line 3: The row has 1 of"),
        ("size,town\n1,5,北京\n2,5,上海\n", "line 2: The row has more"),
        ("size,town\nlarge,北京\n2,上海\n", "line 2: 'size' is a column of numbers"),
    ],
)
def test_malformed_prediction_row_raises_input_error(text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        encode_text(fit_metadata(CLEAN_CSV), text)


def test_column_names_match_despite_case_spaces_and_underscores():
    assert encode_text(fit_metadata("SaleArea,y\n1,a\n2,b\n"), "n,sale_area\n0,3\n").tolist() == [[3]]


def test_blank_row_between_prediction_rows_is_named(log_records):
    assert len(encode_text(fit_metadata(CLEAN_CSV), 'note,size,town\n"a\nb",1,北京\n,2,北京\n,,\n,3,北京\n\n')) == 3
    assert "line 5: the row holds no sample, so it has no prediction (1 row)" in log_records.text


def test_blank_first_prediction_row_is_named(log_records):
    metadata = fit_metadata(format_columns(a=[1, 5] * 5, b=[2, 7] * 5, y=["p", "q"] * 5))
    assert len(encode_text(metadata, "a,b\n,\n1,2\n")) == 1
    assert "line 2: the row holds no sample" in log_records.text


@pytest.mark.parametrize("first_row", ["unknown,unknown", "unknown,"])
def test_first_prediction_row_of_missing_values_is_not_a_row_of_units(first_row):
    cells = [*range(0, 90, 3), *["unknown"] * 6]
    metadata = fit_metadata(format_columns(a=cells, b=cells[::-1], y=["p", "q"] * 18))
    assert len(encode_text(metadata, f"a,b\n{first_row}\n1,2\n3,4\n")) == 3


def test_wavelengths_can_be_column_names(rng):
    names = ["400.5", "402.4", "404.4", "406.3", "408.3"]
    text = format_columns(**dict(zip(names, rng.random((5, 10)), strict=True)), y=["p", "q"] * 5)
    assert list_feature_names(fit_metadata(text)) == names


def test_single_column_may_have_decimal_commas():
    metadata = fit_metadata("size;kind\n" + "1,5;a\n2,5;b\n" * 5)
    assert encode_text(metadata, "size\n3,5\n4,25\n").tolist() == [[3.5], [4.25]]


def test_composed_and_decomposed_accents_are_one_class():
    assert fit_metadata("x,y\n1,K\u00f6ln\n2,Ko\u0308ln\n3,Bonn\n").classes == ["Bonn", "Köln"]


# Encodings


def test_stored_encoding_decodes_a_file_that_is_also_valid_utf_8():
    metadata = fit_metadata("sex,y\n" + "男,a\n女,b\n" * 5, file_encoding="gbk", encoding="gbk")
    assert "女".encode("gbk").decode() == "Ů"
    for encoding in ("gbk", "utf-8", "utf-16"):
        assert encode_text(metadata, "sex\n女\n", encoding).tolist() == [[1, 0]]


def test_unknown_encoding_name_raises_input_error():
    with pytest.raises(InputError, match=r"must be a text encoding.*'rot13'"):
        fit_metadata(CLEAN_CSV, encoding="rot13")


# Rows of totals


@pytest.mark.parametrize("total_row", ["Total,,", "合计：,,a", ",SUM,40"])
def test_total_row_is_dropped_with_warning(total_row, log_records):
    assert fit_metadata(CLEAN_CSV + total_row).fingerprint == fit_metadata(CLEAN_CSV).fingerprint
    assert "line 42: the last row begins with" in log_records.text


@pytest.mark.parametrize(("last_size", "expected_count"), [(4, 3), (5, 2)])
def test_last_row_named_total_is_predicted_unless_it_holds_a_sum(last_size, expected_count, log_records):
    text = f"firm,size,town\nShell,2,北京\nEni,3,北京\nTotal,{last_size},上海\n"
    assert len(encode_text(fit_metadata(CLEAN_CSV), text)) == expected_count
    assert ("line 4: the last row begins with 'Total'" in log_records.text) == (expected_count == 2)


def test_last_row_is_kept_if_total_is_a_category():
    assert len(load_all_rows("firm,y\n" + "Shell,a\nTotal,b\n" * 9).train) == 18


def test_total_row_and_unlabeled_row_are_both_dropped():
    splits = load_csv_splits(CLEAN_CSV.replace("\n0.5,北京,a", "\n0.5,北京,") + "Total,,")
    assert splits.train.inputs[0][:, 0].tolist() == [n + 0.5 for n in range(1, 40)]


# Large tables


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_large_table_is_cached_and_matches_the_in_memory_result(encoding, lower_size_limits, monkeypatch):
    in_memory = load_csv_splits(create_multiline_csv(), encoding)
    lower_size_limits()
    cached = load_classification_splits("csv", "table.csv")
    assert not is_memory_mapped(in_memory.train.inputs[0])
    assert is_memory_mapped(cached.train.inputs[0])
    assert cached.metadata.fingerprint == in_memory.metadata.fingerprint
    assert cached.train.inputs[0][[0, -1], 0].tolist() == [1000, 1.5]
    assert read_csv(Path("table.csv"), ReadOptions()).line_numbers.tolist() == list(range(2, 604, 2))

    monkeypatch.delattr(roles, "fit_columns")
    monkeypatch.delattr(FeatureLayout, "create_records")
    reloaded = load_classification_splits("csv", "table.csv")
    assert reloaded.metadata.table_encoder == in_memory.metadata.table_encoder


def test_large_compressed_table_matches_the_plain_one(lower_size_limits):
    expected = load_csv_splits(create_multiline_csv()).metadata.fingerprint
    lower_size_limits()
    Path("table.csv.gz").write_bytes(gzip.compress(create_multiline_csv().encode()))
    assert load_classification_splits("csv", "table.csv.gz").metadata.fingerprint == expected


@pytest.mark.parametrize(
    ("last_rows", "expected_message"),
    [
        (b'\n2;;5" disk;a\n2;;;b', "line 603: A quotation mark"),
        (b"\n2;;a\n2;;;b", "line 603: The row has 3 of"),
        ("\n2;;Köln;a".encode("cp1252"), "not valid utf-8"),
    ],
    ids=["stray quote", "short row", "mixed encodings"],
)
def test_error_in_last_chunk_is_reported_and_nothing_is_cached(last_rows, expected_message, lower_size_limits):
    lower_size_limits()
    Path("table.csv").write_bytes(create_multiline_csv().encode() + last_rows)
    with pytest.raises(InputError, match=expected_message):
        read_csv(Path("table.csv"), ReadOptions())
    assert not list_cache_entries()
