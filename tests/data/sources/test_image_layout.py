from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlcli.data.sources.images.files import scan_directory
from mlcli.data.sources.images.layout import find_layout


def find_layout_of(root, directories, run_classes=()):
    """Put one image in each of `directories`, and return the layout."""
    for name in directories:
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name / "1.png").touch()
    return find_layout(scan_directory(root), run_classes)


def get_labels(layout):
    return {name: " ".join(split.labels) for name, split in layout.splits.items()}


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("Train", "Valid", "TEST"),
        ("training_set", "validation_set", "test_set"),
        ("Training Data", "Validation Data", "Testing Data"),
        ("TrainSet", "DevSet", "TestSet"),
        ("train2017", "val2017", "test2017"),
        ("train-images", "eval-images", "holdout-images"),
        ("img_train", "img_val", "img_test"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
        ("archive/pets/train", "archive/pets/val", "archive/pets/test"),
        ("train_small", "val_small", "test_small"),
        ("train_224x224", "valid_224x224", "test_224x224"),
        ("MyTrain", "MyVal", "MyTest"),
        ("seg_train", "val", "PublicTest"),
        ("trn", "val", "tst"),
        ("learning", "val", "test"),
        ("训练集", "验证集", "测试集"),
    ],
)
def test_usual_split_names_are_recognized(names, tmp_path):
    layout = find_layout_of(tmp_path, [f"{name}/{label}" for name in names for label in "ab"])
    directories = {name: split.directories for name, split in layout.splits.items()}
    assert directories == {
        split: [tmp_path / name] for split, name in zip(("train", "validation", "test"), names, strict=True)
    }
    assert set(get_labels(layout).values()) == {"a b"}
    assert layout.left_out == []


@pytest.mark.parametrize(
    ("directories", "expected_labels", "expected_left_out"),
    [
        (["a", "b", "test/a", "test/b"], {"train": "a b", "test": "a b"}, None),
        (["a", "b", "test"], {"train": "a b"}, "test: unlabeled"),
        (["train/a", "train/b", "test"], {"train": "a b"}, "test: unlabeled"),
        (["train/a", "train/b", "test/unknown"], {"train": "a b"}, "test: unlabeled"),
        (["train/a", "train/b", "test1/test1"], {"train": "a b"}, "test1: unlabeled"),
        (["train/a", "train/b", "samples"], {"train": "a b"}, "samples: not a split"),
        (["train/a", "train/b", "train"], {"train": "a b"}, "train: not in a class directory"),
        (["a", "b", "."], {"train": "a b"}, "not in a class directory"),
        (["train/Cat", "train/Dog", "test/cat"], {"train": "Cat Dog", "test": "Cat"}, None),
        (["train/a", "train/b", "test/a/day1"], {"train": "a b", "test": "a"}, None),
        (["train/a", "train/b", "val/a", "validation/b"], {"train": "a b", "validation": "a b"}, None),
        (["a/train", "a/test", "b/train", "b/test"], {"train": "a b", "test": "a b"}, None),
        (["x/train/a", "x/train/b", "x/test/a", "docs"], {"train": "a b", "test": "a"}, "docs: the splits are in"),
        (["a", "b", "copy/a", "copy/b"], {"train": "a b"}, "copy: not a class"),
        (["train/a", "train/b", "train_2x/a", "train_2x/b", "test/a", "test/b"], {"train": "a b", "test": "a b"}, "2x"),
        (["exam", "quiz", "test"], {"train": "exam quiz"}, "If it is a class, move all classes into"),
        (["train_a", "train_b", "test_a", "test_b"], {}, "train_a: not a split with class directories"),
        (["val/a", "test/b"], {"validation": "a", "test": "b"}, None),
        (["train", "test"], {}, "train: not a split with class directories"),
    ],
)
def test_labeled_directories_are_used_and_others_are_reported(
    directories, expected_labels, expected_left_out, tmp_path
):
    layout = find_layout_of(tmp_path, directories)
    assert get_labels(layout) == expected_labels
    if expected_left_out:
        assert expected_left_out in "\n".join(layout.left_out)
    else:
        assert layout.left_out == []


@pytest.mark.parametrize(
    "directories",
    [
        ["car", "train"],
        ["bus", "car", "train/2020"],
        ["control", "test"],
        ["invalid", "valid"],
        ["invalid", "unsure", "valid"],
        ["Ann", "Bob", "Dev"],
        ["bullet_train", "car", "test_tube"],
        ["contest", "interval", "strain"],
        ["test1", "test2", "test3"],
        ["train/car", "train/test", "train/train"],
    ],
)
def test_classes_with_split_names_stay_classes(directories, tmp_path):
    layout = find_layout_of(tmp_path, directories)
    depth = 1 if all(name.startswith("train/") for name in directories) else 0
    assert get_labels(layout) == {"train": " ".join(Path(name).parts[depth] for name in directories)}


@pytest.mark.parametrize("classes", [["cat", "dog"], ["invalid", "valid"], ["0", "1", "2"]])
def test_classes_with_the_same_subdirectories_stay_classes(classes, tmp_path):
    layout = find_layout_of(tmp_path, [f"{name}/{session}" for name in classes for session in "012"])
    assert sorted(set(layout.splits["train"].labels)) == classes


def test_lone_class_of_a_run_is_not_taken_for_an_enclosing_directory(tmp_path):
    assert get_labels(find_layout_of(tmp_path, ["cat/2020", "cat/2021"], ["cat", "dog"])) == {"train": "cat cat"}


directory_names = st.sampled_from(
    ["train", "Training", "val", "test", "x_train", "x_test", "val_x", "a", "b", "invalid"]
)


@given(st.sets(st.lists(directory_names, max_size=3).map("/".join), min_size=1, max_size=8))
def test_every_image_is_used_once_or_counted_as_left_out(tmp_path_factory, directories):
    root = tmp_path_factory.mktemp("layout")
    layout = find_layout_of(root, directories)
    used_files = [file for split in layout.splits.values() for file in split.files]
    left_out_count = sum(int(description.split()[0]) for description in layout.left_out)
    assert len(set(used_files)) == len(used_files) == len(list(root.rglob("*.png"))) - left_out_count
