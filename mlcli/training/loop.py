"""The training loop, shared by `Model.fit`, `mlcli train` and distributed workers."""

import logging
import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from mlcli.data.dataset import Dataset, Indices
from mlcli.errors import TrainingError
from mlcli.training.callbacks import Callback
from mlcli.training.metrics import LOSS, VALIDATION_PREFIX, MetricAccumulator, get_selection_key
from mlcli.training.state import Progress
from mlcli.training.strategy import Strategy
from mlcli.training.trainer import Trainer

_DIVERGENCE_FACTOR = 1e6  # a loss this many times the first one has diverged, even if it is finite
_MAX_SCORED_TRAINING_SAMPLES = 4096  # for the metrics that a training step does not compute

logger = logging.getLogger(__name__)


def create_progress(trainer: Trainer, dataset: Dataset, batch_size: int, epochs: int) -> Progress:
    """Return the loop's state before the first step."""
    steps_per_epoch = len(_split_into_batches(trainer, dataset, batch_size, None))
    return Progress(epochs, steps_per_epoch, batch_size)


def run_training_loop(
    strategy: Strategy,
    dataset: Dataset,
    progress: Progress,
    get_shuffle_rng: Callable[[int], np.random.Generator | None],
    validation_dataset: Dataset | None,
    callbacks: Sequence[Callback],
) -> Progress:
    """Train from `progress` until the last step, early stopping, or a request to stop.

    Args:
        strategy: Runs the steps, in this process or with other workers.
        dataset: The training set.
        progress: The state to continue from, possibly within an epoch. It is updated in place and returned.
        get_shuffle_rng: Maps an epoch number to the generator that shuffles it, or to None for no shuffling.
        validation_dataset: Evaluated after each epoch, if given.
        callbacks: Called in order at each hook.

    Raises:
        TrainingError: If training diverges.
    """
    trainer = strategy.trainer
    trainer.check_trainable(has_validation=validation_dataset is not None)
    trainer.objective.fit_class_weights(dataset)
    scored_samples = _select_scored_samples(trainer, dataset)
    dataset = dataset.to_device(trainer.network.ops)
    if validation_dataset is not None:
        validation_dataset = validation_dataset.to_device(trainer.network.ops)
    strategy.start_training(progress)
    try:
        for callback in callbacks:
            callback.on_train_begin(progress)
        start_time = time.perf_counter() - progress.seconds
        while progress.step < progress.total_steps:
            if strategy.should_stop_before_epoch(progress) or _should_stop_early(trainer, progress):
                break
            completed_epochs, completed_batches = divmod(progress.step, progress.steps_per_epoch)
            progress.epoch = completed_epochs + 1
            batches = _split_into_batches(trainer, dataset, progress.batch_size, get_shuffle_rng(progress.epoch))
            for indices in batches[completed_batches:]:
                _run_step(strategy, dataset, indices, progress)
                progress.seconds = time.perf_counter() - start_time
                for callback in callbacks:
                    callback.on_step_end(progress)
                # After an epoch's last step, the epoch is completed before stopping.
                if strategy.should_stop_after_step(progress) and not progress.is_at_epoch_boundary:
                    return progress
            _finish_epoch(strategy, scored_samples, validation_dataset, progress)
            progress.seconds = time.perf_counter() - start_time
            for callback in callbacks:
                callback.on_epoch_end(progress)
        return progress
    finally:
        trainer.apply_weight_average()
        for callback in callbacks:
            callback.on_train_end(progress)


def create_shuffle_rng(seed: int, epoch: int) -> np.random.Generator:
    """Return the generator that shuffles `epoch`. It has no state across epochs, so a resumed run repeats it."""
    return np.random.default_rng([seed, epoch])


def check_weights_finite(trainer: Trainer, progress: Progress) -> None:
    """Raise a TrainingError if a weight or running statistic is infinite or NaN."""
    if not all(np.isfinite(array).all() for array in trainer.network.store.values.values()):
        raise _create_divergence_error("some weights are not finite", progress)


def _split_into_batches(
    trainer: Trainer, dataset: Dataset, batch_size: int, rng: np.random.Generator | None
) -> list[Indices]:
    batches = dataset.create_batch_indices(batch_size, rng)
    has_single_sample_batch = dataset.lengths is None and len(batches) > 1 and len(dataset) % batch_size == 1
    if trainer.uses_batch_statistics and has_single_sample_batch:
        # One sample has no variance, so it joins the previous batch.
        all_indices = np.arange(len(dataset))
        batches[-2:] = [np.concatenate([all_indices[indices] for indices in batches[-2:]])]
    return batches


def _run_step(strategy: Strategy, dataset: Dataset, indices: Indices, progress: Progress) -> None:
    progress.lr = strategy.trainer.config.compute_lr(progress.step, progress.total_steps, progress.steps_per_epoch)
    statistics, count = strategy.step(dataset, indices, progress)
    progress.record_step(statistics, count, dataset.count_samples(indices))
    _check_loss_below(statistics[LOSS], _DIVERGENCE_FACTOR * max(abs(progress.first_loss), 1), progress)


def _select_scored_samples(trainer: Trainer, dataset: Dataset) -> Dataset | None:
    """Return the part of the training set on which the objective's `split_metrics` are computed, if it has any."""
    if not trainer.objective.split_metrics:
        return None
    if len(dataset) <= _MAX_SCORED_TRAINING_SAMPLES:
        return dataset
    # Evenly spaced rows could coincide with a period in the labels.
    indices = np.random.default_rng(0).choice(len(dataset), _MAX_SCORED_TRAINING_SAMPLES, replace=False)
    return dataset.select_subset(np.sort(indices))


def _finish_epoch(
    strategy: Strategy, scored_samples: Dataset | None, validation_dataset: Dataset | None, progress: Progress
) -> None:
    check_weights_finite(strategy.trainer, progress)
    strategy.trainer.apply_weight_average()
    validation_scores = {} if validation_dataset is None else strategy.evaluate(validation_dataset)
    _check_loss_below(validation_scores.get(LOSS, 0), math.inf, progress)

    training_scores = progress.epoch_metrics.compute_scores()
    if scored_samples is not None:
        training_scores = strategy.evaluate(scored_samples) | training_scores
    prefixed_scores = {VALIDATION_PREFIX + name: value for name, value in validation_scores.items()}
    progress.history.append(training_scores | prefixed_scores)
    progress.epoch_metrics = MetricAccumulator()
    progress.early_stopping.record_epoch(progress.epoch, improved=_is_best_epoch(validation_scores, progress))


def _is_best_epoch(validation_scores: dict[str, float], progress: Progress) -> bool:
    if not validation_scores or not progress.best_epoch:
        return True
    best_scores = progress.get_validation_scores(progress.best_epoch)
    return get_selection_key(validation_scores) < get_selection_key(best_scores)


def _should_stop_early(trainer: Trainer, progress: Progress) -> bool:
    config = trainer.config.early_stopping
    if config is None or progress.early_stopping.epochs_without_improvement < config.patience:
        return False
    logger.info("Stopped early: the validation scores have not improved since epoch %d.", progress.best_epoch)
    return True


def _check_loss_below(loss: float, limit: float, progress: Progress) -> None:
    if not abs(loss) < limit:  # also true for NaN
        raise _create_divergence_error(f"the loss is {loss:.3g}", progress)


def _create_divergence_error(cause: str, progress: Progress) -> TrainingError:
    return TrainingError(
        f"Training diverged at step {progress.step}, in epoch {progress.epoch}: {cause}. "
        f"Reduce lr (lr={progress.lr:g} at that step), or set clip_norm."
    )
