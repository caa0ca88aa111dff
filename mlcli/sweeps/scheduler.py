"""Distributing a sweep's trials to workers. Each trains whole trials, so they need no MPI and fail independently."""

import collections
import contextlib
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlcli.data.splits import compute_data_digest
from mlcli.distributed.config import Workers
from mlcli.distributed.hosts import resolve_worker_specs
from mlcli.distributed.job import get_software_versions, serialize_config
from mlcli.distributed.pool import WorkerHandle, WorkerPool
from mlcli.distributed.protocol import (
    EncodedFiles,
    ErrorReport,
    Message,
    PrepareSweep,
    RunTrial,
    StopTraining,
    TrialCheckpoint,
    TrialFinished,
    WorkerLost,
)
from mlcli.errors import InputError, TrainingError
from mlcli.runs.callbacks import InterruptCallback
from mlcli.runs.config import RunConfig, read_config
from mlcli.runs.directory import RunDirectory, lock_run
from mlcli.sweeps.run_transfer import create_run_directory, encode_init_from_files, encode_run_files, write_run_files
from mlcli.sweeps.trial import CompletedTrial, Trial, is_run_finished, remove_unstarted_run

_WORKER_MODULE = "mlcli.sweeps"

logger = logging.getLogger(__name__)


def train_trials_on_workers(
    config: str | Path,
    trials: Sequence[Trial],
    workers: Workers,
    device: str,
    threads: int | None,
    on_trial: Callable[[int, Trial], None],
) -> Generator[CompletedTrial]:
    """Yield each trial as it completes, beginning with those that were already finished.

    Raises:
        WorkerError: A worker fails the startup checks.
        TrainingError: All workers have been lost.
        KeyboardInterrupt: SIGINT or SIGTERM arrived. The running trials are saved first.
    """
    jobs = []
    for number, trial in enumerate(trials, 1):
        if is_run_finished(trial.run):
            on_trial(number, trial)
            yield CompletedTrial(trial, None)
        else:
            jobs.append(_TrialJob(number, trial, read_config(config, trial.overrides)))
    if not jobs:
        return

    with contextlib.ExitStack() as cleanup:
        for job in jobs:
            cleanup.callback(job.release_directory)
        pool = WorkerPool(resolve_worker_specs(workers), _WORKER_MODULE, workers.timeout)
        cleanup.callback(pool.close)
        data_digests = _compute_data_digests([job.config for job in jobs])  # while the workers start
        pool.wait_for_hellos(get_software_versions())
        for worker in pool.workers:
            local_world_size = min(pool.get_local_world_size(worker), len(jobs))  # idle workers need no cores
            worker.send(PrepareSweep(data_digests, device, threads, local_world_size))
        pool.wait_until_ready()
        yield from _TrialScheduler(pool, jobs, on_trial).run_jobs()


def _compute_data_digests(configs: Sequence[RunConfig]) -> dict[str, str]:
    """Return a digest of each distinct dataset that the trials read, keyed by a serialized config that loads it."""
    configs_by_dataset = {}
    for config in configs:
        data = config.require_data()
        configs_by_dataset[data.source, data.path, data.test] = config
    digests = {}
    for config in configs_by_dataset.values():
        with contextlib.suppress(InputError):  # the trial itself reports this error
            digests[serialize_config(config)] = compute_data_digest(config.load_splits())
    return digests


@dataclass
class _TrialJob:
    """An unfinished trial, and the supervisor's copy of its run directory."""

    number: int
    trial: Trial
    config: RunConfig
    has_lost_worker: bool = False
    _directory_cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def acquire_directory(self) -> None:
        """Create and lock the run directory, for as long as a worker has the trial."""
        self._directory_cleanup.callback(remove_unstarted_run, self.trial.run)
        create_run_directory(self.trial.run)
        self._directory_cleanup.enter_context(lock_run(self.trial.run))

    def release_directory(self) -> None:
        """Unlock the run directory, and delete it if no files have arrived."""
        self._directory_cleanup.close()

    def create_command(self) -> RunTrial:
        run_path = self.trial.run
        init_from = self.config.train.init_from
        return RunTrial(
            config_yaml=serialize_config(self.config),
            run_files=encode_run_files(run_path) if RunDirectory(run_path).has_metadata() else {},
            init_from_files=encode_init_from_files(init_from.run) if init_from else {},
        )

    def store_files(self, run_files: EncodedFiles) -> None:
        if run_files:  # empty if the trial failed before its run was created
            RunDirectory(self.trial.run).write_config(self.config.to_resolved_config())
            write_run_files(run_files, self.trial.run)


class _TrialScheduler:
    """Assigns trials to idle workers in order, and reassigns the trial of a lost worker once."""

    def __init__(self, pool: WorkerPool, jobs: Sequence[_TrialJob], on_trial: Callable[[int, Trial], None]) -> None:
        self._pool = pool
        self._on_trial = on_trial
        self._pending_jobs = collections.deque(jobs)
        self._running_jobs: dict[WorkerHandle, _TrialJob] = {}

    def run_jobs(self) -> Iterator[CompletedTrial]:
        with InterruptCallback().catch_signals() as interruption:
            while self._running_jobs or (self._pending_jobs and not interruption.is_interrupted):
                if not self._pool.workers:
                    raise TrainingError("All workers have been lost. The same command continues the sweep.")
                idle_workers = [worker for worker in self._pool.workers if worker not in self._running_jobs]
                if idle_workers and self._pending_jobs and not interruption.is_interrupted:
                    if failed_trial := self._start_next_job(idle_workers[0]):
                        yield failed_trial
                    continue

                # Heartbeats wake this loop, so that every worker soon learns of an interruption.
                worker, message = self._pool.receive(include_heartbeats=True)
                if interruption.is_interrupted:
                    worker.send(StopTraining())
                completed_trial = self._handle_message(worker, message)
                if completed_trial and not interruption.is_interrupted:
                    yield completed_trial
            if interruption.is_interrupted:
                raise KeyboardInterrupt

    def _start_next_job(self, worker: WorkerHandle) -> CompletedTrial | None:
        """Send the next pending trial to `worker`. Return the trial with its error if it cannot be sent."""
        job = self._pending_jobs.popleft()
        job.trial = replace(job.trial, worker_name=worker.name)
        self._on_trial(job.number, job.trial)
        try:
            job.acquire_directory()
            worker.send(job.create_command())
        except (InputError, OSError) as error:
            job.release_directory()
            return CompletedTrial(job.trial, error)
        self._running_jobs[worker] = job
        return None

    def _handle_message(self, worker: WorkerHandle, message: Message) -> CompletedTrial | None:
        """Return the trial that `message` completes, if any."""
        match message:
            case TrialCheckpoint(run_files):
                self._running_jobs[worker].store_files(run_files)
            case TrialFinished(run_files):
                job = self._running_jobs.pop(worker)
                job.store_files(run_files)
                job.release_directory()
                return CompletedTrial(job.trial, _rebuild_error(message))
            case WorkerLost(reason):
                return self._handle_lost_worker(worker, reason)
            case ErrorReport(text):  # raised outside `train_trial`; the worker executes no further commands
                self._pool.remove_worker(worker)
                return self._handle_lost_worker(worker, f"has failed ({text.rstrip('.')}).")
        return None

    def _handle_lost_worker(self, lost_worker: WorkerHandle, reason: str) -> CompletedTrial | None:
        """Requeue the worker's trial, if it has one. Return the trial with an error if it has been requeued before."""
        logger.warning("%s %s Continuing without it.", lost_worker.name, reason)
        job = self._running_jobs.pop(lost_worker, None)
        if job is None:
            return None
        job.release_directory()
        if job.has_lost_worker:  # the trial itself is the likely cause
            error = TrainingError(f"{lost_worker.name} {reason} Two workers have been lost on this trial.")
            return CompletedTrial(job.trial, error)
        job.has_lost_worker = True
        self._pending_jobs.appendleft(job)
        return None


def _rebuild_error(message: TrialFinished) -> Exception | None:
    if message.error_text is None:
        return None
    if message.is_input_error:
        return InputError(message.error_text)
    return TrainingError(message.error_text)
