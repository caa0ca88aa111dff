"""Held-out rows: identical samples, rare classes, groups, time order, and no test split."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mlcli
from mlcli import InputError
from mlcli.data.config import DataSource
from mlcli.data.duplicates import find_duplicate_groups, merge_groups, number_groups
from mlcli.data.partitioning import SplitFractions, split_at_random, split_by_group, split_by_time, split_stratified
from mlcli.data.splits import DataRequirements
from tests.data.helpers import NUMPY_OPTIONS, load_classification_splits, load_csv_splits

pytestmark = pytest.mark.usefixtures("empty_workspace")

FRACTIONS = SplitFractions(validation=0.1, test=0.1)
seeds = st.integers(0, 2**31)


def list_split_values(rows, values):
    """Return the set of `values` in each of the three splits, after checking that they partition the rows."""
    assert sorted(np.concatenate(rows[:3])) == list(range(len(values)))
    return [set(values[split_rows].tolist()) for split_rows in rows[:3]]


def list_split_samples(splits):
    return [{row.tobytes() for row in split.take_rows(split.inputs[0])} for split in splits.datasets.values()]


def assert_disjoint(sets):
    assert all(sets)
    assert sum(map(len, sets)) == len(set().union(*sets))


def write_config(data, layers="[dense: 2]", train="{epochs: 1}"):
    Path("run.yaml").write_text(f"data: {data}\nmodel: {{layers: {layers}}}\ntrain: {train}\n")
    return "run.yaml"


@given(st.lists(st.integers(1, 60), max_size=8), seeds)
def test_class_is_in_as_many_splits_as_its_size_allows(class_sizes, seed):
    class_sizes = [*class_sizes, 100]
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    train, validation, test = list_split_values(
        split_at_random(labels, np.arange(len(labels)), FRACTIONS, seed), labels
    )
    for label, size in enumerate(class_sizes):
        assert [label in train, label in test, label in validation] == [size >= 1, size >= 2, size >= 3]


@given(st.lists(st.integers(30, 200), min_size=1, max_size=5), seeds)
def test_distinct_samples_of_large_classes_keep_the_released_split(class_sizes, seed):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    rows = split_at_random(labels, np.arange(len(labels)), FRACTIONS, seed)
    for actual, expected in zip(rows[:3], split_stratified(labels, FRACTIONS, seed)[:3], strict=True):
        np.testing.assert_array_equal(actual, expected)


@given(st.lists(st.integers(1, 30), min_size=3, max_size=40), st.integers(1, 4), seeds)
def test_groups_are_never_divided(group_sizes, class_count, seed):
    rng = np.random.default_rng(seed)
    groups = number_groups(rng.permutation(np.repeat(np.arange(len(group_sizes)), group_sizes)))
    labels = rng.integers(class_count, size=len(groups))
    assert_disjoint(list_split_values(split_by_group(labels, groups, np.arange(len(groups)), FRACTIONS, seed), groups))


@given(seeds)
def test_dominant_duplicate_stays_in_training_and_fractions_are_met(seed):
    groups = np.maximum(np.arange(1000) - 399, 0)
    rows = split_at_random(np.zeros(1000), groups, FRACTIONS, seed)
    assert [len(rows.validation), len(rows.test)] == [90, 100]
    assert 0 in groups[rows.train]


@given(seeds)
def test_large_duplicate_with_one_rare_label_does_not_distort_the_class_proportions(seed):
    groups = np.maximum(np.arange(3000) - 999, 0)
    labels = np.arange(3000) % 1000 < 30
    labels[1:30] = False
    rows = split_at_random(labels, groups, FRACTIONS, seed)
    assert labels[rows.test].sum() in (5, 6, 7)


@given(seeds)
def test_groups_that_have_every_class_are_held_out_by_their_fractions(seed):
    groups = np.arange(4000) // 200
    labels = np.random.default_rng(seed).integers(10, size=4000)
    rows = split_by_group(labels, groups, np.arange(4000), FRACTIONS, seed)
    assert [len(rows.validation), len(rows.test)] == [400, 400]


@given(seeds)
def test_rare_class_in_three_groups_is_in_every_split(seed):
    groups = np.arange(400) // 10
    labels = np.isin(np.arange(400), [3, 104, 205])
    rows = split_by_group(labels, groups, np.arange(400), FRACTIONS, seed)
    assert list_split_values(rows, labels) == [{False, True}] * 3


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=20))
def test_merged_groups_are_the_connected_components(pairs):
    first, second = (number_groups(np.array(column)) for column in zip(*pairs, strict=True))
    is_adjacent = (first[:, None] == first) | (second[:, None] == second)
    is_reachable = np.linalg.matrix_power(is_adjacent, len(pairs))
    merged = merge_groups(first, second)
    np.testing.assert_array_equal(merged[:, None] == merged, is_reachable)


def test_too_few_groups_raise_input_error():
    with pytest.raises(InputError, match="only 2 distinct values"):
        split_by_group(np.zeros(20), np.arange(20) % 2, np.arange(20), FRACTIONS, 0)


def test_latest_rows_are_held_out_with_equal_times_together(rng):
    times = rng.permutation(np.append(np.arange(99) // 3, np.nan))
    rows = split_by_time(np.zeros(100), times, FRACTIONS, 0)
    assert set(times[rows.test]) == {29, 30, 31, 32}
    assert set(times[rows.validation]) == {26, 27, 28}
    assert len(rows.train) == 79


@given(st.sampled_from(["u1", "i2", "f4", ">f8"]), st.sampled_from([(3,), (5, 7), (1, 4, 4)]), seeds)
def test_duplicate_groups_match_a_comparison_of_all_pairs(dtype, shape, seed):
    rng = np.random.default_rng(seed)
    samples = rng.integers(-1, 2, size=(20, *shape)).astype(dtype)[rng.integers(20, size=50)]
    groups = find_duplicate_groups([samples], np.zeros(50))
    flat = samples.reshape(50, -1)
    np.testing.assert_array_equal(groups[:, None] == groups, (flat[:, None] == flat).all(axis=2))


def test_copies_in_a_table_stay_together_despite_a_dropped_identifier(rng):
    rows = [f"{a:.4f},{b:.4f},{rng.choice(['p', 'q'])}" for a, b in rng.random((60, 2))] * 5
    text = "ticket,a,b,label\n" + "".join(f"T{index},{row}\n" for index, row in enumerate(rows))
    assert_disjoint(list_split_samples(load_csv_splits(text, drop="ticket")))


def test_copies_of_arrays_and_image_files_stay_together(rng):
    images = np.tile(rng.integers(256, size=(30, 6, 6), dtype=np.uint8), (3, 1, 1))
    labels = np.arange(90) % 2
    np.savez("copies.npz", x=images, y=labels)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(f"copies/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"copies/{label}/{index}.png")
    assert_disjoint(list_split_samples(load_classification_splits("npz", "copies.npz")))
    assert_disjoint(list_split_samples(load_classification_splits("images", "copies")))


def test_copies_stay_together_despite_a_numeric_identifier_that_is_a_feature(rng):
    features = np.tile(rng.random((3, 60)), 5)
    groups = find_duplicate_groups([rng.permutation(10**6)[:300].astype(float), *features], np.zeros(300))
    np.testing.assert_array_equal(groups, np.arange(300) % 60)


def test_distinct_integers_separate_rows_whose_other_columns_agree_by_chance(rng):
    keys = [rng.permutation(10**4)[:300], *rng.integers(10, size=(2, 300))]
    np.testing.assert_array_equal(find_duplicate_groups(keys, np.zeros(300)), np.arange(300))


@pytest.mark.parametrize(("column_count", "value_count"), [(2, 10), (3, 5), (7, 2), (1, 100)])
def test_copies_stay_together_if_the_columns_allow_few_combinations(column_count, value_count, rng):
    rows = np.column_stack([rng.integers(value_count, size=(100, column_count)), rng.integers(2, size=100)])
    header = ",".join(f"x{index}" for index in range(column_count + 1))
    lines = [",".join(map(str, row)) for row in rows] * 12
    assert_disjoint(list_split_samples(load_csv_splits("\n".join([header, *lines]))))


def test_equal_rows_with_varying_labels_are_independent_observations(rng, log_records):
    keys = rng.integers(6, size=(2, 1000))
    for labels in (rng.normal(size=1000), rng.choice(["p", "q"], 1000)):
        np.testing.assert_array_equal(find_duplicate_groups(keys, labels), np.arange(1000))
    assert not log_records.text


def test_every_value_of_a_single_categorical_column_is_trained_on(log_records):
    text = "city,label\n" + "".join(f"city {n % 30},{'ab'[n % 2]}\n" for n in range(600))
    train_samples, *_ = list_split_samples(load_csv_splits(text))
    assert len(train_samples) == 30
    assert "Only 30 of the 600 samples are distinct" in log_records.text


def test_too_few_distinct_samples_are_reported(rng, log_records):
    np.savez("two.npz", x=np.tile(rng.random((2, 40)), (10, 1)), y=np.arange(20) % 2)
    assert len(load_classification_splits("npz", "two.npz").test) == 2
    assert "Only 2 of the 20 samples are distinct" in log_records.text


def test_training_samples_in_predefined_test_split_are_reported(rng, log_records):
    x = rng.random((50, 3))
    y = np.arange(50) % 2
    np.savez("overlap.npz", x_train=x[:40], y_train=y[:40], x_test=x[37:], y_test=y[37:])
    load_classification_splits("npz", "overlap.npz", validation=0)
    assert "3 of the 13 test samples are also training samples" in log_records.text


def test_one_hot_labels_are_classes_unless_the_loss_takes_vectors(rng):
    labels = np.arange(60) % 3
    one_hot = np.eye(3, dtype=np.float32)[labels]
    np.savez("one_hot.npz", x_train=rng.random((60, 4)), y_train=one_hot, x_test=rng.random((60, 4)), y_test=one_hot)
    source = DataSource(source="npz", path="one_hot.npz")
    splits = source.load_splits(0, DataRequirements("classify", needs_class_indices=True))
    assert splits.metadata.classes == [0, 1, 2]
    np.testing.assert_array_equal(splits.test.labels, labels)
    assert source.load_splits(0, DataRequirements("regress")).metadata.label_shape == (3,)


def test_evaluation_reproduces_the_grouped_split(rng):
    np.savez("copies.npz", x=np.tile(rng.random((40, 4)), (3, 1)), y=np.tile(rng.integers(2, size=40), 3))
    result = mlcli.train(write_config("{source: npz, path: copies.npz}"), **NUMPY_OPTIONS)
    assert mlcli.evaluate(result.run, **NUMPY_OPTIONS).scores == pytest.approx(result.test)


@pytest.mark.parametrize(
    ("fields", "overrides", "expected_steps"),
    [
        ("test: 0", [], 50),
        ("validation: auto", ["data.test=0"], 50),
        ("validation: auto, test: 0", [], 50),
        ("validation: 0.2", ["data.test=0"], 40),
        ("validation: 0.2, test: 0", [], 40),
        ("validation: 0.1", ["data.validation=0.2", "data.test=0"], 40),
    ],
)
def test_run_without_test_split_trains_resumes_and_names_its_score(fields, overrides, expected_steps, rng, run_cli):
    np.savez("all.npz", x=rng.random((50, 4)), y=np.arange(50) % 2)
    config = write_config(f"{{source: npz, path: all.npz, {fields}}}", train="{epochs: 1, batch_size: 1}")
    result = mlcli.train(config, overrides, **NUMPY_OPTIONS)
    assert (result.steps, result.test) == (expected_steps, None)
    assert mlcli.resume(result.run).steps == expected_steps
    output = run_cli("resume", str(result.run), "train.epochs=2").out
    assert "test" not in output
    assert ("validation" in output) == (expected_steps < 50)
    run_cli("report", str(result.run), "--device", "numpy")
    if expected_steps == 50:
        with pytest.raises(InputError, match="no test split"):
            mlcli.evaluate(result.run, **NUMPY_OPTIONS)


def test_validation_score_of_a_text_run_is_not_called_test(run_cli):
    Path("story.txt").write_text("the quick brown fox. " * 50)
    config = write_config("{source: text, path: story.txt, length: 16}", "[embedding: 4, dense: vocab]")
    captured = run_cli("train", config, "--device", "numpy")
    assert captured.out.startswith("validation")
    assert "test" not in captured.out + captured.err
    assert mlcli.evaluate("runs/run", **NUMPY_OPTIONS).split == "validation"


@pytest.mark.parametrize(
    ("source", "split_by", "expected_message"),
    [("npz", {"time": "day"}, "has none"), ("csv", {"time": "a", "group": "b"}, "either 'time' or 'group'")],
)
def test_invalid_split_by_raises_input_error(source, split_by, expected_message):
    with pytest.raises(InputError, match=expected_message):
        DataSource(source=source, path="data", split_by=split_by)


def write_visits(rng, first_patient=0):
    """Write 120 visits of 20 patients in random order, and return each row's day and patient."""
    days = np.datetime64("2020-01-01") + 3 * rng.permutation(120)
    patients = rng.permutation(120) % 20
    patients[patients == 0] = first_patient
    visits = zip(days, patients, strict=True)
    rows = [f"{day},P{patient},{n * n % 127}.5,{'ab'[n % 2]}\n" for n, (day, patient) in enumerate(visits)]
    Path("visits.csv").write_text("day,patient,dose,label\n" + "".join(rows))
    return days, patients


def test_table_is_split_by_its_time_column(rng):
    days, _ = write_visits(rng)
    splits = load_classification_splits("csv", "visits.csv", split_by={"time": "day"})
    train_days, validation_days, test_days = (days[split.rows] for split in splits.datasets.values())
    assert train_days.max() < validation_days.min() <= validation_days.max() < test_days.min()
    assert len(test_days) == 12


def test_table_is_split_by_its_group_column_and_regrouping_is_detected():
    _, patients = write_visits(np.random.default_rng(0))
    splits = load_classification_splits("csv", "visits.csv", split_by={"group": "patient"})
    assert_disjoint([set(patients[split.rows]) for split in splits.datasets.values()])

    write_visits(np.random.default_rng(0), first_patient=1)
    with pytest.raises(InputError, match="has changed"):
        load_classification_splits("csv", "visits.csv", splits.metadata, split_by={"group": "patient"})
