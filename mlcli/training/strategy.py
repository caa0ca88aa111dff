"""How the work of a step is distributed. The training loop is the same for one process and for several."""

from mlcli.data.dataset import Dataset, Indices
from mlcli.training.metrics import Statistics
from mlcli.training.state import Progress
from mlcli.training.trainer import Trainer


class Strategy:
    """Trains in a single process. `mlcli.distributed` has subclasses that split each batch among workers."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def start_training(self, progress: Progress) -> None:
        """Prepare to train from `progress`. Called before any callback."""
        progress.record_shard_assignment({}, progress.step)

    def step(self, dataset: Dataset, indices: Indices, progress: Progress) -> tuple[Statistics, float]:
        """Run one training step at the learning rate `progress.lr`.

        Args:
            dataset: The training set.
            indices: The samples of the full batch.
            progress: The loop's state before the step.

        Returns:
            The batch's statistics and their weight, as from `Trainer.step`.
        """
        batch = dataset.get_batch(indices, self.trainer.network.rng.seed_and_step)
        return self.trainer.step(batch, progress.lr)

    def evaluate(self, dataset: Dataset) -> dict[str, float]:
        """Return the loss and metrics on all of `dataset`."""
        return self.trainer.evaluate(dataset)

    def should_stop_after_step(self, progress: Progress) -> bool:
        """Return whether to stop within an epoch. All workers must give the same answer."""
        return progress.stop

    def should_stop_before_epoch(self, progress: Progress) -> bool:
        """Return whether to stop between epochs. All workers must give the same answer."""
        return progress.stop
