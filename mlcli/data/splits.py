"""Training, validation and test splits: their types, and the hashes that detect changed data."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from mlcli.data.cache import iterate_blocks
from mlcli.data.dataset import Dataset
from mlcli.data.metadata import DatasetMetadata
from mlcli.data.pretrained import PretrainedData
from mlcli.errors import InputError

SPLIT_NAMES = ("train", "validation", "test")


class DataRequirements(NamedTuple):
    """How the model and its loss interpret the data."""

    task: str | None = None  # "classify" or "regress"; None if no loss reads the labels
    has_token_inputs: bool = False  # whether the inputs are token IDs, which are not scaled
    needs_class_indices: bool = False  # whether every loss that reads the labels takes class indices
    pretrained: PretrainedData | None = None  # for a new run with `train.init_from`


@dataclass(frozen=True)
class Splits:
    """The datasets of a run, and the metadata fitted on the training split.

    Attributes:
        methods: For `mlcli init`, how each held-out split was chosen, by the split's name.
    """

    train: Dataset
    validation: Dataset | None
    test: Dataset | None
    metadata: DatasetMetadata
    methods: Mapping[str, str] = field(default_factory=dict)

    @property
    def datasets(self) -> dict[str, Dataset]:
        """The splits that exist, by name."""
        datasets = zip(SPLIT_NAMES, (self.train, self.validation, self.test), strict=True)
        return {name: dataset for name, dataset in datasets if dataset is not None}

    def store_sizes(self) -> Self:
        """Return a copy whose metadata holds the size of each split."""
        split_sizes = dict.fromkeys(SPLIT_NAMES, 0) | {name: len(dataset) for name, dataset in self.datasets.items()}
        return replace(self, metadata=replace(self.metadata, split_sizes=split_sizes))


def compute_fingerprint(inputs: np.ndarray, labels: np.ndarray) -> str:
    """Return the SHA-256 of the arrays' shapes, dtypes and contents."""
    header = (inputs.shape, inputs.dtype.name, labels.shape, labels.dtype.name)
    digest = hashlib.sha256(repr(header).encode())
    for array in (inputs, labels):
        for block in iterate_blocks(array):
            digest.update(np.ascontiguousarray(block).data)
    return digest.hexdigest()


def compute_data_digest(splits: Splits) -> str:
    """Return a hash of the content of all splits. The fingerprint alone omits held-out data that has its own arrays."""
    digest = hashlib.sha256(f"{splits.metadata.fingerprint} {splits.metadata.split_checksum}".encode())
    for dataset in splits.datasets.values():
        if dataset.inputs[0] is not splits.train.inputs[0]:
            digest.update(compute_fingerprint(*dataset.arrays).encode())
    return digest.hexdigest()


def require_unchanged_data(
    fingerprint: str, stored_metadata: DatasetMetadata | None, split_checksum: str | None = None
) -> None:
    """Raise InputError if `fingerprint` or `split_checksum` differs from that of a stored run."""
    if stored_metadata is None:
        return
    if stored_metadata.fingerprint != fingerprint or stored_metadata.split_checksum not in (None, split_checksum):
        raise InputError(
            "The training data has changed since this run was trained, so its splits cannot be reproduced. "
            "Restore the original files, or train a new run."
        )
