"""The callbacks that make a run resumable: checkpointing, and a clean stop on SIGINT, SIGTERM and SIGHUP.

The last checkpoint is the source of truth. It is written before any file that is derived from it, so after a crash at
any moment the other files can be made consistent with it again.
"""

import contextlib
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from mlcli.errors import InputError
from mlcli.runs import checkpoints
from mlcli.runs.checkpoints import Checkpoint, Tensors, TrainingState
from mlcli.runs.directory import RunDirectory
from mlcli.runs.metadata import RunMetadata
from mlcli.runs.metrics_log import RowKind, create_row
from mlcli.training.callbacks import Callback
from mlcli.training.loop import check_weights_finite
from mlcli.training.metrics import VALIDATION_PREFIX, MetricAccumulator
from mlcli.training.state import (
    Progress,
    deserialize_accumulator,
    restore_progress,
    serialize_accumulator,
    serialize_progress,
)
from mlcli.training.trainer import Trainer

_MAX_SAVE_INTERVAL = 60  # seconds
_STEP_ROW_COUNT = 100  # the approximate number of step rows in a run's metrics log
# Short epochs are buffered in memory until training has run this many times as long as the last save took.
_MIN_TRAIN_TO_SAVE_RATIO = 20


class _Snapshot(NamedTuple):
    """A checkpoint that has not been written yet."""

    checkpoint: Checkpoint
    is_best: bool
    best_validation_scores: dict[str, float]


class CheckpointCallback(Callback):
    """Writes a run's checkpoints, metrics log and metadata. List it last, so that it sees a request to stop."""

    def __init__(
        self, directory: RunDirectory, metadata: RunMetadata, trainer: Trainer, write_every_epoch: bool = False
    ) -> None:
        """With `write_every_epoch`, no epoch is buffered: each is on disk before the next callback is called."""
        self.directory = directory
        self.metadata = metadata
        self._trainer = trainer
        self._write_every_epoch = write_every_epoch or trainer.config.checkpoint_every is not None
        # Without validation, every epoch counts as the best. That must not replace the result of a finished run.
        self._keeps_best_checkpoint = directory.is_extended and metadata.validation is None
        self._pending_snapshots: list[_Snapshot] = []  # the latest, preceded by the best if that is unwritten too
        self._next_write_time = 0.0  # on the clock of time.perf_counter
        self._unlogged_metrics = MetricAccumulator()  # of the steps since the last row of the log
        self._saved_step = 0
        self._saved_seconds = 0.0

    def restore(self, progress: Progress) -> None:
        """Restore the trainer, the run's files and `progress` to the last checkpoint, if there is one.

        Raises:
            InputError: If the checkpoint is damaged, or does not belong to this run.
        """
        path = self.directory.get_checkpoint_path("last")
        if not path.exists():
            self.directory.discard_uncommitted_writes(metrics_size=0)
            return
        weights, optimizer_state, training_state = checkpoints.load_checkpoint(path)
        restore_progress(progress, training_state)
        with checkpoints.report_mismatch(path):
            self._trainer.network.store.load_arrays(weights)
            self._check_optimizer_state(optimizer_state)
            self._check_history(progress)
        if optimizer_state:
            self._trainer.load_optimizer_state(optimizer_state)
        self._trainer.set_step_count(progress.step)
        self._unlogged_metrics = deserialize_accumulator(training_state["recent"])
        self.directory.discard_uncommitted_writes(training_state["metrics_bytes"])

    def save(self, progress: Progress) -> None:
        """Write a checkpoint of the current state now."""
        self._take_snapshot(progress)
        self._write_pending_snapshots()

    def on_train_begin(self, progress: Progress) -> None:
        self.save(progress)
        self._next_write_time = 0.0  # the first epoch is never buffered, so the run soon has a best checkpoint

    def on_step_end(self, progress: Progress) -> None:
        self._unlogged_metrics.add(progress.batch_statistics, 1)
        if progress.is_at_epoch_boundary:
            return  # on_epoch_end follows
        steps_per_row = math.ceil(progress.total_steps / _STEP_ROW_COUNT)
        if progress.step % steps_per_row == 0:
            self._log_scores("step", progress, self._unlogged_metrics.compute_scores())
        if progress.is_synchronized and self._is_save_due(progress):
            check_weights_finite(self._trainer, progress)
            self.save(progress)

    def on_epoch_end(self, progress: Progress) -> None:
        self._log_scores("epoch", progress, progress.history[-1])
        self._take_snapshot(progress)
        if self._write_every_epoch or time.perf_counter() > self._next_write_time:
            self._write_pending_snapshots()

    def on_train_end(self, progress: Progress) -> None:
        self._write_pending_snapshots()

    def _check_optimizer_state(self, optimizer_state: Tensors) -> None:
        if optimizer_state and optimizer_state.keys() != self._trainer.export_optimizer_state().keys():
            slot_names = sorted({key.partition("/")[0] for key in optimizer_state})
            raise InputError(
                f"The checkpoint has the state of another optimizer, with slots {slot_names}; "
                f"{self._trainer.config.optimizer.kind} has {sorted(self._trainer.slots)}."
            )

    def _check_history(self, progress: Progress) -> None:
        expected_count = progress.step // progress.steps_per_epoch
        if len(progress.history) != expected_count:
            raise InputError(
                f"The checkpoint has {len(progress.history)} completed epochs at step={progress.step}; "
                f"expected {expected_count} for steps_per_epoch={progress.steps_per_epoch}."
            )
        expected_names = set(self._trainer.objective.score_names)
        expected_names.update(VALIDATION_PREFIX + name for name in self.metadata.validation or ())
        for scores in progress.history:
            if not expected_names <= scores.keys():
                raise InputError(
                    f"The checkpoint has other metrics, {sorted(scores)}; expected {sorted(expected_names)}."
                )

    def _is_save_due(self, progress: Progress) -> bool:
        if progress.stop or progress.seconds - self._saved_seconds > _MAX_SAVE_INTERVAL:
            return True
        interval = self._trainer.config.checkpoint_every
        return interval is not None and progress.step // interval > self._saved_step // interval

    def _log_scores(self, kind: RowKind, progress: Progress, scores: dict[str, float]) -> None:
        self.directory.append_metrics(create_row(kind, progress, scores))
        self._unlogged_metrics = MetricAccumulator()

    def _take_snapshot(self, progress: Progress) -> None:
        self._trainer.apply_weight_average()
        store = self._trainer.network.store
        training_state: TrainingState = {
            **serialize_progress(progress),
            "recent": serialize_accumulator(self._unlogged_metrics),
            "metrics_bytes": self.directory.get_metrics_size(),
        }
        checkpoint = Checkpoint(
            store.export_arrays(store.values), self._trainer.export_optimizer_state(), training_state
        )
        is_best = False
        best_validation_scores = {}
        if progress.best_epoch is not None:
            is_best = progress.step == progress.best_epoch * progress.steps_per_epoch
            best_validation_scores = progress.get_validation_scores(progress.best_epoch)

        # The new snapshot supersedes all pending ones, except one that is still the best.
        if is_best:
            self._pending_snapshots = []
        else:
            self._pending_snapshots = [snapshot for snapshot in self._pending_snapshots if snapshot.is_best]
        self._pending_snapshots.append(_Snapshot(checkpoint, is_best, best_validation_scores))

    def _write_pending_snapshots(self) -> None:
        start_time = time.perf_counter()
        snapshots = self._pending_snapshots
        self._pending_snapshots = []  # a failed write is not retried by on_train_end
        for snapshot in snapshots:
            self._write_snapshot(snapshot)
        end_time = time.perf_counter()
        self._next_write_time = end_time + min(_MIN_TRAIN_TO_SAVE_RATIO * (end_time - start_time), _MAX_SAVE_INTERVAL)

    def _write_snapshot(self, snapshot: _Snapshot) -> None:
        weights, optimizer_state, state = snapshot.checkpoint
        position = {"epoch": state["epoch"], "step": state["step"]}
        self.directory.sync_metrics()
        checkpoints.save_checkpoint(
            self.directory.get_checkpoint_path("last"), weights, position, optimizer_state, state
        )
        if not self._keeps_best_checkpoint:
            self._update_best_epoch(snapshot, position)

        self.metadata.epoch = state["epoch"]
        self.metadata.steps = state["step"]
        self.metadata.seconds = round(state["seconds"], 3)
        self.metadata.shard_assignments = [{"step": step, "shares": shares} for step, shares in state["shares"]]
        self.directory.write_metadata(self.metadata)
        self._saved_step = state["step"]
        self._saved_seconds = state["seconds"]

    def _update_best_epoch(self, snapshot: _Snapshot, position: dict[str, int]) -> None:
        weights, _, state = snapshot.checkpoint
        if snapshot.is_best:
            checkpoints.save_checkpoint(self.directory.get_checkpoint_path("best"), weights, position)
        if state["best_epoch"] != self.metadata.best_epoch:
            self.metadata.test = None  # the scores of the previous best checkpoint
        self.metadata.best_epoch = state["best_epoch"]
        if state["best_epoch"] is not None:
            self.metadata.validation = snapshot.best_validation_scores or None


class InterruptCallback(Callback):
    """Turns SIGINT, SIGTERM or SIGHUP into a request to stop after the current step.

    A second SIGINT or SIGTERM acts immediately. A second SIGHUP does not, because a terminal that closes sends two.
    List it before the `CheckpointCallback`, which then saves that step.
    """

    def __init__(self) -> None:
        self.is_interrupted = False
        self._previous_handlers: dict[signal.Signals, Any] = {}

    @contextlib.contextmanager
    def catch_signals(self) -> Iterator[Self]:
        """Catch the signals within a block, for work that has no callbacks."""
        self._install_handlers()
        try:
            yield self
        finally:
            self._restore_handlers()

    def on_train_begin(self, progress: Progress) -> None:
        self._install_handlers()

    def on_step_end(self, progress: Progress) -> None:
        if self.is_interrupted:
            progress.stop = True

    def on_train_end(self, progress: Progress) -> None:
        self._restore_handlers()

    def _install_handlers(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # only the main thread may set signal handlers
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            self._previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            self._previous_handlers[signal.SIGHUP] = signal.signal(signal.SIGHUP, self._handle_signal)

    def _handle_signal(self, *_: object) -> None:
        self.is_interrupted = True
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, self._previous_handlers[signal_number])

    def _restore_handlers(self) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)
