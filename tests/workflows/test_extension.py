"""Resuming a finished run never loses its result."""

import errno
import json
from pathlib import Path

import numpy as np
import pytest

import mlcli
from mlcli import TrainingError
from tests.cli.helpers import train_run
from tests.workflows.test_resume import read_checkpoints, read_run_contents

pytestmark = pytest.mark.usefixtures("workspace")
with_and_without_validation = pytest.mark.parametrize("validation", ["data.validation=0.2", "data.validation=0"])

# With this loss, a learning rate of 3 ruins the weights without counting as divergence.
REGRESSION = ("train.loss=mae", "model.layers.head.units=1")


def read_metadata(run):
    return json.loads(Path(run, "run.json").read_text())


@with_and_without_validation
def test_divergence_restores_the_finished_run_and_records_the_changes(validation):
    run = train_run(validation)
    expected = read_run_contents(run)
    expected_config = (run / "config.yaml").read_text()
    with pytest.raises(TrainingError, match=r"diverged.*restored"):
        mlcli.resume(run, ["train.epochs=5", "train.lr=1e30"])

    expected["metadata"]["changes"] = [
        {"step": expected["metadata"]["steps"], "key": "train.epochs", "old": 3, "new": 5, "reverted": True},
        {"step": expected["metadata"]["steps"], "key": "train.lr", "old": 0.02, "new": 1e30, "reverted": True},
    ]
    np.testing.assert_equal(read_run_contents(run), expected)
    assert (run / "config.yaml").read_text() == expected_config

    mlcli.resume(run, ["train.epochs=4"])
    np.testing.assert_equal(read_checkpoints(run), read_checkpoints(train_run(validation, "train.epochs=4")))


@with_and_without_validation
def test_extension_that_ends_worse_keeps_the_best_weights_and_scores(validation):
    run = train_run(validation, *REGRESSION)
    finished = read_run_contents(run)
    result = mlcli.resume(run, ["train.epochs=5", "train.lr=3"])
    assert (result.test, result.best_epoch) == (finished["metadata"]["test"], finished["metadata"]["best_epoch"])
    assert result.steps == finished["metadata"]["steps"] // 3 * 5
    np.testing.assert_equal(read_checkpoints(run)["best"], finished["checkpoints"]["best"])
    np.testing.assert_equal(read_run_contents(run / "previous"), finished)

    assert mlcli.resume(run, ["train.epochs=6"]).test == result.test
    changes = [(change["step"], change["key"], change["new"]) for change in read_metadata(run)["changes"]]
    finished_steps = finished["metadata"]["steps"]
    assert changes == [
        (finished_steps, "train.epochs", 5),
        (finished_steps, "train.lr", 3),
        (result.steps, "train.epochs", 6),
    ]


@with_and_without_validation
def test_interrupted_extension_keeps_the_best_weights_and_scores(validation):
    class InterruptInLastEpoch(mlcli.Callback):
        def on_step_end(self, progress):
            if progress.epoch == 5:
                raise KeyboardInterrupt

    run = train_run(validation, *REGRESSION)
    expected = read_metadata(run)["test"]
    with pytest.raises(KeyboardInterrupt):
        mlcli.resume(run, ["train.epochs=5", "train.lr=3"], callbacks=[InterruptInLastEpoch()])
    assert read_metadata(run)["test"] == expected
    assert mlcli.evaluate(run, device="numpy").scores == pytest.approx(expected)


@with_and_without_validation
def test_failure_after_an_improvement_keeps_both_results(validation):
    class FailInLastEpoch(mlcli.Callback):
        def on_step_end(self, progress):
            if progress.epoch == 3:
                raise TrainingError("Training diverged.")

    run = train_run(validation, "train.epochs=1")
    finished = read_run_contents(run)
    with pytest.raises(TrainingError, match="The finished run is kept in"):
        mlcli.resume(run, ["train.epochs=3"], callbacks=[FailInLastEpoch()])
    np.testing.assert_equal(read_run_contents(run / "previous"), finished)
    expected = read_checkpoints(train_run(validation, "train.epochs=2"))
    np.testing.assert_equal(read_checkpoints(run), expected)
    assert read_metadata(run)["test"] is None


def test_full_disk_during_the_backup_leaves_the_run_unchanged(monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = train_run()
    expected = read_run_contents(run)
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(TrainingError, match="The run is unchanged"):
        mlcli.resume(run, ["train.epochs=4"])
    np.testing.assert_equal(read_run_contents(run), expected)
    assert not (run / "previous").exists()
