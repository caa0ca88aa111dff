"""The hooks of the training loop. Progress displays, metric logs and checkpoints are all callbacks."""

from mlcli.training import state


class Callback:
    """Base class of objects that observe training. Override any of the hooks; each does nothing by default.

    Callbacks are called in the order in which they are listed, and all receive the same `Progress`. An exception in
    a hook ends training and propagates to the caller.
    """

    def on_train_begin(self, progress: state.Progress) -> None:
        """Called before the first step.

        Args:
            progress: The loop's state. `progress.step` is above 0 when a run is resumed.
        """

    def on_step_end(self, progress: state.Progress) -> None:
        """Called after each optimizer step.

        Args:
            progress: The loop's state. `progress.batch` holds the step's scores.
        """

    def on_epoch_end(self, progress: state.Progress) -> None:
        """Called after each epoch and its validation.

        Args:
            progress: The loop's state. `progress.history[-1]` holds the epoch's scores.
        """

    def on_train_end(self, progress: state.Progress) -> None:
        """Called when training ends, also if it was stopped or has failed.

        Args:
            progress: The loop's final state.
        """
