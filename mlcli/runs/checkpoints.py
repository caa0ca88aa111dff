"""Checkpoint files: safetensors, written atomically and verified by a checksum.

Tensors are named `<parameter>` and `optimizer/<slot>/<parameter>`. The file's metadata holds `epoch`, `step` and
`sha256`, and in a resumable checkpoint also `state`: a `TrainingState` as JSON.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import safetensors
import safetensors.numpy

from mlcli.errors import InputError, Location
from mlcli.runs.directory import CONFIG_FILE, METADATA_FILE
from mlcli.runs.migrations import migrate_checkpoint_state
from mlcli.training.state import SerializedAccumulator, SerializedProgress
from mlcli.utils.filesystem import write_atomically

type Tensors = Mapping[str, np.ndarray]

_OPTIMIZER_PREFIX = "optimizer/"
_STATE_KEY = "state"
_CHECKSUM_KEY = "sha256"


class TrainingState(SerializedProgress):
    """All that resuming needs besides tensors. The keys are part of the run format."""

    recent: SerializedAccumulator  # the steps since the last row of the metrics log
    metrics_bytes: int  # the size of the metrics log


class Checkpoint(NamedTuple):
    """The content of a resumable checkpoint."""

    weights: Tensors
    optimizer_state: Tensors  # named `<slot>/<parameter>`
    training_state: TrainingState


def save_checkpoint(
    path: Path,
    weights: Tensors,
    position: Mapping[str, int],
    optimizer_state: Tensors | None = None,
    training_state: TrainingState | None = None,
) -> None:
    """Write a checkpoint. `position` holds `epoch` and `step`. It is resumable if the two states are given."""
    tensors = dict(weights)
    for name, array in (optimizer_state or {}).items():
        tensors[_OPTIMIZER_PREFIX + name] = array
    metadata = {key: str(value) for key, value in position.items()}
    if training_state:
        metadata[_STATE_KEY] = json.dumps(training_state)
    metadata[_CHECKSUM_KEY] = _compute_checksum(tensors, metadata)
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def load_weights(path: Path) -> Tensors:
    """Return the weights in a checkpoint, or in any other safetensors file.

    Raises:
        InputError: If the file is unreadable or damaged.
    """
    tensors, _ = _read_verified(path)
    return _select_weights(tensors)


def load_checkpoint(path: Path) -> Checkpoint:
    """Return the content of a resumable checkpoint.

    Raises:
        InputError: If the file is unreadable or damaged, or has no training state.
    """
    tensors, metadata = _read_verified(path)
    if _STATE_KEY not in metadata or _CHECKSUM_KEY not in metadata:
        message = "The checkpoint has only weights, or lacks its checksum. Start a new run from it with init_from."
        raise InputError(message, Location(str(path)))
    optimizer_state = {
        name.removeprefix(_OPTIMIZER_PREFIX): array
        for name, array in tensors.items()
        if name.startswith(_OPTIMIZER_PREFIX)
    }
    # The checksum covers the state, so it needs no validation.
    training_state = cast(TrainingState, migrate_checkpoint_state(json.loads(metadata[_STATE_KEY])))
    return Checkpoint(_select_weights(tensors), optimizer_state, training_state)


@contextlib.contextmanager
def report_mismatch(path: Path) -> Iterator[None]:
    """Report an InputError from the block as a mismatch between the checkpoint at `path` and its run."""
    try:
        yield
    except InputError as error:
        message = (
            f"The checkpoint does not fit the run's {CONFIG_FILE} and {METADATA_FILE}. {error.message} "
            "Copy the run again."
        )
        raise InputError(message, Location(str(path))) from None


def convert_to_float16(weights: Tensors) -> Tensors:
    """Convert the tensors whose magnitude suits float16. The others, such as some variances, are kept as they are."""
    limits = np.finfo(np.float16)
    converted = dict(weights)
    for name, array in weights.items():
        if 16 * limits.tiny < np.abs(array).max() < limits.max:
            converted[name] = array.astype(np.float16)
    return converted


def _select_weights(tensors: Tensors) -> Tensors:
    return {name: array for name, array in tensors.items() if not name.startswith(_OPTIMIZER_PREFIX)}


def _read_verified(path: Path) -> tuple[Tensors, Mapping[str, str]]:
    """Return a file's tensors and metadata. The checksum is verified if there is one."""

    def create_error(problem: str) -> InputError:
        return InputError(f"{problem}. Copy the run again, or use its other checkpoint.", Location(str(path)))

    try:
        with safetensors.safe_open(path, "numpy") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            metadata = file.metadata() or {}
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise create_error(f"The checkpoint cannot be read ({error})") from None
    if _CHECKSUM_KEY in metadata and metadata[_CHECKSUM_KEY] != _compute_checksum(tensors, metadata):
        raise create_error("The checkpoint is damaged: its checksum does not match its content")
    for name, array in tensors.items():
        if np.iscomplexobj(array) or array.size == 0 or np.isnan(array).any():
            raise create_error(f"The checkpoint's tensor {name} is empty, complex or NaN")
    return tensors, metadata


def _compute_checksum(tensors: Tensors, metadata: Mapping[str, str]) -> str:
    """SHA-256 of the state, and then of each tensor's name and bytes, in name order."""
    digest = hashlib.sha256(metadata.get(_STATE_KEY, "").encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).data)
    return digest.hexdigest()
