"""`mlcli.train`, and the run directory that it writes."""

import errno
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import mlcli
from mlcli import InputError, TrainingError
from mlcli.config.loading import get_shipped_configs
from mlcli.utils import resources
from tests.helpers import assert_close, encode_idx, make_digits, write_digits


def read_metadata(run):
    return json.loads(Path(run, "run.json").read_text())


def test_result_matches_the_stored_run(workspace):
    result = mlcli.train("small.yaml")
    assert result.run == Path("runs/small")
    assert result.steps == 24
    assert result.test["accuracy"] == 1
    assert mlcli.evaluate("runs/small").scores == result.test == read_metadata(result.run)["test"]

    rows = [json.loads(line) for line in (result.run / "metrics.jsonl").read_text().splitlines()]
    epoch_rows = [row for row in rows if row["kind"] == "epoch"]
    assert [(row["epoch"], row["step"]) for row in epoch_rows] == [(1, 8), (2, 16), (3, 24)]
    assert mlcli.evaluate("runs/small", "validation").scores["loss"] == min(row["val_loss"] for row in epoch_rows)


def test_stored_config_reproduces_the_run(workspace):
    first_run = mlcli.train("small.yaml").run
    second_run = mlcli.train(first_run / "config.yaml").run
    assert second_run == Path("runs/small-2")
    checkpoint = "checkpoints/last.safetensors"
    np.testing.assert_equal(load_file(second_run / checkpoint), load_file(first_run / checkpoint))


def test_run_can_be_evaluated_after_moving_it_and_its_data(workspace):
    result = mlcli.train("small.yaml")
    shutil.move(result.run, "moved-run")
    shutil.move("digits", "moved-data")
    for path in ("moved-run", "moved-run/checkpoints", "moved-run/checkpoints/best.safetensors"):
        assert mlcli.evaluate(path, data="moved-data").scores == result.test


def test_loaded_model_applies_the_runs_preprocessing(workspace, device):
    run = mlcli.train("small.yaml").run
    model = mlcli.load(run, device=device)
    images, labels = make_digits(31, seed=31)  # the test split
    x = images[:, None]
    assert model.evaluate(x, labels) == pytest.approx(read_metadata(run)["test"], abs=1e-5)
    assert_close(model.predict(x / 255), model.forward(x))
    with pytest.raises(InputError, match="uint8"):
        model.predict(x.astype(float))


def test_best_checkpoint_is_selected_on_validation_data(workspace):
    write_digits(workspace / "digits", np.random.default_rng(0).permutation)  # random labels, so the model overfits
    result = mlcli.train("small.yaml", ["train.epochs=30"])
    best_scores = mlcli.evaluate(result.run, "validation", checkpoint="best").scores
    last_scores = mlcli.evaluate(result.run, "validation", checkpoint="last").scores
    assert result.best_epoch < 30
    assert best_scores["accuracy"] > last_scores["accuracy"]


def test_non_empty_run_directory_raises_input_error(workspace):
    with pytest.raises(InputError, match="already exists"):
        mlcli.train("small.yaml", run="digits")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["model.layers.head.units=2"], "3 classes, but the model has only 2"),
        (["train.loss=mse"], "mse compares"),
        (["model.layers=[flatten, batchnorm, dense: 3]", "train.batch_size=1"], "2 or more samples in a batch"),
    ],
)
def test_untrainable_config_creates_no_run_directory(overrides, expected_message, workspace):
    with pytest.raises(InputError, match=expected_message):
        mlcli.train("small.yaml", overrides)
    assert not Path("runs").exists()


def test_divergence_keeps_the_last_finite_checkpoint(workspace):
    with pytest.raises(TrainingError, match="diverged at step"):
        mlcli.train("small.yaml", ["train.lr=1e30", "train.checkpoint_every=1"])
    assert read_metadata("runs/small")["status"] == "failed"
    assert all(np.isfinite(array).all() for array in mlcli.load("runs/small").state_dict().values())


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_saves_a_checkpoint_before_raising(signal_number, workspace):
    class Interrupt(mlcli.Callback):
        def on_step_end(self, progress):
            if progress.step == 10:
                signal.raise_signal(signal_number)

    with pytest.raises(KeyboardInterrupt):
        mlcli.train("small.yaml", callbacks=[Interrupt()])
    metadata = read_metadata("runs/small")
    assert metadata["status"] == "interrupted"
    assert metadata["steps"] == 11
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_full_disk_keeps_the_previous_checkpoints(workspace, monkeypatch):
    def raise_disk_full(fd):
        raise OSError(errno.ENOSPC, "No space left on device")

    class FillDisk(mlcli.Callback):
        def on_step_end(self, progress):
            if progress.step == 12:
                monkeypatch.setattr("os.fsync", raise_disk_full)

    with pytest.raises(TrainingError, match="No space left"):
        mlcli.train("small.yaml", callbacks=[FillDisk()])
    file_names = sorted(path.name for path in Path("runs/small/checkpoints").iterdir())
    assert file_names == ["best.safetensors", "last.safetensors"]
    assert mlcli.evaluate("runs/small", checkpoint="last").sample_count == 31


@pytest.mark.parametrize(
    ("file_name", "corrupt", "expected_message"),
    [
        ("checkpoints/best.safetensors", lambda content: content[:-9], "cannot be read"),
        ("checkpoints/best.safetensors", lambda content: content[:-2] + b"ab", "checksum"),
        ("run.json", lambda content: content[:50], "record is damaged"),
        ("run.json", lambda content: content.replace(b'"format": ', b'"format": 9'), "newer mlcli"),
    ],
)
def test_corrupt_run_file_raises_input_error(file_name, corrupt, expected_message, workspace):
    path = mlcli.train("small.yaml").run / file_name
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=expected_message):
        mlcli.load("runs/small")


def test_evaluating_on_changed_training_data_raises_input_error(workspace):
    mlcli.train("small.yaml")
    write_digits(workspace / "digits", lambda labels: labels[::-1])
    with pytest.raises(InputError, match="data has changed"):
        mlcli.evaluate("runs/small", "validation")


@pytest.mark.parametrize("name", [name for name in get_shipped_configs() if not name.startswith("poe")])
def test_every_shipped_image_config_learns(name, workspace):
    mnist_path = resources.DATASET_DIRECTORY / "mnist"
    overrides = [f"data.path={mnist_path}", "data.limit=6000", "train.epochs=1", "train.batch_size=20"]
    scores = mlcli.train(name, overrides).test
    if name == "autoencoder":
        assert scores["mse"] < 0.05
    else:
        assert scores["accuracy"] > 0.8


def test_integer_labels_are_regression_targets_under_mse(workspace):
    write_digits(workspace / "digits", lambda labels: 50 * labels + 100)
    overrides = ["model.layers.head.units=1", "train.loss=mse", "train.lr=0.3", "train.epochs=9"]
    run = mlcli.train("small.yaml", overrides).run
    images, labels = make_digits(31, seed=31)
    predictions = mlcli.load(run).predict(images[:, None])[:, 0]
    assert np.abs(predictions - (50.0 * labels + 100)).mean() < 20


def test_token_inputs_are_not_normalized_and_define_the_vocabulary(workspace):
    tokens = np.random.default_rng(0).integers(0, 7, (300, 4), np.uint8)
    (workspace / "train-images").write_bytes(encode_idx(tokens))
    (workspace / "train-labels").write_bytes(encode_idx(tokens[:, -1]))
    layers = "model.layers=[embedding: 8, gru: {units: 8, sequences: false}, dense: vocab]"
    assert mlcli.train("small.yaml", ["data.path=.", layers, "train.epochs=6"]).test["accuracy"] == 1


def test_test_split_with_another_pixel_range_is_rejected_before_training(workspace):
    images, _ = make_digits(31)
    (workspace / "digits/t10k-images-idx3-ubyte.gz").write_bytes(encode_idx(images.astype(np.float32)))
    with pytest.raises(InputError, match="Pixels go up to"):
        mlcli.train("small.yaml")
    assert not Path("runs").exists()


@pytest.mark.parametrize(("labels", "unit_count"), [(np.arange(60) * 100, 1), (np.arange(120).reshape(60, 2) / 7, 2)])
def test_regression_gets_a_regression_loss_by_default(labels, unit_count, rng, workspace):
    np.savez("targets.npz", x=rng.random((60, 3)), y=labels)
    layers = f"[dense: {unit_count}]"
    Path("targets.yaml").write_text(f"data: {{source: npz, path: targets.npz}}\nmodel: {{layers: {layers}}}")
    result = mlcli.train("targets.yaml", ["train.epochs=1"], device="numpy")
    assert list(result.test) == ["loss", "mae"]
    assert mlcli.evaluate(result.run, device="numpy").scores == pytest.approx(result.test)
