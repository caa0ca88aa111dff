"""Sources whose files store numeric arrays: NumPy files, the idx format of MNIST, and CIFAR-10."""

from pathlib import Path
from typing import ClassVar

import numpy as np
from pydantic import Field

from mlcli.data.labels import are_one_hot
from mlcli.data.metadata import DatasetMetadata
from mlcli.data.sources import cifar, idx, npz
from mlcli.data.sources.file_types import FileType, has_suffix_of
from mlcli.data.sources.supervised import LabeledData, SupervisedSource
from mlcli.errors import InputError, Location

_MNIST_FOREGROUND_FRACTION = 20 / 28
_MAX_LIGHT_ON_DARK_MEAN = 0.25  # grayscale idx images with a lower mean are taken for strokes on black, as in EMNIST


class NpzSource(SupervisedSource):
    """An .npz file with the arrays `x` and `y`, or with `x_train`, `y_train`, `x_test` and `y_test`."""

    kind = "npz"
    accepted_file_types = (FileType.ARRAYS,)
    path_description = "an .npz file"
    has_validation_files = True

    @classmethod
    def recognizes_path(cls, path: Path) -> bool:
        return not path.is_dir() and has_suffix_of(path, FileType.ARRAYS)

    def read_split(self, path: Path, split: str, metadata: DatasetMetadata | None) -> LabeledData | None:
        return npz.read_split(path, split)

    def decode_class_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels.argmax(axis=1) if are_one_hot(labels) else labels


class _BinaryDirectorySource(SupervisedSource):
    """A directory of binary files with conventional names."""

    accepted_file_types = (FileType.DIRECTORY,)
    path_description = "the directory that contains the dataset's files"
    standardizes_targets = False
    example_file_names: ClassVar[str]

    def resolve_path(self, path: Path, location: Location | None) -> Path:
        """Accept one of the dataset's files in place of its directory."""
        path = super().resolve_path(path, location)
        return path if path.is_dir() else path.parent

    def read_fallback_split(
        self, path: Path, metadata: DatasetMetadata | None, location: Location | None
    ) -> LabeledData:
        data = self.read_idx_files(path, None, metadata)
        if data is None:
            raise InputError(f"{path} has no image and label files, such as {self.example_file_names}.", location)
        return data

    def read_idx_files(self, path: Path, split: str | None, metadata: DatasetMetadata | None) -> LabeledData | None:
        return idx.read_split(path, split)


class IdxSource(_BinaryDirectorySource):
    """A directory of idx files: images and labels for training, and optionally for testing."""

    kind = "idx"
    example_file_names = "train-images-idx3-ubyte.gz and train-labels-idx1-ubyte.gz"

    transpose: bool | None = Field(
        default=None,
        description="Whether the files store each image with rows and columns swapped, as EMNIST does. By default, "
        "true if their names contain `emnist`.",
    )

    @classmethod
    def recognizes_path(cls, path: Path) -> bool:
        return any(path.glob("*ubyte*")) if path.is_dir() else path.match("*idx*ubyte*")

    def read_split(self, path: Path, split: str, metadata: DatasetMetadata | None) -> LabeledData | None:
        return self.read_idx_files(path, split, metadata)

    def read_idx_files(self, path: Path, split: str | None, metadata: DatasetMetadata | None) -> LabeledData | None:
        uses_format_1 = metadata is not None and metadata.rules_version == 1 and not metadata.is_imported
        return idx.read_split(path, split, transpose=False if uses_format_1 else self.transpose)

    def get_foreground_fraction(self, metadata: DatasetMetadata) -> float | None:
        is_grayscale = metadata.input_shape[0] == 1
        if is_grayscale and 0 < metadata.input_scaler.mean[0] < _MAX_LIGHT_ON_DARK_MEAN:
            return _MNIST_FOREGROUND_FRACTION
        return None


class MnistSource(IdxSource):
    """The named dataset MNIST, and the base class of the named datasets in its format."""

    kind = "mnist"
    requires_path = False
    foreground_fraction: ClassVar[float] = _MNIST_FOREGROUND_FRACTION

    def get_foreground_fraction(self, metadata: DatasetMetadata) -> float | None:
        return self.foreground_fraction


class FashionMnistSource(MnistSource):
    kind = "fashion-mnist"
    foreground_fraction = 1.0


class KmnistSource(MnistSource):
    kind = "kmnist"
    foreground_fraction = 1.0


class Cifar10Source(_BinaryDirectorySource):
    """The named dataset CIFAR-10, in its binary format."""

    kind = "cifar10"
    requires_path = False
    example_file_names = "data_batch_1.bin"

    @classmethod
    def recognizes_path(cls, path: Path) -> bool:
        return path.match("data_batch_?.bin") or any(path.glob("data_batch_?.bin"))

    def read_split(self, path: Path, split: str, metadata: DatasetMetadata | None) -> LabeledData | None:
        return cifar.read_split(path, split)
