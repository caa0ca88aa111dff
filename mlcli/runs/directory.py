"""The directory of one run: its file names, its creation, its lock, and access to its files.

`mlcli runs` and shell completion import this module, and must not load NumPy, pydantic or PyYAML. Those, and filelock,
which most commands never use, are imported by the few functions that need them.
"""

import contextlib
import errno
import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mlcli.errors import InputError, Location, suggest_names

if TYPE_CHECKING:
    from mlcli.runs.metadata import RunMetadata

DEFAULT_RUNS_DIRECTORY = Path("runs")

# Relative to a run's directory.
CONFIG_FILE = "config.yaml"
METADATA_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
LOCK_FILE = ".lock"
CHECKPOINTS_DIRECTORY = "checkpoints"
CHECKPOINT_SUFFIX = ".safetensors"
CHECKPOINT_NAMES = ("best", "last")
PREVIOUS_DIRECTORY = "previous"

_LOCK_TIMEOUT = 1.0  # seconds; `mlcli runs` holds the lock briefly to probe it

logger = logging.getLogger(__name__)


class RunDirectory:
    """The files of the run in `path`. Constructing one does not access the disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / CONFIG_FILE
        self.metadata_path = path / METADATA_FILE
        self.metrics_path = path / METRICS_FILE
        self.checkpoints_path = path / CHECKPOINTS_DIRECTORY
        self._created_directories: list[Path] = []  # by `create`: `path` and its ancestors, innermost first

    @classmethod
    def create(cls, name: str, path: Path | None) -> Self:
        """Create a run's directory: `path` if given, or else the first unused of runs/<name>, runs/<name>-2, ...

        Raises:
            InputError: If `path` is neither new nor an empty directory, or if the directory cannot be created.
            OSError: If the disk is full.
        """
        if path is None:
            directories = (cls(DEFAULT_RUNS_DIRECTORY / candidate) for candidate in generate_numbered_names(name))
            return next(directory for directory in directories if directory._try_create())
        directory = cls(path)
        if not directory._try_create():
            raise InputError(f"{path} already exists, and a run never overwrites files. Choose a new directory.")
        return directory

    def _try_create(self) -> bool:
        """Return False if the path is in use, or if another process claims it first."""
        if _is_path_in_use(self.path):
            return False
        self._created_directories = [path for path in (self.path, *self.path.parents) if not path.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.checkpoints_path.mkdir()  # atomic: only one of two processes succeeds
        except OSError as error:
            if isinstance(error, FileExistsError) and self.path.is_dir():
                return False
            self._remove_created_directories()
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(error.errno, f"Cannot create {self.path}: {error.strerror}") from None
            raise InputError(f"Cannot create {self.path}: {error.strerror}. Choose another directory.") from None
        return True

    @contextlib.contextmanager
    def remove_if_incomplete(self) -> Iterator[Self]:
        """Undo `create` if the block raises before the directory has both its metadata and a checkpoint."""
        try:
            yield self
        except BaseException:
            has_checkpoint = any(self.get_checkpoint_path(name).exists() for name in CHECKPOINT_NAMES)
            if not (has_checkpoint and self.has_metadata()):
                shutil.rmtree(self.checkpoints_path, ignore_errors=True)
                for name in (METADATA_FILE, CONFIG_FILE, METRICS_FILE, LOCK_FILE):
                    with contextlib.suppress(OSError):
                        (self.path / name).unlink()
                self._remove_created_directories()
            raise

    def _remove_created_directories(self) -> None:
        for path in self._created_directories:
            with contextlib.suppress(OSError):  # another process may have put its own run there
                path.rmdir()

    @classmethod
    def find(cls, path: Path) -> Self:
        """Return the run that `path` is, or that contains `path` at most two levels down.

        Raises:
            InputError: If there is no such run. The message suggests a nearby one.
        """
        if path.exists():
            for candidate in (path, path.parent, path.parent.parent):
                directory = cls(candidate)
                if directory.has_metadata():
                    return directory
            problem = f"is not a run: it has no {METADATA_FILE}"
        else:
            problem = "does not exist"
        parents = {path, path.parent, DEFAULT_RUNS_DIRECTORY}
        nearby_runs = sorted(str(run) for parent in parents for run in find_child_runs(parent))
        hint = "Create a run with `mlcli train`."
        if nearby_runs and not path.suffix:
            hint = suggest_names(path, nearby_runs)
        raise InputError(f"{path} {problem}. {hint}")

    # The copy of a finished run that is extended

    @property
    def previous(self) -> RunDirectory:
        """The run as it was before its latest extension. It exists if `is_extended`."""
        return RunDirectory(self.path / PREVIOUS_DIRECTORY)

    @property
    def is_extended(self) -> bool:
        """Whether the run has been resumed after it had finished."""
        return self.previous.has_metadata()

    def copy_to(self, destination: RunDirectory) -> None:
        """Copy the run's files over those of `destination`. The metadata is last, because it marks a complete run."""
        from mlcli.utils.filesystem import write_atomically

        checkpoint_paths = map(self.get_checkpoint_path, CHECKPOINT_NAMES)
        for path in (*checkpoint_paths, self.metrics_path, self.config_path, self.metadata_path):
            if path.exists():
                write_atomically(destination.path / path.relative_to(self.path), path.read_bytes())

    def remove(self) -> None:
        """Delete the directory, if it exists. It stops being a run first."""
        self.metadata_path.unlink(missing_ok=True)
        shutil.rmtree(self.path, ignore_errors=True)

    # Checkpoints

    def get_checkpoint_path(self, name: str) -> Path:
        """Return the path of the checkpoint "best" or "last", which may not exist."""
        return self.checkpoints_path / f"{name}{CHECKPOINT_SUFFIX}"

    def find_checkpoint(self, name: str | None) -> Path:
        """Return the path of checkpoint `name`. The default is "best", or "last" if no epoch was completed."""
        if name is None:
            name = "best"
            if not self.get_checkpoint_path("best").exists() and self.get_checkpoint_path("last").exists():
                logger.warning("%s has no best checkpoint, so its last one is used.", self.path)
                name = "last"
        if name not in CHECKPOINT_NAMES:
            raise InputError(f"Unknown checkpoint '{name}'. {suggest_names(name, CHECKPOINT_NAMES)}")
        return self.get_checkpoint_path(name)

    def resolve_checkpoint(self, path: Path, name: str | None = None) -> Path:
        """Like `find_checkpoint`, but the default is `path`, by which the run was found, if that is a checkpoint."""
        return path if name is None and path.suffix == CHECKPOINT_SUFFIX else self.find_checkpoint(name)

    # Config and metadata

    def write_config(self, config: Mapping[str, Any]) -> None:
        from mlcli.config import yaml
        from mlcli.utils.filesystem import write_atomically

        write_atomically(self.config_path, yaml.dump_yaml(config).encode())

    def has_metadata(self) -> bool:
        """Return whether run.json exists, which is what makes a directory a run."""
        return self.metadata_path.is_file()

    def read_raw_metadata(self) -> Any:
        """Return the JSON value in run.json, without validating it.

        Raises:
            OSError, ValueError, RecursionError: If the file cannot be read or parsed.
        """
        return json.loads(self.metadata_path.read_bytes())

    def read_metadata(self) -> RunMetadata:
        """Return the validated content of run.json.

        Raises:
            InputError: If the file is damaged, or has a newer format.
        """
        from mlcli.runs import metadata, migrations

        try:
            return metadata.parse_metadata(migrations.migrate_metadata(self.read_raw_metadata()))
        except migrations.NewerFormatError as error:
            message = f"{self.path} was written by a newer mlcli (format {error.version}). Upgrade mlcli."
            raise InputError(message) from None
        except (OSError, ValueError, RecursionError) as error:
            message = f"The run's metadata record is damaged ({error}). Copy the run again."
            raise InputError(message, Location(str(self.metadata_path))) from None

    def write_metadata(self, metadata: RunMetadata) -> None:
        from mlcli.utils.filesystem import write_atomically

        write_atomically(self.metadata_path, metadata.model_dump_json(indent=2).encode())

    # The metrics log

    def append_metrics(self, row: Mapping[str, object]) -> None:
        with self.metrics_path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def get_metrics_size(self) -> int:
        """Return the size of the metrics log in bytes."""
        return self.metrics_path.stat().st_size if self.metrics_path.exists() else 0

    def sync_metrics(self) -> None:
        """Flush the metrics log to the storage device."""
        with self.metrics_path.open("ab") as file:
            os.fsync(file.fileno())

    def discard_uncommitted_writes(self, metrics_size: int) -> None:
        """Remove what a killed process wrote after its last checkpoint, when the log had `metrics_size` bytes."""
        if self.get_metrics_size() > metrics_size:
            os.truncate(self.metrics_path, metrics_size)
        for temporary_file in [*self.path.glob(".*.tmp"), *self.checkpoints_path.glob(".*.tmp")]:
            temporary_file.unlink()


def generate_numbered_names(stem: str, separator: str = "-") -> Iterator[str]:
    """Yield stem, stem-2, stem-3, ... without end, for the caller to take the first that is unused."""
    yield stem
    for number in itertools.count(2):
        yield f"{stem}{separator}{number}"


def find_child_runs(parent: Path) -> list[Path]:
    """Return the immediate subdirectories of `parent` that are runs."""
    return [metadata_path.parent for metadata_path in parent.glob(f"*/{METADATA_FILE}")]


def _is_path_in_use(path: Path) -> bool:
    if not path.exists():
        return path.is_symlink()  # a dangling link
    return path.is_file() or any(path.iterdir())


@contextlib.contextmanager
def lock_run(path: Path) -> Iterator[None]:
    """Hold the write lock of the run in `path`. The operating system releases it however the process ends."""
    import filelock

    file_lock = filelock.FileLock(path / LOCK_FILE)
    try:
        file_lock.acquire(_LOCK_TIMEOUT)
    except filelock.Timeout:
        raise InputError(f"Another process is writing {path}. Wait for it, or stop it first.") from None
    try:
        yield
    finally:
        file_lock.release()


def is_run_locked(path: Path) -> bool:
    """Return whether a process holds the write lock of the run in `path`."""
    import filelock

    lock_path = path / LOCK_FILE
    if not lock_path.exists():
        return False
    try:
        with filelock.FileLock(lock_path, timeout=0):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # for example a read-only directory
        return False
