"""The `Launcher` interface, which decides in which processes the training loop runs, and its single-process case."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from mlcli.data.splits import Splits
from mlcli.model import Model
from mlcli.runs.callbacks import CheckpointCallback
from mlcli.runs.config import RunConfig
from mlcli.runs.directory import RunDirectory
from mlcli.runs.metadata import RunMetadata, WorkersMetadata
from mlcli.training import loop
from mlcli.training.callbacks import Callback
from mlcli.training.state import Progress
from mlcli.training.strategy import Strategy


class Launcher(ABC):
    """Runs the training loop in one or more processes. Leaving its `with` block releases any workers.

    `mlcli.distributed.launchers` has the implementations for several processes.

    Attributes:
        threads: The thread count for this process's own model, or None for the default.
    """

    def __init__(self, threads: int | None) -> None:
        self.threads = threads

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def prepare_workers(
        self, config: RunConfig, model: Model, splits: Splits, metadata: RunMetadata
    ) -> WorkersMetadata | None:
        """Check that every worker can train the run. Called before anything is written to the run directory.

        Returns:
            The description of the workers to store in the run's metadata, or None for a single process.

        Raises:
            InputError: The model cannot be trained this way, or a worker fails its startup checks.
        """
        return None

    @abstractmethod
    def launch(
        self,
        model: Model,
        splits: Splits,
        progress: Progress,
        callbacks: Sequence[Callback],
        checkpoint_callback: CheckpointCallback,
    ) -> None:
        """Run the training loop, and return when it has finished or stopped.

        Args:
            model: The model to train, with the weights and optimizer state to start from.
            splits: The training and validation data.
            progress: The loop state to start from. It is updated in place.
            callbacks: The callbacks to call in this process.
            checkpoint_callback: The callback that writes the run directory. It must run after `callbacks`, so that it
                sees their stop requests.
        """

    def refresh_metadata(self, directory: RunDirectory, metadata: RunMetadata) -> RunMetadata:
        """Return the run's metadata as `launch` left it. Override this if another process writes the checkpoints."""
        return metadata

    def close(self) -> None:  # noqa: B027
        """Stop the processes that this launcher started, if any."""


class LocalLauncher(Launcher):
    """Trains in this process."""

    def launch(
        self,
        model: Model,
        splits: Splits,
        progress: Progress,
        callbacks: Sequence[Callback],
        checkpoint_callback: CheckpointCallback,
    ) -> None:
        train_on_splits(Strategy(model.trainer), model, splits, progress, [*callbacks, checkpoint_callback])


def create_progress(model: Model, splits: Splits) -> Progress:
    """Return the loop state before the first step, for the batch size and epoch count in the model's config."""
    config = model.trainer.config
    return loop.create_progress(model.trainer, splits.train, config.batch_size, config.epochs)


def train_on_splits(
    strategy: Strategy, model: Model, splits: Splits, progress: Progress, callbacks: Sequence[Callback]
) -> None:
    """Run the training loop in this process. The sample order of an epoch depends only on the seed and the epoch."""
    create_shuffle_rng = functools.partial(loop.create_shuffle_rng, model.seed)
    loop.run_training_loop(strategy, splits.train, progress, create_shuffle_rng, splits.validation, callbacks)
