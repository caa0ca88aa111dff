"""Resuming and early stopping."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import mlcli
from mlcli import InputError
from mlcli.runs.directory import is_run_locked
from tests.helpers import write_digits

# Every kind of state that a checkpoint must restore: a schedule, mid-epoch saves, augmentation and batchnorm.
STATEFUL_OVERRIDES = [
    "train.schedule=one_cycle",
    "train.checkpoint_every=3",
    "data.augment={crop: 1}",
    "model.layers.1={sequential: [batchnorm, maxpool2d]}",
]
# The learning rate drops to almost 0 after the second epoch, which therefore stays the best.
PLATEAU_OVERRIDES = ["train.epochs=6", "train.schedule={step: {every: 2, gamma: 1e-30}}"]


class SimulatedCrash(BaseException):
    pass


def read_checkpoints(run):
    return {name: load_file(Path(run, f"checkpoints/{name}.safetensors")) for name in ("best", "last")}


def read_run_contents(run):
    """Return everything in a run that an interruption must not change."""
    metric_lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return {
        "metrics": [json.loads(line) | {"seconds": 0} for line in metric_lines],
        "metadata": json.loads(Path(run, "run.json").read_text()) | {"seconds": 0},
        "checkpoints": read_checkpoints(run),
    }


@pytest.fixture
def deferred_checkpoints(monkeypatch):
    """Simulate a slow disk: the checkpoints of all epochs but the first stay in memory until training ends."""
    monkeypatch.setattr("mlcli.runs.callbacks._MIN_TRAIN_TO_SAVE_RATIO", 1e9)


@pytest.mark.usefixtures("deferred_checkpoints")
@pytest.mark.parametrize("overrides", [STATEFUL_OVERRIDES, PLATEAU_OVERRIDES])
def test_crash_at_any_write_resumes_to_an_identical_run(overrides, workspace, monkeypatch):
    fsync_count = 0
    first_failing_fsync = None

    def fake_fsync(fd):
        nonlocal fsync_count
        fsync_count += 1
        if first_failing_fsync is not None and fsync_count >= first_failing_fsync:  # no write succeeds after a crash
            raise SimulatedCrash

    expected = read_run_contents(mlcli.train("small.yaml", overrides, threads=1).run)
    monkeypatch.setattr(os, "fsync", fake_fsync)
    mlcli.train("small.yaml", overrides, threads=1)
    total_fsync_count = fsync_count
    assert total_fsync_count > 4

    for crash_point in range(1, total_fsync_count + 1):
        run = f"run-{crash_point}"
        fsync_count = 0
        first_failing_fsync = crash_point
        with pytest.raises(SimulatedCrash):
            mlcli.train("small.yaml", overrides, run=run, threads=1)
        first_failing_fsync = None
        if Path(run).exists():
            mlcli.resume(run)
        else:  # it had no checkpoint yet
            mlcli.train("small.yaml", overrides, run=run, threads=1)
        np.testing.assert_equal(read_run_contents(run), expected)


@pytest.mark.usefixtures("deferred_checkpoints")
def test_deferred_checkpoints_are_written_after_an_exception(workspace):
    class CrashInFourthEpoch(mlcli.Callback):
        def on_step_end(self, progress):
            if progress.epoch == 4:
                raise SimulatedCrash

    with pytest.raises(SimulatedCrash):
        mlcli.train("small.yaml", PLATEAU_OVERRIDES, run="failed", callbacks=[CrashInFourthEpoch()])
    expected = mlcli.train("small.yaml", [*PLATEAU_OVERRIDES, "train.epochs=3", "train.checkpoint_every=1000"])
    assert expected.best_epoch == 2
    np.testing.assert_equal(read_checkpoints("failed"), read_checkpoints(expected.run))


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_killed_process_releases_its_lock_and_resumes_exactly(workspace):
    script = f"""
import os, signal, mlcli
class KillProcess(mlcli.Callback):
    def on_step_end(self, progress):
        if progress.step == 14:
            os.kill(os.getpid(), signal.SIGKILL)
mlcli.train("small.yaml", {STATEFUL_OVERRIDES}, callbacks=[KillProcess()], threads=1)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert not is_run_locked(Path("runs/small"))
    assert mlcli.resume("runs/small/checkpoints/last.safetensors").steps == 24
    expected_run = mlcli.train("small.yaml", STATEFUL_OVERRIDES, threads=1).run
    np.testing.assert_equal(read_run_contents("runs/small"), read_run_contents(expected_run))


def test_finished_run_trains_further_only_with_more_epochs(workspace, log_records):
    run = mlcli.train("small.yaml", ["train.epochs=2"]).run
    assert mlcli.resume(run).steps == 16
    assert "is finished" in log_records.text
    assert mlcli.resume(run, ["train.epochs=3"]).steps == 24
    assert "constant schedule now spans 3 epochs" in log_records.text
    np.testing.assert_equal(read_checkpoints(run), read_checkpoints(mlcli.train("small.yaml").run))


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("seed=1", "Changing seed"),
        ("train.batch_size=5", "Changing train.batch_size"),
        ("train.epochs=2", "in epoch 3"),
    ],
)
def test_disallowed_override_raises_input_error_and_leaves_the_run_unchanged(override, expected_message, workspace):
    run = mlcli.train("small.yaml").run
    expected = read_run_contents(run)
    with pytest.raises(InputError, match=expected_message):
        mlcli.resume(run, [override])
    np.testing.assert_equal(read_run_contents(run), expected)


def test_resume_accepts_moved_data_and_rejects_changed_data(workspace):
    run = mlcli.train("small.yaml").run
    Path("digits").rename("moved")
    assert mlcli.resume(run, ["data.path=moved", "train.epochs=4"]).steps == 32
    write_digits(workspace / "moved", lambda labels: labels[::-1])
    with pytest.raises(InputError, match="data has changed"):
        mlcli.resume(run, ["train.epochs=5"])


def test_resuming_a_locked_run_raises_input_error(workspace):
    class ResumeDuringTraining(mlcli.Callback):
        def on_epoch_end(self, progress):
            assert is_run_locked(Path("runs/small"))
            with pytest.raises(InputError, match="Another process"):
                mlcli.resume("runs/small")

    assert mlcli.train("small.yaml", ["train.epochs=1"], callbacks=[ResumeDuringTraining()]).steps == 8


def test_early_stopping_ends_training_and_is_reset_by_an_override(workspace):
    steps_per_epoch = 8
    write_digits(workspace / "digits", np.random.default_rng(0).permutation)
    result = mlcli.train("small.yaml", ["train.epochs=99", "train.early_stopping=2"])
    assert result.steps == steps_per_epoch * (result.best_epoch + 2)
    assert result.steps < steps_per_epoch * 99
    assert mlcli.resume(result.run, ["train.epochs=100"]).steps >= result.steps + 2 * steps_per_epoch


def test_early_stopping_without_validation_data_raises_input_error(workspace):
    with pytest.raises(InputError, match="needs validation data"):
        mlcli.train("small.yaml", ["train.early_stopping=true", "data.validation=0"])
