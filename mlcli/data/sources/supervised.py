"""The base class of sources in which each sample has its own label."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from mlcli.data.dataset import Dataset
from mlcli.data.duplicates import find_duplicate_groups, number_groups
from mlcli.data.metadata import DatasetMetadata
from mlcli.data.normalization import InputScaler
from mlcli.data.partitioning import (
    SplitFractions,
    SplitRows,
    split_at_random,
    split_by_group,
    split_by_time,
    split_stratified,
)
from mlcli.data.recipes import Recipe, choose_loss, create_supervised_recipe
from mlcli.data.sources import npz
from mlcli.data.sources.base import DataSource, PredictionInputs, Task, TrainingPlan
from mlcli.data.sources.file_types import FileType, has_suffix_of, require_file_type
from mlcli.data.sources.split_loading import SplitLoader
from mlcli.data.splits import DataRequirements, Splits
from mlcli.errors import InputError, Location

if TYPE_CHECKING:
    from mlcli.data.sources.images.prediction import ImagePreprocessor

_MAX_KEY_COLUMNS = 16  # wider samples are compared as a whole, which takes one pass
_SCALER_FIT_VALUES = 4_000_000  # enough to estimate mean and std to three digits
_SCALER_FIT_MIN_ROWS = 256
_SCALER_FIT_BATCH_SIZE = 128

# Inputs as a reader returns them: an array of N samples, or any object that the source's `encode_inputs` accepts.
RawInputs = Any
# The inputs, and an array of N labels: integers, strings or regression targets.
LabeledData = tuple[RawInputs, np.ndarray]


class SupervisedSource(DataSource):
    """A source of labeled samples for classification or regression.

    A subclass must implement `read_split`. `load_splits` then runs these steps, each of which can be overridden:

        read_split -> split_rows -> fit_encoder -> encode_inputs -> fit_input_scaler -> store_encoder

    `mlcli predict` accepts NumPy files for every source, and passes other files to `read_prediction_inputs`.
    """

    # The known file types that `path` may have, and how error messages describe the expected path.
    accepted_file_types: ClassVar[tuple[FileType, ...]] = tuple(FileType)
    path_description: ClassVar[str] = "the file or directory to read"
    # Whether `normalize` applies to regression targets as well as to inputs.
    standardizes_targets: ClassVar[bool] = True
    # Whether `read_split` is asked for a predefined "validation" split too.
    has_validation_files: ClassVar[bool] = False

    # Reading

    def read_split(self, path: Path, split: str, metadata: DatasetMetadata | None) -> LabeledData | None:
        """Read one predefined split of the data at `path`.

        Args:
            path: An existing file or directory.
            split: "train" or "test". Data without predefined splits counts as "train".
            metadata: The metadata of the run that the data is read for, or None if it is not fitted yet.

        Returns:
            The inputs and the labels, or None if `path` has no such split. Values must be finite.
        """
        raise NotImplementedError

    def read_fallback_split(
        self, path: Path, metadata: DatasetMetadata | None, location: Location | None
    ) -> LabeledData:
        """Read the only data at `path`, which lacks the requested split."""
        data = self.read_split(path, "train", metadata)
        if data is None:
            raise InputError(f"{path} has no training data. Specify {self.path_description}.", location)
        return data

    def read_prediction_inputs(self, path: Path, metadata: DatasetMetadata) -> tuple[Sequence[str], RawInputs]:
        """Return a display name for each unlabeled sample at `path`, and the inputs.

        The default reads image files if the run was trained on 8-bit images, and otherwise NumPy data.
        """
        if metadata.has_image_inputs and metadata.input_scaler.pixels:
            require_file_type(path, (FileType.IMAGE, FileType.DIRECTORY), "the run was trained on images")
            return self.create_image_preprocessor(metadata).read_files(path)
        require_file_type(
            path, (), f"the run takes arrays of shape {list(metadata.input_shape)} in a .npy or .npz file"
        )
        return npz.read_prediction_arrays(path, metadata.input_shape)

    def get_input_columns(self, inputs: RawInputs) -> Mapping[str, Sequence[str]] | None:
        """Return the cells of each named column of `inputs`, for `mlcli predict --columns`, if it has columns."""
        return None

    def decode_class_labels(self, labels: np.ndarray) -> np.ndarray:
        """Convert labels that encode one class per sample in another form, such as one-hot rows, to shape (N,)."""
        return labels

    def get_foreground_fraction(self, metadata: DatasetMetadata) -> float | None:
        """Return the fraction of the image side that the subject spans if the images are MNIST-style, else None.

        If it is not None, `mlcli predict` converts image files to a centered, light subject on black.
        """
        return None

    def create_image_preprocessor(self, metadata: DatasetMetadata) -> ImagePreprocessor:
        """Return the object that converts image files and Pillow images to the run's input."""
        from mlcli.data.sources.images.prediction import ImagePreprocessor  # Pillow is slow to import

        uses_format_1 = metadata.rules_version == 1
        return ImagePreprocessor(metadata.input_shape, uses_format_1, self.get_foreground_fraction(metadata))

    def resolve_path(self, path: Path, location: Location | None) -> Path:
        """Check that `path` exists and has an accepted type, and return the path to pass to `read_split`."""
        if not path.exists():
            raise InputError(f"{path} does not exist. Specify {self.path_description}.", location)
        require_file_type(path, self.accepted_file_types, f"the source {self.source} requires {self.path_description}")
        return path

    # Splitting and fitting

    def split_rows(
        self,
        data: LabeledData,
        strata: np.ndarray,
        fractions: SplitFractions,
        seed: int,
        metadata: DatasetMetadata | None,
    ) -> SplitRows:
        """Assign each row to a split: as `split_by` says, or else at random, with identical samples kept together.

        Args:
            data: The training files' inputs and labels.
            strata: (N,): the class labels, or zeros if the labels are not classes.
            fractions: The fractions of rows to hold out. One is 0 if that split has its own files.
            seed: The run's seed.
            metadata: As for `read_split`. It must not change the result.
        """
        inputs, labels = data
        if not any(fractions):
            return split_stratified(strata, fractions, seed)
        if self.split_by and self.split_by.time is not None:
            times = self.read_split_keys(inputs, self.split_by.time, True, metadata)
            return split_by_time(strata, times, fractions, seed)
        duplicate_groups = find_duplicate_groups(self.iterate_sample_keys(inputs, metadata), labels)
        if self.split_by and self.split_by.group is not None:
            groups = number_groups(self.read_split_keys(inputs, self.split_by.group, False, metadata))
            return split_by_group(strata, groups, duplicate_groups, fractions, seed)
        return split_at_random(strata, duplicate_groups, fractions, seed)

    def iterate_sample_keys(self, inputs: RawInputs, metadata: DatasetMetadata | None) -> Iterator[np.ndarray]:
        """Yield arrays of N rows, such as the feature columns, in all of which identical samples are equal."""
        encoded = self.encode_inputs(inputs, self.fit_encoder(inputs, np.arange(len(inputs))))
        has_few_columns = encoded.ndim == 2 and encoded.shape[1] <= _MAX_KEY_COLUMNS
        yield from encoded.T if has_few_columns else [encoded]

    def read_split_keys(
        self, inputs: RawInputs, column: str, is_time: bool, metadata: DatasetMetadata | None
    ) -> np.ndarray:
        """Return the `column` of `split_by`, shape (N,): floats that sort by time, or values that identify groups."""
        raise NotImplementedError

    def fit_encoder(self, inputs: RawInputs, train_rows: np.ndarray) -> Any:
        """Fit, on `train_rows` only, the state that `encode_inputs` needs. By default it must be JSON-serializable."""
        return None

    def inherit_encoder(self, inputs: RawInputs, pretrained_encoder: Any) -> Any:
        """Return the encoder for `inputs` if `train.init_from` loads a first layer trained on `pretrained_encoder`."""
        return pretrained_encoder

    def encode_inputs(self, inputs: RawInputs, encoder: Any) -> np.ndarray:
        """Convert raw inputs to a numeric array of N samples, using the result of `fit_encoder`."""
        return inputs

    def store_encoder(self, metadata: DatasetMetadata, encoder: Any) -> DatasetMetadata:
        """Return a copy of `metadata` that holds the result of `fit_encoder`."""
        return replace(metadata, source_state=encoder)

    def get_stored_encoder(self, metadata: DatasetMetadata) -> Any:
        """Return what `store_encoder` stored."""
        return metadata.source_state

    def fit_input_scaler(
        self, inputs: np.ndarray, train_rows: np.ndarray, encoder: Any, has_token_inputs: bool
    ) -> InputScaler:
        """Fit mean and std on the first of the shuffled `train_rows`. uint8 inputs are treated as pixels."""
        if has_token_inputs:
            return InputScaler.create_identity()
        pixels = inputs.dtype == np.uint8
        if not self.normalize:
            return InputScaler.create_identity(pixels)
        fit_rows = train_rows[: max(_SCALER_FIT_MIN_ROWS, _SCALER_FIT_VALUES // inputs[0].size)]
        batch_count = math.ceil(len(fit_rows) / _SCALER_FIT_BATCH_SIZE)
        return InputScaler.fit((inputs[rows] for rows in np.array_split(fit_rows, batch_count)), pixels)

    # Support for `mlcli init`

    def infer_fields(self) -> tuple[Self, np.ndarray]:
        """Return a copy of the source with the fields that `init` infers from the data, and the training labels."""
        _, labels = self.read_training_data(None)
        return self, labels

    def plan_training(self) -> TrainingPlan:
        source, labels = self.infer_fields()
        if source.task != "regress":
            labels = source.decode_class_labels(labels)
        loss = choose_loss(labels, source.task)
        task = Task.REGRESSION if loss == "mse" else Task.CLASSIFICATION
        splits = source.load_splits(0, DataRequirements(task, needs_class_indices=loss == "cross_entropy"))
        source._require_learnable_classes(splits)
        return TrainingPlan(source, splits, loss)

    def suggest_recipe(self, plan: TrainingPlan) -> Recipe:
        return create_supervised_recipe(plan.splits, plan.loss)

    def _require_learnable_classes(self, splits: Splits) -> None:
        classes = splits.metadata.classes or []
        hint = " Choose the column to predict with data.label." if self.has_columns else ""
        if len(classes) == 1:
            raise InputError(f"Every sample has the class {classes[0]!r}. At least two classes are required.{hint}")
        if len(classes) == len(splits.train.inputs[0]) > 2:
            raise InputError(f"Every sample has a class of its own, such as {classes[0]!r}. Classes must repeat.{hint}")

    # The DataSource interface

    def locate_data(self) -> Path:
        if self.path is None:
            return super().locate_data()
        return self.resolve_path(self.path, self.get_location("path"))

    def load_splits(
        self, seed: int, requirements: DataRequirements, stored_metadata: DatasetMetadata | None = None
    ) -> Splits:
        return SplitLoader(self, seed, requirements).load_splits(stored_metadata)

    def load_predefined_test_split(self, metadata: DatasetMetadata) -> Dataset | None:
        test_data = self.read_test_data(metadata)
        return self.create_dataset(test_data, metadata) if test_data else None

    def load_evaluation_data(self, path: Path, metadata: DatasetMetadata, split: str) -> Dataset:
        return self.create_dataset(self._read_path(path, split, metadata), metadata)

    def load_prediction_inputs(self, path: Path, metadata: DatasetMetadata) -> PredictionInputs:
        names: Sequence[str]
        columns = None
        if has_suffix_of(path, FileType.ARRAYS):  # holds samples that are already encoded
            names, inputs = npz.read_prediction_arrays(path, metadata.input_shape)
        else:
            names, raw_inputs = self.read_prediction_inputs(path, metadata)
            inputs = self.encode_inputs(raw_inputs, self.get_stored_encoder(metadata))
            columns = self.get_input_columns(raw_inputs)
        try:
            return PredictionInputs(names, metadata.create_dataset(inputs), columns)
        except InputError as error:
            raise InputError(error.message, Location(str(path))) from None

    # Reading the configured paths

    def _read_path(
        self, path: Path, split: str, metadata: DatasetMetadata | None, location: Location | None = None
    ) -> LabeledData:
        path = self.resolve_path(path, location)
        data = None
        if split == "validation" and self._reads_validation_files(metadata):
            data = self.read_split(path, split, metadata)
        data = data or self.read_split(path, "train" if split == "train" else "test", metadata)
        return data or self.read_fallback_split(path, metadata, location)

    def _reads_validation_files(self, metadata: DatasetMetadata | None) -> bool:
        return self.has_validation_files and (metadata is None or metadata.rules_version > 1)

    def read_validation_data(self, metadata: DatasetMetadata | None) -> LabeledData | None:
        """Return None if the validation split is to be taken from the training files."""
        if self.validation and self._reads_validation_files(metadata):
            return self.read_split(self.locate_data(), "validation", metadata)
        return None

    def read_training_data(self, metadata: DatasetMetadata | None) -> LabeledData:
        return self._read_path(self.locate_data(), "train", metadata, self.get_location("path"))

    def read_test_data(self, metadata: DatasetMetadata | None) -> LabeledData | None:
        """Return None if the test split is to be taken from the training files."""
        if isinstance(self.test, Path):
            return self._read_path(self.test, "test", metadata, self.get_location("test"))
        if self.test is None:
            return self.read_split(self.locate_data(), "test", metadata)
        return None

    def create_dataset(self, data: LabeledData, metadata: DatasetMetadata) -> Dataset:
        """Encode data that is not split, with what `metadata` stores."""
        raw_inputs, labels = data
        if metadata.classes:
            labels = self.decode_class_labels(labels)
        return metadata.create_dataset(self.encode_inputs(raw_inputs, self.get_stored_encoder(metadata)), labels)
