"""The training workflow: load the data, build the model, train into a run directory and evaluate the result."""

import contextlib
import logging
import math
import platform
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import mlcli
from mlcli.data.dataset import require_finite
from mlcli.data.labels import are_binary
from mlcli.data.splits import Splits
from mlcli.errors import InputError, TrainingError
from mlcli.model import Model
from mlcli.runs import checkpoints
from mlcli.runs.callbacks import CheckpointCallback, InterruptCallback
from mlcli.runs.config import RunConfig
from mlcli.runs.directory import RunDirectory, lock_run
from mlcli.runs.metadata import RunMetadata
from mlcli.training.callbacks import Callback
from mlcli.workflows.baseline import fit_label_means, score_baseline
from mlcli.workflows.extension import select_best_weights
from mlcli.workflows.fine_tune import load_pretrained_weights, read_pretrained_data
from mlcli.workflows.launcher import Launcher, create_progress
from mlcli.workflows.load import build_model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunContext:
    """A run that is ready to train, as passed to `on_setup`.

    Attributes:
        run: The run directory.
        config: The config, with overrides applied.
        model: The built and compiled model.
        splits: The training, validation and test data.
        worker_threads: The thread count of each worker by name. Empty for a single process.
    """

    run: Path
    config: RunConfig
    model: Model
    splits: Splits
    worker_threads: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class TrainResult:
    """The result of `mlcli.train` or `mlcli.resume`.

    Attributes:
        run: The run directory.
        steps: The number of training steps in the whole run.
        seconds: The wall-clock time of the call, from reading the config to evaluating the test split.
        test: The loss and metrics of the best checkpoint on the test split, or None if there is no such split.
        best_epoch: The epoch of the best checkpoint, counted from 1. None if no epoch was completed.
        baseline: The same scores for a model that always predicts the training split's most frequent class, or its
            mean. Without a test split, those on the validation split. Empty if no loss reads the labels.
        validation: The scores of that epoch on the validation split, or None if there is no such split.
    """

    run: Path
    steps: int
    seconds: float
    test: dict[str, float] | None
    best_epoch: int | None
    baseline: dict[str, float]
    validation: dict[str, float] | None


type SetupHook = Callable[[RunContext], Sequence[Callback] | None]


def start_run(
    config: RunConfig,
    launcher: Launcher,
    *,
    run_path: Path | None,
    device: str,
    callbacks: Sequence[Callback],
    on_setup: SetupHook | None,
    start_time: float,
) -> TrainResult:
    """Train a new run. The directory is created only after the data, the model and the workers have been checked."""
    config, splits = _load_training_data(config)
    model = build_model(config, splits.metadata, device, launcher.threads)
    _validate_trainable(model, splits)
    model.trainer.objective.fit_class_weights(splits.train)
    if config.train.init_from:
        load_pretrained_weights(model, config.train.init_from)
    metadata = RunMetadata(versions=_get_library_versions(), device_info=model.ops.describe(), data=splits.metadata)
    metadata.data = replace(metadata.data, class_weights=model.trainer.objective.class_weights)
    metadata.workers = launcher.prepare_workers(config, model, splits, metadata)

    directory = RunDirectory.create(config.name, run_path)
    with directory.remove_if_incomplete(), lock_run(directory.path):
        context = RunContext(directory.path, config, model, splits, metadata.worker_threads)
        return run_training(context, launcher, metadata, callbacks=callbacks, on_setup=on_setup, start_time=start_time)


def run_training(
    context: RunContext,
    launcher: Launcher,
    metadata: RunMetadata,
    *,
    callbacks: Sequence[Callback],
    on_setup: SetupHook | None,
    start_time: float,
    reset_early_stopping: bool = False,
) -> TrainResult:
    """Train, evaluate the best checkpoint on the test split, and store the final status in the run's metadata.

    Training starts from the directory's last checkpoint if it has one, and otherwise from the model's current weights.
    The caller must hold the directory's lock.

    Args:
        start_time: The `time.perf_counter()` value from which `TrainResult.seconds` is measured.
        reset_early_stopping: If True, reset the count of epochs without improvement to 0.
    """
    model = context.model
    directory = RunDirectory(context.run)
    progress = create_progress(model, context.splits)
    checkpoint_callback = CheckpointCallback(directory, metadata, model.trainer)
    checkpoint_callback.restore(progress)  # before any write, so that a corrupt checkpoint leaves the metadata intact
    if reset_early_stopping:
        progress.early_stopping.reset_counter()

    try:
        _mark_running(directory, context.config, metadata)
        interruption = InterruptCallback()
        all_callbacks = [interruption, *callbacks]
        if on_setup is not None:
            all_callbacks.extend(on_setup(context) or ())
        try:
            launcher.launch(model, context.splits, progress, all_callbacks, checkpoint_callback)
        finally:
            metadata = launcher.refresh_metadata(directory, metadata)
        if interruption.is_interrupted:
            raise KeyboardInterrupt(f"Saved at step {metadata.steps}. To continue: mlcli resume {directory.path}")

        select_best_weights(model, context.splits, directory, metadata)
        model.load_state_dict(checkpoints.load_weights(directory.find_checkpoint(None)))
        metadata.label_means = fit_label_means(model, context.splits.train)
        if context.splits.test is not None:
            metadata.test = model.evaluate(context.splits.test)
        if held_out := context.splits.test or context.splits.validation:
            metadata.baseline = score_baseline(model, held_out, metadata.label_means)
        metadata.status = "finished"
        directory.write_metadata(metadata)
    except BaseException as error:
        _mark_stopped(directory, metadata, error)
        if isinstance(error, OSError):
            hint = "The saved checkpoints are intact, and `mlcli resume` continues from the last one."
            if not directory.get_checkpoint_path("last").exists():
                hint = "Nothing was saved."
            raise TrainingError(f"Cannot write to {directory.path}: {error.strerror}. {hint}") from error
        raise
    return create_train_result(directory, metadata, start_time)


def create_train_result(directory: RunDirectory, metadata: RunMetadata, start_time: float) -> TrainResult:
    """Return the result of a finished run."""
    elapsed_seconds = time.perf_counter() - start_time
    baseline = metadata.baseline or {}
    return TrainResult(
        directory.path,
        metadata.steps,
        elapsed_seconds,
        metadata.test,
        metadata.best_epoch,
        baseline,
        metadata.validation,
    )


def _mark_running(directory: RunDirectory, config: RunConfig, metadata: RunMetadata) -> None:
    """Write the config and the metadata, in an order that leaves a consistent run after a crash between writes."""
    metadata.status = "running"
    metadata.error = None
    if directory.config_path.exists():  # a resumed run must not have its new config and the status "finished"
        directory.write_metadata(metadata)
    directory.write_config(config.to_resolved_config())
    directory.write_metadata(metadata)  # a new directory counts as a run once this file exists


def _mark_stopped(directory: RunDirectory, metadata: RunMetadata, error: BaseException) -> None:
    """Store why training stopped, if the directory is already a run and is still writable."""
    metadata.status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
    metadata.error = str(error)
    with contextlib.suppress(OSError):
        if directory.has_metadata():
            directory.write_metadata(metadata)


def _load_training_data(config: RunConfig) -> tuple[RunConfig, Splits]:
    """Load the data of a new run. The returned config has the fields that `init_from` and the labels imply."""
    pretrained = read_pretrained_data(config)
    if pretrained:
        config = config.model_copy(update={"data": config.require_data().inherit_fields(pretrained)})
    splits = config.load_splits(pretrained=pretrained)
    if config.has_default_loss and _is_regression(config, splits):
        logger.info("The labels are numeric targets and train.loss is not set, so the loss is mse.")
        config = config.select_regression_loss()
        splits = config.load_splits(pretrained=pretrained)
    return config, splits


def _is_regression(config: RunConfig, splits: Splits) -> bool:
    """Return whether the model has one output for each label value, and those are numbers other than two classes."""
    metadata = splits.metadata
    if config.require_data().task or config.is_language_modeling or metadata.has_string_classes:
        return False
    is_binary = len(metadata.classes) <= 2 if metadata.classes else are_binary(splits.train.arrays[-1])
    if is_binary:
        return False
    graph = config.build_graph(metadata)
    return math.prod(graph.shapes[graph.outputs[0]][1:]) == math.prod(metadata.label_shape)


def _validate_trainable(model: Model, splits: Splits) -> None:
    model.trainer.check_trainable(has_validation=splits.validation is not None)
    require_finite(splits.train)
    require_finite(splits.validation)

    batch_size = min(len(splits.train), model.trainer.config.batch_size)
    if batch_size != 1:
        return
    for node in model.graph.nodes:
        # An (N, C) input has one value per channel and sample, so a single sample has no variance.
        if node.layer.uses_batch_statistics and len(model.graph.shapes[node.inputs[0]]) == 2:
            raise InputError(
                f"{node.path} needs 2 or more samples in a batch, but the batch size is 1. "
                "Increase train.batch_size or data.limit.",
                node.location,
            )


def _get_library_versions() -> dict[str, str]:
    """Return the versions of mlcli, Python and the numerical libraries that this process has imported."""
    versions = {"mlcli": mlcli.__version__, "python": platform.python_version()}
    for name in ("numpy", "llvmlite"):
        if module := sys.modules.get(name):
            versions[name] = module.__version__
    return versions
