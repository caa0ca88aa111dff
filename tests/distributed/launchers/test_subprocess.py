"""`--workers`: local worker processes with real MPI."""

import ipaddress
import json
import signal

import psutil
import pytest

import mlcli
from mlcli import TrainingError, Workers
from mlcli.distributed.rendezvous import Rendezvous
from tests.distributed.helpers import (
    STRESS_OVERRIDES,
    CallAfterEpoch,
    assert_runs_close,
    assert_runs_identical,
    find_workers,
    read_metadata,
    run_python,
)

pytest.importorskip("mpi4py")


def test_interrupted_run_resumes_exactly_with_its_stored_workers(workspace):
    overrides = [*STRESS_OVERRIDES, "train.optimizer=adam", "train.epochs=3"]
    workers = Workers(2, shares="3,1")
    interrupt = CallAfterEpoch(1, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt, match="Saved at step"):
        mlcli.train("small.yaml", overrides, run="interrupted", workers=workers, callbacks=[interrupt])
    metadata = read_metadata("interrupted")
    assert metadata["status"] == "interrupted"
    assert 10 <= metadata["steps"] < 30

    mlcli.resume("interrupted")
    assert read_metadata("interrupted")["shares"] == [{"step": 0, "shares": {"worker 1": 0.75, "worker 2": 0.25}}]
    assert_runs_identical("interrupted", mlcli.train("small.yaml", overrides, workers=workers).run)


def test_run_resumes_with_a_different_worker_count(workspace):
    run = mlcli.train("small.yaml", [*STRESS_OVERRIDES, "train.epochs=1"]).run
    mlcli.resume(run, ["train.epochs=2"], workers=3)
    mlcli.resume(run, ["train.epochs=3"], workers=1)
    share_history = read_metadata(run)["shares"]
    assert share_history[0]["step"] == 10
    assert share_history[-1] == {"step": 20, "shares": {}}
    assert_runs_close(run, mlcli.train("small.yaml", [*STRESS_OVERRIDES, "train.epochs=3"]).run)


def test_local_workers_listen_only_on_loopback(workspace, list_test_processes, monkeypatch):
    listening_addresses = []

    def record_listening_addresses():
        for process in [psutil.Process(), *list_test_processes()]:
            connections = process.net_connections()
            listening_addresses.extend(entry.laddr.ip for entry in connections if entry.status == psutil.CONN_LISTEN)

    class RecordingRendezvous(Rendezvous):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            record_listening_addresses()

    monkeypatch.setattr("mlcli.distributed.launchers.subprocess.Rendezvous", RecordingRendezvous)
    callback = CallAfterEpoch(1, record_listening_addresses)
    mlcli.train("small.yaml", ["train.epochs=1"], device="numpy", workers=2, callbacks=[callback])
    assert len(listening_addresses) >= 2
    assert all(ipaddress.ip_address(address).is_loopback for address in listening_addresses), listening_addresses


def test_callbacks_see_every_step_and_can_stop_between_epochs(workspace):
    seen_steps = []

    class StopAfterSecondEpoch(mlcli.Callback):
        def on_step_end(self, progress):
            seen_steps.append(progress.step)

        def on_epoch_end(self, progress):
            progress.stop = progress.epoch == 2

    result = mlcli.train("small.yaml", workers=2, callbacks=[StopAfterSecondEpoch()])
    assert result.steps == 16
    assert seen_steps == list(range(1, 17))


@pytest.mark.parametrize("rank", [0, 2])
def test_training_restarts_without_a_killed_worker(rank, workspace, list_test_processes, log_records):
    kill_worker = CallAfterEpoch(1, lambda: find_workers(list_test_processes())[rank].kill())
    result = mlcli.train("small.yaml", STRESS_OVERRIDES, workers=3, callbacks=[kill_worker])
    remaining_names = list(read_metadata(result.run)["shares"][-1]["shares"])
    (killed_name,) = {"worker 1", "worker 2", "worker 3"} - set(remaining_names)
    assert f"{killed_name} was killed. Restarting from step 10 with {', '.join(remaining_names)}." in log_records.text
    assert_runs_close(result.run, mlcli.train("small.yaml", STRESS_OVERRIDES).run)


def test_workers_exit_when_the_supervisor_is_killed(workspace):
    """The `list_test_processes` fixture fails the test if a worker survives."""
    script = """
import os, signal, mlcli
class KillSupervisor(mlcli.Callback):
    def on_epoch_end(self, progress):
        os.kill(os.getpid(), signal.SIGKILL)
mlcli.train("small.yaml", workers=2, callbacks=[KillSupervisor()])
"""
    assert run_python(script) == -signal.SIGKILL


def test_divergence_on_workers_marks_the_run_failed(workspace):
    with pytest.raises(TrainingError, match="diverged at step"):
        mlcli.train("small.yaml", ["train.optimizer=sgd", "train.lr=1e30"], workers=2)
    metadata = read_metadata("runs/small")
    assert metadata["status"] == "failed"
    assert metadata["steps"] == 0


def test_cli_shows_each_workers_share_and_timings(workspace, run_cli):
    output = run_cli("train", "small.yaml", "--workers", "2", "--shares", "3,1", "--json")
    assert json.loads(output.out)["steps"] == 24
    header, *rows = (line.split() for line in output.err.splitlines() if line.startswith("worker"))
    assert header == ["worker", "share", "computing/step", "waiting/step"]
    assert [row[:3] for row in rows] == [["worker", "1", "75%"], ["worker", "2", "25%"]]


def test_single_process_training_imports_no_mpi_module(workspace):
    script = """
import sys, mlcli.cli
try:
    mlcli.cli.main()
finally:
    assert not {"mpi4py", "mlcli.distributed.communicator", "mlcli.distributed.pool"} & set(sys.modules)
"""
    assert run_python(script, "train", "small.yaml") == 0
