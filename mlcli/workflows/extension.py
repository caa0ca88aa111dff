"""Extending a finished run without losing its result.

The finished run is first copied to its subdirectory previous/. Its best checkpoint and scores then stay in place until
better weights exist: validation decides that after each epoch, or else the training loss decides when training ends.
"""

import logging

from mlcli.data.splits import Splits
from mlcli.errors import TrainingError
from mlcli.model import Model
from mlcli.runs import checkpoints
from mlcli.runs.directory import RunDirectory
from mlcli.runs.metadata import RunMetadata
from mlcli.training.metrics import LOSS

_MAX_COMPARED_SAMPLES = 10_000
_LOSS_TOLERANCE = 0.1  # relative; the loss of a converged model fluctuates from epoch to epoch

logger = logging.getLogger(__name__)


def back_up_finished_run(directory: RunDirectory) -> None:
    """Copy the run to previous/, replacing an earlier copy.

    Raises:
        TrainingError: If the copy cannot be written. The run is unchanged.
    """
    directory.previous.remove()
    try:
        with RunDirectory.create("", directory.previous.path).remove_if_incomplete() as backup:
            directory.copy_to(backup)
    except OSError as error:
        raise TrainingError(f"Cannot write to {directory.path}: {error.strerror}. The run is unchanged.") from error


def select_best_weights(model: Model, splits: Splits, directory: RunDirectory, metadata: RunMetadata) -> None:
    """In an extension without validation data, make the last weights the best unless their training loss is higher.

    It updates the best checkpoint and `metadata`, and overwrites the weights of `model`.
    """
    if not directory.is_extended or splits.validation is not None:
        return
    samples = splits.train.select_evenly(_MAX_COMPARED_SAMPLES)
    losses = {}
    for name in ("best", "last"):
        model.load_state_dict(checkpoints.load_weights(directory.get_checkpoint_path(name)))
        losses[name] = model.evaluate(samples)[LOSS]

    if not losses["last"] <= losses["best"] + _LOSS_TOLERANCE * abs(losses["best"]):  # also true for NaN
        message = "The training loss rose from %.4g to %.4g, so epoch %s remains the best."
        logger.warning(message, losses["best"], losses["last"], metadata.best_epoch)
    elif metadata.epoch != metadata.best_epoch:
        position = {"epoch": metadata.epoch, "step": metadata.steps}
        checkpoints.save_checkpoint(directory.get_checkpoint_path("best"), model.state_dict(), position)
        metadata.best_epoch = metadata.epoch
        metadata.test = None
        directory.write_metadata(metadata)


def revert_failed_extension(model: Model, splits: Splits, directory: RunDirectory) -> bool:
    """Restore the finished run, unless the extension found better weights before it failed. Return whether it did."""
    metadata = directory.read_metadata()
    select_best_weights(model, splits, directory, metadata)
    finished_metadata = directory.previous.read_metadata()
    if metadata.best_epoch != finished_metadata.best_epoch:
        return False
    new_changes = metadata.changes[len(finished_metadata.changes) :]
    finished_metadata.changes += [change.model_copy(update={"is_reverted": True}) for change in new_changes]
    directory.previous.write_metadata(finished_metadata)
    directory.previous.copy_to(directory)
    directory.previous.remove()
    return True
