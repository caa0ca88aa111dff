"""The resume workflow: validate the overrides, rebuild the data and the model, and train from the last checkpoint."""

import collections
import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlcli.errors import InputError, TrainingError
from mlcli.runs import checkpoints
from mlcli.runs.comparison import find_differing_keys, flatten_config
from mlcli.runs.config import RunConfig, read_config
from mlcli.runs.directory import RunDirectory, lock_run
from mlcli.runs.metadata import ConfigChange, RunMetadata
from mlcli.training.callbacks import Callback
from mlcli.training.state import Progress
from mlcli.workflows.extension import back_up_finished_run, revert_failed_extension
from mlcli.workflows.fine_tune import load_pretrained_weights
from mlcli.workflows.launcher import Launcher
from mlcli.workflows.load import build_model
from mlcli.workflows.train import RunContext, SetupHook, TrainResult, create_train_result, run_training

_OVERRIDABLE_KEYS = (
    "train.epochs",
    "train.lr",
    "train.schedule",
    "train.clip_norm",
    "train.early_stopping",
    "train.checkpoint_every",
    "train.precision",
    "data.path",
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredRun:
    """A run on disk that has been opened for resuming."""

    directory: RunDirectory
    metadata: RunMetadata
    stored_config: RunConfig
    config: RunConfig  # `stored_config` with the overrides applied

    @property
    def is_train_config_changed(self) -> bool:
        stored_values = self.stored_config.train.to_config(include_defaults=True)
        return self.config.train.to_config(include_defaults=True) != stored_values

    @property
    def changed_values(self) -> dict[str, tuple[Any, Any]]:
        """The old and the new value of each field that the overrides change, by key such as train.lr."""
        old_values = flatten_config(self.stored_config.to_resolved_config(), max_depth=2)
        new_values = flatten_config(self.config.to_resolved_config(), max_depth=2)
        keys = find_differing_keys([old_values, new_values])
        return {key: (old_values.get(key), new_values.get(key)) for key in sorted(keys)}

    @property
    def is_complete(self) -> bool:
        """Whether the run has finished training, and the overrides leave nothing to train."""
        is_trained = self.metadata.status == "finished" and not self.metadata.data.is_imported
        return is_trained and not self.is_train_config_changed

    @property
    def has_last_checkpoint(self) -> bool:
        return self.directory.get_checkpoint_path("last").exists()


@contextlib.contextmanager
def open_stored_run(path: Path, overrides: Sequence[str]) -> Iterator[StoredRun]:
    """Lock the run that contains `path` for the `with` block, and check that it can be resumed with `overrides`."""
    directory = RunDirectory.find(path)
    with lock_run(directory.path):
        run = StoredRun(
            directory,
            metadata=directory.read_metadata(),
            stored_config=read_config(directory.config_path),
            config=read_config(directory.config_path, overrides),
        )
        _validate_overrides(run)
        has_trained = run.metadata.steps > 0 or run.metadata.status == "finished"
        if has_trained and not run.is_complete and not run.has_last_checkpoint:
            raise InputError(f"{directory.path} has no last checkpoint. Start a new run from it with train.init_from.")
        yield run


def report_finished_run(run: StoredRun, start_time: float) -> TrainResult:
    """Log that there is nothing to train, and return the stored result."""
    hint = "start a new run from it with train.init_from"
    if run.has_last_checkpoint:
        hint = f"increase the epoch count, as in train.epochs={2 * run.config.train.epochs}"
    logger.info("%s is finished. To train longer, %s.", run.directory.path, hint)
    return create_train_result(run.directory, run.metadata, start_time)


def resume_run(
    run: StoredRun,
    launcher: Launcher,
    *,
    device: str | None,
    callbacks: Sequence[Callback],
    on_setup: SetupHook | None,
    start_time: float,
) -> TrainResult:
    """Continue training `run`. The data is prepared with the run's stored dataset metadata; nothing is refitted."""
    config = run.config
    metadata = run.metadata
    splits = config.load_splits(metadata.data)
    model = build_model(config, metadata.data, device or str(metadata.device_info["device"]), launcher.threads)
    if config.train.init_from and not run.has_last_checkpoint:
        load_pretrained_weights(model, config.train.init_from)

    previous_hardware = _describe_hardware(metadata)
    metadata.device_info = model.ops.describe()
    metadata.workers = launcher.prepare_workers(config, model, splits, metadata)
    current_hardware = _describe_hardware(metadata)
    if current_hardware != previous_hardware:
        message = "The run began on %s, so on %s it matches an uninterrupted run only up to rounding."
        logger.warning(message, previous_hardware, current_hardware)

    metadata.changes += _list_changes(run)
    if metadata.status == "finished":
        back_up_finished_run(run.directory)
    try:
        return run_training(
            RunContext(run.directory.path, config, model, splits, metadata.worker_threads),
            launcher,
            metadata,
            callbacks=[_ResumeLogger(run.stored_config, config), *callbacks],
            on_setup=on_setup,
            start_time=start_time,
            reset_early_stopping=run.is_train_config_changed,
        )
    except TrainingError as error:
        if not run.directory.is_extended or isinstance(error.__cause__, OSError):
            raise
        if revert_failed_extension(model, splits, run.directory):
            raise TrainingError(f"{error} {run.directory.path} was restored to its finished state.") from None
        raise TrainingError(f"{error} The finished run is kept in {run.directory.previous.path}.") from None


def _list_changes(run: StoredRun) -> list[ConfigChange]:
    changes = run.changed_values
    step = 0
    if changes and run.has_last_checkpoint:  # after a crash, the metadata can be behind the checkpoint
        step = checkpoints.load_checkpoint(run.directory.get_checkpoint_path("last")).training_state["step"]
    return [ConfigChange(step=step, key=key, old_value=old, new_value=new) for key, (old, new) in changes.items()]


def _describe_hardware(metadata: RunMetadata) -> str:
    """Return a summary of the run's devices, such as `2 × (device=cpu threads=1)`."""
    device_infos = metadata.workers.device_info_by_worker.values() if metadata.workers else [metadata.device_info]
    descriptions = [" ".join(f"{key}={value}" for key, value in info.items()) for info in device_infos]
    return " and ".join(f"{count} × ({text})" for text, count in collections.Counter(descriptions).items())


def _validate_overrides(run: StoredRun) -> None:
    for key, (old_value, new_value) in run.changed_values.items():
        # data.test is a path or a fraction. Only a path may change, because it does not affect the split.
        is_moved_test_data = key == "data.test" and isinstance(old_value, str) and isinstance(new_value, str)
        if key not in _OVERRIDABLE_KEYS and not is_moved_test_data:
            hint = f"Start a new run with train.init_from, or change only {', '.join(_OVERRIDABLE_KEYS)}."
            raise InputError(f"Changing {key} is not allowed when resuming a run. {hint}")

    epoch_count = run.config.train.epochs
    if epoch_count < run.metadata.epoch:
        raise InputError(f"The run is already in epoch {run.metadata.epoch}, so train.epochs cannot be {epoch_count}.")


class _ResumeLogger(Callback):
    """Logs the step at which training resumes, and how a new epoch count or schedule changes the learning rate."""

    def __init__(self, old_config: RunConfig, new_config: RunConfig) -> None:
        self._old_train = old_config.train
        self._new_train = new_config.train

    def on_train_begin(self, progress: Progress) -> None:
        logger.info("Resuming at step %s of %s.", f"{progress.step:,}", f"{progress.total_steps:,}")
        if progress.step >= progress.total_steps or not self._is_schedule_changed():
            return
        train = self._new_train
        next_lr = train.compute_lr(progress.step, progress.total_steps, progress.steps_per_epoch)
        message = "The %s schedule now spans %d epochs, so the learning rate goes from %.3g to %.3g at the next step."
        logger.info(message, train.schedule.kind, train.epochs, progress.lr, next_lr)

    def _is_schedule_changed(self) -> bool:
        if self._old_train.epochs != self._new_train.epochs:
            return True
        return self._old_train.schedule.to_config() != self._new_train.schedule.to_config()
