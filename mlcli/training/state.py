"""The state of a training loop, and the schema under which checkpoints store it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from mlcli.training.metrics import LOSS, VALIDATION_PREFIX, MetricAccumulator, Statistics, compute_scores


class ShardAssignment(NamedTuple):
    """Each worker's share (its fraction of each batch) by name, from `step` on. Empty for a single process."""

    step: int
    shares: dict[str, float]


class WorkerStats(NamedTuple):
    """A worker's mean timings over its recent steps, in seconds per step."""

    name: str
    share: float
    compute_time: float
    wait_time: float  # for other workers and for the network
    single_worker_step_time: float | None  # of a step on a full batch; None if the worker lacks the memory for one


@dataclass
class EarlyStoppingState:
    """The best epoch by validation scores, and the number of epochs completed since."""

    best_epoch: int | None = None
    epochs_without_improvement: int = 0

    def record_epoch(self, epoch: int, improved: bool) -> None:
        if improved:
            self.best_epoch = epoch
            self.reset_counter()
        else:
            self.epochs_without_improvement += 1

    def reset_counter(self) -> None:
        self.epochs_without_improvement = 0


@dataclass
class Progress:
    """The state of one call to `fit`. Every callback receives the same object, which changes as training proceeds.

    Attributes:
        epochs: The number of epochs to train for.
        steps_per_epoch: The number of batches in an epoch.
        batch_size: The number of samples in a full batch.
        epoch: The current epoch, counted from 1.
        step: The number of completed steps, over all epochs.
        sample_count: The number of samples in the completed steps.
        seconds: The training time so far, including that before a resume.
        lr: The learning rate of the last step.
        history: For each completed epoch, its training scores, and its validation scores prefixed with `val_`.
        stop: Set it to True to end training after the current step.
    """

    epochs: int
    steps_per_epoch: int
    batch_size: int = 0
    epoch: int = 0
    step: int = 0
    sample_count: int = 0
    seconds: float = 0.0
    lr: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    stop: bool = False

    # Maintained by the training loop.
    first_loss: float = math.inf  # the reference for detecting divergence
    batch_statistics: Statistics = field(default_factory=dict)  # the means that `batch` is computed from
    epoch_metrics: MetricAccumulator = field(default_factory=MetricAccumulator)  # of the current epoch so far
    early_stopping: EarlyStoppingState = field(default_factory=EarlyStoppingState)

    # Maintained by the strategy.
    shard_assignments: list[ShardAssignment] = field(default_factory=list)  # one entry for each change
    worker_stats: list[WorkerStats] = field(default_factory=list)  # empty until the workers have been timed
    is_synchronized: bool = True  # False while the workers' weights differ, between two rounds of local SGD

    @property
    def batch(self) -> dict[str, float]:
        """The loss and metrics of the last step, by name."""
        return compute_scores(self.batch_statistics)

    @property
    def total_steps(self) -> int:
        """The number of steps in all epochs."""
        return self.epochs * self.steps_per_epoch

    @property
    def best_epoch(self) -> int | None:
        """The epoch with the best validation scores, or the latest without validation data. None before the first."""
        return self.early_stopping.best_epoch

    @property
    def is_at_epoch_boundary(self) -> bool:
        """Whether the completed steps are a whole number of epochs."""
        return self.step % self.steps_per_epoch == 0

    @property
    def current_shares(self) -> dict[str, float]:
        """Each worker's fraction of a batch, by name. Empty for a single process."""
        return self.shard_assignments[-1].shares if self.shard_assignments else {}

    def get_validation_scores(self, epoch: int) -> dict[str, float]:
        """Return the validation scores of a completed epoch.

        Args:
            epoch: The epoch, counted from 1.

        Returns:
            The scores by name, without the `val_` prefix. Empty if there is no validation data.

        Raises:
            IndexError: If the epoch is not complete.
        """
        return {
            name.removeprefix(VALIDATION_PREFIX): score
            for name, score in self.history[epoch - 1].items()
            if name.startswith(VALIDATION_PREFIX)
        }

    def record_step(self, statistics: Statistics, count: float, sample_count: int) -> None:
        """Count a step on `sample_count` samples. `statistics` and `count` are the result of `Strategy.step`."""
        self.step += 1
        if self.step == 1:
            self.first_loss = statistics[LOSS]
        self.sample_count += sample_count
        self.batch_statistics = statistics
        self.epoch_metrics.add(statistics, count)

    def record_shard_assignment(self, shares: dict[str, float], step: int) -> None:
        """Record each worker's share from `step` on, unless the shares and the rank order are unchanged."""
        if list(shares.items()) == list(self.current_shares.items()):
            return
        earlier_assignments = [assignment for assignment in self.shard_assignments if assignment.step < step]
        self.shard_assignments = [*earlier_assignments, ShardAssignment(step, shares)]


# The keys of the two schemas below are part of the run format. They do not follow attribute names.


class SerializedAccumulator(TypedDict):
    """A `MetricAccumulator` as JSON values."""

    count: float
    _sums: Statistics


class SerializedProgress(TypedDict):
    """The part of a `Progress` that another process needs to continue training, as JSON values."""

    epoch: int
    step: int
    samples: int
    seconds: float
    lr: float
    first_loss: float
    history: list[dict[str, float]]
    best_epoch: int | None
    waited: int  # epochs without improvement
    average: SerializedAccumulator  # the current epoch's metrics
    shares: list[tuple[int, Mapping[str, float]]]  # (step, share by worker name)


def serialize_accumulator(accumulator: MetricAccumulator) -> SerializedAccumulator:
    return {"count": accumulator.count, "_sums": dict(accumulator.sums)}


def deserialize_accumulator(state: SerializedAccumulator) -> MetricAccumulator:
    return MetricAccumulator(state["count"], state["_sums"])


def serialize_progress(progress: Progress) -> SerializedProgress:
    """Return a snapshot of `progress` that later steps do not change."""
    return {
        "epoch": progress.epoch,
        "step": progress.step,
        "samples": progress.sample_count,
        "seconds": progress.seconds,
        "lr": progress.lr,
        "first_loss": progress.first_loss,
        "history": list(progress.history),
        "best_epoch": progress.best_epoch,
        "waited": progress.early_stopping.epochs_without_improvement,
        "average": serialize_accumulator(progress.epoch_metrics),
        "shares": [(assignment.step, assignment.shares) for assignment in progress.shard_assignments],
    }


def restore_progress(progress: Progress, state: SerializedProgress) -> None:
    """Update `progress` in place from the result of `serialize_progress`."""
    progress.epoch = state["epoch"]
    progress.step = state["step"]
    progress.sample_count = state["samples"]
    progress.seconds = state["seconds"]
    progress.lr = state["lr"]
    progress.first_loss = state["first_loss"]
    progress.history = list(state["history"])
    progress.early_stopping = EarlyStoppingState(state["best_epoch"], state["waited"])
    progress.epoch_metrics = deserialize_accumulator(state["average"])
    progress.shard_assignments = [ShardAssignment(step, dict(shares)) for step, shares in state["shares"]]
