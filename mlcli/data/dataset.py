"""In-memory or memory-mapped datasets, their batching, and validation of the arrays that callers pass."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mlcli.backends import Backend
from mlcli.data.augmentation import Augmentation
from mlcli.data.normalization import InputScaler, TargetScaler
from mlcli.errors import InputError

Indices = np.ndarray | slice
Inputs = Any  # an array, or for a model with several inputs a list of arrays or a mapping from input name to array

# The label of padded positions, which no loss or metric counts. The value is that of PyTorch's `ignore_index`.
IGNORE_INDEX = -100


@dataclass(frozen=True)
class Dataset:
    """Inputs and labels, with the transforms to apply to each batch.

    The arrays keep the dtype they were read with, such as uint8 for images. Only a batch is converted to floats.

    Attributes:
        inputs: One array per model input, each with samples on the first axis.
        labels: Class indices or regression targets, or None for unlabeled data.
        input_scaler: Applied to the first input.
        rows: The rows of the arrays that belong to this dataset, or None for all. Splits share their arrays.
        augmentation: Applied to the first input, in training only.
        lengths: For sequences, the padded length of each row. A batch is truncated to its longest sequence.
        batched: If False, the arrays have no batch axis and form a single sample.
        target_scaler: Applied to the labels.
        has_sequence_labels: If True, the labels have a time axis, and are truncated together with the inputs.
    """

    inputs: Sequence[np.ndarray]
    labels: np.ndarray | None = None
    input_scaler: InputScaler | None = None
    rows: np.ndarray | None = None
    augmentation: Augmentation | None = None
    lengths: np.ndarray | None = None
    batched: bool = True
    target_scaler: TargetScaler | None = None
    has_sequence_labels: bool = False

    def __post_init__(self) -> None:
        if not self.batched:
            return
        sample_counts = [len(array) if array.ndim else 0 for array in self.arrays]
        if len(set(sample_counts)) > 1:
            raise InputError(f"Inputs and labels must have the same number of samples; got {sample_counts}.")
        if sample_counts[0] == 0:
            raise InputError(
                f"The input of shape {self.arrays[0].shape} has no samples. Pass an array with samples on axis 0."
            )

    @property
    def arrays(self) -> list[np.ndarray]:
        """The inputs, followed by the labels if there are any."""
        if self.labels is None:
            return list(self.inputs)
        return [*self.inputs, self.labels]

    def __len__(self) -> int:
        if not self.batched:
            return 1
        return len(self.inputs[0] if self.rows is None else self.rows)

    def select_subset(self, indices: np.ndarray) -> Self:
        """Return a dataset of the samples at `indices`, without copying the arrays."""
        return replace(self, rows=indices if self.rows is None else self.rows[indices])

    def select_evenly(self, max_count: int) -> Self:
        """Return at most `max_count` evenly spaced samples."""
        return self.select_subset(np.linspace(0, len(self) - 1, min(len(self), max_count), dtype=int))

    def to_device(self, ops: Backend) -> Self:
        """Copy the samples to the backend's device memory, if it has separate memory and they fit."""
        if not self.batched:
            return self
        sample_bytes = sum(array[:1].nbytes for array in self.arrays)
        if not ops.can_store_dataset(sample_bytes * len(self)):
            return self
        host_inputs = [self.take_rows(array) for array in self.inputs]
        if self.input_scaler:
            self.input_scaler.validate_range(host_inputs[0])
        inputs = [ops.xp.asarray(array) for array in host_inputs]
        labels = None if self.labels is None else ops.xp.asarray(self.take_rows(self.labels))
        lengths = None if self.lengths is None else self.take_rows(self.lengths)
        return replace(self, inputs=inputs, labels=labels, lengths=lengths, rows=None)

    def take_rows(self, array: np.ndarray, indices: Indices = slice(None)) -> np.ndarray:
        """Return the rows of `array`, one of this dataset's arrays, that hold the samples at `indices`."""
        rows = indices if self.rows is None else self.rows[indices]
        if isinstance(rows, slice) or not array.flags.c_contiguous:
            return array[rows]
        return array.take(rows, axis=0)

    def count_samples(self, indices: Indices) -> int:
        """Return the number of samples that `indices` selects."""
        if isinstance(indices, slice):
            return len(range(len(self))[indices])
        return len(indices)

    def get_batch(
        self, indices: Indices, augmentation_seed: Sequence[int] | None = None, shard: slice | None = None
    ) -> list[np.ndarray]:
        """Return the transformed inputs of the samples at `indices`, followed by their labels if there are any.

        Args:
            indices: The samples of the batch.
            augmentation_seed: Seeds the augmentation. None, as in evaluation, disables it.
            shard: Return only these rows of the batch. The other rows are not read.
        """
        read_indices = indices
        if shard is not None:
            index_array = np.arange(*indices.indices(len(self))) if isinstance(indices, slice) else indices
            read_indices = index_array[shard]
        arrays = [self.take_rows(array, read_indices) for array in self.arrays] if self.batched else self.arrays

        if self.lengths is not None:
            max_length = self.take_rows(self.lengths, indices).max()  # of the full batch, so that all shards agree
            sequence_count = len(arrays) if self.has_sequence_labels else len(self.inputs)
            arrays[:sequence_count] = [array[:, :max_length] for array in arrays[:sequence_count]]
        if self.augmentation and augmentation_seed is not None:
            rng = np.random.default_rng(augmentation_seed)
            arrays[0] = self.augmentation.transform(arrays[0], rng, shard, self.count_samples(indices))
        if self.input_scaler:
            arrays[0] = self.input_scaler.transform(arrays[0])
        if self.target_scaler and self.labels is not None:
            arrays[-1] = self.target_scaler.transform(arrays[-1])
        return arrays

    def create_batch_indices(self, batch_size: int, rng: np.random.Generator | None = None) -> list[Indices]:
        """Partition the samples into batches, shuffled if `rng` is given, and return the indices of each.

        Sequences are bucketed by length, so their batches are not in sample order even without `rng`.
        """
        if self.lengths is None and rng is None:
            return [slice(start, start + batch_size) for start in range(0, len(self), batch_size)]

        permutation = np.arange(len(self)) if rng is None else rng.permutation(len(self))
        buckets = [permutation]
        if self.lengths is not None:
            lengths = self.take_rows(self.lengths, permutation)
            buckets = [permutation[lengths == length] for length in np.unique(lengths)]
        batch_indices: list[Indices] = [
            bucket[start : start + batch_size] for bucket in buckets for start in range(0, len(bucket), batch_size)
        ]
        if rng is not None and len(buckets) > 1:
            return [batch_indices[index] for index in rng.permutation(len(batch_indices))]
        return batch_indices


def to_numeric_array(values: Any) -> np.ndarray:
    """Convert `values` to an array, raising InputError if they are ragged or not numeric."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError("All samples must have the same shape. Pad or resize them first.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"Expected an array of numbers, but got dtype {array.dtype.name}. Encode strings as class indices."
        )
    return array


def to_input_arrays(x: Inputs, input_names: Collection[str] | None) -> list[np.ndarray]:
    """Convert `x` to one array per model input, in the order of the declared `input_names`."""
    if isinstance(x, Mapping):
        if input_names is None or set(x) != set(input_names):
            raise InputError(f"The model's inputs are {list(input_names or ['input'])}, not {list(x)}.")
        return [to_numeric_array(x[name]) for name in input_names]
    if input_names is None or len(input_names) == 1:
        return [to_numeric_array(x)]
    if not isinstance(x, list | tuple) or len(x) != len(input_names):
        raise InputError(f"The model has the inputs {list(input_names)}. Pass a list with one array for each.")
    return [to_numeric_array(array) for array in x]


def require_finite(dataset: Dataset | None) -> None:
    """Raise InputError if `dataset` contains NaN or infinity.

    A subset is skipped: its source validated the arrays while reading them, and they may be too large to scan again.
    """
    if dataset is None or dataset.rows is not None:
        return
    for array in dataset.arrays:
        if array.dtype.kind == "f" and not (np.isfinite(array.min()) and np.isfinite(array.max())):
            row = int(np.argwhere(~np.isfinite(array))[0, 0])
            raise InputError(f"Sample {row} holds NaN or infinity. Replace the value, or remove the sample.")
