"""The metadata that a run stores about its training data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field, with_config

from mlcli.data.dataset import Dataset
from mlcli.data.normalization import InputScaler, TargetScaler
from mlcli.data.sources.tabular.encoder import TableEncoder
from mlcli.data.tokenizer import Tokenizer
from mlcli.errors import InputError
from mlcli.utils.shapes import Shape

ClassLabels = list[int] | list[str]

# The version of the rules by which a new run reads and splits its data. A stored run keeps its own.
RULES_VERSION = 2


def is_image_shape(shape: Shape) -> bool:
    """Return whether `shape` is the (C, H, W) of a grayscale or RGB image."""
    return len(shape) == 3 and shape[0] in (1, 3)


def get_label_shape(labels: np.ndarray) -> Shape:
    """Return the shape of one sample's label. Labels of shape (N,) and (N, 1) are both scalars."""
    return () if labels.size == len(labels) else labels.shape[1:]


def has_string_dtype(labels: np.ndarray) -> bool:
    return labels.dtype.kind == "U"


def _is_none(value: object) -> bool:
    return value is None


@with_config(serialize_by_alias=True)
@dataclass(frozen=True)
class DatasetMetadata:
    """Everything that is fitted on the training data, and that later commands apply unchanged.

    It is stored in run.json and in exported ONNX files. The aliases are the stored keys, and must not change.

    Attributes:
        input_shape: Shape of one encoded sample.
        label_shape: Shape of one label.
        classes: The label of each output unit, or None unless each sample has exactly one class.
        input_scaler: Standardizes the encoded inputs.
        fingerprint: SHA-256 of the encoded training data. Empty for an imported model.
        vocabulary_size: Number of distinct tokens, if the inputs are token IDs.
        characters: The tokenizer's vocabulary, without special tokens.
        table_encoder: Converts the columns of a table to features.
        target_scaler: Standardizes regression targets.
        source_state: JSON data fitted by a source that has no field of its own here. Not stored if None.
        rules_version: The `RULES_VERSION` that the data was read and split with. Runs of format 1 have no such key.
        split_sizes: The number of samples in "train", "validation" and "test". None for rules version 1.
        split_checksum: Detects a change in the assignment of rows to splits. None if there is no such assignment.
        class_weights: The weight of each class that `train.class_weights` resolved to. Not stored if None.
    """

    input_shape: Annotated[Shape, Field(alias="input")]
    label_shape: Annotated[Shape, Field(alias="label")]
    classes: Annotated[ClassLabels | None, Field(alias="classes")]
    input_scaler: Annotated[InputScaler, Field(alias="preprocessing")]
    fingerprint: Annotated[str, Field(alias="fingerprint")]
    vocabulary_size: Annotated[int | None, Field(alias="vocabulary")] = None
    characters: Annotated[str | None, Field(alias="characters")] = None
    table_encoder: Annotated[TableEncoder | None, Field(alias="table")] = None
    target_scaler: Annotated[TargetScaler | None, Field(alias="targets")] = None
    source_state: Annotated[Any, Field(alias="source_state", exclude_if=_is_none)] = None
    rules_version: Annotated[int, Field(alias="rules", exclude_if=lambda version: version == 1)] = 1
    split_sizes: Annotated[dict[str, int] | None, Field(alias="split_sizes", exclude_if=_is_none)] = None
    split_checksum: Annotated[str | None, Field(alias="split_checksum", exclude_if=_is_none)] = None
    class_weights: Annotated[Sequence[float] | None, Field(alias="class_weights", exclude_if=_is_none)] = None

    def __post_init__(self) -> None:
        """Check that the fields are consistent, since they may come from a damaged file."""
        if min((*self.input_shape, *self.label_shape, self.vocabulary_size or 1)) < 1:
            raise InputError(
                f"sizes must be at least 1; got input={self.input_shape}, label={self.label_shape}, "
                f"vocabulary={self.vocabulary_size}"
            )

        if not self.accepts_scaler(self.input_scaler):
            raise InputError(
                f"preprocessing has {len(self.input_scaler.mean)} means, which does not fit input={self.input_shape}"
            )

        label_size = math.prod(self.label_shape)
        encoder = self.table_encoder
        if encoder and (self.input_shape != (encoder.feature_count,) or len(encoder.label_names) != label_size):
            raise InputError(f"the table's columns do not fit input={self.input_shape} and label={self.label_shape}")
        if self.target_scaler and len(self.target_scaler.mean) != label_size:
            raise InputError(
                f"targets has {len(self.target_scaler.mean)} means, which does not fit label={self.label_shape}"
            )

        if self.classes is not None:
            has_duplicates = len(set(self.classes)) < len(self.classes)
            if self.label_shape or not self.classes or has_duplicates:
                raise InputError(
                    "classes must differ, be non-empty and have a scalar label; "
                    f"got classes={self.classes[:8]}, label={self.label_shape}"
                )
        if self.characters is not None and (
            not self.characters or len(Tokenizer(self.characters)) != self.vocabulary_size
        ):
            raise InputError(f"{len(self.characters)} characters do not fit the vocabulary size {self.vocabulary_size}")

    @property
    def is_imported(self) -> bool:
        """Whether the model was imported without its training data, so that the metadata derives from its graph."""
        return not self.fingerprint

    @property
    def held_out_split(self) -> str | None:
        """The split that gives the run's final score: "test", or else "validation", or None if it has neither."""
        if self.split_sizes is None:
            return "test"
        return next((split for split in ("test", "validation") if self.split_sizes.get(split)), None)

    @property
    def has_image_inputs(self) -> bool:
        return is_image_shape(self.input_shape)

    @property
    def has_string_classes(self) -> bool:
        return any(isinstance(label, str) for label in self.classes or ())

    @property
    def label_names(self) -> list[str] | None:
        """The names of the label columns, or None if the data has no named columns."""
        return self.table_encoder.label_names if self.table_encoder else None

    def accepts_scaler(self, scaler: InputScaler) -> bool:
        """Return whether `scaler` has one mean, or one for each channel or feature of `input_shape`."""
        feature_axis = self.input_shape[:1] if len(self.input_shape) == 3 else self.input_shape[-1:]
        return len(scaler.mean) in (1, *feature_axis)

    def create_dataset(self, inputs: np.ndarray, labels: np.ndarray | None = None) -> Dataset:
        """Create a dataset that applies the fitted scalers, with labels converted to class indices.

        Args:
            inputs: Encoded but unscaled samples, of shape (N, *input_shape).
            labels: Labels as they were read, or None for prediction.

        Raises:
            InputError: If a shape, dtype or class does not match the training data.
        """
        if inputs.shape[1:] != self.input_shape:
            raise InputError(f"The sample shape is {inputs.shape[1:]}, but the run was trained on {self.input_shape}.")
        if labels is not None and get_label_shape(labels) != self.label_shape:
            raise InputError(
                f"The label shape is {get_label_shape(labels)}, but the run was trained on {self.label_shape}."
            )
        if inputs.dtype == np.uint8 and not self.input_scaler.pixels and self.vocabulary_size is None:
            raise InputError(
                "The input dtype is uint8, but the run was not trained on 8-bit pixels. "
                "Convert the input to float32 in the training data's range."
            )
        if labels is not None and self.classes is None and has_string_dtype(labels):
            raise InputError(
                f"Labels such as '{labels.flat[0]}' are strings, but the run was trained on numeric labels. "
                "Correct the labels."
            )
        self.input_scaler.validate_range(inputs)
        if labels is not None and self.classes is not None:
            labels = _to_class_indices(labels.reshape(len(labels)), self.classes)
        return Dataset([inputs], labels, self.input_scaler, target_scaler=self.target_scaler)


def _to_class_indices(labels: np.ndarray, classes: ClassLabels) -> np.ndarray:
    """Return the index of each label in `classes`. If either holds strings, both are compared as strings."""
    class_labels = np.array(classes)
    if has_string_dtype(class_labels) or has_string_dtype(labels):
        class_labels = class_labels.astype(str)
        labels = labels.astype(str, copy=False)
    sort_order = np.argsort(class_labels)
    sorted_positions = np.searchsorted(class_labels[sort_order], labels)
    class_indices = sort_order[np.minimum(sorted_positions, len(class_labels) - 1)]
    unknown_labels = labels[class_labels[class_indices] != labels]
    if len(unknown_labels):
        raise InputError(
            f"The label {unknown_labels[0]} is not among the training data's {len(classes)} classes, "
            f"such as {classes[:8]}. Remove or relabel its samples, or add the class to the training data."
        )
    return class_indices
