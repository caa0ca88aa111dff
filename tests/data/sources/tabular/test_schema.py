"""Column roles, labels, categories, scaling, and the notices about new data."""

from pathlib import Path

import numpy as np
import pytest

import mlcli
from mlcli.data.config import CsvSource
from mlcli.data.sources.tabular.features import CompactFeatures
from mlcli.data.splits import DataRequirements
from mlcli.errors import InputError
from tests.data.helpers import CLEAN_CSV, NUMPY_OPTIONS, list_cache_entries, load_csv_splits
from tests.data.sources.tabular.helpers import (
    METADATA_ADAPTER,
    encode_text,
    fit_metadata,
    format_columns,
    format_feature,
    list_feature_names,
    load_all_rows,
)

ROW_COUNT = 200
NOISE = np.random.default_rng(0).normal(size=ROW_COUNT).round(3)
SORTED_CLASSES = np.repeat(["a", "b"], ROW_COUNT // 2)


def infer_source(**columns):
    Path("train.csv").write_text(format_columns(**columns), "utf-8")
    return CsvSource(path="train.csv").infer_fields()[0]


def train_table(text, output_count, loss):
    Path("train.csv").write_text(text)
    Path("table.yaml").write_text(
        "data: {source: csv, path: train.csv, test: 0.25}\n"
        f"model: {{layers: [dense: {output_count}]}}\ntrain: {{loss: {loss}, lr: 0.1, epochs: 20}}\n"
    )
    return mlcli.train("table.yaml", **NUMPY_OPTIONS)


# Roles


@pytest.mark.parametrize(
    "counter",
    [
        np.arange(ROW_COUNT),
        np.arange(ROW_COUNT)[::-1] + 5000,
        np.argsort(NOISE),
        np.cumsum(np.arange(ROW_COUNT) % 7 + 1),
        np.cumsum(np.arange(ROW_COUNT) % 7 + 1) + 70_000,
        np.arange(ROW_COUNT) + 20_240_000_001,
        np.arange(ROW_COUNT).clip(1),
        [f"{number:,}" for number in range(950, 950 + ROW_COUNT)],
    ],
    ids=["ascending", "descending", "shuffled", "filtered", "filtered with offset", "long", "duplicate", "commas"],
)
def test_row_counter_is_left_out_unless_it_is_kept(counter, log_records):
    text = format_columns(Zeile=counter, noise=NOISE, y=SORTED_CLASSES)
    assert list_feature_names(fit_metadata(text)) == ["noise"]
    assert "'Zeile' (row counter)" in log_records.text
    assert list_feature_names(fit_metadata(text, keep="zeile")) == ["Zeile", "noise"]


@pytest.mark.parametrize(
    "values",
    [
        np.arange(ROW_COUNT) + 1820,
        np.arange(ROW_COUNT) + 1_700_000_000,
        np.arange(ROW_COUNT) ** 2,
        np.arange(ROW_COUNT) % 24,
        np.arange(ROW_COUNT) * 5,
        np.cumsum(np.arange(ROW_COUNT) % 7 + 1) + 200,
    ],
    ids=["years", "Unix times", "sorted measurements", "hours", "grid", "dense sorted measurements"],
)
def test_other_integers_are_features(values):
    assert list_feature_names(fit_metadata(format_columns(x=values, noise=NOISE, y=SORTED_CLASSES))) == ["x", "noise"]


def test_consecutive_ages_are_a_feature():
    text = format_columns(age=range(18, 70), noise=NOISE[:52], y=["a", "b"] * 26)
    assert list_feature_names(fit_metadata(text)) == ["age", "noise"]


def test_identifier_may_repeat_but_has_no_fractions():
    rows = np.arange(ROW_COUNT)
    text = format_columns(customer_id=rows // 2, store_id=rows % 3, index=NOISE, y=SORTED_CLASSES)
    assert list_feature_names(fit_metadata(text)) == ["store_id", "index"]


@pytest.mark.parametrize(
    ("names", "expected_label", "expects_warning"),
    [
        (["y", "Class", "size"], "Class", False),
        (["class", "target", "size"], "target", False),
        (["y", "x1", "x2"], "y", False),
        (["x", "y", "z"], "z", True),
    ],
)
def test_init_prefers_a_conventional_label_name_and_warns_without_one(
    names, expected_label, expects_warning, log_records
):
    Path("train.csv").write_text(format_columns(**dict.fromkeys(names, NOISE)))
    source, _ = CsvSource(path="train.csv").infer_fields()
    assert source.label == (expected_label,)
    assert ("the last column, 'z'. To predict another column, set data.label" in log_records.text) == expects_warning


def test_boolean_labels_and_features_match_other_spellings():
    Path("test.csv").write_text("x,y\n1.0,TRUE\nFALSE,False\n")
    Path("train.csv").write_text("x,y\n" + "true,true\nfalse,false\n" * 10)
    splits = CsvSource(path="train.csv", test="test.csv", validation=0).load_splits(0, DataRequirements("classify"))
    assert splits.metadata.classes == ["false", "true"]
    assert splits.test.inputs[0].tolist() == [[0, 1], [1, 0]]
    assert splits.test.arrays[-1].tolist() == [1, 0]


def test_counter_is_a_feature_if_there_is_no_other():
    assert list_feature_names(fit_metadata(format_feature(range(50)))) == ["x"]


def test_columns_without_information_are_ignored_in_new_data():
    text = format_columns(x=NOISE, note=[""] * ROW_COUNT, site=["A"] * ROW_COUNT, y=SORTED_CLASSES)
    assert encode_text(fit_metadata(text), "x,note,site\n1,hello,B\n2,,A\n").tolist() == [[1], [2]]


def test_table_without_features_raises_input_error_with_the_reasons():
    with pytest.raises(InputError, match=r"No feature column remains\. Left out: 'name' \(identifier"):
        fit_metadata(format_columns(name=[f"user {n}x" for n in range(30)], y=[0, 1] * 15))


def test_identical_rows_stay_in_one_split_despite_an_identifier():
    text = format_columns(n=range(ROW_COUNT), x=np.repeat(NOISE[:50], 4), y=np.repeat(SORTED_CLASSES[::4], 4))
    splits = load_csv_splits(text, test=0.3)
    train_values, test_values = (set(split.take_rows(split.inputs[0]).ravel()) for split in (splits.train, splits.test))
    assert test_values
    assert not train_values & test_values


@pytest.mark.parametrize(("step", "expected_column"), [(1, "day"), (-1, "day"), (73, None)])
def test_init_splits_by_time_if_the_rows_are_in_date_order(step, expected_column):
    days = np.datetime64("2020-01-01") + (ROW_COUNT - 1 + step * np.arange(1, ROW_COUNT + 1)) % ROW_COUNT // 2
    days = np.sort(days)[::step] if expected_column else days
    split_by = infer_source(day=days, y=NOISE).split_by
    assert (split_by and split_by.time) == expected_column


def test_latest_rows_are_held_out_and_a_group_is_not_a_feature():
    days = np.datetime64("2020-01-01") + np.argsort(NOISE)
    text = format_columns(day=days, shop=np.arange(ROW_COUNT) % 20, y=SORTED_CLASSES)
    test_rows = load_csv_splits(text, split_by={"time": "DAY"}).test.rows
    assert sorted(days[test_rows]) == sorted(days)[-len(test_rows) :]
    splits = load_csv_splits(text, split_by={"group": "shop"})
    assert not set(splits.train.rows % 20) & set(splits.test.rows % 20)
    assert list_feature_names(splits.metadata) == ["day"]


def test_description_gives_each_column_and_a_sample_of_the_text():
    text = format_columns(n=range(40), 面积=[f"{n % 9},5 m2" for n in range(40)], note=["x", "z"] * 20, y=[0, 1] * 20)
    Path("train.csv").write_bytes(text.encode("gbk"))
    source, splits, _ = CsvSource(path="train.csv", drop="note").plan_training()
    assert (source.drop, source.encoding) == (("note", "n"), "gb18030")
    assert {section.title: section.rows for section in source.describe_data(splits.metadata)} == {
        "Columns": [
            ["n", "", "left out", "row counter"],
            ["面积", "number in m2, decimal comma", "feature", ""],
            ["note", "", "left out", "excluded by the config"],
            ["y", "classes", "label", ""],
        ],
        "Encoding": [["gb18030", "面积"]],
    }


# Labels


@pytest.mark.parametrize(
    "classes",
    [["007", "010"], ["001", "01", "1"], ["9007199254740992", "9007199254740993"], ["1", "2", "3+"], ["1 yr", "2 yr"]],
)
def test_classes_stay_as_written(classes):
    assert fit_metadata(format_columns(x=NOISE[:30], y=np.resize(classes, 30))).classes == classes


def test_plain_integer_classes_are_integers():
    assert fit_metadata("x,y\n1,-1\n2,10\n3,2.0\n4,2\n").classes == [-1, 2, 10]


@pytest.mark.parametrize(("cells", "expected"), [(["007", "010"], [7, 10]), (["₹1,500", "₹20"], [1500, 20])])
def test_regression_targets_are_numbers(cells, expected):
    assert load_all_rows(format_columns(x=[1, 2], y=cells), "regress").train.labels.tolist() == expected


@pytest.mark.parametrize(
    ("name", "labels", "expected_task"),
    [
        ("label", np.arange(ROW_COUNT) % 26, "classify"),
        ("Class", np.arange(ROW_COUNT) % 3 + 0.5, "classify"),
        ("label", NOISE, None),
        ("label", np.arange(ROW_COUNT) ** 2, None),
        ("age", np.arange(ROW_COUNT) % 26, None),
    ],
)
def test_init_takes_a_column_named_label_for_classes_if_its_values_repeat(name, labels, expected_task):
    assert infer_source(x=NOISE, **{name: labels}).task == expected_task


def test_stored_label_format_applies_to_a_test_file():
    Path("test.csv").write_text("x,y\n1,21.417\n")
    Path("train.csv").write_text("x;y\n1;1.000,5\n2;2.000,5\n")
    source = CsvSource(path="train.csv", test="test.csv", validation=0, task="regress")
    assert source.plan_training().splits.test.labels.tolist() == [21417]


@pytest.mark.parametrize("test_text", ["x,y\n1,01\n2,1\n", "y,x\n01,1\n1,2\n"], ids=["same order", "label first"])
def test_labels_of_a_test_file_are_parsed_like_the_training_labels(test_text):
    Path("test.csv").write_text(test_text)
    splits = load_csv_splits("x,y\n" + "1,a\n2,b\n3,c\n4,d\n5,01\n6,1\n7,1.0\n" * 5, test="test.csv")
    assert [splits.metadata.classes[index] for index in splits.test.labels] == ["01", "1"]


def test_label_and_categorical_are_matched_case_insensitively():
    metadata = fit_metadata("Code,x\n" + "1.1,1\n1.10,2\n" * 5, label="CODE", categorical="code")
    assert (metadata.classes, list_feature_names(metadata)) == (["1.1", "1.10"], ["x"])


# Categories


def test_numeric_categories_match_other_spellings_of_the_number():
    metadata = fit_metadata(format_feature(["1", "2.0", "2", "007"] * 6), categorical="x")
    assert metadata.table_encoder.columns[0].categories == ["007", "1", "2"]
    assert encode_text(metadata, "x\n7\n1.0\n2.00\n").tolist() == np.eye(3).tolist()


def test_categories_match_case_insensitively_and_unknown_ones_warn(log_records):
    metadata = fit_metadata(CLEAN_CSV.replace("北京", "Köln"))
    assert encode_text(metadata, "size,town\n1,KO\u0308LN.\n1,Rome\n").tolist() == [[1, 1, 0], [1, 0, 0]]
    assert "line 3: 'Rome' in column 'town' is new" in log_records.text


def test_new_value_warns_if_the_categories_were_truncated(log_records):
    encode_text(fit_metadata(format_feature([f"shop{n % 120}" for n in range(720)])), "x\nnowhere\n")
    assert "line 2: 'nowhere' in column 'x' is new" in log_records.text


def test_schema_holds_no_rare_cell(rng):
    emails = [f"user{n // 2}@example.com" if n < 20 else "none" for n in range(101)]
    salaries = rng.uniform(30_000, 90_000, 101).round(2)
    bonuses = [salaries[0], *[""] * 100]
    metadata = fit_metadata(format_columns(email=emails, salary=salaries, bonus=bonuses, y=np.arange(101) % 2))
    stored_text = METADATA_ADAPTER.dump_json(metadata).decode()
    assert not metadata.table_encoder.may_hold_rare_values
    assert not [cell for cell in (*emails[:20], *salaries) if str(cell) in stored_text]


def test_rare_categories_of_a_small_table_are_encoded_and_can_be_redacted():
    encoder = fit_metadata(format_feature(["ann", "ann", "bob", "bob", *["eve"] * 5])).table_encoder
    assert encoder.may_hold_rare_values
    redacted = encoder.redact_categories(np.array([True, True, False]))
    assert not redacted.may_hold_rare_values
    assert redacted.feature_count == 3
    assert set(redacted.columns[0].categories) & {"ann", "bob", "eve"} == {"eve"}


def test_large_one_hot_table_is_cached_at_about_the_size_of_the_file(lower_size_limits, rng):
    columns = {f"c{index}": rng.choice([f"v{n}" for n in range(20)], 400) for index in range(9)}
    text = format_columns(**columns, x=rng.random(400).round(3), y=np.arange(400) % 2)
    expected = load_csv_splits(text)
    lower_size_limits(2000)
    splits = load_csv_splits(text)
    assert isinstance(splits.train.inputs[0], CompactFeatures)
    assert splits.metadata.fingerprint == expected.metadata.fingerprint
    for indices in (slice(3, 9), np.array([7, 1, 1])):
        np.testing.assert_array_equal(splits.train.get_batch(indices)[0], expected.train.get_batch(indices)[0])
    assert max(file.stat().st_size for entry in list_cache_entries() for file in entry.iterdir()) < len(text)


# Scaling


def test_extreme_cells_do_not_hide_a_feature(rng):
    ages = rng.integers(18, 90, 400)
    labels = ages > 50
    ages[:8] = 999_999_999
    labels[:8] = True
    assert train_table(format_columns(age=ages, y=labels), 2, "cross_entropy").test["accuracy"] > 0.93


def test_extreme_or_newly_varying_cell_gives_a_bounded_prediction_and_a_warning(log_records):
    run = train_table(format_columns(budget=[250_000] * ROW_COUNT, x=NOISE, y=NOISE), 1, "mse").run
    Path("new.csv").write_text("budget,x\n250000,0.5\n251000,0.5\n250000,1e100\n")
    usual, varied, extreme = mlcli.predict(run, "new.csv", **NUMPY_OPTIONS).values.ravel()
    assert varied == usual == pytest.approx(0.5, abs=0.2)
    assert 2 < extreme < 6
    assert "line 3: '251000' in column 'budget' is ignored" in log_records.text
    assert "line 4: '1e100' in column 'x' is far outside the training range" in log_records.text


def test_median_is_fitted_on_the_training_rows():
    text = format_columns(day=range(2001, 2011), x=[1, 2, 3, "NA", 4, 5, 90, 90, 90, 90], y=[0, 1] * 5)
    splits = load_csv_splits(text, split_by={"time": "day"}, test=0.4, validation=0)
    assert splits.train.inputs[0][3, 1:].tolist() == [3, 1]


def test_row_without_features_is_kept_with_warning(log_records):
    assert len(encode_text(fit_metadata(CLEAN_CSV), "id,size,town\n1,2,北京\nend,,\n")) == 2
    assert "line 3: the row has no value" in log_records.text


# Other runs


def test_changed_training_data_raises_input_error():
    metadata = load_csv_splits(CLEAN_CSV).metadata
    with pytest.raises(InputError, match="has changed"):
        load_csv_splits(CLEAN_CSV.replace("\n7.5", "\n7.6"), stored_metadata=metadata)


def test_inherited_schema_keeps_its_columns_and_takes_the_new_label():
    pretrained = fit_metadata("a,b,y\n1,2,p\n3,5,q\n").table_encoder
    Path("new.csv").write_text("z,b,extra,a\n0.5,6,0,7\n")
    source = CsvSource(path="new.csv", label="z")
    table, _ = source.read_training_data(None)
    encoder = source.inherit_encoder(table, pretrained)
    assert (encoder.encode(table).tolist(), encoder.label_names) == ([[7, 6]], ["z"])
    with pytest.raises(InputError, match="The label 'a' is a feature"):
        CsvSource(path="new.csv", label="a").inherit_encoder(table, pretrained)
