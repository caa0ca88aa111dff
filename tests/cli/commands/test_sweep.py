import signal
from pathlib import Path

import pytest

from mlcli import Callback, evaluate
from tests.cli.helpers import NUMPY_OPTIONS, update_run_metadata

SWEEP = ("sweep", "small.yaml", *NUMPY_OPTIONS)
STEPS_PER_TRIAL = 24


def test_sweep_continues_after_failed_trials_and_ranks_on_validation_data(run_mlcli, run_json):
    arguments = (*SWEEP, "train.lr=1e30,1e-6,2e-2", "model.layers.conv2d_0.kernel=[3,3],30")
    document = run_json(*arguments)
    trials = document["trials"]
    assert [trial["status"] for trial in trials] == ["finished"] * 2 + ["failed"] * 4
    assert trials[0]["settings"] == {"train.lr": "2e-2", "model.layers.conv2d_0.kernel": "[3,3]"}
    assert evaluate(document["best"], device="numpy").scores == pytest.approx(trials[0]["test"])

    update_run_metadata(trials[1]["run"], test={"loss": 0.0, "accuracy": 1.0})
    update_run_metadata(document["best"], test={"loss": 9.0, "accuracy": 0.0})
    assert f"The best trial on validation data is {document['best']}" in run_mlcli(*arguments).out


def test_interrupted_sweep_resumes_with_the_same_results(run_mlcli, run_json, monkeypatch):
    steps = []

    class InterruptSecondTrial(Callback):
        def on_step_end(self, progress):
            steps.append(progress.step)
            if len(steps) == STEPS_PER_TRIAL + 11:
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("mlcli.cli.ui.training.set_up_training_display", lambda _: [InterruptSecondTrial()])
    arguments = (*SWEEP, "train.lr=log:1e-3..1e-1", "--random", "3")
    assert "same command" in run_mlcli(*arguments, status=130).err
    resumed_trials = run_json(*arguments)["trials"]
    assert steps == list(range(1, STEPS_PER_TRIAL + 1)) * 3

    reference_trials = run_json(*arguments, "--dir", "uninterrupted")["trials"]
    assert [trial["test"] for trial in resumed_trials] == [trial["test"] for trial in reference_trials]


def test_trial_killed_at_startup_restarts_unless_it_contains_user_files(run_mlcli, run_json):
    run = Path(run_json(*SWEEP, "train.epochs=1")["best"])
    for path in (run / "run.json", *run.glob("checkpoints/*")):
        path.unlink()
    (run / "notes.txt").write_text("user content")
    assert "never overwrites" in run_mlcli(*SWEEP, "train.epochs=1", status=2).err
    (run / "notes.txt").unlink()
    assert run_json(*SWEEP, "train.epochs=1")["best"] == str(run)


def test_only_new_configs_create_new_trials(run_mlcli):
    run_mlcli(*SWEEP, "train.epochs=1,2")
    run_mlcli(*SWEEP, "train.epochs=2,1,3")
    assert len(list(Path("runs/small-sweep").iterdir())) == 3
    run_mlcli(*SWEEP, "train.epochs=1,2", "seed=1")
    assert len(list(Path("runs/small-sweep").iterdir())) == 5


def test_sweep_without_a_finished_trial_exits_with_status_1(run_mlcli):
    assert "No trial finished" in run_mlcli(*SWEEP, "train.lr=1e30,1e31", status=1).err
