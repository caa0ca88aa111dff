"""Encoding a run's files for a message, because hosts share no file system."""

import base64
from pathlib import Path

from mlcli.distributed.protocol import EncodedFiles
from mlcli.runs.directory import CHECKPOINT_SUFFIX, CHECKPOINTS_DIRECTORY, METADATA_FILE, METRICS_FILE, RunDirectory
from mlcli.utils.filesystem import write_atomically

_BEST_CHECKPOINT_FILE = f"{CHECKPOINTS_DIRECTORY}/best{CHECKPOINT_SUFFIX}"
_LAST_CHECKPOINT_FILE = f"{CHECKPOINTS_DIRECTORY}/last{CHECKPOINT_SUFFIX}"

# In write order: a crash between any two writes leaves a resumable run. No other received name is ever written.
_TRANSFERRED_FILES = (METRICS_FILE, _BEST_CHECKPOINT_FILE, _LAST_CHECKPOINT_FILE, METADATA_FILE)


def encode_run_files(run_path: Path) -> EncodedFiles:
    """Encode the metrics, checkpoints and metadata that exist in a run directory."""
    return {name: _encode_file(run_path / name) for name in _TRANSFERRED_FILES if (run_path / name).exists()}


def encode_init_from_files(source: Path) -> EncodedFiles:
    """Encode the files that `train.init_from` reads. `source` is a run directory or one of its checkpoints."""
    directory = RunDirectory.find(source)
    checkpoint_path = source if source.suffix == CHECKPOINT_SUFFIX else directory.find_checkpoint(None)
    return {
        METADATA_FILE: _encode_file(directory.metadata_path),
        _BEST_CHECKPOINT_FILE: _encode_file(checkpoint_path),
    }


def write_run_files(files: EncodedFiles, run_path: Path) -> None:
    create_run_directory(run_path)
    for name in _TRANSFERRED_FILES:
        if name in files:
            write_atomically(run_path / name, base64.b64decode(files[name]))


def create_run_directory(run_path: Path) -> None:
    """Create the directories of a run, if they do not exist."""
    RunDirectory(run_path).checkpoints_path.mkdir(parents=True, exist_ok=True)


def _encode_file(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()
