"""The launcher for `--workers` and `--hosts`. This process is the supervisor: it starts and monitors the workers.

Rank 0 runs on this host and writes the run directory. An MPI world does not survive the failure of a rank, so if a
worker is lost, the supervisor restarts the remaining ones from the last checkpoint.
"""

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence

from mlcli.config.registry import is_built_in
from mlcli.data.splits import Splits
from mlcli.distributed.config import MISSING_MPI_MESSAGE, Workers
from mlcli.distributed.hosts import LOOPBACK_ADDRESS, WorkerSpec, find_network_interface, resolve_worker_specs
from mlcli.distributed.job import (
    create_training_job,
    create_workers_metadata,
    get_software_versions,
    resolve_fixed_shares,
)
from mlcli.distributed.pool import WorkerError, WorkerHandle, WorkerPool
from mlcli.distributed.protocol import (
    CallbacksFinished,
    EpochEndReport,
    ErrorReport,
    Hello,
    JoinWorld,
    LogMessage,
    Message,
    PrepareTraining,
    ProgressReport,
    Ready,
    StartTraining,
    StopTraining,
    TrainBeginReport,
    TrainingFinished,
    WorkerLost,
)
from mlcli.distributed.rendezvous import Rendezvous, get_mpi_versions
from mlcli.errors import InputError, TrainingError
from mlcli.model import Model
from mlcli.runs import checkpoints
from mlcli.runs.callbacks import CheckpointCallback
from mlcli.runs.config import RunConfig
from mlcli.runs.directory import RunDirectory
from mlcli.runs.metadata import RunMetadata, WorkersMetadata
from mlcli.training.callbacks import Callback
from mlcli.training.metrics import get_metric
from mlcli.training.state import Progress, WorkerStats, restore_progress
from mlcli.utils.progress import track_task
from mlcli.workflows.launcher import Launcher

_WORKER_MODULE = "mlcli.distributed"

logger = logging.getLogger(__name__)


class SubprocessLauncher(Launcher):
    """Trains in worker subprocesses, on this host or through ssh, and runs the callbacks in this process."""

    def __init__(self, workers: Workers, threads: int | None) -> None:
        if not get_mpi_versions():
            raise InputError(MISSING_MPI_MESSAGE)
        super().__init__(threads)
        self._workers = workers
        specs = resolve_worker_specs(workers)
        self._fixed_shares = resolve_fixed_shares(workers, [spec.name for spec in specs])
        self._specs = _sort_by_rank(specs)
        self._rank_zero_restart_step: int | None = None  # the step at which the only local worker was last replaced
        self._cleanup = contextlib.ExitStack()
        self._start_workers()  # they import their modules while this process loads the data

    def prepare_workers(
        self, config: RunConfig, model: Model, splits: Splits, metadata: RunMetadata
    ) -> WorkersMetadata:
        self._job = create_training_job(config, model, metadata, self._workers, self.threads)
        _reject_custom_classes(config, model)  # second, because its hint does not help a model that cannot be sharded
        device_infos = {name: reply.device_info for name, reply in self._initialize_workers().items()}
        return create_workers_metadata(self._workers, self.threads, device_infos)

    def launch(
        self,
        model: Model,
        splits: Splits,
        progress: Progress,
        callbacks: Sequence[Callback],
        checkpoint_callback: CheckpointCallback,
    ) -> None:
        # Workers always start from the last checkpoint, so the first start and a restart take the same path.
        checkpoint_callback.save(progress)
        directory = checkpoint_callback.directory
        callbacks = [_WeightReloader(model, directory), *callbacks]
        try:
            while True:
                try:
                    if not self._pool.workers:
                        self._start_workers()
                        self._initialize_workers()
                    self._supervise_training(directory, progress, callbacks)
                    return
                except WorkerError as error:
                    self.close()
                    if progress.stop:
                        return
                    self._drop_failed_workers(error, directory.read_metadata().steps)
        finally:
            self.close()

    def refresh_metadata(self, directory: RunDirectory, metadata: RunMetadata) -> RunMetadata:
        """Read the metadata that rank 0 has written."""
        return directory.read_metadata()

    def close(self) -> None:
        self._cleanup.close()

    def _start_workers(self) -> None:
        self._pool = WorkerPool(self._specs, _WORKER_MODULE, self._workers.timeout)
        self._cleanup.callback(self._pool.close)

    @track_task("Starting the workers")
    def _initialize_workers(self) -> dict[str, Ready]:
        """Check the workers' versions, have them load the job, and join them into an MPI world."""
        pool = self._pool
        hellos = pool.wait_for_hellos(get_software_versions() | get_mpi_versions())
        for worker in pool.workers:
            worker.send(PrepareTraining(self._job, pool.get_local_world_size(worker)))
        replies = pool.wait_until_ready()
        self._send_join_commands(hellos)
        self._wait_until_joined()
        return replies

    def _send_join_commands(self, hellos: Mapping[str, Hello]) -> None:
        supervisor_addresses = [
            hellos[spec.name].supervisor_address if spec.is_remote else LOOPBACK_ADDRESS for spec in self._specs
        ]
        for spec, address in zip(self._specs, supervisor_addresses, strict=True):
            if find_network_interface(address) is None:
                reason = f"sees this host under the foreign address {address}. MPI needs a route without NAT."
                raise WorkerError({spec.name: reason})
        rendezvous = Rendezvous([spec.ssh_login for spec in self._specs], supervisor_addresses)
        self._cleanup.callback(rendezvous.close)
        self._cleanup.callback(self._pool.close)  # runs first, so that no worker sees its PMI connection fail

        # Local workers must listen on the address by which the remote ones reach this host.
        remote_hellos = [hellos[spec.name] for spec in self._specs if spec.is_remote]
        local_address = remote_hellos[0].supervisor_address if remote_hellos else LOOPBACK_ADDRESS
        for worker, environment in zip(self._pool.workers, rendezvous.rank_environments, strict=True):
            worker_address = hellos[worker.name].worker_address if worker.spec.is_remote else local_address
            worker.send(JoinWorld(environment, worker_address))

    def _wait_until_joined(self) -> None:
        try:
            for _ in self._specs:
                self._receive()
        except WorkerError as error:
            remote_names = [spec.name for spec in self._specs if spec.is_remote]
            if not remote_names:
                raise
            # MPI_Init suspends the heartbeats of every rank that waits in it, so a silent local worker is not at fault.
            failed_name = next((name for name in remote_names if name in error.reasons), remote_names[-1])
            reason = "cannot connect to the other workers through MPI. Allow all TCP traffic between the hosts."
            raise WorkerError({failed_name: reason}) from error

    def _supervise_training(self, directory: RunDirectory, progress: Progress, callbacks: Sequence[Callback]) -> None:
        """Start the training loop on the workers, and call `callbacks` for each event that rank 0 reports."""
        rank_zero = self._pool.workers[0]
        command = StartTraining(str(directory.path), [spec.name for spec in self._specs], self._fixed_shares)
        for worker in self._pool.workers:
            worker.send(command)

        with contextlib.ExitStack() as train_end_calls:
            while True:
                worker, message = self._receive()
                if isinstance(message, TrainBeginReport):
                    for callback in reversed(callbacks):  # the stack unwinds in reverse
                        train_end_calls.callback(callback.on_train_end, progress)
                match message:
                    case ProgressReport():
                        _replay_report(message, progress, callbacks, rank_zero)
                    case TrainingFinished() if worker is rank_zero:
                        return

    def _receive(self) -> tuple[WorkerHandle, Message]:
        """Return the next message. A worker's exception is raised here, and its log records are logged here."""
        worker, message = self._pool.receive()
        match message:
            case WorkerLost(reason):
                raise WorkerError({worker.name: reason})
            case ErrorReport(errno=int(errno)):
                raise OSError(errno, os.strerror(errno))
            case ErrorReport(text, is_input_error=True):
                raise InputError(text)
            case ErrorReport(text):
                raise TrainingError(text)
            case LogMessage(level, text):
                prefix = f"{worker.name}: " if level > logging.INFO else ""  # only rank 0 sends INFO records
                logger.log(level, "%s%s", prefix, text)
        return worker, message

    def _drop_failed_workers(self, error: WorkerError, checkpoint_step: int) -> None:
        """Remove the workers that `error` names from those to restart."""
        specs = [spec for spec in self._specs if spec.name not in error.reasons]
        if all(spec.is_remote for spec in specs):
            # The run directory is on this host, so rank 0 must be too. It is restarted once per checkpoint.
            if self._rank_zero_restart_step == checkpoint_step:
                raise TrainingError(f"{error} It has failed twice since the checkpoint at step {checkpoint_step:,}.")
            self._rank_zero_restart_step = checkpoint_step
            specs.insert(0, self._specs[0])
        self._specs = specs
        names = ", ".join(spec.name for spec in specs)
        logger.warning("%s Restarting from step %s with %s.", error, f"{checkpoint_step:,}", names)


def _reject_custom_classes(config: RunConfig, model: Model) -> None:
    """Raise an InputError if the run uses a class from the user's script, which new workers do not import."""
    hint = "Launch your script with MPI instead: `mpiexec -n 2 python SCRIPT train CONFIG`."
    for node in model.graph.nodes:
        if not is_built_in(type(node.layer)):
            raise InputError(f"New workers cannot import the custom layer {node.path}. {hint}", node.location)

    train_config = model.trainer.config
    metrics = [get_metric(name) for name in model.trainer.objective.score_names]
    components = [config.require_data(), *train_config.optimizers, train_config.schedule, *train_config.loss, *metrics]
    for component in components:
        if not is_built_in(type(component)):
            raise InputError(f"New workers cannot import the custom class {type(component).__name__}. {hint}")


def _sort_by_rank(specs: Sequence[WorkerSpec]) -> list[WorkerSpec]:
    """Group the workers by host: this host first, then the others in order of first appearance."""
    host_order = [None, *(spec.ssh_login for spec in specs)]
    return sorted(specs, key=lambda spec: host_order.index(spec.ssh_login))


def _replay_report(
    report: ProgressReport, progress: Progress, callbacks: Sequence[Callback], rank_zero: WorkerHandle
) -> None:
    """Update `progress`, call the callbacks as the training loop would, and send their stop request to rank 0."""
    progress.worker_stats = [WorkerStats(*fields) for fields in report.worker_stats]
    for record in report.steps:
        progress.epoch = record.epoch
        progress.step = record.step
        progress.sample_count = record.sample_count
        progress.seconds = record.seconds
        progress.lr = record.lr
        progress.batch_statistics = record.batch_statistics
        for callback in callbacks:
            callback.on_step_end(progress)

    match report:
        case TrainBeginReport():
            restore_progress(progress, report.progress_state)
            for callback in callbacks:
                callback.on_train_begin(progress)
            rank_zero.send(CallbacksFinished(should_stop=bool(progress.stop)))
        case EpochEndReport():
            restore_progress(progress, report.progress_state)
            for callback in callbacks:
                callback.on_epoch_end(progress)
            rank_zero.send(CallbacksFinished(should_stop=bool(progress.stop)))
        case _ if progress.stop:
            rank_zero.send(StopTraining())


class _WeightReloader(Callback):
    """Loads each epoch's weights into the supervisor's model, for the callbacks that use it."""

    def __init__(self, model: Model, directory: RunDirectory) -> None:
        self._model = model
        self._checkpoint_path = directory.get_checkpoint_path("last")

    def on_epoch_end(self, progress: Progress) -> None:
        self._model.load_state_dict(checkpoints.load_weights(self._checkpoint_path))
