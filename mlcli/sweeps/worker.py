"""The commands of a sweep worker. It trains each trial in a temporary directory, and uploads the run's files."""

import contextlib
import math
import signal
import tempfile
import time
from pathlib import Path

from mlcli.config import yaml
from mlcli.data.splits import compute_data_digest
from mlcli.distributed.channel import WorkerConnection
from mlcli.distributed.job import (
    create_data_mismatch_error,
    resolve_worker_threads,
    reword_load_errors,
)
from mlcli.distributed.protocol import PrepareSweep, Ready, RunTrial, StopTraining, TrialCheckpoint, TrialFinished
from mlcli.errors import InputError
from mlcli.runs.config import parse_config
from mlcli.runs.directory import RunDirectory
from mlcli.sweeps.run_transfer import encode_run_files, write_run_files
from mlcli.sweeps.trial import train_trial
from mlcli.training.callbacks import Callback
from mlcli.training.state import Progress

_UPLOAD_INTERVAL = 30  # seconds


def serve_trials(connection: WorkerConnection) -> None:
    """Check this host's data, then train trials until the supervisor ends the process."""
    sweep = connection.expect(PrepareSweep)
    for config_yaml, expected_digest in sweep.data_digests.items():
        _check_data(config_yaml, expected_digest)
    threads = resolve_worker_threads(sweep.threads, sweep.local_world_size)
    connection.send(Ready())

    while True:
        match connection.receive():
            case RunTrial() as command:
                with tempfile.TemporaryDirectory() as work_directory:
                    _serve_trial(connection, command, Path(work_directory), sweep.device, threads)
            case StopTraining():  # the trial has already stopped
                pass


def _check_data(config_yaml: str, expected_digest: str) -> None:
    with reword_load_errors():
        config = parse_config(config_yaml)
        digest = compute_data_digest(config.load_splits())
    if digest != expected_digest:
        raise create_data_mismatch_error(config)


def _serve_trial(
    connection: WorkerConnection, command: RunTrial, work_directory: Path, device: str, threads: int
) -> None:
    run_path = work_directory / "run"
    config_path = _write_trial_files(command, work_directory, run_path)
    uploader = _CheckpointUploader(connection, run_path)
    error = None
    with contextlib.suppress(KeyboardInterrupt):  # raised after `StopTraining`, once the checkpoint is saved
        error = train_trial(config_path, (), run_path, device=device, threads=threads, on_setup=lambda _: [uploader])

    run_files = encode_run_files(run_path)
    if error is None:
        connection.send(TrialFinished(run_files))
    elif isinstance(error, InputError):  # its location is in the temporary config, which the user cannot see
        connection.send(TrialFinished(run_files, error.message, is_input_error=True))
    else:
        connection.send(TrialFinished(run_files, str(error)))


def _write_trial_files(command: RunTrial, work_directory: Path, run_path: Path) -> Path:
    """Write the trial's config, its `init_from` run and the run to resume. Return the path of the config."""
    config_values = yaml.parse_yaml(command.config_yaml, "config")
    if command.init_from_files:
        init_from_path = work_directory / "init_from"
        write_run_files(command.init_from_files, init_from_path)
        config_values["train"]["init_from"]["run"] = str(init_from_path)
    if command.run_files:
        write_run_files(command.run_files, run_path)
        RunDirectory(run_path).write_config(config_values)
    config_directory = RunDirectory(work_directory)
    config_directory.write_config(config_values)
    return config_directory.config_path


class _CheckpointUploader(Callback):
    """Uploads new checkpoints, so that another worker can take over the trial, and turns `StopTraining` into SIGINT."""

    def __init__(self, connection: WorkerConnection, run_path: Path) -> None:
        self._connection = connection
        self._directory = RunDirectory(run_path)
        self._last_check_time = -math.inf
        self._uploaded_mtime_ns = 0
        self._is_interrupted = False

    def on_step_end(self, progress: Progress) -> None:
        # `StopTraining` is the only command during a trial. A second SIGINT would abort without saving.
        if self._connection.has_command() and not self._is_interrupted:
            self._is_interrupted = True
            signal.raise_signal(signal.SIGINT)
        if time.monotonic() - self._last_check_time > _UPLOAD_INTERVAL:
            self._last_check_time = time.monotonic()
            self._upload_if_changed()

    def _upload_if_changed(self) -> None:
        mtime_ns = self._directory.get_checkpoint_path("last").stat().st_mtime_ns
        if mtime_ns != self._uploaded_mtime_ns:
            self._uploaded_mtime_ns = mtime_ns
            self._connection.send(TrialCheckpoint(encode_run_files(self._directory.path)))
