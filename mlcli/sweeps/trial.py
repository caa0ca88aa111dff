"""One trial of a sweep, and how to train it. Both the sweep runner and sweep workers use this."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mlcli.api import resume, train
from mlcli.errors import InputError, TrainingError
from mlcli.runs.directory import (
    CHECKPOINT_SUFFIX,
    CHECKPOINTS_DIRECTORY,
    CONFIG_FILE,
    LOCK_FILE,
    METRICS_FILE,
    RunDirectory,
    is_run_locked,
)
from mlcli.runs.summary import summarize_run
from mlcli.workflows.train import SetupHook

_STARTUP_FILES = {CHECKPOINTS_DIRECTORY, CONFIG_FILE, METRICS_FILE, LOCK_FILE}  # what a run has before its metadata


@dataclass(frozen=True)
class Trial:
    """One point of a search space.

    Attributes:
        run: The trial's run directory.
        overrides: The `KEY=VALUE` overrides of the sweep's config.
        varied_settings: The values, as typed, of the keys that differ between trials.
        worker_name: The worker to which the trial was assigned, if the sweep has workers.
    """

    run: Path
    overrides: list[str]
    varied_settings: dict[str, str]
    worker_name: str | None = None


class CompletedTrial(NamedTuple):
    trial: Trial
    error: Exception | None  # None if it succeeded


def is_run_finished(run_path: Path) -> bool:
    return summarize_run(run_path).status == "finished"


def train_trial(
    config: str | Path,
    overrides: Sequence[str],
    run_path: Path,
    *,
    device: str,
    threads: int | None,
    on_setup: SetupHook | None,
) -> Exception | None:
    """Start the trial's run, or resume it if it is unfinished. Errors are returned, so that the sweep can continue."""
    try:
        if not RunDirectory(run_path).has_metadata():
            remove_unstarted_run(run_path)
            train(config, overrides, run=run_path, device=device, threads=threads, on_setup=on_setup)
        elif not is_run_finished(run_path):
            resume(run_path, device=device, threads=threads, on_setup=on_setup)
    except MemoryError:
        return TrainingError("Out of memory.")
    except (InputError, TrainingError, OSError) as error:
        return error
    return None


def remove_unstarted_run(run_path: Path) -> None:
    """Delete the directory of a trial that was killed before it wrote metadata or a checkpoint.

    Such a run cannot be resumed, and a new run refuses a non-empty directory. A directory with any other file is kept.
    """
    checkpoint_directory = RunDirectory(run_path).checkpoints_path
    if not checkpoint_directory.is_dir() or any(checkpoint_directory.glob(f"*{CHECKPOINT_SUFFIX}")):
        return
    if is_run_locked(run_path):
        return
    if all(path.name in _STARTUP_FILES or path.match(".*.tmp") for path in run_path.iterdir()):
        shutil.rmtree(run_path)
