"""The launcher for processes that the user's own `mpiexec` or `srun` has started.

Rank 0 is the *leader*: it reads the config, writes the run directory, runs the callbacks and broadcasts commands. The
other ranks are *followers*, which execute those commands. All ranks train.
"""

import contextlib
import functools
import math
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

from mpi4py.run import set_abort_status

from mlcli.backends.threads import compute_default_thread_count, list_available_cores
from mlcli.data.splits import Splits
from mlcli.distributed.communicator import MpiCommunicator
from mlcli.distributed.config import STALL_TIMEOUT_FACTOR, Workers, get_external_world_size
from mlcli.distributed.hosts import make_names_unique
from mlcli.distributed.job import (
    Replica,
    benchmark_full_batch,
    create_training_job,
    create_workers_metadata,
    find_version_mismatch,
    get_software_versions,
    load_replica,
    resolve_fixed_shares,
)
from mlcli.distributed.pool import WorkerError
from mlcli.distributed.protocol import (
    ErrorReport,
    Hello,
    Message,
    Ready,
    RequestHello,
    Shutdown,
    StartFollower,
    TrainingJob,
    decode_message,
    encode_message,
)
from mlcli.distributed.startup_timeout import kill_on_timeout
from mlcli.errors import InputError, TrainingError
from mlcli.model import Model
from mlcli.runs.callbacks import CheckpointCallback
from mlcli.runs.config import RunConfig
from mlcli.runs.metadata import RunMetadata, WorkersMetadata
from mlcli.training.callbacks import Callback
from mlcli.training.state import Progress
from mlcli.utils.progress import mute_progress
from mlcli.workflows.launcher import Launcher, create_progress, train_on_splits

_ABORT_DELAY = 10  # seconds that a failed follower gives the leader to report the error and end the job


@contextlib.contextmanager
def lead_or_follow(call: Mapping[str, str], timeout: float) -> Iterator[None]:
    """Run the `with` block on the leader. A follower executes commands until the block ends, and then exits.

    The process is killed unless every rank calls this function within `timeout` seconds.

    Raises:
        InputError: If `call`, which describes this rank's command and arguments, differs between the ranks.
    """
    timeout_message = (
        f"Error: Not every rank has started training after {timeout:g} s. The ranks of an MPI job train one model "
        "together, so give them the same command. If they start slowly, raise --timeout."
    )
    with kill_on_timeout(timeout, timeout_message):
        communicator = _get_communicator()
    with _abort_on_error():
        mismatch = _find_call_mismatch(communicator.all_gather_object(call))
        _gather_local_cores()
    if communicator.rank != 0:
        if mismatch:
            sys.exit(_get_exit_status(mismatch))
        mute_progress()
        _run_follower()
        sys.exit(0)
    if mismatch:
        raise mismatch
    try:
        yield
    finally:
        if not communicator.is_broken:
            _broadcast_command(Shutdown())


class ExternalLauncher(Launcher):
    """Trains on all ranks of the enclosing MPI job. It exists only on the leader, inside `lead_or_follow`."""

    def __init__(self, workers: Workers, threads: int | None) -> None:
        super().__init__(_resolve_threads(threads))
        self._workers = workers.model_copy(update={"count": None})  # so that a resumed run starts no subprocesses
        self._requested_threads = threads

    def prepare_workers(
        self, config: RunConfig, model: Model, splits: Splits, metadata: RunMetadata
    ) -> WorkersMetadata:
        job = create_training_job(config, model, metadata, self._workers, self._requested_threads)
        _check_versions()
        with _abort_on_error():
            _broadcast_command(job)
            seconds_per_value = benchmark_full_batch(config, splits, job.device, self.threads)
            self._replica = Replica(model, splits, job.average_every, seconds_per_value)
            replies = _all_gather_replies(Ready(model.ops.describe()))

        reasons = {name: reply.text for name, reply in replies.items() if isinstance(reply, ErrorReport)}
        if reasons:
            raise WorkerError(reasons)
        device_infos = {name: reply.device_info for name, reply in replies.items() if isinstance(reply, Ready)}
        self._worker_names = list(replies)
        self._fixed_shares = resolve_fixed_shares(self._workers, self._worker_names)
        return create_workers_metadata(self._workers, self._requested_threads, device_infos)

    def launch(
        self,
        model: Model,
        splits: Splits,
        progress: Progress,
        callbacks: Sequence[Callback],
        checkpoint_callback: CheckpointCallback,
    ) -> None:
        timeout = STALL_TIMEOUT_FACTOR * self._workers.timeout
        with _abort_on_error(timeout):
            _broadcast_command(StartFollower(self._worker_names, self._fixed_shares, timeout))
            strategy = self._replica.create_strategy(_get_communicator(), self._worker_names, self._fixed_shares)
            train_on_splits(strategy, model, splits, progress, [*callbacks, checkpoint_callback])


def _find_call_mismatch(calls: Sequence[Mapping[str, str]]) -> InputError | None:
    for rank, call in enumerate(calls):
        for name, expected_value in calls[0].items():
            if call.get(name) != expected_value:
                return InputError(
                    f"Rank {rank} has {name}={call.get(name)}, but rank 0 has {name}={expected_value}. The ranks of an "
                    "MPI job train one model together, so give them the same command. For independent runs, use "
                    "`mlcli sweep`, or add --workers 1 to each command."
                )
    return None


def _check_versions() -> None:
    """Compare every rank's versions with the leader's, before sending a message that another version may not parse."""
    expected_versions = get_software_versions()
    with _abort_on_error():
        _broadcast_command(RequestHello())
        hellos = _all_gather_replies(Hello(expected_versions))
    reasons = {}
    for name, hello in hellos.items():
        assert isinstance(hello, Hello)
        if mismatch := find_version_mismatch(expected_versions, hello.versions):
            reasons[name] = mismatch
    if reasons:
        raise WorkerError(reasons)


def _run_follower() -> None:
    # The leader receives these signals too, and decides at which step all ranks stop.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    replica = None
    with _abort_on_error():
        while True:
            match _receive_command():
                case RequestHello():
                    _all_gather_replies(Hello(get_software_versions()))
                case TrainingJob() as job:
                    replica = _prepare_follower(job)
                case StartFollower() as command:
                    assert replica is not None
                    _train_follower(replica, command)
                case Shutdown():
                    return


def _prepare_follower(job: TrainingJob) -> Replica | None:
    """Load the job and send the leader `Ready`, or send it `ErrorReport` and return None."""
    try:
        replica = load_replica(job, _resolve_threads(job.threads))
    except InputError as error:
        _all_gather_replies(ErrorReport(str(error), is_input_error=True))
        return None
    _all_gather_replies(Ready(replica.model.ops.describe()))
    return replica


def _train_follower(replica: Replica, command: StartFollower) -> None:
    communicator = _get_communicator()
    try:
        with _abort_on_error(command.timeout):
            strategy = replica.create_strategy(communicator, command.worker_names, command.fixed_shares)
            progress = create_progress(replica.model, replica.splits)
            train_on_splits(strategy, replica.model, replica.splits, progress, callbacks=[])
    except (InputError, TrainingError) as error:
        communicator.send_error(f"{command.worker_names[communicator.rank]}: {error}")
        time.sleep(_ABORT_DELAY)
        raise


@functools.cache
def _get_communicator() -> MpiCommunicator:
    """Return this process's communicator. The first call initializes MPI."""
    communicator = MpiCommunicator()
    expected_size = get_external_world_size()
    if communicator.world_size != expected_size:
        raise InputError(
            f"The launcher started {expected_size} processes, but the MPI world size is {communicator.world_size}. "
            "Use the mpiexec of the MPI library that mpi4py loads, or `srun --mpi=pmi2`."
        )
    return communicator


def _resolve_threads(requested_threads: int | None) -> int:
    """By default a rank uses its share of the cores that the launcher has bound it to."""
    if requested_threads is not None:
        return requested_threads
    return compute_default_thread_count(_gather_local_cores())


@functools.cache
def _gather_local_cores() -> list[list[str]]:
    """Return the available cores of each rank on this host. The first call is a collective."""
    communicator = _get_communicator()
    hostname = communicator.hostnames[communicator.rank]
    cores_by_rank = communicator.all_gather_object(list_available_cores())
    return [cores for cores, host in zip(cores_by_rank, communicator.hostnames, strict=True) if host == hostname]


def _broadcast_command(command: Message) -> None:
    _get_communicator().broadcast_object(encode_message(command))


def _receive_command() -> Message:
    return decode_message(_get_communicator().broadcast_object(None))


def _all_gather_replies(reply: Message) -> dict[str, Message]:
    """Return every rank's `reply` by worker name, in rank order."""
    communicator = _get_communicator()
    names = make_names_unique(communicator.hostnames)
    encoded_replies = communicator.all_gather_object(encode_message(reply))
    return {name: decode_message(text) for name, text in zip(names, encoded_replies, strict=True)}


@contextlib.contextmanager
def _abort_on_error(timeout: float = math.inf) -> Iterator[None]:
    """Enclose a sequence of collectives, each with `timeout` in seconds.

    After an exception the other ranks are blocked in a collective, so this process must call MPI_Abort when it exits.
    """
    communicator = _get_communicator()
    communicator.timeout = timeout
    try:
        yield
    except BaseException as error:
        communicator.is_broken = True
        set_abort_status(_get_exit_status(error))
        raise
    communicator.timeout = math.inf


def _get_exit_status(error: BaseException) -> int:
    """Return the exit status that the command line uses for `error`."""
    if isinstance(error, KeyboardInterrupt):
        return 130
    if isinstance(error, InputError):
        return 2
    return 1
