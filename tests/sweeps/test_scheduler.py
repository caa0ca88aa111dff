"""Sweeps on several workers."""

import json
import signal
from pathlib import Path

import pytest

import mlcli
from mlcli import Workers
from mlcli.distributed.pool import WorkerHandle
from mlcli.distributed.protocol import RunTrial
from mlcli.sweeps.runner import plan_sweep, run_sweep
from tests.distributed.helpers import assert_runs_identical, find_worker_on_host, read_metadata


def test_distributed_sweep_matches_a_local_sweep(fake_hosts, run_cli):
    init_from_run = mlcli.train("small.yaml", ["train.epochs=1"]).run  # exists only on this host
    search_space = ["train.lr=0.01,0.02,1e30", "train.optimizer=sgd", f"train.init_from={init_from_run}"]
    command = ["sweep", "small.yaml", *search_space, "--threads", "1", "--json"]
    output = run_cli(*command, "--hosts", "local,b", "--dir", "distributed")
    assert "on local" in output.err
    assert "on b" in output.err

    trials = json.loads(output.out)["trials"]
    expected_trials = json.loads(run_cli(*command, "--dir", "expected").out)["trials"]
    assert [trial["status"] for trial in trials] == ["finished", "finished", "failed"]
    ignored_fields = {"run": None, "seconds": None}
    for trial, expected in zip(trials, expected_trials, strict=True):
        assert trial | ignored_fields == expected | ignored_fields
        assert_runs_identical(trial["run"], expected["run"])
        assert Path(trial["run"], "config.yaml").read_text() == Path(expected["run"], "config.yaml").read_text()


def test_trial_of_a_lost_worker_is_reassigned(fake_hosts, list_test_processes, log_records):
    assignments = []

    def kill_worker_b(number, trial):
        assignments.append((number, trial.worker_name))
        if trial.worker_name == "b":
            find_worker_on_host("b", list_test_processes()).kill()

    sweep = plan_sweep("small.yaml", ["train.lr=0.01,0.02"])
    results = run_sweep(sweep, workers=Workers(hosts="local,b"), on_trial=kill_worker_b)
    assert assignments == [(1, "local"), (2, "b"), (2, "local")]
    assert [result.summary.status for result in results] == ["finished", "finished"]
    assert "b was killed. Continuing without it." in log_records.text


def test_trial_is_reassigned_if_its_worker_reports_an_error_outside_training(workspace, monkeypatch, log_records):
    send_message = WorkerHandle.send

    def send_invalid_trial_to_worker_2(worker, message):
        if worker.name == "worker 2" and isinstance(message, RunTrial):
            message.config_yaml = "["
        send_message(worker, message)

    monkeypatch.setattr(WorkerHandle, "send", send_invalid_trial_to_worker_2)
    results = run_sweep(plan_sweep("small.yaml", ["train.lr=0.01,0.02"]), device="numpy", workers=2)
    assert [(result.trial.worker_name, result.summary.status) for result in results] == [("worker 1", "finished")] * 2
    assert "worker 2 has failed (config, line" in log_records.text


def test_interrupted_sweep_saves_running_trials_and_starts_no_more(workspace):
    def interrupt_at_second_trial(number, trial):
        if number == 2:
            signal.raise_signal(signal.SIGTERM)

    sweep = plan_sweep("small.yaml", ["train.lr=0.01,0.02,0.03", "train.epochs=1000000"])
    with pytest.raises(KeyboardInterrupt):
        run_sweep(sweep, workers=2, on_trial=interrupt_at_second_trial)
    for trial in sweep.trials[:2]:
        metadata = read_metadata(trial.run)
        assert metadata["status"] == "interrupted"
        assert metadata["steps"] > 0
    assert not sweep.trials[2].run.exists()
