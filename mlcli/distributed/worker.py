"""The main function of a worker process, and the commands of a training worker."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlcli.distributed.channel import WorkerConnection
from mlcli.distributed.communicator import CommunicationError, MpiCommunicator
from mlcli.distributed.job import Replica, get_software_versions, load_replica, resolve_worker_threads
from mlcli.distributed.protocol import (
    CallbacksFinished,
    EpochEndReport,
    ErrorReport,
    Hello,
    JoinWorld,
    LogMessage,
    PrepareTraining,
    ProgressReport,
    Ready,
    StartTraining,
    StepRecord,
    StopTraining,
    TrainBeginReport,
    TrainingFinished,
    WorldJoined,
)
from mlcli.distributed.rendezvous import apply_rank_environment, get_mpi_versions
from mlcli.errors import InputError, TrainingError
from mlcli.runs.callbacks import CheckpointCallback
from mlcli.runs.directory import RunDirectory
from mlcli.training.callbacks import Callback
from mlcli.training.state import Progress, serialize_progress
from mlcli.workflows.launcher import create_progress, train_on_splits

_REPORT_INTERVAL = 0.1  # seconds


def run_worker(connection: WorkerConnection, serve_commands: Callable[[WorkerConnection], None]) -> None:
    """Send `Hello`, call `serve_commands` and report its error, if any. Never returns: the supervisor ends workers."""
    try:
        connection.send(_create_hello())
        try:
            serve_commands(connection)
        except (InputError, TrainingError) as error:
            connection.send(ErrorReport(str(error), is_input_error=isinstance(error, InputError)))
        threading.Event().wait()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # a normal exit would wait for the other ranks in MPI_Finalize


def _create_hello() -> Hello:
    versions = get_software_versions() | get_mpi_versions()
    if "SSH_CONNECTION" not in os.environ:
        return Hello(versions)
    client_address, _, server_address, _ = os.environ["SSH_CONNECTION"].split()
    return Hello(versions, supervisor_address=client_address, worker_address=server_address)


def serve_training(connection: WorkerConnection) -> None:
    """Load the job, join the MPI world and train, each on the supervisor's command."""
    prepare_command = connection.expect(PrepareTraining)
    threads = resolve_worker_threads(prepare_command.job.threads, prepare_command.local_world_size)
    replica = load_replica(prepare_command.job, threads)
    connection.send(Ready(replica.model.ops.describe()))

    join_command = connection.expect(JoinWorld)
    apply_rank_environment(join_command.rank_environment, join_command.worker_address)
    try:
        communicator = MpiCommunicator()
        connection.get_pending_call_index = lambda: communicator.pending_call_index
        connection.send(WorldJoined())

        _train_replica(connection, replica, communicator, connection.expect(StartTraining))
        connection.send(TrainingFinished())
    except CommunicationError:
        # The supervisor learns the cause from the lost worker. If none is lost, appearing blocked triggers its timeout.
        connection.get_pending_call_index = lambda: 0
    except OSError as error:  # from writing the run directory
        connection.send(ErrorReport(str(error), errno=error.errno))


def _train_replica(
    connection: WorkerConnection, replica: Replica, communicator: MpiCommunicator, command: StartTraining
) -> None:
    is_rank_zero = communicator.rank == 0
    logger = logging.getLogger("mlcli")
    logger.addHandler(_LogForwarder(connection))
    logger.setLevel(logging.INFO if is_rank_zero else logging.WARNING)

    progress = create_progress(replica.model, replica.splits)
    callbacks: list[Callback] = []
    if is_rank_zero:  # the strategy broadcasts the restored state to the other ranks
        directory = RunDirectory(Path(command.run_path))
        checkpoint_callback = CheckpointCallback(
            directory, directory.read_metadata(), replica.model.trainer, write_every_epoch=True
        )
        checkpoint_callback.restore(progress)
        # In this order, an epoch's weights are on disk before the supervisor receives its report.
        callbacks = [checkpoint_callback, _ProgressReporter(connection)]
    strategy = replica.create_strategy(communicator, command.worker_names, command.fixed_shares)
    train_on_splits(strategy, replica.model, replica.splits, progress, callbacks)


class _LogForwarder(logging.Handler):
    """Sends log records to the supervisor."""

    def __init__(self, connection: WorkerConnection) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self._connection.send(LogMessage(record.levelno, record.getMessage()))


class _ProgressReporter(Callback):
    """Sends rank 0's progress to the supervisor, which runs the user's callbacks, and applies their stop requests.

    Steps are reported in batches, without waiting. At the start and after each epoch the loop blocks until the
    callbacks have run, so that they can stop training at exactly that point.
    """

    def __init__(self, connection: WorkerConnection) -> None:
        self._connection = connection
        self._unsent_steps: list[StepRecord] = []
        self._last_report_time = 0.0

    def on_train_begin(self, progress: Progress) -> None:
        self._report_state(TrainBeginReport, progress)

    def on_step_end(self, progress: Progress) -> None:
        self._unsent_steps.append(
            StepRecord(
                progress.epoch,
                progress.step,
                progress.sample_count,
                progress.seconds,
                progress.lr,
                progress.batch_statistics,
            )
        )
        if time.monotonic() - self._last_report_time > _REPORT_INTERVAL:
            self._report_steps(progress)

    def on_epoch_end(self, progress: Progress) -> None:
        self._report_state(EpochEndReport, progress)

    def on_train_end(self, progress: Progress) -> None:
        self._report_steps(progress)

    def _report_state(self, report_type: type[TrainBeginReport | EpochEndReport], progress: Progress) -> None:
        report = report_type(self._unsent_steps, _serialize_worker_stats(progress), serialize_progress(progress))
        self._send_report(report)
        self._apply_commands(progress, wait_for_callbacks=True)

    def _report_steps(self, progress: Progress) -> None:
        self._send_report(ProgressReport(self._unsent_steps, _serialize_worker_stats(progress)))
        self._apply_commands(progress, wait_for_callbacks=False)

    def _send_report(self, report: ProgressReport) -> None:
        self._connection.send(report)
        self._unsent_steps = []
        self._last_report_time = time.monotonic()

    def _apply_commands(self, progress: Progress, wait_for_callbacks: bool) -> None:
        while wait_for_callbacks or self._connection.has_command():
            match self._connection.receive():
                case StopTraining():
                    progress.stop = True
                case CallbacksFinished(should_stop):
                    wait_for_callbacks = False
                    if should_stop:
                        progress.stop = True


def _serialize_worker_stats(progress: Progress) -> list[list[Any]]:
    return [list(stats) for stats in progress.worker_stats]
