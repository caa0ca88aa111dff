"""The rules by which runs of format 1 read images, and on which their splits and predictions depend."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mlcli.data.sources.images.files import Directory, describe_other_paths
from mlcli.data.sources.images.layout import ImageSplit, Layout

_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_TRAIN_DIRECTORY_NAMES = ("train", "training")
_TEST_DIRECTORY_NAMES = ("test", "testing", "val", "valid", "validation")


def find_layout(root: Directory) -> Layout:
    """Use train/ and at most one test directory, or else treat every subdirectory of `root` as a class."""
    subdirectories = {directory.name.lower(): directory for directory in root.subdirectories}
    train = next((subdirectories[name] for name in _TRAIN_DIRECTORY_NAMES if name in subdirectories), None)
    test = next((subdirectories[name] for name in _TEST_DIRECTORY_NAMES if name in subdirectories), None)
    parents: dict[str, Directory | None] = {"train": root}
    if train and (test or len(subdirectories) == 1 or train.subdirectories):
        parents = {"train": train, "test": test}

    splits = {name: _list_split(parent) for name, parent in parents.items() if parent}
    used_files = {file for split in splits.values() for file in split.files}
    left_out = describe_other_paths(root.list_other_paths())
    if unused_count := len(root.list_images()) - len(used_files):
        left_out.append(f"{unused_count:,} of the images in {root.path}: a run of format 1 does not read them")
    return Layout({name: split for name, split in splits.items() if split.files}, left_out)


def _list_split(parent: Directory) -> ImageSplit:
    split = ImageSplit([parent.path], [], [])
    for directory in parent.subdirectories:
        files = [file for file in directory.list_images() if file.suffix.lower() in _SUFFIXES]
        split.files.extend(files)
        split.labels.extend([directory.name] * len(files))
    return split


def decode_to_8_bits(source: Path | Image.Image) -> Image.Image:
    """Decode an upright image. Integers are scaled from 0 to 65,535, and floats from 0 to 1 or else to 255."""
    if isinstance(source, Path):
        with Image.open(source) as opened_image:
            return decode_to_8_bits(opened_image)
    image = ImageOps.exif_transpose(source)
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "F":
        return image.point(lambda value: 255 * value) if np.asarray(image).max() <= 1 else image
    return image
