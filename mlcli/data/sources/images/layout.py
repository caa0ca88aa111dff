"""Telling the split directories of an image dataset from its class directories.

A name alone does not decide, because `train` and `valid` are also names of classes. A training directory must contain
class directories, and a held-out directory is used only if it contains the same ones.
"""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mlcli.data.sources.images.files import Directory, describe_other_paths
from mlcli.utils.formatting import format_count

# Matches names such as "train", "Training Set", "val2017", "img_test" and "测试集". The `prefix` of "seg_train" and the
# `suffix` of "test_small" qualify the name.
_FILLER = r"(?:[\W\d_]|set|data|split|im(?:age|g)s?|dir|folder|集|数据)*"
_SPLIT_NAME_PATTERN = re.compile(
    rf"{_FILLER}(?P<prefix>.+?[\W_])??(?:"
    r"(?P<train>train(?:ing)?|trn|训练)|"
    r"(?P<validation>val|valid(?:ation)?|dev|eval(?:uation)?|验证)|"
    r"(?P<test>test(?:ing)?|tst|holdout|pred(?:ict(?:ions?)?)?|unlabell?ed|测试)"
    rf"){_FILLER}(?P<suffix>[\W_].+)??",
    re.IGNORECASE,
)
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SPLITS = ("train", "validation", "test")


class _SplitName(NamedTuple):
    split: str
    qualifier: str


class ImageSplit(NamedTuple):
    """The directories of one split, its image files, and the class of each file."""

    directories: list[Path]
    files: list[Path]
    labels: list[str]


@dataclass(frozen=True)
class Layout:
    """The splits of a dataset that have labeled images, and a description of each set of files that none uses."""

    splits: dict[str, ImageSplit] = field(default_factory=dict)  # by "train", "validation" or "test"
    left_out: list[str] = field(default_factory=list)

    def add_classes(
        self, split_name: str, parent: Directory, classes: Sequence[Directory], known_classes: Collection[str] = ()
    ) -> None:
        """Add the images of `classes` to a split. A label takes the spelling that it has in `known_classes`."""
        if not classes:
            return
        spellings = {_fold_name(name): name for name in known_classes}
        nested_copy = _find_nested_copy(classes)
        for directory in classes:
            name = directory.name
            if directory is nested_copy:
                self.leave_out(directory, "not a class, because it contains all the others")
            elif name in known_classes:
                self.add_images(split_name, directory, name)
            else:
                self.add_images(split_name, directory, spellings.get(_fold_name(name), name))
        self.splits[split_name].directories.append(parent.path)
        self.leave_out_loose_images(parent)
        for directory in parent.subdirectories:
            if not directory.has_images:
                self.left_out.append(f"{directory.path}: it has no images")

    def add_images(self, split_name: str, directory: Directory, label: str) -> None:
        split = self.splits.setdefault(split_name, ImageSplit([], [], []))
        files = directory.list_images()
        split.files.extend(files)
        split.labels.extend([label] * len(files))

    def leave_out(self, directory: Directory, reason: str) -> None:
        count = format_count(len(directory.list_images()), "image")
        self.left_out.append(f"{count} in {directory.path}: {reason}")

    def leave_out_loose_images(self, directory: Directory) -> None:
        if directory.images:
            count = format_count(len(directory.images), "image")
            self.left_out.append(f"{count} in {directory.path}: not in a class directory")


def find_layout(root: Directory, run_classes: Collection[str] = ()) -> Layout:
    """Assign the images below `root` to splits and classes.

    `run_classes` are those of an existing run. They tell a lone class directory from a directory around the dataset.
    """
    layout = Layout(left_out=describe_other_paths(root.list_other_paths()))
    root = _find_dataset_root(root, run_classes, layout)
    directories = root.image_directories
    if _has_splits_inside_classes(directories):
        _add_splits_inside_classes(root, layout)
        return layout

    split_names = _assign_split_names(directories)
    held_out = [directory for directory in directories if split_names.get(directory) in ("validation", "test")]
    train = _find_training_directories(directories, split_names, run_classes)
    if train is None:  # the classes are in `root`
        others = [directory for directory in directories if directory not in held_out]
        held_out = [directory for directory in held_out if _is_split_beside(directory, others)]
        layout.add_classes("train", root, [directory for directory in directories if directory not in held_out])
    else:
        for directory in directories:
            if directory in train:
                parent = _skip_enclosing_directories(directory, run_classes, layout)
                layout.add_classes("train", parent, parent.image_directories)
            elif directory not in held_out:
                layout.leave_out(directory, "not a split with class directories")
        layout.leave_out_loose_images(root)

    classes = set(layout.splits["train"].labels if "train" in layout.splits else ())
    hint = f". If it is a class, move all classes into {root.path / 'train'}" if train is None else ""
    for directory in held_out:
        parent = _skip_enclosing_directories(directory, classes or run_classes, layout)
        if _contains_classes(parent, classes) or (parent.image_directories and not classes):
            layout.add_classes(split_names[directory], parent, parent.image_directories, classes)
        else:
            layout.leave_out(parent, f"unlabeled, because no subdirectory is named after a class{hint}")
    return layout


def _find_dataset_root(root: Directory, run_classes: Collection[str], layout: Layout) -> Directory:
    """Descend to the directory that holds the splits or the classes, as to `data` in `data/train` beside `docs`."""
    root = _skip_enclosing_directories(root, run_classes, layout, stops_at_splits=True)
    directories = root.image_directories
    datasets = [directory for directory in directories if _has_labeled_splits(directory)]
    if len(datasets) != 1 or _has_labeled_splits(root) or _has_splits_inside_classes(directories):
        return root
    layout.leave_out_loose_images(root)
    for directory in directories:
        if directory not in datasets:
            layout.leave_out(directory, f"the splits are in {datasets[0].path}")
    return datasets[0]


def _has_labeled_splits(parent: Directory) -> bool:
    """Return whether `parent` has a training split with class directories, and a held-out split."""
    split_names = _assign_split_names(parent.image_directories)
    has_classes = any(len(child.image_directories) >= 2 for child, split in split_names.items() if split == "train")
    return has_classes and len(set(split_names.values())) >= 2


def _has_splits_inside_classes(directories: Sequence[Directory]) -> bool:
    """Return whether the layout is `cat/train`, `cat/test`, `dog/train`, and so on."""
    for directory in directories:
        children = directory.image_directories
        split_names = _assign_split_names(children)
        if len(split_names) < len(children) or "train" not in split_names.values():
            return False
    has_only_split_names = len(_assign_split_names(directories)) == len(directories)
    return len(directories) >= 2 and not has_only_split_names


def _add_splits_inside_classes(root: Directory, layout: Layout) -> None:
    layout.leave_out_loose_images(root)
    for class_directory in root.image_directories:
        layout.leave_out_loose_images(class_directory)
        for directory, split_name in _assign_split_names(class_directory.image_directories).items():
            layout.add_images(split_name, directory, class_directory.name)
            layout.splits[split_name].directories.append(directory.path)


def _parse_split_name(directory: Directory) -> _SplitName | None:
    match = _SPLIT_NAME_PATTERN.fullmatch(_CAMEL_CASE_BOUNDARY.sub("_", directory.name))
    if match is None:
        return None
    split = next(split for split in _SPLITS if match[split])
    return _SplitName(split, (match["prefix"] or "") + (match["suffix"] or ""))


def _assign_split_names(directories: Sequence[Directory]) -> dict[Directory, str]:
    """Return the split that each directory's name stands for.

    A qualified name, as `test_tube` also is, counts only if no unqualified one names its split, and if another split
    has the same qualifier or the same classes.
    """
    names = {directory: name for directory in directories if (name := _parse_split_name(directory))}
    unqualified_splits = {name.split for name in names.values() if not name.qualifier}
    split_names = {}
    for directory, name in names.items():
        has_counterpart = any(
            other_name.qualifier == name.qualifier or _share_classes(directory, other)
            for other, other_name in names.items()
            if other_name.split != name.split
        )
        if not name.qualifier or (has_counterpart and name.split not in unqualified_splits):
            split_names[directory] = name.split
    return split_names


def _find_training_directories(
    directories: Sequence[Directory], split_names: Mapping[Directory, str], run_classes: Collection[str]
) -> list[Directory] | None:
    """Return those of `directories` that contain the training classes, or None if they are classes themselves."""
    unnamed = [directory for directory in directories if directory not in split_names]
    named_train = [directory for directory, split in split_names.items() if split == "train"]
    held_out = [directory for directory, split in split_names.items() if split != "train"]

    # Beside other classes, a directory of trains has at most one subdirectory.
    min_subdirectory_count = 2 if unnamed and not held_out else 1
    train = [directory for directory in named_train if len(directory.image_directories) >= min_subdirectory_count]
    if train:
        return train
    if not unnamed:
        are_splits = named_train or all(directory.image_directories for directory in held_out)
        return [] if are_splits else None
    if len(unnamed) > 1 or unnamed[0].name in run_classes:
        return None
    # Whatever its name, a lone directory with the classes of a held-out split is the training split.
    matching = [directory for directory in held_out if _share_classes(directory, unnamed[0])]
    return unnamed if matching and not _has_negation(matching[0], unnamed) else None


def _find_nested_copy(classes: Sequence[Directory]) -> Directory | None:
    """Return `flowers` for `daisy`, `rose`, `flowers/daisy` and `flowers/rose`."""
    names = {_fold_name(directory.name) for directory in classes}
    copies = [
        directory
        for directory in classes
        if len(directory.subdirectories) >= max(2, len(names) - 1)
        and _get_folded_child_names(directory) == names - {_fold_name(directory.name)}
    ]
    return copies[0] if len(copies) == 1 else None


def _is_split_beside(directory: Directory, classes: Sequence[Directory]) -> bool:
    """Return False where a directory with a split's name is a class, as `test` beside `control`, or with `invalid`."""
    if _contains_classes(directory, [class_directory.name for class_directory in classes]):
        return True
    is_given_name = _fold_name(directory.name) == "dev"
    return len(classes) >= 2 and not _has_negation(directory, classes) and not is_given_name


def _has_negation(directory: Directory, others: Sequence[Directory]) -> bool:
    """Return whether the name of one of `others` ends with that of `directory`, as `invalid` does with `valid`."""
    return any(_fold_name(other.name).endswith(_fold_name(directory.name)) for other in others)


def _skip_enclosing_directories(
    directory: Directory, classes: Collection[str], layout: Layout, stops_at_splits: bool = False
) -> Directory:
    """Descend through lone subdirectories, as extracting an archive leaves them in `train/train/cat`."""
    while len(directory.image_directories) == 1:
        (child,) = directory.image_directories
        is_class = child.name in classes and not _contains_classes(child, classes)
        is_split = stops_at_splits and child in _assign_split_names([child])
        if is_class or is_split or not child.image_directories:
            break
        layout.leave_out_loose_images(directory)
        directory = child
    return directory


def _contains_classes(directory: Directory, classes: Collection[str]) -> bool:
    return not _get_folded_child_names(directory).isdisjoint(map(_fold_name, classes))


def _share_classes(first: Directory, second: Directory) -> bool:
    return len(_get_folded_child_names(first) & _get_folded_child_names(second)) >= 2


def _get_folded_child_names(directory: Directory) -> set[str]:
    return {_fold_name(child.name) for child in directory.image_directories}


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
