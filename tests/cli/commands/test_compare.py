import re
import shutil
from pathlib import Path

import numpy as np

from tests.cli.helpers import assert_contains_all, train_run, update_run_metadata


def test_only_differing_settings_are_shown(run_mlcli, run_json):
    train_run("train.lr=1e-6", run="[red]")
    train_run("model.layers.conv2d_0.filters=5", "name=other", run="=1+1")

    document = run_json("compare", "[red]", "=1+1")
    assert document["settings"] == {"model.layers.conv2d_0.filters": [4, 5], "train.lr": [1e-6, 2e-2]}
    assert document["best"] == "=1+1"
    assert [step for step, _ in document["runs"][0]["curves"]["val_loss"]] == [8, 16, 24]

    stdout = run_mlcli("compare", "[red]", "=1+1").out
    assert_contains_all(stdout, "[red]", "=1+1  best", "train.lr", "test accuracy", "step 24")
    assert "batch_size" not in stdout
    assert re.search("[\u2801-\u28ff]", stdout), "the output has no Braille chart"


def test_runs_on_different_data_have_no_best_run(run_json):
    shutil.copytree("digits", "others")
    train_run()
    train_run("data.path=others")
    assert run_json("compare", "runs")["best"] is None


def test_runs_with_different_losses_are_ranked_by_their_metric(run_json):
    for loss, scores in [("mse", {"loss": 0.1, "mae": 9}), ("mae", {"loss": 0.3, "mae": 8})]:
        run = train_run(f"train.loss={loss}", "model.layers.head.units=1", run=loss)
        update_run_metadata(run, validation=scores)
    assert run_json("compare", "mse", "mae")["best"] == "mae"


def test_damaged_run_is_listed_without_an_error(run_mlcli):
    shutil.copytree(train_run(), "runs/broken")
    for name in ("run.json", "config.yaml", "metrics.jsonl"):
        Path("runs/broken", name).write_text("{")
    assert "damaged" in run_mlcli("compare", "runs").out


def test_runs_on_edited_data_have_no_best_run(rng, run_mlcli, run_json):
    Path("line.yaml").write_text("{data: {source: npz, path: line.npz}, model: {layers: [dense: 2]}}")
    for _ in range(2):
        np.savez("line.npz", x=rng.random((50, 2)), y=np.arange(50) % 2)
        train_run(config="line.yaml")
    document = run_json("compare", "runs")
    assert list(document["settings"]) == ["data.fingerprint"]
    assert document["best"] is None
    assert "baseline accuracy" in run_mlcli("compare", "runs").out
